"""The exported policy: one function from an environment's observations to its actions.

B rows, A actions, D continuous dimensions.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lzapp.datamodules.spaces.sketch import compute_sketches
from lzapp.datamodules.spaces.spaces import ActionSpec, Spaces, find_action_mask
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.inference import PolicyValueInference
from lzapp.lightning_modules.networks.network import Network

ACTION_KEY, MEMORY_KEY, NEXT_MEMORY_KEY = "action", "memory", "next_memory"


class GreedyPolicy(nn.Module):
    """Selects the most probable legal action. Its dtypes may be wider than `get_action_dtypes`.

    With `masked`, it takes an action mask as an input, unless the observation contains one.
    """

    def __init__(self, network: Network, masked: bool) -> None:
        super().__init__()
        self.policy_value = PolicyValueInference(network)
        self.spaces = network.env_spaces
        # The exported memory ends with the last action, so that the caller keeps only one array.
        action = self.spaces.actions.create_zeros(1).numel()
        self.memory_sizes = [network.memory.state_size, action] if network.memory else []
        self.mask_columns = _find_mask_columns(self.spaces)
        self.takes_mask = (
            masked and self.mask_columns is None and not self.spaces.actions.continuous
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the arrays of the action, followed by any next memory.

        `inputs` are the observation parts, then any memory, then any mask. Parts have a stack axis
        only if `frame_stack` > 1.
        """
        spaces = self.spaces
        part_count = len(spaces.parts)
        stacks = [x if spaces.frame_stack > 1 else x[:, None] for x in inputs[:part_count]]
        features = compute_sketches(spaces, stacks)
        if not self.memory_sizes:
            action = self._select_action(self.policy_value(*features)[0], stacks, inputs[-1])
            return _decode_action(spaces.actions, action)
        memory, last_action = inputs[part_count].split(self.memory_sizes, 1)
        last_action = last_action if spaces.actions.continuous else last_action[:, 0].long()
        policy, _, memory = self.policy_value(*features, memory, last_action)
        action = self._select_action(policy, stacks, inputs[-1])
        last_action = action if spaces.actions.continuous else action[:, None].float()
        return *_decode_action(spaces.actions, action), torch.cat([memory, last_action], 1)

    def _select_action(self, policy: Tensor, stacks: list[Tensor], mask: Tensor) -> Tensor:
        if self.spaces.actions.continuous:
            return SquashedGaussian.from_outputs(policy).mode()
        if self.takes_mask:
            policy = self._mask_illegal_logits(policy, mask)
        elif self.mask_columns is not None:
            features = torch.cat([stack[:, -1:].flatten(1).float() for stack in stacks], 1)
            policy = self._mask_illegal_logits(policy, features[:, self.mask_columns] > 0)
        return policy.argmax(1)

    def _mask_illegal_logits(self, policy: Tensor, mask: Tensor) -> Tensor:
        """Apply `mask`: bool [B, A], or the concatenated masks of a MultiDiscrete's entries."""
        sizes = self.spaces.actions.sizes
        joint_actions = np.arange(self.spaces.actions.count)
        if len(sizes) > 1:
            starts = np.cumsum([0, *sizes[:-1]])
            entry_columns = torch.tensor(
                np.stack(np.unravel_index(joint_actions, sizes), 1) + starts
            )
            # In an export the width is symbolic, so the file takes either form.
            is_per_entry = torch.zeros(1, dtype=torch.int64) + mask.shape[1] == sum(sizes)
            mask = mask[
                :, torch.where(is_per_entry, entry_columns, torch.tensor(joint_actions)[:, None])
            ].all(2)
        return policy.masked_fill(~mask, -math.inf)


def get_action_dtypes(actions: ActionSpec, name: str = ACTION_KEY) -> dict[str, str]:
    """Return the name and dtype of each action output of `GreedyPolicy`."""
    if not actions.container:
        return {name: actions.dtype}
    dtypes = {f"{name}.index": "int64"} if actions.container == "OneOf" else {}
    for key, branch in _list_subspaces(actions):
        dtypes |= get_action_dtypes(branch, f"{name}.{key}")
    return dtypes


def assemble_action(
    actions: ActionSpec, outputs: Mapping[str, Any], row: int, name: str = ACTION_KEY
) -> Any:
    """Return the environment's action in `row` of the named `outputs` of `GreedyPolicy`."""
    if not actions.container:
        return outputs[name][row]
    values = {
        key: assemble_action(x, outputs, row, f"{name}.{key}")
        for key, x in _list_subspaces(actions)
    }
    if actions.container == "OneOf":
        index = int(outputs[f"{name}.index"][row])
        return index, values[index]
    return values if actions.keys else tuple(values.values())


def _list_subspaces(actions: ActionSpec) -> list[tuple[Any, ActionSpec]]:
    keys = actions.keys or range(len(actions.branches))
    return list(zip(keys, actions.branches, strict=True))


def _decode_action(actions: ActionSpec, action: Tensor) -> tuple[Tensor, ...]:
    """Compute `ActionSpec.decode` of `action` [B] or [B, D] with traceable operators."""
    if not actions.container and actions.continuous:
        if actions.dtype == "float64":  # in float32 its bounds could round outwards
            action = action.double()
        low, high = (torch.tensor(x, dtype=action.dtype) for x in (actions.low, actions.high))
        env_action = (low + (action + 1) / 2 * (high - low)).maximum(low).minimum(high)
        return (env_action.reshape(-1, *actions.shape),)
    if not actions.container:
        choices = np.stack(np.unravel_index(range(actions.count), actions.sizes), -1)
        table = (choices + np.array(actions.low, np.int64)).reshape(-1, *actions.shape)
        return (torch.tensor(table)[action],)
    counts = [branch.count for branch in actions.branches]
    index: tuple[Tensor, ...] = ()
    if actions.container == "OneOf":
        starts = [0, *itertools.accumulate(counts[:-1])]
        index = (torch.tensor(np.repeat(range(len(counts)), counts))[action],)
        branch_actions = [(action - x).clamp(0, n - 1) for x, n in zip(starts, counts, strict=True)]
    elif actions.continuous:
        branch_actions = list(action.split(counts, 1))
    else:
        branch_actions = [
            torch.tensor(x)[action] for x in np.unravel_index(range(actions.count), counts)
        ]
    return *index, *itertools.chain(*map(_decode_action, actions.branches, branch_actions))


def _find_mask_columns(spaces: Spaces) -> Tensor | None:
    """Return the columns of the action mask in the concatenated, flattened observation parts."""
    if spaces.actions.continuous:
        return None
    observation: dict[Any, Any] = {}
    start = 0
    for part in spaces.parts:
        *groups, last = "", *part.path
        group = functools.reduce(lambda x, key: x.setdefault(key, {}), groups, observation)
        group[last] = start + np.arange(math.prod(part.shape))
        start += len(group[last])
    mask = find_action_mask(observation[""])
    if mask is None:
        return None
    return torch.from_numpy(spaces.actions.flatten_mask(_restore_tuples(mask), 1)[0])


def _restore_tuples(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    values = {key: _restore_tuples(value) for key, value in entry.items()}
    return tuple(values.values()) if list(values) == list(range(len(values))) else values
