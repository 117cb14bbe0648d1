"""The Numba back end: one call expands, backs up, descends and moves states, for a range of trees.

Tensors arrive as addresses in one table, because unboxing a dozen arrays costs more than a small
batch's whole simulation. `Workspace` checks every shape and dtype before an address gets here.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lzapp.kernels.compiler.runtime import BLOCK_ROWS, run_instructions
from lzapp.kernels.execution.runner import BoundModel
from lzapp.kernels.jit import as_array, as_typed_pointer, jit_inline, jit_kernel, move_bytes
from lzapp.kernels.search.numba_rules import (
    Array,
    add_dirichlet_noise,
    add_virtual_visits,
    back_up,
    create_constants,
    expand_node,
    select_leaf,
    write_root_results,
)
from lzapp.kernels.search.rules import Gumbel, SelectionRule
from lzapp.kernels.search.tree import (
    ACTION,
    FIELD_COUNT,
    FINISHED,
    MEAN_VALUE,
    NOT_FINITE,
    PARENT,
    REVISITED_NODE,
    TreeArrays,
)

# `buffers` has a row for each output of the model, and from STATES on for each state tensor.
LOGITS, VALUE, REWARD, DISCOUNT, LEGAL, CHANCE, STATES = range(7)
# Its columns: the addresses of the root's tensor and the model's; for a state, those of its store
# and the model's input, and its size.
ROOT_OUTPUT, STEP_OUTPUT, STORE, STEP_INPUT, ROW_BYTES = range(5)
NO_INSTRUCTIONS = np.zeros((0, 6), np.int64)


class NumbaBackend:
    """The `TreeBackend` for the CPU.

    Args:
        tree: The arrays of the trees.
        rule: The selection rule.
        states: For each state tensor, its store [B * N, ...] and the model's input [B * L, ...].
    """

    def __init__(
        self, tree: TreeArrays, rule: SelectionRule, states: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        self._root_count, node_count, action_count = tree.priors.shape
        self._last_call = tree.call_schedule.shape[1] - 1
        self._constants = create_constants(rule)
        fields = {name: array.data_ptr() for name, array in tree._asdict().items()} | {
            "constants": self._constants.ctypes.data,
            "root_count": self._root_count,
            "node_count": node_count,
            "action_count": action_count,
            "leaf_count": rule.parallel_leaves,
            "max_considered": len(tree.call_schedule) - 1,
            "call_count": self._last_call,
            "is_gumbel": isinstance(rule, Gumbel),
        }
        table = np.array([tuple(fields.values())], [(name, np.int64) for name in fields])
        buffers = np.zeros((STATES + len(states), ROW_BYTES + 1), np.int64)
        for row, (store, step_input) in zip(buffers[STATES:], states, strict=True):
            row[STORE:] = store.data_ptr(), step_input.data_ptr(), step_input[0].nbytes
        self._arguments = table, buffers
        self._buffers = memoryview(buffers)  # type: ignore[arg-type]

    def bind_outputs(self, outputs: Sequence[Tensor | None], states: Sequence[Tensor]) -> None:
        """See `TreeBackend`. The root's tensors and a step's stay bound at the same time."""
        buffers, column = self._buffers, ROOT_OUTPUT if outputs[REWARD] is None else STEP_OUTPUT
        for row, output in enumerate((*outputs, *states)):
            buffers[row, column] = 0 if output is None else output.data_ptr()

    def advance_trees(self, call: int) -> int:
        """See `TreeBackend`."""
        return _advance_trees(
            *self._arguments, NO_INSTRUCTIONS, call, call, 0, self._root_count, True
        )

    def run_search(self, model: BoundModel, roots: slice, keep_tree: bool) -> int:
        """Search the `roots`, which `model` serves, and return FINISHED or an error code.

        Without `keep_tree`, only their results are valid afterwards.
        """
        search, start, stop = self._arguments, roots.start, roots.stop
        if (table := model.instructions) is not None:
            return _advance_trees(*search, table, 0, self._last_call, start, stop, keep_tree)
        call = 0
        while not (
            status := _advance_trees(*search, NO_INSTRUCTIONS, call, call, start, stop, True)
        ):
            model.run()
            call += 1
        return status


@jit_inline
def _get_tree(table: Any, root: int, index: int) -> tuple[Array, Array, Array, Array]:
    """Return the links, stats and priors of the tree at `index`, and the scores of `root`."""
    node_count, action_count = table.node_count, table.action_count
    nodes = table.links + 4 * index * node_count * FIELD_COUNT
    priors = table.priors + 4 * index * node_count * action_count
    return (
        as_typed_pointer(nodes, np.int32),
        as_typed_pointer(nodes, np.float32),
        as_array(priors, (node_count, action_count), np.float32),
        as_array(table.root_scores + 4 * root * action_count, (action_count,), np.float32),
    )


@jit_inline
def _count_simulations(table: Any, root: int, call: int) -> int:
    """Return the simulations of `root` in the calls up to `call`; -1 before the root's, call 0."""
    row = as_typed_pointer(table.considered_count, np.int32)[root] * (table.call_count + 1)
    schedule = as_typed_pointer(table.call_schedule, np.int32)
    return schedule[row + min(call, table.call_count)] if call >= 0 else -1


