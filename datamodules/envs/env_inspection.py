"""Start-up checks for properties of an environment that would invalidate its results."""

import contextlib
import functools
import pickle
from typing import NamedTuple

from lzapp.datamodules.envs.env_worker import EnvWorker, SubprocessEnvWorker
from lzapp.datamodules.envs.random_rollout import (
    CONFIRMATION_COUNT,
    run_local_rollout,
    run_random_rollout,
)
from lzapp.datamodules.envs.rng import preserve_rng_state, uses_global_rng
from lzapp.datamodules.envs.stateful_wrapper_check import find_reward_normalizer
from lzapp.datamodules.envs.validated_env import EnvSpec, ValidatedEnv
from lzapp.datamodules.envs.wrapper_inspection import get_step_limit, get_wrapper_stack
from lzapp.datamodules.spaces.spaces import MASK_KEY, Spaces
from lzapp.errors import LzappError, require

MASK_CHECK_EPISODES, MASK_CHECK_STEPS = 8, 32
TERMINATION_CHECK_EPISODES, TERMINATION_CHECK_STEPS = 4, 100

# An error in a start-up rollout recurs in training, which reports it with its step number.
_ignore_env_errors = functools.partial(contextlib.suppress, LzappError)


class EnvProperties(NamedTuple):
    """The result of `inspect_env`."""

    spec: EnvSpec
    spaces: Spaces
    step_limit: int | None  # see `get_step_limit`
    has_mask: bool


def inspect_env(env: ValidatedEnv) -> EnvProperties:
    """Run short random rollouts in `env`, and return its properties.

    Raises:
        LzappError: The first observation is invalid, the mask would be misread, or a wrapper
            normalises observations by running statistics.
    """
    checker = env.mask_finder.checker
    checker.defers_layout_error = True
    with preserve_rng_state():
        transition = env.reset(0)
        for part, value in zip(env.spaces.parts, transition.parts, strict=True):
            try:
                if isinstance(value, LzappError):
                    raise value
                part.encode_values([value], from_environment=True)
            except LzappError as error:
                raise LzappError(f"From the environment's reset: {error}") from error
        has_reset_mask = transition.mask is not None
        has_step_mask = _has_step_mask(env, has_reset_mask)
        _require_known_mask_layout(env)
    require(
        not has_reset_mask or has_step_mask is not False,
        f"The environment gives its {MASK_KEY} from reset but never from step, so it may hold for "
        "one action or for the episode. Give it from step as well.",
    )
    spaces = env.get_observed_spaces(transition)
    step_limit = get_step_limit(env.env)
    uses_rng = uses_global_rng(lambda: _run_short_rollout(env))
    depth = find_reward_normalizer(env)
    spec = EnvSpec(spaces, env.action_repeat, depth, uses_rng, checker.is_layout_known)
    return EnvProperties(spec, spaces, step_limit, has_reset_mask or bool(has_step_mask))


def _run_short_rollout(env: ValidatedEnv) -> None:
    with _ignore_env_errors():
        list(run_local_rollout(env, 0))


def _has_step_mask(env: ValidatedEnv, is_expected: bool) -> bool | None:
    """Return whether a non-terminal step has a mask, or None if no such step was seen."""
    if env.spaces.actions.continuous:
        return None
    result = None
    episode_count, max_steps = (MASK_CHECK_EPISODES, MASK_CHECK_STEPS) if is_expected else (1, 1)
    with _ignore_env_errors():
        for seed in range(episode_count):
            transitions = run_local_rollout(env, seed, max_steps)
            next(transitions)
            for transition in transitions:
                if not transition.terminated and not transition.truncated:
                    if transition.mask is not None:
                        return True
                    result = False
    return result


def _require_known_mask_layout(env: ValidatedEnv) -> None:
    """After an ambiguous mask, look for one that shows the layout."""
    checker = env.mask_finder.checker
    for seed in range(MASK_CHECK_EPISODES):
        if checker.layout_error:
            with _ignore_env_errors():
                list(run_local_rollout(env, seed, MASK_CHECK_STEPS))
    if checker.layout_error:
        raise checker.layout_error


def is_non_terminating(worker: EnvWorker, spaces: Spaces) -> bool:
    """Return whether random play terminates no episode, and over half of its rewards are distinct.

    Rewards are then dense and no action is fatal, so a short horizon suffices.
    """
    with _ignore_env_errors(), preserve_rng_state():
        for seed in range(TERMINATION_CHECK_EPISODES):
            _, *steps = run_random_rollout(
                worker.call_function, spaces, seed, TERMINATION_CHECK_STEPS
            )
            if steps[-1].terminated or 2 * len({step.reward for step in steps}) <= len(steps):
                return False
        return True
    return False


def has_shared_state(first: EnvWorker, second: EnvWorker, spaces: Spaces) -> bool:
    """Return whether stepping `second` changes an otherwise reproducible episode of `first`.

    A shared random generator is harmless, and does not count.
    """
    layers = []
    if not isinstance(first, SubprocessEnvWorker):
        layers = get_wrapper_stack(first.validated_env.env)

    def record_episode(is_interleaved: bool) -> bytes:
        other_rollout = run_random_rollout(second.call_function, spaces, 1)
        record = b""
        with preserve_rng_state():
            for transition in run_random_rollout(first.call_function, spaces, 0):
                record += pickle.dumps(transition)
                if is_interleaved:
                    with preserve_rng_state(layers):
                        next(other_rollout, None)
                        next(other_rollout, None)
        return record

    with _ignore_env_errors():
        expected = record_episode(False)
        # Two episodes that alternate would pass the alternating comparisons below.
        return record_episode(False) == expected and all(
            record_episode(True) != expected == record_episode(False)
            for _ in range(CONFIRMATION_COUNT)
        )
    return False
