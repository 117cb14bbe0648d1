"""Chance nodes, against expectimax on small tabular models."""

import math

import pytest
import torch
from tabular import TabularModel, create_random_model, use_interpreter
from torch.testing import assert_close

import lzapp
from lzapp.kernels.execution.llvm_backend import LlvmBackend

both_rules = pytest.mark.parametrize("rule", [lzapp.Puct, lzapp.Gumbel])
LAYER_SIZE = 8  # states at each depth


def create_layered_model(seed, depth=4):
    """Return a model that terminates after `depth` edges. Half the non-root states are chance."""
    model = create_random_model(seed, 3, (1.0, -1.0, 0.9), LAYER_SIZE * depth, masked=True)
    layer = torch.arange(LAYER_SIZE * depth)[:, None] // LAYER_SIZE
    return model._replace(
        next_state=(model.next_state % LAYER_SIZE + LAYER_SIZE * (layer + 1))
        % (LAYER_SIZE * depth),
        discount=model.discount * (layer < depth - 1),
        logits=model.logits / 2,
        chance=(torch.arange(LAYER_SIZE * depth) % 2 == 0) & (layer[:, 0] > 0),
    )


def compute_expectimax(model):
    """Return the expectimax Q values [S, A], with -inf for illegal actions."""
    value = model.value * 0
    probabilities = model.logits.masked_fill(~model.legal, -math.inf).softmax(1)
    for _ in value:
        q = model.reward + model.discount * value[model.next_state]
        legal_q = q.masked_fill(~model.legal, -math.inf)
        value = torch.where(model.chance, (probabilities * q).sum(1), legal_q.amax(1))
    return legal_q


def create_lottery(rewards, probabilities, fixed_reward):
    """Action 0 gives `fixed_reward`, and action 1 draws one of `rewards` by `probabilities`."""
    count = len(rewards)
    first = torch.arange(count) == 1
    return TabularModel(
        next_state=torch.ones(2, count).long(),
        reward=torch.stack([fixed_reward * ~first, torch.tensor(rewards).float()]),
        discount=torch.stack([first, first * 0]).float(),
        logits=torch.stack([torch.zeros(count), torch.tensor(probabilities).float().log()]),
        value=torch.zeros(2),
        legal=torch.stack([torch.arange(count) < 2, torch.ones(count).bool()]),
        chance=torch.tensor([False, True]),
    )


@both_rules
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("proven_win", [math.inf, 100])
def test_the_root_converges_to_expectimax(rule, seed, proven_win):
    # The value estimates are random, and at its default scale Gumbel would not revisit an action.
    gumbel_options = {"c_visit": 0, "c_scale": 0.02} if rule is lzapp.Gumbel else {}
    model = create_layered_model(seed)
    rule = rule(simulations=50_000, proven_win=proven_win, **gumbel_options)
    result = lzapp.Searcher(model.step, rule, compile=True)(
        model.create_root(range(LAYER_SIZE)), False
    )
    best = compute_expectimax(model)[:LAYER_SIZE].max(1)
    assert torch.equal(result.action, best.indices)
    assert_close(result.policy_value, best.values, atol=0.06, rtol=0)
    if not gumbel_options:  # sequential halving spends half its visits on the second best
        assert_close(result.value, best.values, atol=0.06, rtol=0)


