# Defaults that depend on traits of the environment and the model. They override those of --help.
# A rule applies if all traits under `when` hold. Later rules take precedence.

# The discount horizon and the budget scale with the episode length.
- when: [discrete, long_episodes]
  data: {env_steps: 200_000, envs: 16, warmup_steps: 5000}
  model:
    search: {discount: 0.997, min_range: 0.0001}
    network: {hidden: 128}
    targets: {target_every: 50, acting_every: 50}

- when: [continuous]
  data:
    env_steps: 15_000
    warmup_steps: 1000
    updates_per_step: 0.5
  model:
    search: {simulations: 16, candidates: 8, noise_scale: 0.0, c_scale: 0.3}
    network: {width: 64, hidden: 128}
    targets: {reanalyse: 64}
    loss: {entropy: 0.05}

# In several dimensions, the gradient of Q is a better target than the best of a few samples.
- when: [multi_dim_actions, long_episodes]
  data:
    {env_steps: 100_000, envs: 4, warmup_steps: 3000, updates_per_step: 1.0, random_share: 0.05, val_episodes: 10}
  model:
    # A discount of 0.99 would favour speed over avoiding a termination 100 steps later.
    search: {simulations: 8, discount: 0.997, value: policy, max_range: 100.0}
    network:
      {width: 96, hidden: 192, policy_hidden: 128, reward_hidden: 64, prefix_horizon: 1, bins: 41, spacing: 0.0}
    targets: {unroll: 1, reanalyse: 128, priority_alpha: 0.0}
    loss: {continuous_policy: gradient, value: 2.0, entropy: 0.1, observation: 20.0}
    optimizer: {lr: 0.0015, averaged: 0.2}  # the return still rises at the end of the run

# The gradient of Q needs an accurate model, which reconstruction improves.
- when: [continuous, q_gradient]
  model:
    loss: {observation: 20.0}

# There is no termination to predict, and no reset after a harmful exploratory action.
- when: [multi_dim_actions, non_terminating]
  data: {envs: 16, episode_cap: 50}
  model:
    search: {discount: 0.98, std_magnification: 1.5, blind_share: 0.0}

- when: [pixels]
  data:
    env_steps: 100_000
    batch_size: 64
    capacity: 105_000
    lag: 0  # updates dominate the run time, so they get all cores
    val_episodes: 8
    validations: 5
  model:
    search: {simulations: 16}
    network: {width: 128, hidden: 256, lstm_width: 64}
    targets: {target_every: 100, acting_every: 100, reanalyse: 64}
    loss: {shift: 4, intensity: 0.05, observation: 0.0}
    optimizer: {lr: 0.001, averaged: 0.0}

# Small grids train like vectors, and a random shift would destroy cell positions.
- when: [small_pixels]
  data: {env_steps: 60_000, lag: 3, validations: 10}
  model:
    search: {simulations: 8}
    network: {width: 64, channels: 16, hidden: 128, lstm_width: 32}
    targets: {target_every: 25, acting_every: 25, reanalyse: 128}
    loss: {shift: 0, intensity: 0.0}
    optimizer: {lr: 0.002, averaged: 0.2}

# Predicting the next image trains the dynamics at a lower cost than the consistency loss.
- when: [boolean_images]
  data:
    {env_steps: 200_000, envs: 32, warmup_steps: 4000, updates_per_step: 0.12, batch_size: 128, random_share: 0.05}
  model:
    search: {simulations: 6, trust: 0.0, c_scale: 0.2, prior_weight: 1.0}
    network: {reward_hidden: 32, prefix_horizon: 1}
    targets: {unroll: 1, target_every: 50, acting_every: 50}
    loss: {consistency: 0.0, observation: 120.0}
    optimizer: {decay_from: 0.0, averaged: 0.0}  # at a constant learning rate the return plateaus

- when: [custom_encoder]
  model:
    loss: {observation: 0.0}

- when: [boolean_images, custom_encoder]
  model:
    loss: {consistency: 2.0}

# Every step of a sequence passes through the encoder.
- when: [memory, pixels]
  model:
    targets: {sequence: 48}

- when: [atari]
  data: {frame_stack: 4}
  model:
    search: {discount: 0.98805}

# Sketches are vector observations. The model is trained by predicting the next one.
- when: [sketch]
  data:
    {sketch: 11, frame_stack: 3, lag: 3, updates_per_step: 0.75, batch_size: 128, random_share: 0.05, val_share: 0.0}
  model:
    search:
      {simulations: 12, discount: 0.97, value: policy, max_range: 100.0, val_min_range: 0.001, prior_weight: 1.0, trust: 1.0}
    network: {width: 96, hidden: 192, reward_hidden: 32, prefix_horizon: 1, bins: 41, spacing: 0.0}
    targets: {cut_traces: false, td_lambda: 0.85, reanalyse: 48, target_every: 50, acting_every: 50}
    loss: {observation: 40.0, sameness: 0.0, shift: 0, intensity: 0.0}
    optimizer: {lr: 0.002}

- when: [game]
  data:
    env_steps: 200_000
    envs: 256
    warmup_steps: 8000
    updates_per_step: 0.015
    batch_size: 256
    capacity: 100_000
    val_episodes: 32
    validations: 4
  model:
    algorithm: AlphaZero
    search:
      simulations: 32
      val_simulations: 200
      val_rule: puct
      candidates: 16
      min_range: 0.01
      val_min_range: null
      max_range: 100.0
      value: policy
      prior_weight: 1.0
    network: {width: 128, hidden: 128, bins: 41, spacing: 0.0}  # game results have a small, known range
    targets: {td_steps: 32, td_lambda: 0.75, cut_traces: false, priority_alpha: 0.0}
    loss: {value: 1.0, consistency: 0.5, sameness: 0.0}
    optimizer: {lr: 0.003, averaged: 0.0}

