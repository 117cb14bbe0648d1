"""A `VecEnv` over a Gymnasium vector environment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from torch import Tensor

from lzapp.datamodules.envs.action_masks import iterate_attribute_getters
from lzapp.datamodules.envs.env_errors import SHARED_INSTANCE_MESSAGE
from lzapp.datamodules.envs.mask_checks import MaskChecker, get_first_row
from lzapp.datamodules.envs.metrics import InfoMetrics, read_info_metrics
from lzapp.datamodules.envs.resumable_vec_env import ResumableVecEnv
from lzapp.datamodules.envs.rng import IsolatedRng
from lzapp.datamodules.envs.vec_env import EnvFrame, RawStepResult, VecEnvArgs
from lzapp.datamodules.envs.wrapper_inspection import get_wrapper_stack
from lzapp.datamodules.seeding import derive_seed
from lzapp.datamodules.spaces.spaces import MASK_KEY, MASK_KEYS, MASK_METHOD, find_action_mask
from lzapp.errors import require


class GymVecEnv(ResumableVecEnv):
    """Steps all sub-environments of a vector environment together, in any autoreset mode.

    A sub-environment is idle from the end of one episode until the next one starts. An episode
    that autoreset does not restart needs a partial reset. Where there is none, each
    sub-environment stays idle after its episode, and all are reset together.

    Args:
        envs: The vector environment, with one sub-environment for each id.
        has_partial_reset: The result of `supports_partial_reset`.
        uses_global_rng: Whether `envs` is known to use the global generators.
        info_metrics: The keys of an episode's last `info` to report.
        args: The arguments of `VecEnv`.
    """

    def __init__(
        self,
        envs: VectorEnv,
        has_partial_reset: bool,
        uses_global_rng: bool,
        info_metrics: InfoMetrics,
        *args: *VecEnvArgs,
    ) -> None:
        super().__init__(info_metrics, *args)
        require_num_envs(envs, self.num_envs)
        self.envs = envs
        self.has_partial_reset = has_partial_reset
        self.rng = IsolatedRng(uses_global_rng)
        self.autoreset_mode = _get_autoreset_mode(envs)
        self.has_same_step_autoreset = self.autoreset_mode == AutoresetMode.SAME_STEP
        self.has_standard_reset = _has_standard_reset(envs)
        # Other classes may reset a sub-environment again in the step after a partial reset.
        self.has_next_step_autoreset = (
            self.autoreset_mode in (None, AutoresetMode.NEXT_STEP) and not self.has_standard_reset
        )
        self.is_autoreset_pending = np.zeros(self.num_envs, bool)
        self.awaits_full_reset = False
        # Which sub-environments the latest step has reset, and a frame of their first observations.
        self.autoreset_result: tuple[np.ndarray, EnvFrame] | None = None

        sub_envs = envs.unwrapped.envs if isinstance(envs.unwrapped, SyncVectorEnv) else []
        instance_ids = {id(env.unwrapped) for env in sub_envs}
        require(len(instance_ids) == len(sub_envs), SHARED_INSTANCE_MESSAGE)
        layers = get_wrapper_stack(envs)
        sub_layers = get_wrapper_stack(sub_envs[0]) if sub_envs else []
        layer_spaces = [layer.single_observation_space for layer in layers]
        layer_spaces += [layer.observation_space for layer in sub_layers]
        self.declares_mask = any(find_action_mask(space) is not None for space in layer_spaces)
        self.mask_method = _find_mask_method(envs)
        self.mask_checker = MaskChecker(self.spaces.actions, sub_layers + layers)
        self.has_mask: bool | None = None  # known from the first reset

    def reset(self) -> None:
        """Reset all sub-environments, including the idle ones."""
        self.is_idle[:] = False
        self._clear_autoreset()
        super().reset()

    def _call_reset(self, env_mask: np.ndarray) -> tuple[Any, dict[str, Any]]:
        seed: Any = None
        options: dict[str, Any] | None = {"reset_mask": env_mask.copy()}
        if env_mask.all():
            seed = derive_seed(self.seed, self.env_ids[0], int(self.episode_indices.sum()))
            options = None
            self.rng.set_seed(seed)
        if self.has_standard_reset:
            seed = [self.get_episode_seed(i) if env_mask[i] else None for i in range(self.num_envs)]
        return self.rng.call_function(self.envs.reset, seed=seed, options=options)

    def _clear_autoreset(self) -> None:
        self.autoreset_result = None

    def _start_episodes(self, env_mask: np.ndarray) -> None:
        self.is_idle |= env_mask
        if self.autoreset_result and not self.awaits_full_reset:
            super()._start_episodes(self.is_idle & self.autoreset_result[0])
        self._clear_autoreset()
        needs_reset = self.is_idle & ~self.is_autoreset_pending
        if self.has_partial_reset:
            if needs_reset.any():
                super()._start_episodes(needs_reset)
            return
        is_needed = self.is_below_quota
        self.awaits_full_reset |= bool((needs_reset & is_needed).any())
        is_blocked = _keeps_pending_autoreset(self.envs) and self.is_autoreset_pending.any()
        if self.awaits_full_reset and self.is_idle[is_needed].all() and not is_blocked:
            self.episode_lengths[:] = self.episode_returns[:] = 0
            self.reset()

    def _reset_envs(self, env_mask: np.ndarray) -> EnvFrame:
        for index in np.flatnonzero(env_mask):
            self.action_history[index] = []
        self.is_idle[env_mask] = self.is_autoreset_pending[env_mask] = False
        self.awaits_full_reset = False
        if self.autoreset_result:
            return self.autoreset_result[1]
        return self._create_frame(*self._call_reset(env_mask), env_mask)

    def _step_envs(self, action: Tensor) -> RawStepResult:
        self._record_actions(action)
        env_actions: Any = self.spaces.actions.decode(action)
        if self.spaces.actions.container:
            env_actions = _stack_rows(self.envs.single_action_space, list(env_actions))
        observation, reward, terminated, truncated, info = self.rng.call_function(
            self.envs.step, env_actions
        )
        reward = np.asarray(reward, float).reshape(-1)
        terminated, truncated = (np.asarray(x, bool).reshape(-1) for x in (terminated, truncated))
        done = terminated | truncated
        is_active = ~self.is_idle
        was_reset = done if self.has_same_step_autoreset else self.is_autoreset_pending
        require(
            self.autoreset_mode or not (reward[was_reset].any() or done[was_reset].any()),
            "The vector environment does not reset on the step after an episode's end, which is "
            "Gymnasium's default. Declare its metadata['autoreset_mode'].",
        )
        self.is_autoreset_pending = done & self.has_next_step_autoreset
        is_running = ~done & is_active
        frame = self._create_frame(observation, info, is_running, ~is_running & ~was_reset)
        self.autoreset_result = (was_reset, frame) if was_reset.any() else None
        if self.has_same_step_autoreset and done.any():
            require("final_obs" in info, "Same-step autoreset must give info['final_obs'].")
            rows = iterate(self.envs.observation_space, observation)
            final_rows = [info["final_obs"][i] if done[i] else row for i, row in enumerate(rows)]
            final_observation = _stack_rows(self.envs.single_observation_space, final_rows)
            frame = frame._replace(parts=self._read_parts(final_observation, ~is_running))
        if frame.legal is not None:  # an idle row is searched too, and needs a legal action
            has_no_action = torch.from_numpy(~is_running) & ~frame.legal.any(1)
            frame = frame._replace(legal=frame.legal | has_no_action[:, None])
        reward = np.where(is_active, reward, 0)
        return RawStepResult(frame, reward, terminated & is_active, truncated & is_active, info)

    def _restore_episodes(self, states: Sequence[dict[str, Any]]) -> np.ndarray:
        if self.has_partial_reset and not self.has_next_step_autoreset:
            return super()._restore_episodes(states)
        self.reset()
        return np.zeros(len(states), bool)

    def _read_parts(self, observation: Any, done: np.ndarray | None) -> tuple[Tensor, ...]:
        batches = (part.extract_value(observation) for part in self.spaces.parts)
        return tuple(self._read_part(index, values, done) for index, values in enumerate(batches))

    def _create_frame(
        self,
        observation: Any,
        info: dict[str, Any],
        is_running: np.ndarray,
        done: np.ndarray | None = None,
    ) -> EnvFrame:
        parts = self._read_parts(observation, done)
        if self.spaces.actions.continuous:
            return EnvFrame(parts)
        return EnvFrame(parts, self._get_legal_actions(observation, info, is_running))

    def _get_legal_actions(
        self, observation: Any, info: dict[str, Any], is_running: np.ndarray
    ) -> Tensor | None:
        actions = self.spaces.actions
        row_has_mask = np.ones(self.num_envs, bool)
        mask = self.mask_method() if self.mask_method else find_action_mask(observation)
        if mask is None:
            key = next((key for key in MASK_KEYS if key in info), None)
            row_has_mask = info.get(f"_{key}", row_has_mask & (key is not None))
            mask = key and info[key][row_has_mask]
        if self.has_mask is None:
            self.has_mask = bool(row_has_mask[is_running].any())
        require(
            (row_has_mask[is_running] == self.has_mask).all(),
            f"The vector environment gives its {MASK_KEY} only at times. Give it from reset and "
            "from every step, or give a factory of single environments.",
        )
        if not self.has_mask:
            require(
                not self.declares_mask,
                "A wrapper hides the observation's action_mask. Give it in info as well, or give "
                "a factory of single environments.",
            )
            # Keys are checked only in the first steps, so later ones need not be indexed.
            results = (observation, info) if self.mask_checker.remaining_key_checks else ({}, {})
            self.mask_checker.require_no_unread_mask(*get_first_row(results))
            return None
        legal = torch.ones(self.num_envs, actions.count, dtype=torch.bool)
        if row_count := int(row_has_mask.sum()):
            flat_mask = actions.flatten_mask(mask, row_count)
            if not self.mask_checker.is_layout_known:
                self.mask_checker.check_mask(get_first_row(mask), flat_mask[:1])
            legal[row_has_mask] = actions.encode_mask(flat_mask, row_count)
        return legal

    def _get_task_metrics(self, raw_result: RawStepResult, env_index: int) -> dict[str, float]:
        info = raw_result.info
        has_ended = raw_result.terminated[env_index] or raw_result.truncated[env_index]
        if self.has_same_step_autoreset and has_ended:
            info = info.get("final_info", {})
        keys = self.info_metrics.keys
        env_info = {
            key: info[key][env_index]
            for key in keys
            if isinstance(info.get(key), np.ndarray | list)
            and (f"_{key}" not in info or info[f"_{key}"][env_index])
        }
        return self.info_metrics.add_missing_flags(read_info_metrics(env_info, keys))

    def close(self) -> None:
        """Close the vector environment."""
        self.envs.close()


class _RecordedOptions(dict[str, Any]):
    """Reset options that record whether `reset_mask` was read by its key."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == "reset_mask"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