@both_rules
@pytest.mark.parametrize("proven_win", [math.inf, 0.5])
def test_back_ends_build_the_same_tree(rule, proven_win, monkeypatch):
    pytest.importorskip("triton")
    model = create_layered_model(1, 3)
    rule = rule(simulations=12, proven_win=proven_win)

    def run_search(model):
        def step(state, action):  # a step may leave `chance` out where it would be all false
            edge = model.step(state, action)
            return edge if edge.chance.any() else edge._replace(chance=None)

        return lzapp.search(model.create_root([0, 3]), step, rule, False, keep_tree=True)

    numba = run_search(model)
    assert model.chance[numba.tree.state.gather(1, numba.tree.parent[:, 1:])].sum() >= 4
    use_interpreter(monkeypatch)
    triton = run_search(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    assert_close(triton, numba, check_device=False, atol=1e-4, rtol=1e-4)


@both_rules
@pytest.mark.parametrize(
    ("rewards", "action", "value"),
    [([1, 1, -1], 0, 0.6), ([-1, 1, 1], 0, 0.6), ([1, 0.5, 1], 1, 0.85), ([1, 1, 1], 1, 1.0)],
)
def test_a_proof_needs_every_outcome(rule, rewards, action, value, device):
    model = create_lottery(rewards, [0.4, 0.3, 0.3], fixed_reward=0.6).to(device)
    puct_options = {"c_init": 9.0} if rule is lzapp.Puct else {}
    rule = rule(simulations=9, proven_win=1, **puct_options)
    result = lzapp.search(model.create_root([0]), model.step, rule, False)
    assert result.value.item() == (1.0 if value == 1 else pytest.approx(value))
    assert puct_options or result.action.item() == action  # pUCT plays the most visited


@both_rules
def test_outcomes_are_visited_by_probability_regardless_of_reward(rule):
    model = create_lottery([-5, 9, 0, 7], [0.5, 0.1, 0.4, 0.0], fixed_reward=0.0)
    root = model.create_root([0], [[0, 1, 0, 0]])
    tree = lzapp.search(root, model.step, rule(simulations=101), False, keep_tree=True).tree
    assert tree.action[0, 2:].bincount(minlength=4).tolist() == [50, 10, 40, 0]
    assert tree.value[0, 1].item() == pytest.approx(-1.6)


@both_rules
@pytest.mark.parametrize("simulations", [2, 5, 20])
def test_exact_raw_value_is_kept_while_outcomes_are_unvisited(rule, simulations, device):
    model = create_lottery([0] * 35 + [72], [1 / 36] * 36, fixed_reward=0.0)
    model = model._replace(value=torch.tensor([0.0, 2])).to(device)
    root = model.create_root([0], [[0, 1] + [0] * 34])
    result = lzapp.search(root, model.step, rule(simulations=simulations), False)
    assert result.policy_value.item() == pytest.approx(2)


@both_rules
@pytest.mark.parametrize("probability", [1e-2, 1e-9])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_rare_outcome_is_expanded_and_searched(rule, probability, sign, device):
    """Only the second edge below the rare outcome has a reward, and every raw value is 0."""
    only_first = torch.tensor([0.0, -math.inf])
    model = TabularModel(
        next_state=torch.tensor([[1, 1], [2, 3], [2, 2], [4, 4], [2, 2]]),
        reward=torch.tensor([0, 0, 0, 0, sign * 2 / probability])[:, None].repeat(1, 2),
        discount=torch.tensor([1.0, 1, 0, 1, 0])[:, None].repeat(1, 2),
        logits=torch.stack(
            [only_first, torch.tensor([1 - probability, probability]).log(), *[only_first] * 3]
        ),
        value=torch.zeros(5),
        legal=None,
        chance=torch.arange(5) == 1,
    ).to(device)
    result = lzapp.search(
        model.create_root([0]), model.step, rule(simulations=40), False, keep_tree=True
    )
    rare = (result.tree.parent[0] == 1) & (result.tree.action[0] == 1)
    assert result.tree.visits[0, rare].item() >= 4
    expected = probability * result.tree.value[0, rare].item()
    assert abs(expected) >= 1 and result.policy_value.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("masked", [False, True])
def test_compiled_step_preserves_chance_nodes(masked):
    model = create_layered_model(0)
    rule = lzapp.Gumbel(simulations=30)
    model = model if masked else model._replace(legal=None)
    searcher = lzapp.Searcher(model.step, rule, compile=True)
    root = model.create_root(range(LAYER_SIZE))
    assert_close(searcher(root, False), lzapp.search(root, model.step, rule, False))
    (workspace,) = searcher._workspaces.values()
    assert type(workspace.compiled_step.backend) is LlvmBackend


def test_shape_error_names_the_chance_field():
    model = create_layered_model(0)
    with pytest.raises(lzapp.LzappError, match=r"Step.chance must be a tensor of shape \[1\]"):
        lzapp.search(model.create_root([0]), model._replace(chance=model.legal).step, lzapp.Puct())
