data:
  env: LunarLander-v3
