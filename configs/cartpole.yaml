# CartPole is small and deterministic, with dense rewards of a fixed scale. A narrow network, without
# the defaults that handle other cases, trains faster and more reliably.
data:
  env: CartPole-v1
  env_steps: 8_000
  warmup_steps: 500
  random_share: 0.0
  batch_size: 64
  validations: 2
model:
  search: {prior_weight: 1.0, value: mean, trust: 1.0, max_range: 100.0}
  network: {width: 32, lstm_width: 16, bins: 41, spacing: 0.0}
  targets: {reanalyse: 48}
  loss: {sameness: 0.0}
  optimizer: {weight_decay: 0.3, averaged: 0.25}
