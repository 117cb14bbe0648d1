"""The search rules for one tree, as Numba helpers. `triton_backend.py` has the same rules.

A node's choice depends only on its own subtree, so backup makes it and descent just follows it.
`links` and `stats` are [N, FIELD_COUNT], `priors` is [N, A], and `row` is one node's priors.
"""

import functools
import math

import numpy as np

from lzapp.kernels.jit import fast_exp, jit_helper, jit_inline
from lzapp.kernels.search.rules import Puct, SelectionRule
from lzapp.kernels.search.tree import (
    ACTION,
    BEST_UNVISITED_ACTION,
    CHANCE,
    DISCOUNT,
    FIRST_CHILD,
    FLAGS,
    MASKED_PRIOR,
    MEAN_VALUE,
    MIN_PRIOR,
    NO_LEGAL_ACTION,
    NOT_FINITE,
    PARENT,
    PRIOR,
    PROOF_BONUS,
    RAW_VALUE,
    REVISITED_NODE,
    REWARD,
    SELECTED_CHILD,
    SIBLING,
    SOLVED,
    UNVISITED_MASS,
    UNVISITED_PRIOR,
    VISITS,
    Q,
)

# A node index that is passed on is cast to int64, or its callees would be compiled twice.
Array = np.ndarray  # or a pointer from `as_typed_pointer`
# Values of the BEST_UNVISITED_ACTION field besides an action. Most leaves are never entered, so a
# node's softmax waits until a descent needs it.
FULLY_EXPANDED, UNSCANNED, RAW_LOGITS = -1, -2, -3
PUCT_FACTOR_OFFSET = 5  # in the constants, of pUCT's exploration factor by visit count


@functools.lru_cache(16)
def create_constants(rule: SelectionRule) -> Array:
    """Return the parameters of `rule`, as the argument `constants` of the helpers."""
    constants = [*rule.get_constants(), rule.min_range, rule.proven_win, rule.max_range]
    if isinstance(rule, Puct):
        visits = np.arange(rule.simulations + 2)
        growth = np.log((visits + rule.c_base + 1) / rule.c_base)
        constants += list(np.sqrt(visits) * (rule.c_init + growth))
    return np.array(constants, float)


