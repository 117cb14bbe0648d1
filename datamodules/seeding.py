"""Seeds that are derived from the run's seed, a purpose and counters, so no state is saved."""

import hashlib

import torch


def derive_seed(*keys: object) -> int:
    """Return a 31-bit hash of `repr(keys)`. Changing a key changes the results of seeded runs."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=4).digest()) >> 1


def make_generator(*keys: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a new generator on `device`, seeded with `derive_seed(*keys)`."""
    return torch.Generator(device).manual_seed(derive_seed(*keys))
