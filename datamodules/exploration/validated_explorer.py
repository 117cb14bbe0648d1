"""Runs the configured explorer: construction, validation of its output, and checkpointing."""

import copy
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lzapp.configs.class_paths import ClassPath
from lzapp.configs.data_settings import DataSettings
from lzapp.datamodules.envs.vec_env import StepResult
from lzapp.datamodules.exploration.count_based import CountBasedExplorer
from lzapp.datamodules.exploration.explorer import (
    ExplorationContext,
    Explorer,
    ExplorerSpec,
    Stateful,
)
from lzapp.datamodules.pytree import tree_map
from lzapp.datamodules.spaces.spaces import Spaces


class ValidatedExplorer:
    """Wraps `settings.explorer`. The default is `CountBasedExplorer`, or `Explorer` in a game.

    Only a custom explorer is validated, since on a GPU the checks synchronise with the device.
    The constructor and every method raise `LzappError` if the explorer fails or breaks the
    contract of `Explorer`.
    """

    def __init__(self, settings: DataSettings, spaces: Spaces, env_count: int) -> None:
        self.actions = spaces.actions
        self.env_count = env_count
        self.is_custom = settings.explorer is not None
        target = settings.explorer or (Explorer if spaces.is_game else CountBasedExplorer)
        self.class_path = ClassPath("data.explorer", target, settings.explorer_kwargs)
        explorer = self.class_path.instantiate(ExplorerSpec(spaces, env_count))
        if not isinstance(explorer, Explorer):
            raise self.class_path.create_error(
                f"must be an lzapp.Explorer, not {type(explorer).__name__}"
            )
        self.explorer: Explorer = explorer
        if self.is_custom:
            self._validate_serialization()

    def choose(self, context: ExplorationContext) -> Tensor:
        """Return the explorer's actions, with the dtype and device of `context.action`."""
        if not self.is_custom:
            return self.explorer.choose(context)
        cpu_context = ExplorationContext._make((*_copy_to_cpu(context[:3]), *context[3:]))
        with self.class_path.wrap_errors("failed in choose"):
            action = torch.as_tensor(self.explorer.choose(cpu_context)).detach()
        self._validate_action(action, context)
        return action.to(context.action, copy=True)

    def observe(self, result: StepResult) -> None:
        """Pass the result of a vector step to the explorer."""
        if not self.is_custom:
            return self.explorer.observe(result)
        final, final_player = _copy_to_cpu((result.final, result.final_player))
        with self.class_path.wrap_errors("failed in observe"):
            self.explorer.observe(result._replace(final=final, final_player=final_player))

    def _validate_action(self, action: Tensor, context: ExplorationContext) -> None:
        is_continuous = self.actions.continuous
        shape = context.action.shape
        if action.shape != shape or action.is_floating_point() != is_continuous:
            kind = "floats" if is_continuous else "integers"
            raise self.class_path.create_error(
                f"must return {[*shape]} {kind}, not {[*action.shape]} of {action.dtype}"
            )
        low, high = (-1, 1) if is_continuous else (0, self.actions.count - 1)
        if not ((low <= action) & (action <= high)).all():
            raise self.class_path.create_error(f"chose an action that is not from {low} to {high}")
        legal = context.situation.legal
        if legal is not None and not legal.gather(1, action.to(context.action)[:, None]).all():
            raise self.class_path.create_error(
                "chose an illegal action: see proposal.situation.legal"
            )

    def _validate_serialization(self) -> None:
        """Save and load the state once, so that a run fails before it has progress to lose."""
        states = self.state_dict()
        file = io.BytesIO()
        try:
            torch.save(states[0], file)
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception as error:
            raise self.class_path.create_error(
                "must save nothing but numbers, text and tensors"
            ) from error

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the saved attributes for each environment, which may resume on any rank."""
        with self.class_path.wrap_errors("cannot be saved"):
            columns = {name: self._split_by_env(name) for name in self.explorer.saved}
        return [
            {name: rows[env_index] for name, rows in columns.items()}
            for env_index in range(self.env_count)
        ]

    def _split_by_env(self, name: str) -> list[Any]:
        value = getattr(self.explorer, name)
        if hasattr(value, "state_dict"):  # pickle writes a repeated object once
            return [value.state_dict()] * self.env_count
        if not isinstance(value, np.ndarray | Tensor) or value.shape[:1] != (self.env_count,):
            raise self.class_path.create_error(
                f"saves '{name}', which must have a state_dict, or be an array or a tensor with a "
                f"row for each of {self.env_count} environments"
            )
        return value.tolist()

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        """Restore the saved attributes.

        One that `states` lacks, as after a change of explorer, keeps its initial value.
        """
        for name in self.explorer.saved:
            if name in states[0]:
                rows = [state[name] for state in states]
                with self.class_path.wrap_errors(f"does not fit its saved '{name}'"):
                    _restore_attribute(getattr(self.explorer, name), rows)


def _restore_attribute(value: Stateful | np.ndarray | Tensor, rows: list[Any]) -> None:
    if not isinstance(value, np.ndarray | Tensor):
        value.load_state_dict(copy.deepcopy(rows[0]))
        return
    saved = np.array(rows)
    if saved.shape != tuple(value.shape):
        raise ValueError(f"it has shape {[*saved.shape]}, not {[*value.shape]}")
    if isinstance(value, Tensor):
        value.detach().copy_(torch.from_numpy(saved))
    else:
        value[:] = saved


def _copy_to_cpu[Record](record: Record) -> Record:
    """Return a copy on the CPU, which the explorer may keep or modify."""
    return tree_map(lambda tensor: tensor.to("cpu", copy=True), record)
