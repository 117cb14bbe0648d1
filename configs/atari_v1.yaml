# Atari 100k with EfficientZero V1's sizes and settings, for a GPU. Change the game with --data.env.
# It sets every setting that derived.yaml has a rule for, so that changes there do not affect it.
data:
  env: ALE/Pong-v5
  env_kwargs: {img_height: 96, img_width: 96, grayscale: false}
  env_steps: 100_000
  envs: 4
  lag: 0
  warmup_steps: 2000
  updates_per_step: 1.0
  final_updates: 20_000
  batch_size: 256
  val_episodes: 32
  capacity: 105_000
  validations: 5
  frame_stack: 4
  sketch: 0
  random_share: 0.0
  opening_moves: 0
model:
  search:
    rule: puct
    simulations: 50
    final_temperature: 0.25
    min_range: 0.0000002  # 0.01 in units of reward
    candidates: 8
    c_scale: 0.1
    noise_scale: 1.0
    discount: 0.98805
    value: mean
    val_min_range: 0.0000002
    max_range: 100.0
    prior_weight: 1.0
    trust: 1.0
  network:
    width: 128
    spatial: true
    channels: 64
    hidden: 32
    blocks: 1
    head_blocks: 1
    lstm_width: 512
    prefix_horizon: 5
    projection_width: 1024
    # One bin for each integer from -300 to 300, after the value transform.
    bins: 601
    spacing: 0.0
    curvature: 58_705.6
    min_return: 58_705.6
  targets:
    unroll: 5
    td_steps: 5
    td_lambda: 1.0
    bootstrap: network
    cut_traces: false
    off_policy_steps: 30_000
    target_every: 200
    acting_every: 100
    reanalyse: 500
    priority_alpha: 0.6
    priority_beta: 0.4
  loss:
    value: 0.25
    consistency: 2.0
    entropy: 0.0
    shift: 4
    intensity: 0.05
    sameness: 0.0
    observation: 0.0
  optimizer: {name: sgd, lr: 0.2, weight_decay: 0.0001, decay: step, decay_from: 0.84, averaged: 0.0}
