# DeepMind Control from pixels, with EfficientZero V2's sizes and settings. Rendering needs OpenGL.
# It sets every setting that derived.yaml has a rule for, so that changes there do not affect it.
data:
  env: dm_control/cartpole-swingup-v0
  env_kwargs: {render_mode: rgb_array, render_kwargs: {height: 96, width: 96, camera_id: 0}}
  wrappers: [gymnasium.wrappers.AddRenderObservation]
  action_repeat: 2
  episode_cap: 0  # the suite has a time limit
  frame_stack: 4
  env_steps: 100_000
  envs: 4
  lag: 0
  warmup_steps: 2000
  updates_per_step: 1.0
  final_updates: 20_000
  batch_size: 256
  val_episodes: 10
  capacity: 105_000
  validations: 5
  random_share: 0.0
  opening_moves: 0
model:
  search:
    rule: gumbel
    simulations: 32
    candidates: 16
    blind_share: 0
    min_range: 0.001
    c_scale: 0.1
    noise_scale: 0.0
    discount: 0.9801
    value: mean
    val_min_range: 0.001
    max_range: 100.0
    prior_weight: 1.0
    trust: 1.0
  network:
    width: 128
    lstm_width: 64
    spatial: true
    channels: 64
    hidden: 64
    blocks: 1
    head_blocks: 1
    action_width: 16
    prefix_horizon: 1
    projection_width: 1024
    bins: 51
    spacing: 0.0
    curvature: 299
  targets:
    unroll: 5
    td_steps: 5
    td_lambda: 1.0
    bootstrap: network
    cut_traces: false
    value: mixed
    mixed_after: 0.33
    mixed_age: 20_000
    target_every: 200
    acting_every: 100
    reanalyse: 500
    priority_alpha: 1.0
    priority_beta: 1.0
  loss:
    value: 0.25
    consistency: 2.0
    entropy: 0.005
    shift: 4
    intensity: 0.05
    sameness: 0.0
    observation: 0.0
  optimizer: {name: sgd, lr: 0.2, weight_decay: 0.0001, decay: step, decay_from: 0.84, averaged: 0.0}
