"""The Triton back end of tree search: one launch per model call expands, backs up and descends.

One program handles one tree. It scores a node's unvisited actions as a vector over the actions,
and its children as a vector over all nodes, masked by parent. The rules are those of
`numba_rules.py`, and the tests compare the two. The threads of a program exchange data through
memory, hence the barriers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lzapp.kernels.search import tree as layout
from lzapp.kernels.search.rules import Gumbel, SelectionRule
from lzapp.kernels.search.triton_states import StateMover

FIELD_COUNT = tl.constexpr(layout.FIELD_COUNT)
PARENT, ACTION = tl.constexpr(layout.PARENT), tl.constexpr(layout.ACTION)
VISITS, FLAGS = tl.constexpr(layout.VISITS), tl.constexpr(layout.FLAGS)
REVISITED_NODE = tl.constexpr(layout.REVISITED_NODE)
SOLVED, CHANCE = tl.constexpr(layout.SOLVED), tl.constexpr(layout.CHANCE)
PRIOR, REWARD = tl.constexpr(layout.PRIOR), tl.constexpr(layout.REWARD)
DISCOUNT, RAW_VALUE = tl.constexpr(layout.DISCOUNT), tl.constexpr(layout.RAW_VALUE)
MEAN_VALUE, MASKED_PRIOR = tl.constexpr(layout.MEAN_VALUE), tl.constexpr(layout.MASKED_PRIOR)
MIN_PRIOR, PROOF_BONUS = tl.constexpr(layout.MIN_PRIOR), tl.constexpr(layout.PROOF_BONUS)
NOT_FINITE, NO_LEGAL_ACTION = tl.constexpr(layout.NOT_FINITE), tl.constexpr(layout.NO_LEGAL_ACTION)
INF = tl.constexpr(float("inf"))


class TritonBackend:
    """Launches the kernels that advance `tree` under `rule`.

    `states` has, for each part of the model's state, its store [B * N, ...] and the model's input.
    """

    def __init__(
        self, tree: layout.TreeArrays, rule: SelectionRule, states: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        self.tree = tree
        self.state_mover = StateMover(tree, states)
        self.states: Sequence[Tensor] = ()
        self.outputs: Sequence[Tensor | None] = ()
        self.chance: Tensor | None = None  # None until a step of this search has returned one
        root_count, node_count, action_count = tree.priors.shape
        schedule_shape = tree.call_schedule.shape
        limits = (min(limit, 3e38) for limit in (rule.max_range, rule.proven_win))
        parameters = map(float, (*rule.get_constants(), rule.min_range, *limits))
        self.scalars = (root_count, node_count, action_count, *schedule_shape, *parameters)
        self.constants = {
            "GUMBEL": isinstance(rule, Gumbel),
            "LEAVES": rule.parallel_leaves,
            "PROVE": rule.proven_win < float("inf"),
            "NODES": triton.next_power_of_2(node_count),
            "ACTIONS": triton.next_power_of_2(action_count),
        }
        warp_count = min(max(self.constants["NODES"], self.constants["ACTIONS"]) // 256, 8) or 1
        # A multiply fused into one step of a sum rounds differently in each thread, and threads
        # could then disagree on where to descend.
        self.launch_options = {"num_warps": warp_count, "enable_fp_fusion": False}

    def bind_outputs(self, outputs: Sequence[Tensor | None], states: Sequence[Tensor]) -> None:
        """Set the model outputs that the next `advance_trees` reads.

        Args:
            outputs: Logits, value, reward, discount, legal and chance. The root has no reward
                or discount, and the two masks are optional.
            states: The parts of the new node's state.
        """
        # A model may return the search's buffers, which the kernels are about to overwrite.
        buffers = self.tree.step_action, *self.state_mover.inputs
        addresses = {buffer.untyped_storage().data_ptr() for buffer in buffers}
        self.states = [
            state.clone() if state.untyped_storage().data_ptr() in addresses else state
            for state in states
        ]
        *self.outputs, chance = outputs
        if chance is None and self.chance is not None and outputs[2] is not None:  # not the root
            chance = torch.zeros_like(self.chance)
        self.chance = chance

    def get_launch_arguments(self, call: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional arguments and compile-time constants of the launch for `call`."""
        logits, value, reward, discount, legal = self.outputs
        # The kernel never reads an absent output, so any array can be passed for it.
        edge = (value, value) if reward is None else (reward, discount)
        masks = (self.tree.error_code if mask is None else mask for mask in (legal, self.chance))
        flags = {
            "MASKED": legal is not None,
            "HAS_CHANCE": self.chance is not None,
            "FIRST": call == 0,
            "LAST": call == self.tree.call_schedule.shape[1] - 1,
        }
        arguments = *self.tree, logits, value, *edge, *masks, call, *self.scalars
        return arguments, self.constants | flags

    def advance_trees(self, call: int) -> int:
        """Expand the leaves of `call` from the bound outputs, back up, and select the next leaves.

        Returns:
            0, for no error. Reading `tree.error_code` would synchronise with the device, so the
            caller does that once, after the search.
        """
        arguments, constants = self.get_launch_arguments(call)
        if not self.tree.links.is_meta:
            with torch.cuda.device_of(self.tree.links):  # Triton launches on the current device
                advance_trees[(len(self.tree.links),)](
                    *arguments, **constants, **self.launch_options
                )
                self.state_mover.move_states(self.states)
        return 0


