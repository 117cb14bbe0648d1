"""The memory layout of the search trees, which both back ends share.

A node's statistics describe the edge into it, so only the priors need a row of A entries. All
unvisited actions of a node have the same Q value, so selection compares the node's children with
one unvisited action, that with the highest prior.

Simulation i has node i. From its selection until the model has evaluated it, the node is *pending*:
its action is masked at its parent, and the nodes above it have a virtual visit. A simulation that
stops at a solved node, or finds only pending ones, revisits that node and leaves its own empty.

Axes: B roots, A actions, N nodes, L parallel leaves, M considered actions, C calls of the model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lzapp.kernels.search.rules import SelectionRule, create_call_schedule

# A node is one cache line, viewed as integers through `links` and as floats through `stats`.
PARENT, ACTION, VISITS, FLAGS = range(4)
PRIOR, REWARD, DISCOUNT, RAW_VALUE, MEAN_VALUE = range(4, 9)
# Caches that only the CPU back end keeps: integers, then floats.
FIRST_CHILD, SIBLING, BEST_UNVISITED_ACTION, SELECTED_CHILD = range(9, 13)
Q, UNVISITED_PRIOR, UNVISITED_MASS = range(13, 16)
REVISITED_NODE = FIRST_CHILD  # until expansion, in both back ends; 0 for a new leaf
FIELD_COUNT = 16
SOLVED, CHANCE = 1, 2  # bits of FLAGS: the node's value is exact; it is a chance node

MASKED_PRIOR = -1.0  # the prior of an action that is illegal, or that already has a child
MIN_PRIOR = 1e-37  # lower bound of a legal prior
PROOF_BONUS = 1e5  # exceeds any score, so that proven wins are selected and proven losses avoided

NOT_FINITE, NO_LEGAL_ACTION = 1, 2  # values of `error_code`
FINISHED = -1  # a back end's status once all trees have all their simulations


class TreeArrays(NamedTuple):
    """B trees, the buffers through which the kernels call the model, and the results."""

    links: Tensor  # int32 [B, N, FIELD_COUNT]
    stats: Tensor  # [B, N, FIELD_COUNT]
    priors: Tensor  # [B, N, A]
    uniform_noise: Tensor  # [B, A], the source of the root's Gumbel noise
    gamma_noise: Tensor  # [B, A], the source of its Dirichlet noise
    noise_weights: Tensor  # [2, B], the scale of the first and the weight of the second
    root_scores: Tensor  # [B, A], the Gumbel noise, plus the logits under the Gumbel rule
    visit_schedule: Tensor  # int32 [M + 1, N - 1]
    call_schedule: Tensor  # int32 [M + 1, C + 1]
    considered_count: Tensor  # int32 [B], each root's row of the schedules
    source_row: Tensor  # int64 [B * L], the row of the [B * N] stored states to step from
    target_row: Tensor  # int64 [B * L], the row for the last call's state, or -1 for padding
    step_action: Tensor  # int64 [B * L], the action to step with
    action: Tensor  # int64 [B]; this and the next four are the fields of `Found`
    policy: Tensor  # [B, A]
    visits: Tensor  # int64 [B, A]
    value: Tensor  # [B]
    policy_value: Tensor  # [B]
    error_code: Tensor  # int32 [B]


def allocate_tree(
    root_count: int, action_count: int, rule: SelectionRule, device: torch.device
) -> TreeArrays:
    """Return trees without noise. The kernels write each node when they expand it."""

    def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    node_count, row_count = rule.simulations + 1, root_count * rule.parallel_leaves
    stats = torch.empty(root_count, node_count, FIELD_COUNT, dtype=torch.float32, device=device)
    visit_schedule = rule.create_visit_schedule(action_count)
    return TreeArrays(
        links=stats.view(torch.int32),
        stats=stats,
        priors=stats.new_empty(root_count, node_count, action_count),
        uniform_noise=allocate(root_count, action_count).fill_(0.5),
        gamma_noise=allocate(root_count, action_count),
        noise_weights=allocate(2, root_count),
        root_scores=allocate(root_count, action_count),
        visit_schedule=torch.from_numpy(visit_schedule).to(device),
        call_schedule=torch.from_numpy(create_call_schedule(rule, visit_schedule)).to(device),
        considered_count=allocate(root_count, dtype=torch.int32),
        source_row=allocate(row_count, dtype=torch.int64),
        target_row=allocate(row_count, dtype=torch.int64),
        step_action=allocate(row_count, dtype=torch.int64),
        action=allocate(root_count, dtype=torch.int64),
        policy=allocate(root_count, action_count),
        visits=allocate(root_count, action_count, dtype=torch.int64),
        value=allocate(root_count),
        policy_value=allocate(root_count),
        error_code=allocate(root_count, dtype=torch.int32),
    )
