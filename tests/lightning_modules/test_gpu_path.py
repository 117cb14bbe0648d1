"""The GPU path on `meta` tensors, which reject mixed devices and any host synchronisation."""

import gymnasium as gym
import pytest
import torch
import toys
from networks import (
    AGENT_SETTINGS,
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    create_agent_input,
    create_learner,
    randomize_weights,
    sample_observations,
)
from replays import create_episode, create_replay, gather_batch
from torch.testing import assert_close

from lzapp.kernels.execution import devices
from lzapp.lightning_modules.networks.layers import Downsample
from lzapp.lightning_modules.networks.supports import cross_entropy

pytest.importorskip("triton")


@pytest.mark.parametrize("kind", AGENT_SETTINGS)
@pytest.mark.parametrize("explore", [False, True])
def test_a_search_never_leaves_the_device(kind, explore, monkeypatch):
    # Torch 2.11 has no meta kernel for it.
    monkeypatch.setattr(torch, "_standard_gamma", lambda alpha, _: torch.empty_like(alpha))
    learner = create_learner(**AGENT_SETTINGS[kind]).to("meta")
    output = learner.create_agent().select_actions(create_agent_input(learner, 3, "meta"), explore)
    assert output.action.is_meta and output.policy.is_meta and len(output.search_value) == 3


def test_loss_compiles_as_one_graph():
    learner = randomize_weights(
        create_learner(toys.Counter.observation_space, toys.Counter.action_space)
    )
    batch = gather_batch(create_replay(create_episode([1] * 3), unroll=3, td_steps=10), [0, 1])
    learner.network.representation.update_statistics = lambda _: None
    learner.network.stochasticity.update_estimate = lambda _: None
    learner.network.value_support.update_range = lambda *_: None
    expected = learner(batch, 0.0)
    learner._compute_losses = torch.compile(
        learner._compute_losses, backend="aot_eager", fullgraph=True
    )
    assert_close(learner(batch, 0.0), expected)


@pytest.mark.parametrize(
    "actions", [DISCRETE_ACTIONS, CONTINUOUS_ACTIONS], ids=["discrete", "continuous"]
)
def test_mixed_precision_multiplies_in_bfloat16_and_reads_values_in_float32(actions):
    network = randomize_weights(create_learner(actions=actions, network={"bins": 601})).network
    action = torch.zeros(1, 5, 2) if actions is CONTINUOUS_ACTIONS else torch.zeros(1, 5).long()
    with torch.autocast("cpu", torch.bfloat16):
        logits = network(sample_observations(network.spaces, 5), action).value
        value = network.value_support.decode(logits)
        loss = cross_entropy(logits, logits.softmax(-1))
    assert (logits.dtype, value.dtype, loss.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close(value, network.value_support.decode(logits.float()), atol=0, rtol=0)


def test_pooling_uses_explicit_padding():
    """CUDA's gradient of padded pooling is wrong. Unlike test_cuda.py, this needs no GPU."""
    grid = torch.rand(2, 3, 9, 12)
    assert_close(Downsample()(grid), torch.nn.functional.avg_pool2d(grid, 3, 2, 1))
    image_space = gym.spaces.Box(0, 255, (96, 96, 3), "uint8")
    network = create_learner(image_space, network={"spatial": True, "channels": 4}).network
    with torch.profiler.profile(record_shapes=True) as profile:
        network.representation(sample_observations(network.spaces, 2))
    pools = [event for event in profile.events() if event.name == "aten::avg_pool2d"]
    assert [event.input_shapes[0][-1] for event in pools] == [24 + 2, 12 + 2]


@pytest.mark.parametrize("missing", ["importlib.util.find_spec", "shutil.which"])
def test_cuda_without_triton_or_a_compiler_uses_the_numba_tree(missing, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(devices, "_is_triton_available", devices._is_triton_available.__wrapped__)
    assert devices.uses_triton(torch.device("cuda"))
    monkeypatch.setattr(missing, lambda _: None)
    assert not devices.uses_triton(torch.device("cuda"))
