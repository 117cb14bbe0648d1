"""The search's step function for a game with chance nodes. B trees, O outcomes.

A tree's width is the larger of the action count and the outcome count. The network is not trained
on chance nodes. Their initial value is the expectation over their outcomes, each of which is
followed through further chance nodes to a decision node or a terminal node, and evaluated there.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lzapp.datamodules.games.chance import (
    CHANCE_LOOP_MESSAGE,
    MAX_CHANCE_STEPS,
    GameTransition,
    apply_outcome,
    create_identity_transition,
    get_chance_probabilities,
    sample_uniform,
    select_outcomes,
)
from lzapp.datamodules.games.game import Game
from lzapp.datamodules.pytree import tree_concatenate, tree_index
from lzapp.datamodules.seeding import make_generator
from lzapp.errors import LzappError
from lzapp.kernels.search.records import Root, Step

# Evaluates transitions that end at decision nodes or terminal nodes.
LeafEvaluator = Callable[[GameTransition], Step]
# Per tree: consecutive chance nodes multiply their outcomes. It covers four dice, or two cards.
MAX_BRANCHES = 4096
MIN_PROBABILITY = 1e-12  # bounds the depth of chance nodes that can repeat without limit


class ChanceBranches(NamedTuple):
    """N sequences of outcomes, each of which starts at one of B chance nodes."""

    root: Tensor  # int64 [N], the index of that node
    probability: Tensor  # [N]
    transition: GameTransition  # from that node through the outcomes


def pad_root_to_outcomes(game: Game, root: Root) -> Root:
    """Pad the logits and the mask of `root` with illegal actions, to the width of the tree."""
    padding = game.outcomes - game.actions
    if padding <= 0:
        return root
    assert root.legal is not None
    return root._replace(logits=pad(root.logits, (0, padding)), legal=pad(root.legal, (0, padding)))


def step_with_chance(
    game: Game,
    transition: GameTransition,
    evaluate_leaves: LeafEvaluator,
    sample_offset: Tensor,
    return_scale: Tensor | float = 1.0,
) -> Step:
    """Evaluate one new node for each tree, which may be a chance node.

    Args:
        game: A game with `outcomes`.
        transition: The B edges that lead to the new nodes.
        evaluate_leaves: Called once, on all the decision nodes and terminal nodes.
        sample_offset: [B] in [0, 1), added modulo 1 to the uniform samples of a tree's outcomes
            where they are too many to enumerate.
        return_scale: The unit of the rewards and values that `evaluate_leaves` returns.

    Returns:
        The nodes. The logits of a chance node are its log-probabilities.

    Raises:
        LzappError: There are more than `MAX_CHANCE_STEPS` consecutive chance nodes.
    """
    probabilities = get_chance_probabilities(game, transition)
    is_chance = probabilities.any(1)
    leaf_rows = (~is_chance).nonzero()[:, 0]
    value = torch.zeros(len(is_chance))
    if len(leaf_rows) == len(is_chance):
        leaves = evaluate_leaves(transition)
    else:
        branches = _enumerate_outcomes(game, transition.state, probabilities, sample_offset)
        direct = tree_index(transition._replace(reward=transition.reward.float()), leaf_rows)
        evaluated = evaluate_leaves(tree_concatenate([direct, branches.transition]))
        leaves = tree_index(evaluated, slice(len(leaf_rows)))
        ends = tree_index(evaluated, slice(len(leaf_rows), None))
        returns = ends.reward + ends.discount * ends.value.masked_fill(ends.discount == 0, 0)
        value.index_add_(0, branches.root, branches.probability * returns)
    assert leaves.legal is not None
    logits = pad(probabilities.log(), (0, max(game.actions - game.outcomes, 0)), value=-math.inf)
    logits[leaf_rows, : game.actions] = leaves.logits.masked_fill(~leaves.legal, -math.inf)
    value[leaf_rows] = leaves.value
    reward = transition.reward.float() / return_scale
    reward[leaf_rows] = leaves.reward.float()
    discount = transition.sign.index_copy(0, leaf_rows, leaves.discount)
    return Step(transition.state, logits, value, reward, discount, chance=is_chance)


def _enumerate_outcomes(
    game: Game, state: Tensor, probabilities: Tensor, sample_offset: Tensor
) -> ChanceBranches:
    """Follow the chance nodes in `state` to decision nodes and terminal nodes.

    The first level is always enumerated. A later one is sampled instead, once for each branch, if
    it would give a tree more than `MAX_BRANCHES` branches or its branch is below `MIN_PROBABILITY`.
    """
    frontier = ChanceBranches(
        torch.arange(len(state)), torch.ones(len(state)), create_identity_transition(state)
    )
    leaves: list[ChanceBranches] = []
    for depth in range(1, MAX_CHANCE_STEPS + 1):
        parent, outcome = probabilities.nonzero().T
        frontier = ChanceBranches(
            frontier.root[parent],
            frontier.probability[parent] * probabilities[parent, outcome],
            apply_outcome(game, tree_index(frontier.transition, parent), outcome),
        )
        is_chance = get_chance_probabilities(game, frontier.transition).any(1)
        if not is_chance.any():
            return tree_concatenate([*leaves, frontier])
        leaves.append(tree_index(frontier, ~is_chance))
        frontier = _merge_equal_branches(tree_index(frontier, is_chance))
        probabilities = _sample_excess_branches(game, frontier, sample_offset, depth)
    raise LzappError(f"In {type(game).__name__}, {CHANCE_LOOP_MESSAGE}.")


def _merge_equal_branches(branches: ChanceBranches) -> ChanceBranches:
    """Merge each root's branches with equal state and sign. The result is sorted by root."""
    root, probability, transition = branches
    state_index = transition.state.unique(dim=0, return_inverse=True)[1]
    branch_keys = (root * len(root) + state_index) * 2 + (transition.sign > 0)
    keys, group = branch_keys.unique(return_inverse=True)
    total = torch.zeros(len(keys)).index_add_(0, group, probability)
    reward = torch.zeros(len(keys)).index_add_(0, group, probability * transition.reward)
    member = torch.zeros_like(keys).scatter_(0, group, torch.arange(len(group)))
    mean_reward = reward / total.clamp_min(torch.finfo().tiny)
    merged = tree_index(transition, member)._replace(reward=mean_reward)
    return ChanceBranches(root[member], total, merged)


def _sample_excess_branches(
    game: Game, branches: ChanceBranches, sample_offset: Tensor, depth: int
) -> Tensor:
    """Return the next probabilities, [N, O], with a one-hot sample in rows beyond the limits."""
    root = branches.root
    probabilities = get_chance_probabilities(game, branches.transition)
    branch_count = root.bincount(probabilities.count_nonzero(1))[root]
    is_sampled = (branch_count > MAX_BRANCHES) | (branches.probability < MIN_PROBABILITY)
    # Indexed within each root, so that a tree's samples do not depend on the rest of the batch.
    index = torch.arange(len(root)) - torch.searchsorted(root, root)
    samples = (sample_uniform(len(root), make_generator(depth))[index] + sample_offset[root]) % 1
    outcome = select_outcomes(probabilities, samples)
    one_hot = torch.zeros_like(probabilities).scatter_(1, outcome[:, None], 1.0)
    return torch.where(is_sampled[:, None], one_hot, probabilities)