@triton.jit
def _select_element(vector: tl.tensor, index: tl.tensor, selected: tl.tensor) -> Any:
    """Return `vector[selected]`, where `index` is the vector of its indices."""
    return tl.sum(tl.where(index == selected, vector, 0), 0)


@triton.jit
def _load_children(
    links: tl.tensor, stats: tl.tensor, node: tl.tensor, new_node: tl.tensor, node_ids: tl.tensor
) -> Any:
    """Return vectors over all nodes: is a child of `node`, visits, Q, prior, and is solved."""
    offset = node_ids * FIELD_COUNT
    is_allocated = node_ids <= new_node
    visits = tl.load(links + offset + VISITS, is_allocated, 0)
    is_child = (tl.load(links + offset + PARENT, is_allocated, -1) == node) & (visits > 0)
    q = tl.load(stats + offset + DISCOUNT, is_child, 0.0) * tl.load(
        stats + offset + MEAN_VALUE, is_child, 0.0
    )
    q += tl.load(stats + offset + REWARD, is_child, 0.0)
    prior = tl.load(stats + offset + PRIOR, is_child, 0.0)
    solved = (tl.load(links + offset + FLAGS, is_child, 0) & SOLVED) != 0
    return is_child, tl.where(is_child, visits, 0).to(tl.float32), q, prior, solved


@triton.jit
def _get_proof_bonus(solved: tl.tensor, q: tl.tensor, proven_win: tl.tensor) -> Any:
    """Return PROOF_BONUS for a proven win, its negative for a proven loss, and otherwise 0."""
    return tl.where(
        solved & (tl.abs(q) >= proven_win), tl.where(q > 0, PROOF_BONUS, -PROOF_BONUS), 0.0
    )


