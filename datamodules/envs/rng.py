"""Controls the random generators that an environment may use independently of its seed."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lzapp.datamodules.seeding import derive_seed

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
# Set on a thread that steps environments concurrently with the learner, which holds the same lock.
GLOBAL_RNG_LOCK: ContextVar[Any] = ContextVar("GLOBAL_RNG_LOCK", default=None)


def get_global_rng_state() -> tuple[Any, ...]:
    """Return the states of the global generators of `random`, NumPy and PyTorch (CPU)."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()


def set_global_rng_state(state: tuple[Any, ...]) -> None:
    """Restore the result of `get_global_rng_state`."""
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(torch.from_numpy(state[2]))


def uses_global_rng(function: Callable[[], object]) -> bool:
    """Call `function`, and return whether it sampled from a global generator or seeded one."""
    with preserve_rng_state():
        seed_global_rngs(2**31 + 1)  # not an episode seed, so that reseeding changes the state
        before = pickle.dumps(get_global_rng_state())
        function()
        return before != pickle.dumps(get_global_rng_state())


class IsolatedRng(TorchFunctionMode):
    """An environment's private state of the global generators, which follows from its seed.

    Installing the state takes tens of microseconds and excludes the learner, so it is deferred to
    the first PyTorch function in a call. A call that has none runs concurrently with the learner.

    Args:
        is_eager: Install the state in every call. Calls to NumPy and `random` cannot be
            intercepted, so an environment that is known to use them needs this.
    """

    def __init__(self, is_eager: bool) -> None:
        self.is_eager = is_eager
        self._outer_state: tuple[Any, ...] | None = None  # while the private state is installed
        self.set_seed(0)

    def set_seed(self, seed: int) -> None:
        """Restart the private state from `seed`."""
        self._seed = seed
        self._state: tuple[Any, ...] = ()

    def call_function[Result](
        self, function: Callable[..., Result], *args: Any, **kwargs: Any
    ) -> Result:
        """Return `function(*args, **kwargs)`, with the caller's generator state left unchanged."""
        try:
            if self.is_eager:
                self._install_state()
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)
        finally:
            if self._outer_state:
                self._state = get_global_rng_state()
                set_global_rng_state(self._outer_state)
                self._outer_state = None
                if lock := GLOBAL_RNG_LOCK.get():
                    lock.release()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._outer_state:
            self._install_state()
        return func(*args, **kwargs or {})

    def _install_state(self) -> None:
        if lock := GLOBAL_RNG_LOCK.get():
            lock.acquire()
        self._outer_state = get_global_rng_state()
        if self._state:
            set_global_rng_state(self._state)
        else:
            seed_global_rngs(self._seed)


def seed_global_rngs(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and PyTorch (CPU)."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_rng_state(layers: Sequence[gym.Env] = ()) -> Iterator[None]:
    """On exit, restore the global generators and those that `layers` can reach."""
    state = get_global_rng_state()
    saved_generators = [
        (owner, name, value, _get_bit_generator(value).__getstate__())
        for layer in layers
        for owner in _iterate_rng_owners(layer)
        for name, value in vars(owner).items()
        if type(value) in GENERATOR_TYPES
    ]
    try:
        yield
    finally:
        set_global_rng_state(state)
        for owner, name, generator, generator_state in saved_generators:
            _get_bit_generator(generator).__setstate__(generator_state)
            setattr(owner, name, generator)


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed the global generators with 0 within the context, and restore them afterwards."""
    with preserve_rng_state():
        seed_global_rngs(0)
        yield


def _get_bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _iterate_rng_owners(layer: gym.Env) -> Iterator[Any]:
    yield layer
    for cls in type(layer).__mro__:
        yield cls
        if module := sys.modules.get(cls.__module__):
            yield module
    for space in (layer.observation_space, layer.action_space):
        yield from _iterate_subspaces(space)


def _iterate_subspaces(space: gym.Space) -> Iterator[gym.Space]:
    yield space
    entries = getattr(space, "spaces", ())
    for entry in entries.values() if isinstance(entries, dict) else entries:
        yield from _iterate_subspaces(entry)


@contextmanager
def fork_global_rng(*keys: object) -> Iterator[None]:
    """Seed all global generators from `keys` within the context, and restore them afterwards."""
    with preserve_rng_state():
        seed_global_rngs(derive_seed(*keys))
        yield
