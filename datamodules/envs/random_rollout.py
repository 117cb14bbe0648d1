"""Short seeded rollouts of random actions, for the start-up checks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lzapp.datamodules.envs.validated_env import RawTransition, ValidatedEnv
from lzapp.datamodules.spaces.spaces import Spaces

CONFIRMATION_COUNT = 12  # repetitions after which a difference is not attributed to noise


def run_random_rollout(
    call_method: Callable[..., Any], spaces: Spaces, seed: int, max_steps: int = 3
) -> Iterator[RawTransition]:
    """Yield the results of a reset and of up to `max_steps` random legal actions.

    Args:
        call_method: Calls a method of `ValidatedEnv`, as `EnvWorker.call_function` does.
        spaces: The environment's spaces.
        seed: The seed of the episode and of the actions.
        max_steps: The rollout also stops when the episode ends or no action is legal.
    """
    actions = spaces.actions
    generator = torch.Generator().manual_seed(seed)
    transition = call_method(ValidatedEnv.reset, seed)
    yield transition
    for _ in range(max_steps):
        scores = torch.rand(1, actions.count, generator=generator)
        if transition.mask is not None:
            legal = actions.encode_mask(transition.mask, 1)
            if not legal.any():
                return
            scores += legal
        action = 2 * scores - 1 if actions.continuous else scores.argmax(1)
        transition = call_method(ValidatedEnv.step, actions.decode(action)[0])
        yield transition
        if transition.terminated or transition.truncated:
            return


def run_local_rollout(env: ValidatedEnv, seed: int, max_steps: int = 3) -> Iterator[RawTransition]:
    """Call `run_random_rollout` on an environment in this process."""
    return run_random_rollout(lambda method, x: method(env, x), env.spaces, seed, max_steps)
