"""Searches with several leaves of a tree in each call of the step function."""

import itertools
import math

import pytest
import torch
from networks import AGENT_SETTINGS, create_agent_input, create_learner, randomize_weights
from tabular import create_bandit, create_random_model, use_interpreter
from torch.testing import assert_close

import lzapp
from lzapp.datamodules.games.game import sample_openings
from lzapp.datamodules.games.in_a_row import ConnectFour, Gomoku, TicTacToe
from lzapp.datamodules.pytree import tree_index
from lzapp.explanation import explain_search
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.search.rules import create_call_schedule

both_rules = pytest.mark.parametrize("rule", [lzapp.Puct, lzapp.Gumbel])


def create_mixed_model(seed, actions=4):
    """Return a model with masks, two players, terminal states and chance nodes."""
    model = create_random_model(seed, actions, (-1.0, 0.9, 0.9, 0.0), masked=True)
    return model._replace(chance=torch.arange(40) % 4 == 3)


def test_each_round_of_halving_is_one_call(device):
    model, calls = create_random_model(0, 8).to(device), []

    def step(state, action):
        edges = torch.stack([state, action], 1).view(2, 8, 2)
        calls.append([len(rows.unique(dim=0)) for rows in edges])
        return model.step(state, action)

    rule = lzapp.Gumbel(simulations=16, parallel_leaves=8)
    found = lzapp.search(model.create_root([0, 1]), step, rule, False)
    assert calls == [[8, 8], [4, 4], [2, 2], [2, 2]]
    assert found.visits.sort(1).values.tolist() == [[1, 1, 1, 1, 2, 2, 4, 4]] * 2


@both_rules
def test_call_schedule_covers_all_simulations_and_separates_first_visits(rule):
    for simulations, leaves, actions in itertools.product(
        [1, 5, 16, 50], [1, 2, 7, 64], [1, 3, 20]
    ):
        instance = rule(simulations=simulations, parallel_leaves=leaves)
        visit_schedule = instance.create_visit_schedule(actions)
        for ends, visits in zip(
            create_call_schedule(instance, visit_schedule), visit_schedule, strict=True
        ):
            assert (ends[0], ends[-1]) == (0, simulations)
            for start, end in itertools.pairwise(ends):
                assert start == end == simulations or 0 < end - start <= leaves
                assert 0 not in visits[start:end] or not visits[start:end].any()


@both_rules
@pytest.mark.parametrize("leaves", [2, 5, 64])
@pytest.mark.parametrize("proven_win", [math.inf, 0.5])
def test_tree_is_consistent_with_the_model(rule, leaves, proven_win):
    model = create_mixed_model(leaves)
    rule = rule(simulations=45, parallel_leaves=leaves, proven_win=proven_win)
    found = lzapp.search(model.create_root(range(40)), model.step, rule, False, keep_tree=True)
    assert found.visits.sum(1).eq(45).all() and not found.visits[~model.legal].any()
    tree, priors = found.tree, model.logits.masked_fill(~model.legal, -math.inf).softmax(1)
    parent, action, is_node = tree.parent[:, 1:], tree.action[:, 1:], tree.visits[:, 1:] > 0
    edge = tree.state.gather(1, parent), action
    assert model.legal[edge].all() and torch.equal(tree.state[:, 1:], model.next_state[edge])
    assert_close(tree.reward[:, 1:], model.reward[edge] * is_node)
    assert_close(tree.prior[:, 1:], priors[edge] * is_node)
    # No virtual visit remains, and no edge has two nodes.
    edge_ids = parent * 4 + action
    is_same_edge = edge_ids[:, :, None] == edge_ids[:, None]
    assert (is_same_edge & is_node[:, None]).sum(2).eq(1).all()
    child_visits = torch.zeros_like(tree.visits).scatter_add(1, parent, tree.visits[:, 1:])
    assert torch.equal(tree.visits[:, 1:], (child_visits[:, 1:] + is_same_edge.sum(2)) * is_node)