def require_num_envs(envs: VectorEnv, expected: int) -> None:
    """Raise an `LzappError` unless `envs` has `expected` sub-environments."""
    require(
        envs.num_envs == expected,
        f"The factory was asked for num_envs={expected}, and made {envs.num_envs}.",
    )


def supports_partial_reset(envs: VectorEnv) -> bool:
    """Return whether `envs` can be reset with `options={"reset_mask": ...}`. It resets `envs`.

    The option is no part of the `VectorEnv` contract, so `reset` must be seen to read it. A user's
    wrapper may clear the state of every sub-environment in its `reset`, so one that can rely on
    autoreset gets no partial reset.
    """
    if _has_custom_wrapper(envs) and _get_autoreset_mode(envs) != AutoresetMode.DISABLED:
        return False
    if isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return True
    options = _RecordedOptions(reset_mask=np.ones(envs.num_envs, bool))
    try:
        envs.reset(options=options)
    except Exception:  # it may reject options; any other fault recurs in training
        return False
    return options.was_read


def _get_autoreset_mode(envs: VectorEnv) -> AutoresetMode | None:
    mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
    return mode and AutoresetMode(mode)


def _has_custom_wrapper(envs: VectorEnv) -> bool:
    methods = (
        method for layer in get_wrapper_stack(envs)[:-1] for method in (layer.reset, layer.step)
    )
    return not all(method.__module__.startswith("gymnasium.") for method in methods)