@triton.jit
def _compute_improved_policy(
    is_child: tl.tensor, visits: tl.tensor, q: tl.tensor, prior: tl.tensor, prior_row: tl.tensor,
    raw_value: tl.tensor, count: tl.tensor, action_count: tl.tensor, c_visit: tl.tensor,
    c_scale: tl.tensor, min_range: tl.tensor, max_range: tl.tensor,
) -> Any:  # fmt: skip
    """Return Gumbel's improved policy over children and over unvisited actions, and sigma(Q)."""
    normalized_prior = prior / tl.maximum(tl.sum(prior, 0), MIN_PRIOR)
    mixed_value = (raw_value + (count - 1) * tl.sum(normalized_prior * q, 0)) / count
    low = tl.min(tl.where(is_child, q, INF), 0)
    high = tl.max(tl.where(is_child, q, -INF), 0)
    has_unvisited = tl.sum(is_child.to(tl.int32), 0) < action_count
    low = tl.where(has_unvisited, tl.minimum(low, mixed_value), low)
    high = tl.where(has_unvisited, tl.maximum(high, mixed_value), high)
    q_range = tl.maximum(tl.minimum(high - low, max_range), min_range)
    sigma_scale = (c_visit + tl.max(visits, 0)) * c_scale / q_range
    sigma = sigma_scale * (q - high)
    child_score = tl.where(is_child, tl.log(tl.maximum(prior, MIN_PRIOR)) + sigma, -INF)
    unvisited_score = tl.where(
        prior_row > 0,
        tl.log(tl.maximum(prior_row, MIN_PRIOR)) + sigma_scale * (mixed_value - high),
        -INF,
    )
    max_score = tl.maximum(tl.max(child_score, 0), tl.max(unvisited_score, 0))
    max_score = tl.maximum(max_score, -3e38)  # all of a node's actions may be pending
    child_score = tl.exp(child_score - max_score)
    unvisited_score = tl.exp(unvisited_score - max_score)
    normalizer = tl.maximum(tl.sum(child_score, 0) + tl.sum(unvisited_score, 0), MIN_PRIOR)
    return child_score / normalizer, unvisited_score / normalizer, sigma


@triton.jit
def _expand_node(
    links: tl.tensor, stats: tl.tensor, priors: tl.tensor, new_node: tl.tensor, logits: tl.tensor,
    value: tl.tensor, reward: tl.tensor, discount: tl.tensor, flags: tl.tensor,
    action_ids: tl.tensor, action_count: tl.tensor,
) -> Any:  # fmt: skip
    """Write `new_node`, and return its error code. An invalid node becomes a terminal of 0."""
    is_terminal = discount == 0
    is_legal = logits > -INF
    value = tl.where(is_terminal, 0.0, value)
    is_finite = (tl.abs(reward) < INF) & (tl.abs(discount) < INF) & (tl.abs(value) < INF)
    is_finite = is_finite & (is_terminal | (tl.sum(tl.where(logits < INF, 0, 1), 0) == 0))
    has_no_action = (tl.sum(is_legal.to(tl.int32), 0) == 0) & (discount != 0)
    error_code = tl.where(is_finite, tl.where(has_no_action, NO_LEGAL_ACTION, 0), NOT_FINITE)
    is_valid = error_code == 0

    is_legal = tl.where(is_valid & (discount != 0), logits, -INF) > -INF
    logits = tl.where(is_legal, logits, -3e38)
    weight = tl.where(is_legal, tl.exp(tl.maximum(logits - tl.max(logits, 0), -85.0)), 0.0)
    weight = tl.where(
        is_legal, tl.maximum(weight / tl.maximum(tl.sum(weight, 0), 1.0), MIN_PRIOR), MASKED_PRIOR
    )
    tl.store(priors + new_node * action_count + action_ids, weight, action_ids < action_count)
    offset = new_node * FIELD_COUNT
    tl.store(stats + offset + REWARD, tl.where(is_valid, reward, 0.0))
    tl.store(stats + offset + DISCOUNT, tl.where(is_valid, discount, 0.0))
    tl.store(stats + offset + RAW_VALUE, tl.where(is_valid, value, 0.0))
    tl.store(stats + offset + MEAN_VALUE, tl.where(is_valid, value, 0.0))
    tl.store(links + offset + VISITS, 0)
    tl.store(links + offset + FLAGS, tl.where(is_valid & (discount != 0), flags, SOLVED))
    return error_code