@jit_inline
def _find_max(row: Array) -> np.float32:
    # As ordered integers, since a float maximum does not vectorise while NaN has a meaning.
    max_value = np.int32(-(2**31))
    for index in range(len(row)):
        bits = np.float32(row[index]).view(np.int32)
        max_value = max(max_value, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return np.int32(max_value ^ ((max_value >> 31) & 0x7FFFFFFF)).view(np.float32)


@jit_helper
def _update_unvisited_cache(links: Array, stats: Array, row: Array, node: int) -> None:
    """Cache the node's best unvisited action, its prior and the prior of all unvisited actions."""
    if links[node, BEST_UNVISITED_ACTION] == RAW_LOGITS:
        max_value, total = _find_max(row), np.float32(0)
        for action in range(len(row)):
            weight = fast_exp(row[action] - max_value)
            total += weight
            row[action] = weight if row[action] > -np.inf else np.float32(MASKED_PRIOR)
        for action in range(len(row)):
            row[action] = row[action] / total if row[action] > 0 else np.float32(MASKED_PRIOR)
    max_value, mass = _find_max(row), np.float32(0)
    for action in range(len(row)):
        mass += max(row[action], np.float32(0))
    best = 0
    while row[best] != max_value:
        best += 1
    links[node, BEST_UNVISITED_ACTION] = best if max_value > 0 else FULLY_EXPANDED
    stats[node, UNVISITED_PRIOR], stats[node, UNVISITED_MASS] = max_value, mass


@jit_inline
def _is_solved(links: Array, node: int) -> bool:
    return links[node, FLAGS] & SOLVED != 0


@jit_inline
def _get_proof_bonus(links: Array, stats: Array, child: int, win_value: float) -> float:
    if not _is_solved(links, child) or abs(stats[child, Q]) < win_value:
        return 0.0
    return math.copysign(PROOF_BONUS, stats[child, Q])


@jit_inline
def _select_puct(links: Array, stats: Array, node: int, constants: Array) -> int:
    """The child to enter, or 0 for the best unvisited action."""
    min_range, win_value = constants[2], constants[3]
    low = high = stats[node, MEAN_VALUE]
    child = links[node, FIRST_CHILD]
    while child:
        low, high = min(low, stats[child, Q]), max(high, stats[child, Q])
        child = links[child, SIBLING]
    exploration_factor = constants[PUCT_FACTOR_OFFSET + links[node, VISITS]]
    q_scale = 1 / max(high - low, min_range)
    best = 0
    max_value = (
        exploration_factor * stats[node, UNVISITED_PRIOR]
        if links[node, BEST_UNVISITED_ACTION] >= 0
        else -np.inf
    )
    child = links[node, FIRST_CHILD]
    while child:
        score = (stats[child, Q] - low) * q_scale + _get_proof_bonus(links, stats, child, win_value)
        score += exploration_factor * stats[child, PRIOR] / (1 + links[child, VISITS])
        if score >= max_value and (best or score > max_value):  # of equal children, the oldest
            best, max_value = child, score
        child = links[child, SIBLING]
    return best


@jit_inline
def _complete_q(
    links: Array, stats: Array, node: int, action_count: int, constants: Array
) -> tuple[float, float, float]:
    """Return (scale, max Q, mixed value). A logit moves by scale·(Q - max Q).

    An unvisited action has the mixed value as its Q.
    """
    c_visit, c_scale, min_range = constants[0], constants[1], constants[2]
    low, high, weighted_sum, mass, max_visits, child_count = np.inf, -np.inf, 0.0, 0.0, 0, 0
    child = links[node, FIRST_CHILD]
    while child:
        q = stats[child, Q]
        low, high = min(low, q), max(high, q)
        weighted_sum += np.float64(stats[child, PRIOR]) * q
        mass += stats[child, PRIOR]
        max_visits, child_count = max(max_visits, links[child, VISITS]), child_count + 1
        child = links[child, SIBLING]
    visits = links[node, VISITS]
    mixed_value = (
        stats[node, RAW_VALUE] + (visits - 1) * weighted_sum / max(mass, MIN_PRIOR * MIN_PRIOR)
    ) / visits
    if child_count < action_count:
        low, high = min(low, mixed_value), max(high, mixed_value)
    q_range = max(min(high - low, constants[4]), min_range)
    return (c_visit + max_visits) * c_scale / q_range, high, mixed_value


@jit_inline
def _get_improved_weight(q_scale: float, high: float, q: float) -> float:
    return np.float64(fast_exp(np.float32(q_scale * min(q - high, 0.0))))


@jit_inline
def _select_gumbel(
    links: Array, stats: Array, node: int, action_count: int, constants: Array
) -> int:
    """The child whose visits lag the improved policy most, or 0 for the best unvisited action."""
    q_scale, high, mixed_value = _complete_q(links, stats, node, action_count, constants)
    unvisited_weight = (
        _get_improved_weight(q_scale, high, mixed_value)
        if links[node, BEST_UNVISITED_ACTION] >= 0
        else 0.0
    )
    total = unvisited_weight * stats[node, UNVISITED_MASS]
    child = links[node, FIRST_CHILD]
    while child:
        total += stats[child, PRIOR] * _get_improved_weight(q_scale, high, stats[child, Q])
        child = links[child, SIBLING]
    best = 0
    max_value = (
        unvisited_weight * stats[node, UNVISITED_PRIOR] / total
        if links[node, BEST_UNVISITED_ACTION] >= 0
        else -np.inf
    )
    child = links[node, FIRST_CHILD]
    while child:
        score = stats[child, PRIOR] * _get_improved_weight(q_scale, high, stats[child, Q]) / total
        score += _get_proof_bonus(links, stats, child, constants[3])
        score -= links[child, VISITS] / links[node, VISITS]
        if score >= max_value and (best or score > max_value):
            best, max_value = child, score
        child = links[child, SIBLING]
    return best


@jit_helper
def _select_best_candidate(
    links: Array, stats: Array, root_scores: Array, target_visits: int, constants: Array
) -> int:
    """The best child of the root among those with `target_visits`; with -1, the one to play."""
    q_scale, high, _ = _complete_q(links, stats, np.int64(0), len(root_scores), constants)
    best, max_value, best_tier = 0, -np.inf, -np.inf
    child = links[0, FIRST_CHILD]
    while child:
        visits = links[child, VISITS]
        tier = -abs(visits - target_visits) + 0.0
        if target_visits < 0:
            tier = visits + _get_proof_bonus(links, stats, child, constants[3])
        score = root_scores[links[child, ACTION]] + q_scale * (stats[child, Q] - high)
        if tier > best_tier or (tier == best_tier and score >= max_value):
            best, max_value, best_tier = child, score, tier
        child = links[child, SIBLING]
    return best


@jit_helper
def _select_unvisited_candidate(row: Array, root_scores: Array) -> int:
    best, max_value = 0, -np.inf
    for action in range(len(row)):
        if row[action] > 0 and root_scores[action] > max_value:
            best, max_value = action, root_scores[action]
    return best


@jit_helper
def _update_proof(links: Array, stats: Array, node: int, win_value: float) -> None:
    """Solve a node that has a winning child, or only solved ones."""
    best, is_complete = -np.inf, links[node, BEST_UNVISITED_ACTION] == FULLY_EXPANDED
    child = links[node, FIRST_CHILD]
    while child:
        if _is_solved(links, child):
            best = max(best, stats[child, Q])
        else:
            is_complete = False
        child = links[child, SIBLING]
    if is_complete or best >= win_value:
        links[node, FLAGS], stats[node, MEAN_VALUE] = SOLVED, best


@jit_helper
def _select_outcome(links: Array, stats: Array, row: Array, node: int) -> int:
    """Return the child of a chance node to enter, or 0 for the likeliest unvisited outcome.

    Visits follow the probabilities, floored at 1 / (n (1 + visits)) for n outcomes. So all outcomes
    are expanded within 2 n visits, and the rarest keeps about the square root of the node's visits.
    Solved outcomes rank last, since a visit cannot change their values.
    """
    outcome_count = np.float32(0)
    for outcome in range(len(row)):
        outcome_count += np.float32(row[outcome] > 0)
    child = links[node, FIRST_CHILD]
    while child:
        outcome_count += np.float32(1)
        child = links[child, SIBLING]
    uniform = np.float32(1) / outcome_count
    best, best_score = 0, np.float32(-np.inf)
    if links[node, BEST_UNVISITED_ACTION] >= 0:
        best_score = max(stats[node, UNVISITED_PRIOR], uniform)
    child = links[node, FIRST_CHILD]
    while child:
        count = np.float32(1 + links[child, VISITS])
        score = max(stats[child, PRIOR], uniform / count) / count
        if _is_solved(links, child):
            score = np.float32(-1) / score
        if score > best_score or (best and score == best_score):
            best, best_score = child, score
        child = links[child, SIBLING]
    return best


@jit_helper
def _update_expected_value(links: Array, stats: Array, node: int, prove: bool) -> np.float32:
    """Set a chance node's value, and return the backup value that would move its mean as far.

    The Q of an unvisited outcome is unknown and may be extreme. Until none is left, the value is
    therefore the node's raw value plus the expected change in the children's Q since expansion.
    """
    weighted_q, weighted_change, mass, all_solved = 0.0, 0.0, 0.0, True
    child = links[node, FIRST_CHILD]
    while child:
        prior = np.float64(stats[child, PRIOR])  # so that a win by every outcome is exactly a win
        change = stats[child, MEAN_VALUE] - stats[child, RAW_VALUE]
        weighted_change += prior * stats[child, DISCOUNT] * change
        weighted_q += prior * stats[child, Q]
        mass += prior
        all_solved &= _is_solved(links, child)
        child = links[child, SIBLING]
    previous = stats[node, MEAN_VALUE]
    if links[node, BEST_UNVISITED_ACTION] == FULLY_EXPANDED:
        stats[node, MEAN_VALUE] = weighted_q / mass
        if prove and all_solved:
            links[node, FLAGS] |= SOLVED
    else:
        stats[node, MEAN_VALUE] = stats[node, RAW_VALUE] + weighted_change
    return previous + (stats[node, MEAN_VALUE] - previous) * np.float32(links[node, VISITS])


@jit_helper
def _update_selection(
    links: Array, stats: Array, priors: Array, node: int, is_gumbel: bool, constants: Array
) -> None:
    """Cache the child that the next descent enters. A Gumbel root follows its schedule instead."""
    if links[node, FLAGS] & CHANCE:
        links[node, SELECTED_CHILD] = _select_outcome(links, stats, priors[node], node)
    elif not is_gumbel:
        links[node, SELECTED_CHILD] = _select_puct(links, stats, node, constants)
    elif node:
        links[node, SELECTED_CHILD] = _select_gumbel(links, stats, node, priors.shape[1], constants)


@jit_inline
def expand_node(
    links: Array,
    stats: Array,
    priors: Array,
    node: int,
    value: np.float32,
    reward: np.float32,
    discount: np.float32,
    is_chance: bool,
) -> int:
    """Add `node`, whose row of `priors` holds its masked logits. Return an error code, or 0."""
    legal_count, invalid_count = 0, 0
    for action in range(priors.shape[1]):
        legal_count += priors[node, action] > -np.inf
        invalid_count += not priors[node, action] < np.inf
    is_terminal = discount == 0
    value = np.float32(0) if is_terminal else value
    stats[node, REWARD], stats[node, DISCOUNT] = reward, discount
    stats[node, RAW_VALUE] = stats[node, MEAN_VALUE] = value
    links[node, FLAGS] = SOLVED if is_terminal else CHANCE if is_chance else 0
    links[node, BEST_UNVISITED_ACTION] = RAW_LOGITS
    links[node, VISITS] = links[node, FIRST_CHILD] = links[node, SELECTED_CHILD] = 0
    if node:
        parent = links[node, PARENT]
        links[node, SIBLING], links[parent, FIRST_CHILD] = links[parent, FIRST_CHILD], node
        _mask_action(links, stats, priors, node)
    else:
        links[0, PARENT], links[0, ACTION], stats[0, PRIOR] = -1, -1, 1
    is_finite = math.isfinite(reward) and math.isfinite(discount) and math.isfinite(value)
    if not is_finite or (invalid_count and not is_terminal):
        return NOT_FINITE
    return 0 if legal_count or is_terminal else NO_LEGAL_ACTION


@jit_inline
def _mask_action(links: Array, stats: Array, priors: Array, node: int) -> None:
    """Move the prior of the edge into `node` from its parent's row to the node."""
    parent, action = links[node, PARENT], links[node, ACTION]
    stats[node, PRIOR], priors[parent, action] = priors[parent, action], MASKED_PRIOR
    links[parent, BEST_UNVISITED_ACTION] = UNSCANNED


@jit_helper
def add_dirichlet_noise(
    links: Array, stats: Array, row: Array, gamma: Array, weight: float
) -> None:
    """Mix the root's prior with the gamma samples of its legal actions, normalised to sum to 1."""
    _update_unvisited_cache(links, stats, row, np.int64(0))
    total = 0.0
    for action in range(len(row)):
        total += gamma[action] * (row[action] > 0)
    for action in range(len(row)):
        if row[action] > 0:
            row[action] = max(
                row[action] + weight * (gamma[action] / total - row[action]), MIN_PRIOR
            )
    links[0, BEST_UNVISITED_ACTION] = UNSCANNED


@jit_inline
def select_leaf(
    links: Array,
    stats: Array,
    priors: Array,
    root_scores: Array,
    leaf: int,
    last_node: int,
    target_visits: int,
    constants: Array,
) -> int:
    """Descend, and write the selected edge to `leaf`. Return an error code, or 0.

    The nodes between `last_node` and `leaf` are pending. `target_visits` is the entry of Gumbel's
    schedule, or -1 under pUCT.
    """
    node, child = np.int64(0), np.int64(links[0, SELECTED_CHILD])
    if target_visits > 0:
        child = _select_best_candidate(links, stats, root_scores, target_visits, constants)
    while child and not _is_solved(links, child):
        node, child = child, np.int64(links[child, SELECTED_CHILD])
    if links[node, BEST_UNVISITED_ACTION] < FULLY_EXPANDED:
        _update_unvisited_cache(links, stats, priors[node], node)
    action = links[node, BEST_UNVISITED_ACTION]
    if not child and action == FULLY_EXPANDED:
        for pending in range(last_node + 1, leaf):
            if links[pending, PARENT] == node and not links[pending, REVISITED_NODE]:
                child = pending  # type: ignore[assignment]
        if not child:
            return NOT_FINITE  # the scores overflowed
    if child:
        action = links[child, ACTION]
    elif target_visits >= 0 and not node:
        action = _select_unvisited_candidate(priors[0], root_scores)
    links[leaf, PARENT], links[leaf, ACTION], links[leaf, REVISITED_NODE] = node, action, child
    links[leaf, VISITS] = 0
    return 0


@jit_helper
def add_virtual_visits(
    links: Array,
    stats: Array,
    priors: Array,
    leaf: int,
    last_node: int,
    count: int,
    is_gumbel: bool,
    constants: Array,
) -> None:
    """Make `leaf` pending if `count` is 1, or undo that if it is -1."""
    node, revisited = np.int64(links[leaf, PARENT]), links[leaf, REVISITED_NODE]
    if revisited:
        links[revisited, VISITS] += count * (revisited <= last_node)
    elif count > 0:
        _mask_action(links, stats, priors, leaf)
        _update_unvisited_cache(links, stats, priors[node], node)
    else:
        priors[node, links[leaf, ACTION]] = stats[leaf, PRIOR]
    while node >= 0:
        links[node, VISITS] += count
        if count > 0:  # otherwise the backup of `leaf` follows
            _update_selection(links, stats, priors, node, is_gumbel, constants)
        node = np.int64(links[node, PARENT])


@jit_inline
def back_up(
    links: Array, stats: Array, priors: Array, node: int, is_gumbel: bool, constants: Array
) -> None:
    """Update the visits, values, proofs and selections on the path from `node` to the root."""
    links[node, VISITS] += 1
    value = stats[node, MEAN_VALUE]
    while node:
        reward, discount = stats[node, REWARD], stats[node, DISCOUNT]
        value, stats[node, Q] = (
            reward + discount * value,
            reward + discount * stats[node, MEAN_VALUE],
        )
        child, node = node, np.int64(links[node, PARENT])  # type: ignore[assignment]
        links[node, VISITS] += 1
        if links[node, BEST_UNVISITED_ACTION] < FULLY_EXPANDED:
            _update_unvisited_cache(links, stats, priors[node], node)
        if links[node, FLAGS] & CHANCE:
            value = _update_expected_value(links, stats, node, constants[3] < np.inf)
        else:
            if _is_solved(links, child) and constants[3] < np.inf:
                _update_proof(links, stats, node, constants[3])
            mean = stats[node, MEAN_VALUE]
            value = mean if _is_solved(links, node) else value
            stats[node, MEAN_VALUE] += (value - mean) / np.float32(links[node, VISITS])
        _update_selection(links, stats, priors, node, is_gumbel, constants)


@jit_helper
def write_root_results(
    links: Array,
    stats: Array,
    row: Array,
    root_scores: Array,
    is_gumbel: bool,
    constants: Array,
    policy: Array,
    visits: Array,
) -> tuple[int, float]:
    """Write the root's policy and visits; return the action to play and the policy's value."""
    q_scale, high, mixed_value = _complete_q(links, stats, np.int64(0), len(row), constants)
    unvisited_weight = _get_improved_weight(q_scale, high, mixed_value) if is_gumbel else 0.0
    total, best, max_value, weighted_sum, mass = 0.0, 0, -np.inf, 0.0, 1e-30
    for action in range(len(row)):
        total += unvisited_weight * max(row[action], 0)
    child = links[0, FIRST_CHILD]
    while child:
        total += stats[child, PRIOR] * _get_improved_weight(q_scale, high, stats[child, Q])
        child = links[child, SIBLING]
    for action in range(len(row)):
        policy[action], visits[action] = unvisited_weight * max(row[action], 0) / total, 0
    child = links[0, FIRST_CHILD]
    while child:
        action, count = links[child, ACTION], links[child, VISITS]
        improved = (
            stats[child, PRIOR] * _get_improved_weight(q_scale, high, stats[child, Q]) / total
        )
        policy[action] = improved if is_gumbel else count / (links[0, VISITS] - 1)
        visits[action] = count
        weighted_sum, mass = weighted_sum + policy[action] * stats[child, Q], mass + policy[action]
        score = (
            math.log(count)
            + root_scores[action]
            + _get_proof_bonus(links, stats, child, constants[3])
        )
        if score >= max_value:
            best, max_value = child, score
        child = links[child, SIBLING]
    best = (
        _select_best_candidate(links, stats, root_scores, np.int64(-1), constants)
        if is_gumbel
        else best
    )
    return links[best, ACTION], weighted_sum / mass
