# Atari 100k with convolutions sized for a CPU: small greyscale frames and a vector latent state.
data:
  env: ALE/Pong-v5
  env_kwargs: {img_height: 84, img_width: 56}
  updates_per_step: 0.75
  lag: 3  # reanalysis and sampling take nearly half of the run time
model:
  search:
    {simulations: 12, value: policy, max_range: 100.0, val_min_range: 0.001, prior_weight: 1.0, trust: 1.0}
  network: {centre_images: true, bins: 41, spacing: 0.0}
  targets: {reanalyse: 96}
  # The motion loss trains a small encoder better than the consistency loss, in half the time.
  loss: {motion: 10, consistency: 0, shift: 0, intensity: 0, sameness: 0.0}
  optimizer: {bfloat16: true}