@triton.jit
def _back_up(
    links: tl.tensor, stats: tl.tensor, priors: tl.tensor, node: tl.tensor, new_node: tl.tensor,
    node_ids: tl.tensor, action_ids: tl.tensor, action_count: tl.tensor, proven_win: tl.tensor,
    PROVE: tl.constexpr, HAS_CHANCE: tl.constexpr,
) -> None:  # fmt: skip
    """Update the visits, mean values and proofs on the path from `node` to the root."""
    offset = node * FIELD_COUNT
    value = tl.load(stats + offset + MEAN_VALUE)
    count = tl.load(links + offset + VISITS) + 1
    solved = (tl.load(links + offset + FLAGS) & SOLVED) != 0
    tl.debug_barrier()
    tl.store(links + offset + VISITS, count)
    while node > 0:
        value = tl.load(stats + offset + REWARD) + tl.load(stats + offset + DISCOUNT) * value
        node = tl.load(links + offset + PARENT)
        offset = node * FIELD_COUNT
        mean = tl.load(stats + offset + MEAN_VALUE)
        count = tl.load(links + offset + VISITS) + 1
        if PROVE or HAS_CHANCE:
            tl.debug_barrier()
            is_child, _, q, prior, child_solved = _load_children(
                links, stats, node, new_node, node_ids
            )
            prior_row = tl.load(
                priors + node * action_count + action_ids, action_ids < action_count, MASKED_PRIOR
            )
            flags = tl.load(links + offset + FLAGS)
            is_decision = (flags & CHANCE) == 0
        if PROVE:
            best = tl.max(tl.where(child_solved, q, -INF), 0)
            unsolved_count = tl.sum(is_child.to(tl.int32) - child_solved.to(tl.int32), 0)
            all_solved = (unsolved_count == 0) & (tl.max(prior_row, 0) < 0) & solved
            solved = (is_decision & (best >= proven_win)) | all_solved
            mean = tl.where(is_decision & solved, best, mean)
            solved = solved | ((flags & SOLVED) != 0)
            value = tl.where(solved, mean, value)
        new_mean = mean + (value - mean) / count
        if HAS_CHANCE:
            # In float64, so that a win by every outcome is exactly a win.
            weight = prior.to(tl.float64)
            expected = (tl.sum(weight * q, 0) / tl.sum(weight, 0)).to(tl.float32)
            value_change = tl.load(stats + node_ids * FIELD_COUNT + MEAN_VALUE, is_child, 0.0)
            value_change -= tl.load(stats + node_ids * FIELD_COUNT + RAW_VALUE, is_child, 0.0)
            value_change *= tl.load(stats + node_ids * FIELD_COUNT + DISCOUNT, is_child, 0.0)
            partial_mean = tl.load(stats + offset + RAW_VALUE) + tl.sum(prior * value_change, 0)
            expected = tl.where(tl.max(prior_row, 0) < 0, expected, partial_mean)
            new_mean = tl.where(is_decision, new_mean, expected)
            value = tl.where(is_decision, value, mean + (new_mean - mean) * count)
        tl.debug_barrier()
        if PROVE:
            tl.store(links + offset + FLAGS, flags | tl.where(solved, SOLVED, 0))
        tl.store(links + offset + VISITS, count)
        tl.store(stats + offset + MEAN_VALUE, new_mean)
    tl.debug_barrier()


