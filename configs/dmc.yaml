# DeepMind Control from state, sized for a CPU. Change the task with --data.env.
data:
  env: dm_control/cartpole-swingup-v0
  action_repeat: 2
  episode_cap: 50  # the budget allows only 100 full episodes, which sample too few goals
  env_steps: 50_000
  envs: 32
  warmup_steps: 2000
  updates_per_step: 1.0
  random_share: 0.05
  val_episodes: 10
  validations: 5
model:
  search: {simulations: 8, discount: 0.98, value: policy, max_range: 100.0, std_magnification: 1.5, blind_share: 0.0}
  network:
    {width: 96, hidden: 192, policy_hidden: 128, reward_hidden: 64, prefix_horizon: 1, bins: 41, spacing: 0.0}
  targets: {unroll: 1, reanalyse: 128, priority_alpha: 0.0}
  loss: {continuous_policy: gradient, value: 2.0, entropy: 0.1}
  optimizer: {lr: 0.0015, averaged: 0.2}
