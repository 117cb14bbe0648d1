"""Supports, normalizers and the rollout weight with large, outlying and offset values."""

import copy

import pytest
import torch
import toys
from networks import IMAGE_SPACE, create_learner, randomize_weights, sample_observations
from replays import create_episode, create_replay, gather_batch
from torch.testing import assert_close

import lzapp
from lzapp.datamodules.policy import AgentInput
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.lightning_modules.networks.inference import (
    InitialInference,
    RecurrentInference,
    SearchStep,
)
from lzapp.lightning_modules.networks.normalization import RunningNormalizer
from lzapp.lightning_modules.networks.supports import SinhTwoHot, SqrtTwoHot

SPACES = toys.Counter.observation_space, toys.Counter.action_space
LARGEST = torch.finfo(torch.float32).max


def create_batch(rewards, ending="truncated"):
    replay = create_replay(create_episode(rewards, ending), unroll=3, td_steps=10)
    return gather_batch(replay, list(range(len(rewards))))


def create_calibrated_support(rewards, bins=81):
    support = SinhTwoHot(bins, 0.3, 0.0)
    support.calibrate_bins(create_batch(rewards))
    return support


def update_range(support, targets):
    support.update_range(targets, torch.ones_like(targets))


@pytest.mark.parametrize("bins", [61, 80, 81, 601])
@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_a_mixture_of_targets_decodes_to_its_mean(bins, unit):
    support, targets = (
        create_calibrated_support([unit, 0], bins),
        unit * torch.tensor([0, 0.013, 2, -500, 1e7]),
    )
    update_range(support, targets)
    probabilities = torch.cat([torch.eye(5), torch.tensor([[0, 0, 0.99, 0.01, 0]])])
    logits = (probabilities @ support.encode(targets)).log() + support.logit_offsets
    assert_close(support.decode(logits), probabilities @ targets, atol=1e-5 * unit, rtol=1e-4)


def test_a_huge_new_target_leaves_earlier_predictions_as_they_were():
    support, targets = create_calibrated_support([1, 0]), torch.tensor([0.5, 3, 10])
    logits = torch.zeros(3, 81, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.3, (0.9, 0.9))
    update_range(support, targets)
    for _ in range(100):
        optimizer.zero_grad()
        support.compute_loss(logits, targets).sum().backward()
        optimizer.step()
    before = support.decode(logits)
    assert_close(before, targets, atol=0, rtol=0.05)
    update_range(support, torch.tensor([1e6, -1e6]))
    assert_close(support.decode(logits), before, atol=1e-3, rtol=0)


def test_scale_tracks_a_quantile_of_the_targets_above_its_minimum():
    targets = torch.cat([torch.linspace(0, 50, 199), torch.tensor([-1e6])])
    free, floored = (
        create_learner(*SPACES, network={"min_return": x}).network.value_support for x in (0, 70)
    )
    for support in (free, floored):
        support.calibrate_bins(create_batch([1, 0]))
        for _ in range(300):
            update_range(support, targets)
    assert 45 < free.scale < 50 and floored.scale == 70


def test_bins_are_calibrated_by_the_first_nonzero_reward():
    learner = randomize_weights(create_learner(*SPACES))
    learner.network.value_support.load_state_dict(
        create_learner(*SPACES).network.value_support.state_dict()
    )
    agent_input = AgentInput(sample_observations(learner.spaces, 2))
    compute_losses = learner(create_batch([0, 0], "terminated"), 0.0)
    assert compute_losses.total.isfinite() and compute_losses.value_error.isfinite().all()
    assert not learner.create_agent().select_actions(agent_input).value.any()
    for reward in (1e-3, 50):  # only the first calibrates the bins
        learner(create_batch([0, reward], "terminated"), 0.0)
        assert learner.network.value_support.bin_scale.item() == pytest.approx(1e-3 / 4)


@pytest.mark.parametrize(
    ("rewards", "ending", "baseline"),
    [
        ([1000, 998], "truncated", 999),
        ([-1000, -998], "truncated", -999),
        ([1000, 998], "terminated", 0),
        ([5, 5], "truncated", 0),
        ([1, 2], "truncated", 0),
    ],
)
def test_only_a_dominant_offset_becomes_the_baseline(rewards, ending, baseline):
    learner = create_learner(*SPACES)
    learner(create_batch(rewards, ending), 0.0)
    assert (
        learner.network.value_support.baseline
        == learner.network.prefix_support.baseline
        == baseline
    )


