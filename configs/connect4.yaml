data:
  env: connect4
  env_steps: 560_000
  batch_size: 128
  updates_per_step: 0.025
model:
  search: {simulations: 24}
  network: {channels: 24, head_channels: 8}
  targets: {td_steps: 42, target_every: 40, acting_every: 40}
  loss: {ending: 1.0}
  optimizer: {lr: 0.005}
  arena: {matches: 5}
