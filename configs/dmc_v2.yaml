# DeepMind Control from state, with EfficientZero V2's sizes and settings.
# It sets every setting that derived.yaml has a rule for, so that changes there do not affect it.
data:
  env: dm_control/cartpole-swingup-v0
  action_repeat: 2
  episode_cap: 0  # the suite has a time limit
  env_steps: 50_000
  envs: 4
  lag: 0
  warmup_steps: 2000
  updates_per_step: 1.0
  final_updates: 20_000
  batch_size: 256
  val_episodes: 10
  capacity: 200_000
  validations: 10
  frame_stack: 1
  random_share: 0.0
  opening_moves: 0
model:
  search:
    rule: gumbel
    simulations: 32
    candidates: 16
    std_magnification: 3.0
    blind_share: 0
    min_range: 0.001
    c_scale: 0.1
    noise_scale: 0.0
    discount: 0.994009
    value: mean
    val_min_range: 0.001
    max_range: 100.0
    prior_weight: 1.0
    trust: 1.0
  network:
    spatial: false
    lstm_width: 32
    width: 128
    channels: 32
    hidden: 256
    policy_hidden: 0
    reward_hidden: 0
    blocks: 2
    head_blocks: 1
    action_width: 64
    prefix_horizon: 1
    projection_width: 512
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
    reanalyse: 256
    priority_alpha: 1.0
    priority_beta: 1.0
  loss:
    value: 0.25
    consistency: 2.0
    entropy: 0.05
    shift: 0
    intensity: 0.0
    sameness: 0.0
    observation: 0.0
    continuous_policy: fitted
  optimizer: {lr: 0.0003, weight_decay: 0.00002, decay_from: 1.0, averaged: 0.0}