def _has_standard_reset(envs: VectorEnv) -> bool:
    """Whether `reset` takes a seed for each sub-environment, and cancels a pending autoreset."""
    is_builtin = isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return is_builtin and not _keeps_pending_autoreset(envs) and not _has_custom_wrapper(envs)


def _keeps_pending_autoreset(envs: VectorEnv) -> bool:
    """Without shared memory, a worker that is reset after an episode's end resets again."""
    return isinstance(envs.unwrapped, AsyncVectorEnv) and not envs.unwrapped.shared_memory


def _stack_rows(space: Any, rows: list[Any]) -> Any:
    return concatenate(space, rows, cast(Any, create_empty_array(space, len(rows))))


def has_sub_env_attribute(envs: VectorEnv, name: str) -> bool:
    """Return whether a sub-environment has the attribute `name`; False if they are inaccessible."""
    unwrapped = envs.unwrapped
    if isinstance(unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return any(unwrapped.call("has_wrapper_attr", name))
    return False


def _find_mask_method(envs: VectorEnv) -> Callable[[], Any] | None:
    for layer in get_wrapper_stack(envs):
        for getter in iterate_attribute_getters(layer, MASK_METHOD):
            return functools.partial(getter, None, None)
    if has_sub_env_attribute(envs, MASK_METHOD):
        return lambda: np.fromiter(cast(Any, envs.unwrapped).call(MASK_METHOD), object)
    return None