@both_rules
@pytest.mark.parametrize(("seed", "leaves"), [(0, 3), (1, 8)])
def test_back_ends_build_the_same_tree(rule, seed, leaves, monkeypatch):
    pytest.importorskip("triton")
    model = create_mixed_model(seed, 3)
    rule = rule(simulations=14, parallel_leaves=leaves, proven_win=0.5 if seed else math.inf)

    def run_search(model):
        root = model.create_root([0, 1, 2], [[1, 1, 1], [0, 1, 0], [1, 0, 1]])
        generator = torch.Generator().manual_seed(seed)
        return lzapp.search(root, model.step, rule, generator=generator, keep_tree=True)

    numba = run_search(model)
    use_interpreter(monkeypatch)
    triton = run_search(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    assert_close(triton, numba, check_device=False, atol=1e-4, rtol=1e-4)


@both_rules
def test_pending_leaf_is_revisited_when_no_other_exists(rule, device):
    model = create_bandit([1.0], discount=1.0).to(device)
    rule = rule(simulations=7, parallel_leaves=4)
    tree = lzapp.search(model.create_root([0]), model.step, rule, keep_tree=True).tree
    is_node = tree.visits[0] > 0
    assert tree.visits[0, :2].tolist() == [8, 7] and 3 <= is_node.sum() < 8
    assert tree.parent[0, is_node][1:].tolist() == is_node.nonzero()[:-1, 0].tolist()


def test_halving_waits_for_values_at_a_root_with_few_legal_actions():
    model = create_bandit([0, 0, 1] + [0] * 5, logits=[1, 1, 0] + [0] * 5)
    root = model.create_root([0], [[1, 1, 1] + [0] * 5])
    rule = lzapp.Gumbel(simulations=8, parallel_leaves=8)
    assert lzapp.search(root, model.step, rule, False).action.item() == 2


@both_rules
def test_proof_is_backed_up(rule, device):
    model = create_bandit([0.0, 0, 1], logits=[1, 1, 0]).to(device)
    rule = rule(simulations=9, parallel_leaves=4, proven_win=1)
    found = lzapp.search(model.create_root([0]), model.step, rule, False)
    assert (found.action.item(), found.value.item()) == (2, 1.0)


@both_rules
@pytest.mark.parametrize("keep_tree", [False, True])
def test_compiled_step_with_per_root_tensor_matches_eager(rule, keep_tree, cores, monkeypatch):
    monkeypatch.setattr("lzapp.kernels.execution.threads.MIN_SHARD_MULTIPLY_ADDS", 1)
    cores(3)
    model, bonus = create_mixed_model(0), torch.arange(37.0)

    def step(state, action):
        edge = model.step(state, action)
        return edge._replace(reward=edge.reward + bonus.repeat_interleave(3, 0))

    root = model.create_root(range(37))
    searcher = lzapp.Searcher(step, rule(simulations=20, parallel_leaves=3), compile=True)
    expected = lzapp.search(root, step, searcher.rule, False, keep_tree=keep_tree)
    assert_close(searcher(root, False, keep_tree=keep_tree), expected)
    (workspace,) = searcher._workspaces.values()
    assert len(workspace._shards) == 3


@pytest.mark.parametrize("compile", [False, True])
def test_error_from_per_root_tensor_explains_the_row_layout(compile):
    model = create_random_model(0, 3)

    def step(state, action):
        return model.step(state, action)._replace(discount=torch.ones(2))

    searcher = lzapp.Searcher(step, lzapp.Puct(parallel_leaves=4), compile=compile)
    with pytest.raises(lzapp.LzappError, match=r"(?s)Step.discount.*\[8\].*repeat_interleave\(4"):
        searcher(model.create_root([0, 1]))


@pytest.mark.parametrize("kind", AGENT_SETTINGS)
def test_agent_searches_each_row_independently(kind):
    learner = randomize_weights(create_learner(**AGENT_SETTINGS[kind]))
    search = learner.settings.search.with_overrides({"simulations": 12, "parallel_leaves": 4})
    agent, agent_input = learner.create_agent(search), create_agent_input(learner, 3, "cpu")
    last_row = tree_index(agent_input, slice(2, 3))
    output, expected = agent.select_actions(agent_input), agent.select_actions(last_row)
    assert_close(output.policy[2:], expected.policy, atol=1e-3, rtol=0)
    assert explain_search(agent, last_row)[0].visits == 13


@pytest.mark.parametrize(("setting", "single", "batched"), [(None, 4, 1), (1, 1, 1), (3, 3, 3)])
def test_only_a_single_interactive_position_defaults_to_parallel_leaves(setting, single, batched):
    game, row_counts = type("UncompiledGame", (TicTacToe,), {})(), set()
    search = {"val_simulations": 64, "parallel_leaves": setting}
    agent = create_learner(game=game, search=search).create_agent()
    positions, step = game.initial(2, torch.Generator()), agent.game.step
    agent.game.step = lambda state, action: row_counts.add(len(state)) or step(state, action)
    for run, expected in [
        (lambda: agent.act(positions[0]), single),
        (lambda: lzapp.Composite({"member": agent}).act(positions[0]), single),
        (lambda: explain_search(agent, game.create_agent_input(positions[:1])), single),
        (lambda: agent.plan(positions), 2 * batched),
        (lambda: agent.select_actions(game.create_agent_input(positions[:1])), batched),
    ]:
        row_counts.clear()
        run()
        assert max(row_counts) == expected


@pytest.mark.parametrize("game", [ConnectFour(), TicTacToe(hints=False), Gomoku()])
def test_compiled_rules_change_no_result(game):
    search = {"val_simulations": 24, "parallel_leaves": 4}
    agent = randomize_weights(create_learner(game=game, search=search)).create_agent()
    for position in sample_openings(game, 4, 30, torch.Generator().manual_seed(0)):
        agent_input = game.create_agent_input(position[None])
        assert_close(agent.select_interactively(agent_input), agent.select_actions(agent_input))
    assert type(agent.get_tree_search().run_rules.backend) is LlvmBackend
