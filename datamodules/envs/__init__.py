"""Adapters from Gymnasium environments and games to one batched interface, `VecEnv`."""