@jit_inline
def _expand_leaves(
    table: Any, buffers: Array, constants: Array, call: int, root: int, index: int
) -> int:
    """Add the outputs of `call` to a tree, and back them up. Return an error code, or 0."""
    links, stats, priors, root_scores = _get_tree(table, root, index)
    action_count, is_gumbel, column = table.action_count, table.is_gumbel != 0, min(call, 1)
    logits = as_typed_pointer(buffers[LOGITS, column], np.float32)
    legal = as_typed_pointer(buffers[LEGAL, column], np.uint8)
    first, last = (
        _count_simulations(table, root, call - 1) + 1,
        _count_simulations(table, root, call),
    )
    for node in range(first, last):
        add_virtual_visits(
            links, stats, priors, node, first - 1, np.int64(-1), is_gumbel, constants
        )
    for leaf in range(table.leaf_count):
        node, row = first + leaf, root * table.leaf_count + leaf
        target_row = index * table.node_count + node if node <= last else -1
        as_typed_pointer(table.target_row, np.int64)[row] = target_row
        if node > last:
            continue
        for state in range(STATES, len(buffers)):
            size = buffers[state, ROW_BYTES]
            move_bytes(
                buffers[state, STORE] + target_row * size, buffers[state, column] + row * size, size
            )
        if call and links[node, REVISITED_NODE]:
            node = np.int64(links[node, REVISITED_NODE])  # type: ignore[assignment]
        else:
            reward, discount, row = np.float32(0), np.float32(1), row if call else root
            if call:
                reward = as_typed_pointer(buffers[REWARD, column], np.float32)[row]
                discount = as_typed_pointer(buffers[DISCOUNT, column], np.float32)[row]
            value = as_typed_pointer(buffers[VALUE, column], np.float32)[row]
            chance = buffers[CHANCE, column]
            is_chance = chance != 0 and as_typed_pointer(chance, np.uint8)[row] != 0
            for action in range(action_count):
                priors[node, action] = logits[row * action_count + action]
            for action in range(action_count if buffers[LEGAL, column] else 0):
                if not legal[row * action_count + action]:
                    priors[node, action] = -np.inf
            error_code = expand_node(links, stats, priors, node, value, reward, discount, is_chance)
            if error_code:
                return error_code
        back_up(links, stats, priors, node, is_gumbel, constants)
    if not call:
        weights, legal_count = as_typed_pointer(table.noise_weights, np.float32), 0
        uniform = as_typed_pointer(table.uniform_noise + 4 * root * action_count, np.float32)
        for action in range(action_count):
            noise = -weights[root] * math.log(-math.log(uniform[action])) if weights[root] else 0.0
            root_scores[action] = noise + priors[0, action] if is_gumbel else noise
            legal_count += priors[0, action] > -np.inf
        considered_count = min(legal_count, table.max_considered)
        as_typed_pointer(table.considered_count, np.int32)[root] = considered_count
        weight = weights[table.root_count + root]
        if weight:
            gamma = as_typed_pointer(table.gamma_noise + 4 * root * action_count, np.float32)
            add_dirichlet_noise(links, stats, priors[0], gamma, weight)
    return 0