# The game's rules do not predict the opponent's moves, so the model must be learned.
- when: [opponent]
  model: {algorithm: EfficientZero}

- when: [two_players]
  data: {opening_moves: 16}
  model:
    search: {discount: 1.0, min_range: 2.0, c_scale: 0.3}
    network: {bins: 3, curvature: 0.01}

- when: [two_players, small_game]
  data: {env_steps: 60_000, opening_moves: 4, warmup_steps: 2000, validations: 2}

# A simulation evaluates every outcome, and nonlinear bins would bias their mean.
- when: [game, chance_nodes]
  data: {env_steps: 100_000, updates_per_step: 0.03}
  model:
    search: {simulations: 16}
    network: {curvature: 0.01}

# Values are learned from complete games, which need more steps.
- when: [game, long_game, AlphaZero]
  data: {env_steps: 400_000}

- when: [game, learned_model]
  data: {envs: 128, updates_per_step: 0.05}
  model:
    search: {trust: 1.0}
    targets: {target_every: 50, acting_every: 50, reanalyse: 64}

# The opponent's moves make transitions stochastic.
- when: [opponent, learned_model]
  model:
    search: {trust: null}
    network: {curvature: 0.01}

# Three bins cannot represent a sum of rewards.
- when: [two_players, learned_model]
  model:
    network: {bins: 21}

- when: [two_players, small_game, learned_model]
  data: {env_steps: 150_000}

- when: [MuZero]
  model:
    network: {prefix_horizon: 1}
    loss: {consistency: 0.0, observation: 0.0}

- when: [StochasticMuZero]
  model:
    search: {simulations: 16, trust: null}  # a transition takes two simulations
    network: {prefix_horizon: 1, codes: 16}
    targets: {priority_beta: 1.0}  # uncorrected priorities would bias the outcome probabilities
    loss: {consistency: 2.0}

- when: [StochasticMuZero, game]
  model:
    search: {simulations: 32}
    network: {codes: 32}
    loss: {sameness: 1.0}

- when: [AlphaZero]
  model:
    network: {blocks: 1}
    targets: {unroll: 0, reanalyse: 0, target_every: 20, acting_every: 20}
    loss: {consistency: 0.0}

- when: [AlphaZero, board]
  model:
    network: {spatial: true, blocks: 3, hidden: 64}

# Many cheap searches and small batches train faster than fewer, larger ones.
- when: [game, AlphaZero, board, long_game]
  data: {env_steps: 300_000, envs: 128, batch_size: 64, updates_per_step: 0.05, capacity: 30_000}
  model:
    search: {simulations: 12, candidates: 8, c_scale: 1.0}
    network: {channels: 16, head_channels: 4, cell_policy: true}
    targets: {td_steps: 64, target_every: 50, acting_every: 50}
    loss: {ending: 1.0}
    optimizer: {lr: 0.005}

# A simulation evaluates every outcome's board, and the final board is mostly random.
- when: [game, AlphaZero, board, chance_nodes]
  model:
    network: {blocks: 1, channels: 32, head_channels: 8, hidden: 128}
    loss: {ending: 0.0}

# Differences in Q between actions are very small relative to the return.
- when: [game, AlphaZero, long_game, chance_nodes, one_player]
  data:
    envs: 512
    batch_size: 256
    updates_per_step: 0.01
    capacity: 40_000
    val_episodes: 8  # episodes reach thousands of moves
    validations: 2
    val_share: 0.0
  model:
    search: {discount: 0.997, min_range: 0.001, c_scale: 1.0, val_rule: gumbel, val_simulations: 32}
    network: {bins: 3}
    targets: {td_steps: 20, td_lambda: 0.85, target_every: 20, acting_every: 20}
    loss: {value: 100.0, policy: 0.1}
    optimizer: {lr: 0.002, weight_decay: 0.006, decay_from: 0.0}

# One simulation per action.
- when: [game, AlphaZero, long_game, chance_nodes, one_player, few_actions]
  data: {env_steps: 2_500_000}
  model:
    search: {simulations: 4}

# At the full learning rate, gradient noise from a few new steps overwrites the trained weights.
- when: [init_from]
  model:
    optimizer: {name: adamw, lr: 0.001}

- when: [init_from, environment]
  data: {final_updates: 1250}  # a small step budget gives too few updates to change a converged policy
  model:
    optimizer: {weight_decay: 0.1}
    targets: {td_steps: 1}  # the trained values are accurate enough to bootstrap from

# The dataset provides training data from the first step.
- when: [dataset]
  data: {warmup_steps: 256}

- when: [dataset, pixels]
  data: {dataset_lanes: 64}

# No steps are collected, so the run's online replay stays empty.
- when: [offline]
  data: {env_steps: 0, final_updates: 5000, envs: 8, capacity: 4096}
  model:
    search: {value: policy}  # the mean would include actions outside the data's support
    loss: {behaviour: 1.0}

# Search one step only: at greater depth, few sampled actions are in the data's support.
- when: [offline, continuous]
  model:
    search: {simulations: 8}

# The gradient of Q would move the policy outside the data's support.
- when: [offline, multi_dim_actions, long_episodes]
  model:
    loss: {continuous_policy: simple}
