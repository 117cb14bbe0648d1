"""Tree search on tabular models. Every test that takes `device` runs on both back ends."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from tabular import TabularModel, create_bandit, create_random_model, use_interpreter
from torch.testing import assert_close

import lzapp
from lzapp.kernels.search.rules import create_halving_schedule

CASES = sorted((Path(__file__).parent / "cases").glob("*.npz"))
both_rules = pytest.mark.parametrize("rule", [lzapp.Puct, lzapp.Gumbel])


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reproduces_mctx(path, device, interpreted):
    arrays = dict(np.load(path))
    settings = json.loads(str(arrays.pop("settings")))
    rule = {"puct": lzapp.Puct, "gumbel": lzapp.Gumbel}[settings.pop("rule")](**settings)
    case = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    model = TabularModel(*(case[name] for name in TabularModel._fields[:5]))
    rows = slice(None)
    if interpreted:
        rows = slice(2 if rule.simulations < 100 else 1)
    root = model.create_root(case["root_state"][rows], case["root_legal"][rows])

    result = lzapp.search(root, model.step, rule, explore=False)

    assert result.visits.tolist() == case["expected_visits"][rows].tolist()
    assert_close(result.policy, case["expected_policy"][rows], atol=2e-3, rtol=0)
    tolerance = 1e-3 * float(model.value.abs().max())
    assert_close(result.value, case["expected_value"][rows], atol=tolerance, rtol=0)
    if "expected_action" in case:
        assert result.action.tolist() == case["expected_action"][rows].tolist()


@both_rules
@pytest.mark.parametrize("seed", range(5))
def test_back_ends_build_the_same_tree(rule, seed, monkeypatch):
    pytest.importorskip("triton")
    model = create_random_model(seed, 2 + 2 * seed, (-1.0, 0.9, 0.0), masked=True)
    rule = rule(simulations=14, proven_win=0.5 if seed % 2 else math.inf)

    def run_search(model):
        root = model.create_root([0, 1])
        return lzapp.search(
            root, model.step, rule, generator=create_generator(seed), keep_tree=True
        )

    numba = run_search(model)
    use_interpreter(monkeypatch)
    triton = run_search(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    assert_close(triton, numba, check_device=False, atol=1e-4, rtol=1e-4)


@both_rules
def test_illegal_actions_get_no_visits_or_probability(rule, device):
    model = create_bandit([9, 9, 0, 9, 9, 1], logits=[50, 0, 0, 0, 0, 0], discount=0.5).to(device)
    legal = torch.tensor([[0, 0, 1, 0, 0, 1]], device=device).bool()
    model = model._replace(legal=legal)
    result = lzapp.search(
        model.create_root([0, 0]), model.step, rule(simulations=10), keep_tree=True
    )
    assert set(result.tree.action[:, 1:].flatten().tolist()) <= {2, 5}
    assert result.policy[:, ~legal[0]].sum() == 0
    assert result.visits[:, legal[0]].sum(1).tolist() == [10, 10]
    assert_close(result.policy.sum(1).cpu(), torch.ones(2))
    assert set(result.action.tolist()) <= {2, 5}


@both_rules
def test_very_low_legal_logits_give_a_distribution(rule, device):
    model = create_bandit([0, 0, 0], logits=[0, -1000, -1000]).to(device)
    result = lzapp.search(
        model.create_root([0], [[0, 1, 1]]), model.step, rule(simulations=4), False
    )
    assert_close(result.policy.cpu(), torch.tensor([[0, 0.5, 0.5]]))


def test_first_selection_follows_the_prior(device):
    model = create_bandit([0, 0, 0], logits=[0, 0, 1], discount=1.0).to(device)
    result = lzapp.search(
        model.create_root([0]), model.step, lzapp.Puct(simulations=1), explore=False
    )
    assert result.visits.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(("max_range", "expected_range"), [(math.inf, 102), (4.0, 4), (1e-3, 2)])
def test_max_range_preserves_a_small_q_gap_despite_an_outlier(max_range, expected_range, device):
    def step(state, action):
        reward = torch.tensor([2.0, 0.0, -100.0], device=device)[action]
        return lzapp.Step(state, logits, reward * 0, reward, reward * 0)

    logits = torch.zeros(1, 3, device=device)
    rule = lzapp.Gumbel(simulations=3, c_visit=9, c_scale=0.1, min_range=2, max_range=max_range)
    root = lzapp.Root(logits[:, 0], logits, logits[:, 0])
    best, second, _ = lzapp.search(root, step, rule, explore=False).policy[0].tolist()
    assert math.log(best / second) == pytest.approx(2 / expected_range, rel=1e-3)


def test_self_play_picks_each_tied_action():
    model = create_bandit([0, 0])
    rule = lzapp.Puct(simulations=2, dirichlet_fraction=0, temperature=0)
    result = lzapp.search(
        model.create_root([0] * 400), model.step, rule, generator=create_generator()
    )
    assert (result.visits == 1).all()
    assert 0.4 < result.action.float().mean() < 0.6


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_actions_are_sampled_from_tempered_visits(temperature):
    model = create_bandit([0, 0], logits=[0, math.log(3)])
    rule = lzapp.Puct(simulations=20, dirichlet_fraction=0, temperature=temperature)
    result = lzapp.search(
        model.create_root([0] * 4000), model.step, rule, generator=create_generator()
    )
    weights = result.visits[0] ** (1 / temperature)
    assert_close(result.action.float().mean(), weights[1] / weights.sum(), atol=0.02, rtol=0)
    assert_close(result.policy[0], result.visits[0] / 20)


def test_dirichlet_noise_is_a_quarter_of_the_legal_prior():
    model = create_bandit([0, 0, 0], logits=[30, 0, 0])
    root = model.create_root([0] * 2000, [[1, 1, 0]] * 2000)
    rule = lzapp.Puct(simulations=1)
    tree = lzapp.search(root, model.step, rule, generator=create_generator(), keep_tree=True).tree
    assert tree.prior[:, 1].min() >= 0.75 - 1e-6
    assert tree.prior[:, 1].mean() == pytest.approx(0.875, abs=0.01)


@both_rules
def test_noise_follows_the_generator(rule):
    model = create_random_model(0, 6)

    def search_actions(seed):
        return lzapp.search(
            model.create_root([0] * 64), model.step, rule(), generator=create_generator(seed)
        ).action

    assert torch.equal(search_actions(1), search_actions(1))
    assert not torch.equal(search_actions(1), search_actions(2))


def test_halving_schedule():
    assert create_halving_schedule(4, 8)[4].tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    assert create_halving_schedule(4, 8)[1].tolist() == list(range(8))


@both_rules
def test_terminal_node_needs_no_legal_action(rule, device):
    model = create_bandit([0.25, 1.0]).to(device)
    model = model._replace(legal=torch.zeros(1, 2, dtype=torch.bool, device=device))
    result = lzapp.search(
        model.create_root([0], [[1, 1]]), model.step, rule(simulations=8), keep_tree=True
    )
    assert result.tree.parent[0, 1:].tolist() == [0] * 8
    expected = (result.visits.cpu() * torch.tensor([0.25, 1.0])).sum() / 9
    assert result.value.item() == pytest.approx(float(expected))


@both_rules
def test_proof_overrides_the_prior_and_the_values(rule, device):
    # From state 0, move 0 lets the opponent win; move 1 leaves them only moves that lose.
    model = TabularModel(
        next_state=torch.tensor([[1, 2], [0, 0], [0, 0]]),
        reward=torch.tensor([[0.0, 0], [-1, 1], [-1, -1]]),
        discount=torch.tensor([[-1.0, -1], [0, 0], [0, 0]]),
        logits=torch.tensor([[1.0, 0], [1, 0], [0, 0]]),
        value=torch.tensor([0.0, -0.9, 0.9]),
    ).to(device)
    result = lzapp.search(
        model.create_root([0]), model.step, rule(simulations=24, proven_win=1), False
    )
    assert (result.action.item(), result.value.item()) == (1, 1.0)


@both_rules
def test_tree_holds_every_node_in_order(rule, device):
    model = create_random_model(3, 3).to(device)
    tree = lzapp.search(
        model.create_root([4]), model.step, rule(simulations=9), False, keep_tree=True
    ).tree
    parent, action, state = tree.parent[0, 1:], tree.action[0, 1:], tree.state[0]
    assert (parent.cpu() < torch.arange(1, 10)).all()
    assert torch.equal(state[1:], model.next_state[state[parent], action])
    assert_close(tree.reward[0, 1:], model.reward[state[parent], action])
    assert_close(tree.prior[0, 1:], model.logits.softmax(1)[state[parent], action])
    child_visits = torch.zeros_like(tree.visits[0]).index_add(0, parent, tree.visits[0, 1:])
    assert torch.equal(tree.visits[0], child_visits + 1)


@both_rules
@pytest.mark.parametrize("legal", [[1], [0, 0, 1, 0]], ids=["one action", "one legal action"])
def test_single_action_builds_a_chain(rule, legal, device, interpreted):
    simulations = 32 // len(legal) if interpreted else 1600
    model = create_bandit([1.0] * len(legal), discount=1.0)._replace(
        legal=torch.tensor([legal]).bool()
    )
    model = model.to(device)
    result = lzapp.search(
        model.create_root([0]), model.step, rule(simulations=simulations), keep_tree=True
    )
    assert result.tree.parent[0].tolist() == list(range(-1, simulations))
    assert result.policy.tolist() == [pytest.approx(legal)]
    assert result.value.item() == pytest.approx(simulations / 2, rel=1e-4)


@both_rules
def test_as_many_actions_as_chess(rule, device):
    rewards, logits = [0.0] * 4672, [0.0] * 4672
    rewards[4671], logits[4671], logits[7] = 1.0, 8.0, 8.5
    model = create_bandit(rewards, logits).to(device)
    result = lzapp.search(model.create_root([0]), model.step, rule(simulations=8), explore=False)
    assert result.action.item() == 4671


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_strided_inputs_of_any_precision(dtype, device):
    model = create_random_model(1, 4)
    model = TabularModel(model[0], *(array.to(dtype).float() for array in model[1:5])).to(device)
    rule = lzapp.Gumbel(simulations=6)

    def make_strided(tensor):
        tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        return torch.stack([tensor, tensor], -1)[..., 0]

    def step(state, action):
        edge = model.step(state[0], action)
        return lzapp.Step((make_strided(edge.state), state[1]), *map(make_strided, edge[1:5]))

    root = model.create_root([0, 1])
    state = (make_strided(root.state), make_strided(torch.ones(2, 3, device=device)))
    result = lzapp.search(
        lzapp.Root(state, make_strided(root.logits), make_strided(root.value)), step, rule, False
    )
    assert_close(result, lzapp.search(root, model.step, rule, False))


def test_a_model_may_reuse_its_buffers_and_return_its_arguments(device, interpreted):
    model = create_random_model(2, 3).to(device)
    rule = lzapp.Puct(simulations=6 if interpreted else 20)
    reused = model.step(*torch.zeros(2, 2, dtype=torch.int64, device=device))

    def step_into_buffers(state, action):
        for buffer, output in zip(reused[:5], model.step(state, action), strict=False):
            buffer.copy_(output)
        return reused

    expected = lzapp.search(model.create_root([0, 1]), model.step, rule, False)
    assert_close(lzapp.search(model.create_root([0, 1]), step_into_buffers, rule, False), expected)

    def return_action(state, action):
        return reused._replace(state=action)

    tree = lzapp.search(model.create_root([0, 1]), return_action, rule, False, keep_tree=True).tree
    assert torch.equal(tree.state[:, 1:], tree.action[:, 1:])


@both_rules
@pytest.mark.parametrize("field", ["logits", "value", "reward", "discount"])
@pytest.mark.parametrize("invalid_value", [math.nan, math.inf])
def test_non_finite_model_output_is_an_error(rule, field, invalid_value, device):
    model = create_random_model(0, 3).to(device)

    def step(state, action):
        edge = model.step(state, action)
        getattr(edge, field)[1] = invalid_value
        return edge

    with pytest.raises(lzapp.LzappError, match=r"NaN or infinity.*root 1"):
        lzapp.search(model.create_root([0, 1]), step, rule(simulations=3))


@both_rules
@pytest.mark.parametrize("explore", [False, True])
def test_no_legal_action_is_an_error(rule, explore, device):
    model = create_random_model(0, 3).to(device)
    with pytest.raises(lzapp.LzappError, match="No legal action at root 1"):
        root = model.create_root([0, 1], [[1, 0, 0], [0, 0, 0]])
        lzapp.search(root, model.step, rule(simulations=3), explore)
    no_legal_actions = model._replace(legal=torch.zeros_like(model.logits).bool())
    with pytest.raises(lzapp.LzappError, match="No legal action"):
        lzapp.search(model.create_root([0]), no_legal_actions.step, rule(simulations=3), explore)


@pytest.mark.parametrize("field", ["state", "logits", "value", "reward", "discount", "legal"])
def test_shape_error_names_the_field(field, device):
    model = create_random_model(0, 3, masked=True).to(device)

    def step(state, action):
        edge = model.step(state, action)
        return edge._replace(**{field: getattr(edge, field)[:1]})

    with pytest.raises(lzapp.LzappError, match=f"Step.{field} must be a tensor of shape"):
        lzapp.search(model.create_root([0, 1]), step, lzapp.Puct(simulations=2))


def test_a_tree_too_large_for_memory_is_refused():
    model = create_random_model(0, 1000)
    with pytest.raises(lzapp.LzappError, match="fewer simulations"):
        lzapp.search(model.create_root([0] * 1000), model.step, lzapp.Gumbel(simulations=10**8))


@both_rules
def test_searcher_is_correct_after_weights_and_batch_size_change(rule, device, interpreted):
    model = create_random_model(0, 4).to(device)
    rule = rule(simulations=3 if interpreted else 20)
    searcher = lzapp.Searcher(model.step, rule, cuda_graph=True)
    for states in ([0, 1], [2], [3, 4], [5]):
        model.reward.neg_()
        root = model.create_root(states)
        expected = lzapp.search(root, model.step, rule, generator=create_generator())
        assert_close(searcher(root, generator=create_generator()), expected)
    workspaces = searcher._workspaces.values()
    assert [workspace.graph is not None for workspace in workspaces] == [device.type == "cuda"] * 2


def test_every_part_of_a_large_state_follows_its_node(device):
    model = create_random_model(4, 3).to(device)
    grid = torch.rand(2, 5, 16, 17, device=device).to(memory_format=torch.channels_last)

    def step(state, action):
        index, grid, flags = state
        edge = model.step(index, action)
        return edge._replace(state=(edge.state, grid + 1 + action.view(-1, 1, 1, 1), ~flags))

    root = model.create_root([0, 1])
    root = root._replace(state=(root.state, grid, grid[:, 0, 0] > 0.5))
    tree = lzapp.search(root, step, lzapp.Puct(simulations=7), False, keep_tree=True).tree
    rows = torch.arange(2, device=device)[:, None]
    _, grids, flags = tree.state
    assert torch.equal(grids[:, 0], grid)
    added = tree.action[:, 1:, None, None, None]
    assert torch.equal(grids[:, 1:], grids[rows, tree.parent[:, 1:]] + 1 + added)
    assert torch.equal(flags[:, 1:], ~flags[rows, tree.parent[:, 1:]])