@jit_inline
def _select_leaves(
    table: Any, buffers: Array, constants: Array, call: int, root: int, index: int
) -> int:
    """Fill a tree's rows of the call after `call`. Return an error code, FINISHED or 0."""
    links, stats, priors, root_scores = _get_tree(table, root, index)
    last, next_last = (
        _count_simulations(table, root, call),
        _count_simulations(table, root, call + 1),
    )
    is_gumbel = table.is_gumbel != 0
    schedule = as_typed_pointer(table.visit_schedule, np.int32)
    offset = as_typed_pointer(table.considered_count, np.int32)[root] * (table.node_count - 1) - 1
    for leaf in range(table.leaf_count):
        node, row = last + 1 + leaf, root * table.leaf_count + leaf
        if node <= next_last:
            target_visits = schedule[offset + node] if is_gumbel else -1
            error_code = select_leaf(
                links, stats, priors, root_scores, node, last, target_visits, constants
            )
            if error_code:
                return error_code
        if node < next_last:
            add_virtual_visits(links, stats, priors, node, last, np.int64(1), is_gumbel, constants)
        node = min(node, next_last)  # padding repeats the last edge
        source_row = index * table.node_count + links[node, PARENT]
        as_typed_pointer(table.source_row, np.int64)[row] = source_row
        as_typed_pointer(table.step_action, np.int64)[row] = links[node, ACTION]
        for state in range(STATES, len(buffers)):
            size = buffers[state, ROW_BYTES]
            source = buffers[state, STORE] + source_row * size
            move_bytes(buffers[state, STEP_INPUT] + row * size, source, size)
    if last < next_last:
        return 0
    policy = as_typed_pointer(table.policy + 4 * root * table.action_count, np.float32)
    visits = as_typed_pointer(table.visits + 8 * root * table.action_count, np.int64)
    action, policy_value = write_root_results(
        links, stats, priors[0], root_scores, is_gumbel, constants, policy, visits
    )
    as_typed_pointer(table.action, np.int64)[root] = action
    as_typed_pointer(table.value, np.float32)[root] = stats[0, MEAN_VALUE]
    as_typed_pointer(table.policy_value, np.float32)[root] = policy_value
    return FINISHED


@jit_kernel
def _advance_trees(
    tables: Array,
    buffers: Array,
    instructions: Array,
    first_call: int,
    last_call: int,
    start: int,
    stop: int,
    keep_tree: bool,
) -> int:
    """Advance the trees `start` to `stop` through a range of calls, and return their status.

    With `instructions`, which are the model's, one block of trees at a time is searched to the end.
    Unless `keep_tree` is set, all blocks use the memory of the first, which stays in cache.
    """
    table, status = tables[0], FINISHED
    constants = as_typed_pointer(table.constants, np.float64)
    leaf_count, error_codes = table.leaf_count, as_typed_pointer(table.error_code, np.int32)
    block_size = max(BLOCK_ROWS // leaf_count, 1) if len(instructions) else stop - start
    for begin in range(start, stop, block_size):
        end, shift = min(begin + block_size, stop), 0 if keep_tree else begin - start
        first_row, stop_row = (begin - start) * leaf_count, (end - start) * leaf_count
        for call in range(first_call, last_call + 1):
            if call > first_call and run_instructions(instructions, first_row, stop_row):
                return NOT_FINITE  # a bounds check failed; no root gets an error code
            # This pass reads all of the model's outputs, which may alias its inputs.
            for root in range(begin, end):
                code = _expand_leaves(table, buffers, constants, call, root, root - shift)
                if code:
                    error_codes[root] = code
                    return code
            status = FINISHED
            for root in range(begin, end):
                code = _select_leaves(table, buffers, constants, call, root, root - shift)
                if code > 0:
                    error_codes[root] = code
                    return code
                status = max(status, code)
            if status == FINISHED:
                break
    return status