@pytest.mark.parametrize("discount", [0.99, 0.9])
@pytest.mark.parametrize("offset", [-50, 50])
def test_a_baseline_shifts_values_and_changes_no_plan(offset, discount):
    learner = randomize_weights(create_learner())
    learner.network.stochasticity.leak.fill_(0.02)
    agent_input = AgentInput(sample_observations(learner.spaces, 8))
    search = learner.settings.search.with_overrides({"discount": discount, "min_range": 0.05})
    plain = learner.create_agent(search).select_actions(agent_input)
    learner.network.value_support.baseline.fill_(offset)
    shifted = learner.create_agent(search).select_actions(agent_input)
    assert_close(shifted.policy, plain.policy, atol=0.02, rtol=0)
    expected = plain.search_value + offset / (1 - discount)
    assert_close(shifted.search_value, expected, atol=0.005, rtol=0)

    latent = InitialInference(learner.network)(*agent_input.observation)[0]
    raw, actions = RecurrentInference(learner.network, is_unscaled=True), shifted.action
    rewards = learner.create_agent().rollout_model(agent_input, actions[:, None])[0][:, 0]
    assert_close(
        raw.step(raw.create_initial_state(latent), actions).reward, rewards, atol=1e-3, rtol=0
    )
    assert (rewards - offset).abs().max() < 12


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, LlvmBackend),
        ({"observations": IMAGE_SPACE, "network": {"spatial": True, "channels": 4}}, OnnxBackend),
    ],
    ids=["llvm", "onnx"],
)
def test_backends_use_the_bins_and_rollout_weight_of_new_weights(options, backend):
    learner = create_learner(**options)
    agent, agent_input = learner.create_agent(), AgentInput(sample_observations(learner.spaces, 4))
    agent.select_actions(agent_input)
    network = randomize_weights(learner).network.eval()
    network.stochasticity.leak.fill_(0.025)
    network.value_support.baseline.fill_(0.1)
    agent.load_weights(network.state_dict())

    tree = (
        agent.get_tree_search().run_search(agent_input, False, None, None, keep_tree=True)[1].tree
    )
    latent = InitialInference(network)(*agent_input.observation)[0]
    edge = SearchStep(network, agent.settings)
    reward = edge(
        tree.action[:, 1].long(), *edge.recurrent.create_initial_state(latent).to_tensors()
    )[2]
    assert_close(tree.reward[:, 1], reward, atol=1e-4, rtol=1e-3)
    assert_close(tree.discount[:, 1], torch.full([4], 0.99 / 2))
    assert all(isinstance(runner.backend, backend) for runner in agent._runners)


def test_cached_search_constants_use_a_new_rollout_weight():
    learner = create_learner()
    agent = learner.create_agent()
    with torch.inference_mode():  # as inside a Searcher
        agent.get_tree_search()._step_constants[2] = (discount := torch.ones(2)), None
    learner.network.stochasticity.leak.fill_(0.025)
    agent.load_weights(learner.network.state_dict())
    assert discount.tolist() == pytest.approx([0.99 / 2] * 2)


@pytest.mark.parametrize(
    ("network", "kind"),
    [
        ({}, SinhTwoHot),
        ({"bins": 101}, SinhTwoHot),
        ({"bins": 21, "spacing": 1.0}, SinhTwoHot),
        ({"bins": 21}, SqrtTwoHot),
        ({"curvature": 100}, SqrtTwoHot),
    ],
    ids=str,
)
def test_settings_select_the_support_class(network, kind):
    assert type(create_learner(network=network).network.value_support) is kind


def test_too_few_bins_for_a_return_are_refused():
    with pytest.raises(lzapp.LzappError, match=r"21 bins at a spacing of 0\.3"):
        create_learner(network={"bins": 21, "spacing": 0.3})


@pytest.mark.parametrize("reading", [9999, LARGEST, -LARGEST])
@pytest.mark.parametrize("batches", [[0], [50], range(200)], ids=["first", "once", "always"])
def test_statistics_are_robust_to_an_outlier(reading, batches):
    torch.manual_seed(0)
    normalizer = RunningNormalizer(1)
    for index, rows in enumerate(5 + torch.randn(200, 128, 1)):
        rows[0] = reading if index in batches else rows[0]
        normalizer.update_statistics(rows)
        assert normalizer(rows).half().isfinite().all()
    normalized = normalizer(5 + torch.randn(1000, 1))
    assert 0.9 < normalized.std() < 1.1 and normalized.mean().abs() < 0.1


def test_sparse_feature_is_not_an_outlier():
    normalizer, rows = RunningNormalizer(1), 1e6 * torch.eye(100)[:, :1]
    normalizer.update_statistics(rows)
    assert normalizer(rows).std(correction=0).item() == pytest.approx(1, rel=1e-3)


def test_rollout_weight_scales_later_steps_and_flattens_priorities():
    learner, batch = randomize_weights(create_learner(*SPACES)), create_batch([1, 2, 3, 4, 5])
    modified = batch._replace(policy=batch.policy.clone())
    modified.policy[:, 2:] = torch.tensor([1.0, 0])

    def compute_losses(leak, batch):
        learner_copy = copy.deepcopy(learner)
        learner_copy.network.stochasticity.leak.fill_(leak)
        return learner_copy(batch, 0.0)

    assert compute_losses(0, modified).total != compute_losses(0, batch).total
    assert_close(compute_losses(5, modified).total, compute_losses(5, batch).total)
    assert (
        compute_losses(5, batch).value_error.std()
        < 1e-4
        < 0.1
        < compute_losses(0, batch).value_error.std()
    )