@triton.jit
def _add_virtual_visits(
    links: tl.tensor, stats: tl.tensor, priors: tl.tensor, leaf: tl.tensor, last_node: tl.tensor,
    action_count: tl.tensor, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Make `leaf` pending if COUNT is 1, or undo that if it is -1."""
    offset = leaf * FIELD_COUNT
    node = tl.load(links + offset + PARENT)
    revisited = tl.load(links + offset + REVISITED_NODE)
    if revisited == 0:
        prior_pointer = priors + node * action_count + tl.load(links + offset + ACTION)
        if COUNT > 0:
            prior = tl.load(prior_pointer)
            tl.debug_barrier()
            tl.store(stats + offset + PRIOR, prior)
            tl.store(prior_pointer, MASKED_PRIOR)
        else:
            tl.store(prior_pointer, tl.load(stats + offset + PRIOR))
    node = tl.where((revisited > 0) & (revisited <= last_node), revisited, node)
    while node >= 0:
        count = tl.load(links + node * FIELD_COUNT + VISITS) + COUNT
        tl.debug_barrier()
        tl.store(links + node * FIELD_COUNT + VISITS, count)
        node = tl.load(links + node * FIELD_COUNT + PARENT)
    tl.debug_barrier()


@triton.jit
def _descend(
    links: tl.tensor, stats: tl.tensor, priors: tl.tensor, root_scores: tl.tensor,
    scheduled_visits: tl.tensor, policy: tl.tensor, root_visits: tl.tensor,
    policy_value: tl.tensor, last_node: tl.tensor, node_ids: tl.tensor, action_ids: tl.tensor,
    action_count: tl.tensor, first_constant: tl.tensor, second_constant: tl.tensor,
    min_range: tl.tensor, max_range: tl.tensor, proven_win: tl.tensor, GUMBEL: tl.constexpr,
    ACTIONS: tl.constexpr, HAS_CHANCE: tl.constexpr, LAST: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the selected edge, as its node, its action and its solved child or 0.

    With LAST, one pass at the root gives the action to play, and writes the root's results.
    """
    action_mask = action_ids < action_count
    node = last_node * 0
    solved_node = last_node * 0
    action = last_node * 0
    descending = last_node >= 0
    while descending:
        is_child, visits, q, prior, solved = _load_children(links, stats, node, last_node, node_ids)
        prior_row = tl.load(priors + node * action_count + action_ids, action_mask, MASKED_PRIOR)
        child_action = tl.load(links + node_ids * FIELD_COUNT + ACTION, is_child, 0)
        count = tl.load(links + node * FIELD_COUNT + VISITS).to(tl.float32)
        proof_bonus = _get_proof_bonus(solved, q, proven_win)
        if GUMBEL:
            raw_value = tl.load(stats + node * FIELD_COUNT + RAW_VALUE)
            child_policy, unvisited_policy, sigma = _compute_improved_policy(
                is_child, visits, q, prior, prior_row, raw_value, count, action_count,
                first_constant, second_constant, min_range, max_range,
            )  # fmt: skip
            score = child_policy - visits / count + proof_bonus
            unvisited_score = unvisited_policy
            unvisited_rank = prior_row
            if node == 0:
                if LAST:
                    tier = visits + proof_bonus
                    unvisited_score = tl.full([ACTIONS], -INF, tl.float32)
                else:
                    tier = -tl.abs(visits - scheduled_visits)
                    unvisited_score = tl.full([ACTIONS], INF, tl.float32) * tl.where(
                        scheduled_visits == 0, 1.0, -1.0
                    )
                best_tier = is_child & (tier == tl.max(tl.where(is_child, tier, -INF), 0))
                score = tl.where(
                    best_tier, tl.load(root_scores + child_action, is_child, 0.0) + sigma, -INF
                )
                unvisited_rank = tl.load(root_scores + action_ids, action_mask, 0.0)
        elif LAST:
            child_policy = visits / tl.maximum(count - 1, 1.0)
            unvisited_policy = tl.zeros([ACTIONS], tl.float32)
            score = (
                tl.log(tl.maximum(visits, 1.0))
                + tl.load(root_scores + child_action, is_child, 0.0)
                + proof_bonus
            )
            unvisited_rank = prior_row
            unvisited_score = tl.full([ACTIONS], -INF, tl.float32)
        else:
            mean = tl.load(stats + node * FIELD_COUNT + MEAN_VALUE)
            low = tl.minimum(tl.min(tl.where(is_child, q, INF), 0), mean)
            high = tl.maximum(tl.max(tl.where(is_child, q, -INF), 0), mean)
            log_term = tl.log((count + second_constant + 1) / second_constant)
            exploration_scale = tl.sqrt(count) * (first_constant + log_term)
            score = (q - low) / tl.maximum(high - low, min_range) + exploration_scale * prior / (
                1 + visits
            )
            score = score + proof_bonus
            unvisited_rank = prior_row
            unvisited_score = exploration_scale * prior_row
        if HAS_CHANCE:
            # A tie selects the unvisited outcome. A chance node is never a root, so its
            # `unvisited_rank` is `prior_row`.
            is_chance = (tl.load(links + node * FIELD_COUNT + FLAGS) & CHANCE) != 0
            outcome_count = tl.sum((prior_row > 0).to(tl.float32), 0) + tl.sum(
                is_child.to(tl.float32), 0
            )
            uniform = tl.div_rn(1.0, tl.maximum(outcome_count, 1.0))
            deficit = tl.div_rn(tl.maximum(prior, tl.div_rn(uniform, 1 + visits)), 1 + visits)
            score = tl.where(is_chance, tl.where(solved, tl.div_rn(-1.0, deficit), deficit), score)
            unvisited_score = tl.where(is_chance, tl.maximum(prior_row, uniform), unvisited_score)

        # A score that overflowed still ranks above the nodes that are not children.
        score = tl.where(is_child, tl.where(score > -3e38, score, -3e38), -INF)
        best = tl.argmax(score, 0)
        action = tl.minimum(
            tl.argmax(tl.where(prior_row > 0, unvisited_rank, -INF), 0), action_count - 1
        )
        best_unvisited_score = tl.max(
            tl.where((action_ids == action) & (prior_row > 0), unvisited_score, -INF), 0
        )
        selects_child = tl.max(score, 0) > best_unvisited_score
        action = tl.where(selects_child, _select_element(child_action, node_ids, best), action)
        solved_node = tl.where(selects_child, best, 0)
        if LAST:
            tl.store(policy + action_ids, unvisited_policy, action_mask)
            tl.store(root_visits + action_ids, 0, action_mask)
            tl.debug_barrier()
            tl.store(policy + child_action, child_policy, is_child)
            tl.store(root_visits + child_action, visits.to(tl.int64), is_child)
            tl.store(policy_value, tl.sum(child_policy * q, 0) / (tl.sum(child_policy, 0) + 1e-30))
            descending = last_node < 0
        else:
            descending = selects_child & (_select_element(solved.to(tl.int32), node_ids, best) == 0)
            node = tl.where(descending, best, node)
    return node, action, solved_node


@triton.jit
def _load_logits(
    logits: tl.tensor, legal: tl.tensor, row: tl.tensor, action_ids: tl.tensor,
    action_count: tl.tensor, MASKED: tl.constexpr,
) -> Any:  # fmt: skip
    """Return the logits of the model's `row`, with -inf for illegal actions."""
    is_legal = action_ids < action_count
    if MASKED:
        is_legal = tl.load(legal + row * action_count + action_ids, is_legal, 0) != 0
    return tl.load(logits + row * action_count + action_ids, is_legal, -INF)


@triton.jit(
    do_not_specialize=[
        "call", "root_count", "node_count", "action_count", "schedule_rows", "schedule_columns"
    ]
)  # fmt: skip
def advance_trees(
    links: tl.tensor, stats: tl.tensor, priors: tl.tensor, uniform_noise: tl.tensor,
    gamma_noise: tl.tensor, noise_weights: tl.tensor, root_scores: tl.tensor,
    visit_schedule: tl.tensor, call_schedule: tl.tensor, considered_count: tl.tensor,
    source_row: tl.tensor, target_row: tl.tensor, step_action: tl.tensor, best_action: tl.tensor,
    policy: tl.tensor, root_visits: tl.tensor, root_value: tl.tensor, policy_value: tl.tensor,
    error_code: tl.tensor, logits: tl.tensor, value: tl.tensor, reward: tl.tensor,
    discount: tl.tensor, legal: tl.tensor, chance: tl.tensor, call: tl.tensor,
    root_count: tl.tensor, node_count: tl.tensor, action_count: tl.tensor,
    schedule_rows: tl.tensor, schedule_columns: tl.tensor, first_constant: tl.tensor,
    second_constant: tl.tensor, min_range: tl.tensor, max_range: tl.tensor, proven_win: tl.tensor,
    GUMBEL: tl.constexpr, LEAVES: tl.constexpr, PROVE: tl.constexpr, NODES: tl.constexpr,
    ACTIONS: tl.constexpr, MASKED: tl.constexpr, HAS_CHANCE: tl.constexpr, FIRST: tl.constexpr,
    LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Run the tree operations between two calls of the model, for the root `program_id(0)`.

    The arguments are the fields of `TreeArrays`, the model's outputs of `call`, the sizes and the
    rule's parameters. `first_constant` and `second_constant` are `rule.get_constants()`.

    Compile-time constants:
        GUMBEL: The rule is Gumbel, not pUCT.
        LEAVES: Its `parallel_leaves`.
        PROVE: `proven_win` is finite, so proofs are backed up.
        NODES, ACTIONS: `node_count` and `action_count`, rounded up to powers of 2.
        MASKED, HAS_CHANCE: `legal` and `chance` are present.
        FIRST, LAST: `call` is 0, whose outputs are the root's, or the last call.
    """
    root = tl.program_id(0).to(tl.int64)
    links = links + root * node_count * FIELD_COUNT
    stats = stats + root * node_count * FIELD_COUNT
    priors = priors + root * node_count * action_count
    root_offset = root * action_count
    root_scores = root_scores + root_offset
    node_ids = tl.arange(0, NODES)
    action_ids = tl.arange(0, ACTIONS)

    # Expand the nodes from `first` to `last`, and back them up.
    if FIRST:
        first = call * 0
        last = first
        action_mask = action_ids < action_count
        root_logits = _load_logits(logits, legal, root, action_ids, action_count, MASKED)
        zero = tl.zeros([], tl.float32)
        root_error = _expand_node(
            links, stats, priors, first, root_logits, tl.load(value + root), zero, zero + 1, first,
            action_ids, action_count,
        )  # fmt: skip
        tl.debug_barrier()
        tl.store(error_code + root, root_error)
        tl.store(links + PARENT, -1)
        tl.store(links + ACTION, -1)
        tl.store(links + VISITS, 1)
        tl.store(stats + PRIOR, 1.0)
        considered = tl.minimum(tl.sum((root_logits > -INF).to(tl.int32), 0), schedule_rows - 1)
        tl.store(considered_count + root, considered)
        uniform = tl.load(uniform_noise + root_offset + action_ids, action_mask, 0.5)
        # The bound is exact for float32, and guards against an approximate logarithm.
        noise = -tl.load(noise_weights + root) * tl.log(tl.maximum(-tl.log(uniform), 5e-8))
        tl.store(root_scores + action_ids, noise + root_logits if GUMBEL else noise, action_mask)
        if not GUMBEL:
            prior_row = tl.load(priors + action_ids, action_mask, MASKED_PRIOR)
            gamma = tl.load(gamma_noise + root_offset + action_ids, prior_row > 0, 0.0)
            gamma_sum = tl.sum(gamma, 0)
            dirichlet = tl.div_rn(gamma, tl.where(gamma_sum > 0, gamma_sum, 1.0))
            mixed = prior_row + tl.load(noise_weights + root_count + root) * (dirichlet - prior_row)
            tl.debug_barrier()
            tl.store(priors + action_ids, tl.maximum(mixed, MIN_PRIOR), prior_row > 0)
        tl.debug_barrier()
    else:
        considered = tl.load(considered_count + root)
        first = tl.load(call_schedule + considered * schedule_columns + call - 1) + 1
        last = tl.load(call_schedule + considered * schedule_columns + call)
        if LEAVES > 1:
            for pending in range(first, last):
                _add_virtual_visits(links, stats, priors, pending, first - 1, action_count, -1)
        for new_node in range(first, last + 1):
            backup_node = tl.load(links + new_node * FIELD_COUNT + REVISITED_NODE)
            if backup_node == 0:
                row = root * LEAVES + new_node - first
                flags = tl.where(tl.load(chance + row) != 0, CHANCE, 0) if HAS_CHANCE else call * 0
                new_error = _expand_node(
                    links, stats, priors, new_node,
                    _load_logits(logits, legal, row, action_ids, action_count, MASKED),
                    tl.load(value + row), tl.load(reward + row), tl.load(discount + row), flags,
                    action_ids, action_count,
                )  # fmt: skip
                parent = tl.load(links + new_node * FIELD_COUNT + PARENT)
                edge_action = tl.load(links + new_node * FIELD_COUNT + ACTION)
                prior_pointer = priors + parent * action_count + edge_action
                edge_prior = tl.load(prior_pointer)
                previous_error = tl.load(error_code + root)
                tl.debug_barrier()
                tl.store(stats + new_node * FIELD_COUNT + PRIOR, edge_prior)
                tl.store(prior_pointer, MASKED_PRIOR)
                tl.store(
                    error_code + root, tl.where(previous_error != 0, previous_error, new_error)
                )
                backup_node = new_node
            tl.debug_barrier()
            _back_up(
                links, stats, priors, backup_node, new_node, node_ids, action_ids, action_count,
                proven_win, PROVE, HAS_CHANCE,
            )  # fmt: skip
    for index in range(LEAVES):
        stored_row = tl.where(first + index <= last, root * node_count + first + index, -1)
        tl.store(target_row + root * LEAVES + index, stored_row)

    # Select the nodes after `last`, up to `next_last`. After the last call, write the results.
    next_last = (
        last + 1 if LAST else tl.load(call_schedule + considered * schedule_columns + call + 1)
    )
    for leaf in range(last + 1, next_last + 1):
        scheduled_visits = last
        if GUMBEL and not LAST:
            scheduled_visits = tl.load(visit_schedule + considered * (node_count - 1) + leaf - 1)
        node, action, revisited = _descend(
            links, stats, priors, root_scores, scheduled_visits, policy + root_offset,
            root_visits + root_offset, policy_value + root, last, node_ids, action_ids,
            action_count, first_constant, second_constant, min_range, max_range, proven_win,
            GUMBEL, ACTIONS, HAS_CHANCE, LAST,
        )  # fmt: skip
        if LAST:
            tl.store(best_action + root, action.to(tl.int64))
            tl.store(root_value + root, tl.load(stats + MEAN_VALUE))
        else:
            if LEAVES > 1:  # noqa: SIM102, since `and` would evaluate its right side too
                if (revisited == 0) & (tl.load(priors + node * action_count + action) < 0):
                    records = links + node_ids * FIELD_COUNT
                    is_pending = (node_ids > last) & (node_ids < leaf)
                    is_pending &= tl.load(records + PARENT, is_pending, -1) == node
                    is_pending &= tl.load(records + REVISITED_NODE, is_pending, 1) == 0
                    revisited = tl.max(tl.where(is_pending, node_ids, 0), 0)
                    action = tl.load(links + revisited * FIELD_COUNT + ACTION, revisited > 0, 0)
            tl.store(links + leaf * FIELD_COUNT + PARENT, node)
            tl.store(links + leaf * FIELD_COUNT + ACTION, action)
            tl.store(links + leaf * FIELD_COUNT + REVISITED_NODE, revisited)
            tl.store(links + leaf * FIELD_COUNT + VISITS, 0)
            tl.debug_barrier()
            if LEAVES > 1:  # noqa: SIM102
                if leaf < next_last:
                    _add_virtual_visits(links, stats, priors, leaf, last, action_count, 1)
    if not LAST:
        for index in range(LEAVES):  # padding repeats the last edge
            record = links + tl.minimum(last + 1 + index, next_last) * FIELD_COUNT
            tl.store(
                source_row + root * LEAVES + index, root * node_count + tl.load(record + PARENT)
            )
            tl.store(step_action + root * LEAVES + index, tl.load(record + ACTION).to(tl.int64))
