data:
  env: Pendulum-v1
  env_steps: 10_000
