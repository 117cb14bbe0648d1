"""Layers, supports, losses and the use of the networks in search."""

import dataclasses
import math
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from networks import (
    AGENT_SETTINGS,
    CONTINUOUS_ACTIONS,
    DISCRETE_ACTIONS,
    IMAGE_SPACE,
    count_search_threads,
    create_learner,
    randomize_weights,
    sample_observations,
)
from replays import create_episode, create_replay, gather_batch
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close
from toys import Counter

import lzapp
from lzapp.datamodules.games.in_a_row import TicTacToe
from lzapp.datamodules.policy import AgentInput
from lzapp.datamodules.spaces.spaces import Spaces
from lzapp.lightning_modules.losses.auxiliary import MotionLoss
from lzapp.lightning_modules.networks.components import NetworkSpec
from lzapp.lightning_modules.networks.gaussian import SquashedGaussian
from lzapp.lightning_modules.networks.images import Augmentation
from lzapp.lightning_modules.networks.layers import create_conv_layer
from lzapp.lightning_modules.networks.normalization import RunningNormalizer
from lzapp.lightning_modules.networks.representation import CustomRepresentation
from lzapp.lightning_modules.networks.supports import (
    SqrtTwoHot,
    apply_value_transform,
    invert_value_transform,
)


def test_the_value_transform():
    assert_close(
        apply_value_transform(torch.tensor([3, -3, 1, 299.0])),
        torch.tensor([1.003, -1.003, 0.415214, 16.619508]),
    )
    values = torch.tensor([3, -3, 1e-6, -5e4, 0])
    assert_close(invert_value_transform(apply_value_transform(values)), values, atol=0, rtol=1e-5)


@pytest.mark.parametrize("bins", [3, 10, 601])
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_two_hot_targets_decode_to_themselves(bins, scale):
    support, values = SqrtTwoHot(bins, 10.0, 0.0), scale * torch.tensor([0, 0.013, -0.5, 1, -1])
    support.update_range(values, torch.ones(5))
    encoded = support.encode(values)
    assert_close(encoded.sum(1), torch.ones(5), atol=1e-4, rtol=0)
    assert ((encoded > 1e-4).sum(1) <= 2).all()
    assert_close(support.decode(encoded.log()), values, atol=1e-5 * scale, rtol=1e-4)


def test_the_support_grows_instead_of_clipping():
    support = SqrtTwoHot(41, 10.0, 0.0)
    assert support.encode(torch.zeros(1))[0, 20] == pytest.approx(1)
    for largest in (2.0, -5000.0, 1.0):
        support.update_range(value := torch.tensor([largest]), torch.ones(1))
        assert_close(support.decode(support.encode(value).log()), value, rtol=1e-3, atol=0)
    assert support.scale == 5000


def test_observations_are_standardised_in_any_unit():
    torch.manual_seed(0)
    rows = torch.randn(4000, 3) * torch.tensor([1e-6, 1e3, 0]) + torch.tensor([0, 1e6, 7.3])
    normalizer = RunningNormalizer(3)
    for batch in rows.split(100):
        normalizer.update_statistics(batch)
    # A geometric mean of the variances of batches of 100 lies 2% below the variance.
    assert_close(normalizer(rows).std(0), torch.tensor([1.01, 1.01, 0]), atol=0.01, rtol=0)
    assert_close(normalizer(rows).mean(0), torch.zeros(3), atol=0.01, rtol=0)


def test_the_squashed_gaussian_matches_torch():
    torch.manual_seed(0)
    policy, actions = (
        SquashedGaussian.from_outputs(torch.randn(5, 4)),
        torch.rand(5, 3, 2) * 1.8 - 0.9,
    )
    reference = TransformedDistribution(Normal(policy.mean, policy.std), TanhTransform())
    assert_close(policy.log_prob(actions), reference.log_prob(actions).sum(-1))
    assert SquashedGaussian.from_outputs(torch.zeros(1, 2)).std.item() == pytest.approx(
        math.log(1 + math.e) + 0.1
    )


def test_a_shift_is_a_crop_of_the_padded_image():
    image = torch.arange(2 * 30.0).view(1, 2, 5, 6)
    padded = torch.nn.functional.pad(image, [2] * 4, "replicate")
    shifted = Augmentation(torch.tensor([[-2, 1]]), torch.ones(1), max_shift=2).shift_image(image)
    assert torch.equal(shifted, padded[..., 0:5, 3:9])


def test_settings_reach_their_layers():
    network = create_learner(network={"lstm_width": 24, "bins": 11, "width": 20}).network
    assert network.prefix.recurrent_layer.weight.shape == (96, 24)
    unrolled = network(sample_observations(network.spaces, 2), torch.zeros(5, 2).long())
    assert (unrolled.latent.shape, unrolled.prefix.shape) == ((6, 2, 20), (5, 2, 11))
    muzero = create_learner(algorithm="MuZero").network
    assert not hasattr(muzero.prefix, "recurrent_layer") and not hasattr(muzero, "consistency")


@pytest.mark.parametrize("horizon", [1, 2, 5])
def test_search_resets_the_prefix_where_training_does(horizon):
    learner = randomize_weights(
        create_learner(
            network={"prefix_horizon": horizon}, targets={"unroll": 5}, search={"simulations": 7}
        )
    )
    network, observation = learner.network.eval(), sample_observations(learner.spaces, 1)
    agent = learner.create_agent()
    rewards, values = agent.rollout_model(
        AgentInput(observation), actions := torch.tensor([[0, 2, 1, 1, 0, 2, 1]])
    )

    unrolled = network(observation, actions.T)
    sums = torch.cat([chunk.cumsum(0) for chunk in rewards[0].split(horizon)])
    assert_close(sums, network.prefix_support.decode(unrolled.prefix)[:, 0], atol=1e-4, rtol=1e-3)
    assert_close(
        values[0], network.value_support.decode(unrolled.value)[:, 0], atol=1e-4, rtol=1e-3
    )

    # Every edge of a search has the reward that the model predicts along its path.
    agent = learner.create_agent(
        learner.settings.search.with_overrides({"simulations": 300, "c_scale": 0})
    )
    tree = (
        agent.get_tree_search()
        .run_search(AgentInput(observation), False, None, None, keep_tree=True)[1]
        .tree
    )
    path, node = [], 300
    while node:
        path, node = [node, *path], int(tree.parent[0, node])
    expected = agent.rollout_model(AgentInput(observation), tree.action[:, path])[0]
    assert len(path) > 3
    assert_close(tree.reward[:, path] * agent.return_scale, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("policy", ["repeat", "greedy"])
def test_an_mpc_edge_is_a_discounted_sum_of_rewards(policy):
    search = {"mpc_horizon": 3, "mpc_policy": policy, "discount": 0.5, "simulations": 1}
    learner = randomize_weights(
        create_learner(network={"prefix_horizon": 2}, search=search), seed=3
    )
    agent, observation = learner.create_agent(), sample_observations(learner.spaces, 1)
    tree = (
        agent.get_tree_search()
        .run_search(AgentInput(observation), False, None, None, keep_tree=True)[1]
        .tree
    )
    actions = [int(tree.action[0, 1])]
    for _ in range(2):
        logits = learner.network(observation, torch.tensor(actions)[:, None]).policy[-1, 0]
        actions.append(int(logits.argmax()) if policy == "greedy" else actions[0])

    (rewards,), (values,) = agent.rollout_model(AgentInput(observation), torch.tensor([actions]))
    expected = float(rewards @ torch.tensor([1, 0.5, 0.25]) + 0.125 * values[-1])
    assert tree.discount[0, 1] == 0.125
    q = (tree.reward + tree.discount * tree.value)[0, 1] * agent.return_scale
    assert float(q) == pytest.approx(expected, abs=1e-4)
    assert agent.estimate_value(observation[0][0, 0].numpy(), actions) == pytest.approx(
        expected, abs=1e-4
    )
    assert agent.estimate_value(observation[0][0, 0].numpy(), []) == pytest.approx(float(values[0]))


@pytest.mark.parametrize("horizon", [1, 3])
def test_search_with_zero_rollout_weight_values_each_action_by_one_model_step(horizon):
    search = {"trust": 0, "simulations": 12, "discount": 0.5, "mpc_horizon": horizon}
    learner = randomize_weights(create_learner(search=search))
    agent, observation = learner.create_agent(), sample_observations(learner.spaces, 1)
    tree = (
        agent.get_tree_search()
        .run_search(AgentInput(observation), False, None, None, keep_tree=True)[1]
        .tree
    )
    assert tree.visits[0].count_nonzero() == 4 and tree.parent[0, 1:4].tolist() == [0, 0, 0]
    expected = [
        agent.estimate_value(observation[0][0, 0].numpy(), [x])
        for x in tree.action[0, 1:4].tolist()
    ]
    assert (tree.reward[0, 1:4] * agent.return_scale).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_learned_game_passes_the_turn_on_every_edge():
    game = TicTacToe()
    agent = create_learner(game=game, algorithm="MuZero").create_agent()
    agent_input = game.create_agent_input(game.initial(1, None))
    tree = (
        agent.get_tree_search().run_search(agent_input, False, None, None, keep_tree=True)[1].tree
    )
    assert (tree.discount[0, 1:] == -1).all()


def test_continuous_candidates_are_widened_only_in_self_play():
    learner = create_learner(
        actions=CONTINUOUS_ACTIONS, search={"candidates": 16, "simulations": 40}
    )
    agent, agent_input = (
        learner.create_agent(),
        AgentInput(sample_observations(learner.spaces, 500)),
    )
    plan = agent.select_actions(agent_input, True, torch.Generator().manual_seed(0))
    spread = (
        plan.candidates.clamp(-0.99999, 0.99999).atanh().abs().median(0).values.mean(1) / 0.6745
    )
    assert_close(spread, torch.tensor([0] + [1.41] * 3 + [4.23] * 8 + [1] * 4), atol=0, rtol=0.15)
    assert (plan.action[:, None] == plan.candidates).all(2).any(1).all()
    assert_close(agent.select_actions(agent_input), agent.select_actions(agent_input))
    tree = (
        agent.get_tree_search().run_search(agent_input, False, None, None, keep_tree=True)[1].tree
    )
    assert tree.action[tree.parent > 0].max() == 1  # two candidates below the root


@pytest.mark.parametrize("count", [2, 7, 8])
def test_evaluation_candidates_are_antithetic(count):
    learner = create_learner(actions=CONTINUOUS_ACTIONS, search={"candidates": count})
    agent_input = AgentInput(sample_observations(learner.spaces, 1))
    mode, *others = learner.create_agent().select_actions(agent_input).candidates[0]
    assert not mode.any() and len(others) == count - 1
    unpaired = [x for x in others if not any(torch.allclose(x, -y) for y in others)]
    assert len(unpaired) == len(others) % 2
    assert all(x.norm() <= y.norm() for x in unpaired for y in others)


def test_masked_steps_do_not_reach_the_loss():
    learner = randomize_weights(create_learner(Counter.observation_space, Counter.action_space))
    batch = gather_batch(
        create_replay(create_episode([1, 2], "truncated"), unroll=3, td_steps=10), [0, 1]
    )
    modified = batch._replace(policy=batch.policy.clone(), action=batch.action.clone())
    modified = modified._replace(frames=(batch.frames[0].clone(),))
    modified.policy[:, 2:], modified.frames[0][:, 3:], modified.action[:, 2:] = 9, 9, 1
    learner.network.representation.update_statistics = (
        learner.network.stochasticity.update_estimate
    ) = lambda _: None
    assert_close(learner(modified, 0).terms, learner(batch, 0).terms)
    halved = batch._replace(weight=batch.weight / 2)
    half, whole = (x.total - x.terms["sameness"] for x in (learner(halved, 0), learner(batch, 0)))
    assert_close(half, whole / 2)  # the collapse penalty is per batch, and unweighted


@pytest.mark.parametrize("settings", [{}, AGENT_SETTINGS["grid"]], ids=["vector", "grid"])
def test_threads_share_a_large_batch_without_changing_its_plans(settings):
    learner = randomize_weights(create_learner(**settings))
    agent_input = AgentInput(sample_observations(learner.spaces, 301))
    alone, agent = learner.create_agent().select_actions(agent_input), learner.create_agent()
    torch.set_num_threads(2)
    try:
        assert_close(agent.select_actions(agent_input), alone)
        assert count_search_threads(agent._tree_searches) == 2
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_move_costs_one_batched_call_for_each_simulation():
    calls = []

    def step(state, action):
        calls.append(len(action))
        return lzapp.Step(state, torch.zeros(16, 3), *torch.ones(3, 16))

    lzapp.search(
        lzapp.Root(torch.zeros(16), torch.zeros(16, 3), torch.zeros(16)), step, lzapp.Puct()
    )
    assert calls == [16] * 50


@pytest.mark.parametrize("channels", [3, 8, 12])
def test_channel_padding_does_not_change_the_output(channels, monkeypatch):
    layer, grid = create_conv_layer(channels, 4, stride=2), torch.randn(2, channels, 7, 6)
    expected = layer(grid)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    torch.testing.assert_close(layer(grid), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("on_cpu", [True, False], ids=["by lines", "as on a GPU"])
def test_a_shift_treats_each_row_and_any_layout_alike(on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)
    images = torch.randint(255, (5, 9, 7, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    augmentation = Augmentation.sample_random(5, 3, 0.0, torch.device("cpu"))
    padded = torch.nn.functional.pad(images, [3] * 4, "replicate")
    for shifted, whole, (y, x) in zip(
        augmentation.shift_image(images), padded, augmentation.offsets + 3, strict=True
    ):
        assert torch.equal(shifted, whole[:, y : y + 9, x : x + 7])


def test_motion_is_the_largest_change_in_each_row_and_column():
    spaces = dataclasses.replace(
        Spaces.from_gym_spaces(IMAGE_SPACE, DISCRETE_ACTIONS), frame_stack=3
    )
    frames = torch.full((1, 4, 24, 20, 3), 255, dtype=torch.uint8)
    frames[0, 0] = 0  # too early to count
    frames[0, 3, 5, 7, 1] = 204
    motion = MotionLoss(NetworkSpec(spaces, (4,), create_learner().settings.network))
    unrolled = SimpleNamespace(latent=torch.zeros(2, 1, 4))
    inputs = SimpleNamespace(unrolled=unrolled, batch=SimpleNamespace(frames=[frames]))
    assert_close(motion(inputs), torch.tensor([[0], [2 * 0.2**2]]))
    with torch.no_grad():
        motion.head[-1].bias[[7, 20 + 5]] = 0.2
    assert_close(motion(inputs), torch.tensor([[2 * 0.2**2], [0]]))
    with pytest.raises(ValueError, match="frame_stack of at least 2"):
        create_learner(IMAGE_SPACE, loss={"motion": 1})
    with pytest.raises(ValueError, match="still frames"):
        create_learner(IMAGE_SPACE, loss={"motion": 1, "shift": 2})


def test_static_background_is_subtracted_from_images():
    def compute_latent(background):
        learner = randomize_weights(create_learner(IMAGE_SPACE, network={"centre_images": True}))
        learner.network.representation.update_statistics([background.expand(4, -1, -1, -1, -1)])
        scene = background.clone()
        scene[..., 3, 4, :] += 50
        return learner.create_agent().run_initial(scene)[0]

    backgrounds = torch.randint(200, (2, 1, 1, 24, 20, 3), dtype=torch.uint8)
    assert_close(*map(compute_latent, backgrounds), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_used_only_where_it_is_native(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    batch = gather_batch(create_replay(create_episode([1] * 3), unroll=3, td_steps=10), [0, 1])
    spaces = (Counter.observation_space, Counter.action_space)
    full, halved = (
        randomize_weights(create_learner(*spaces, optimizer={"bfloat16": enabled}))(
            batch, 0.0
        ).total
        for enabled in (False, True)
    )
    assert halved.dtype is torch.float32 and (halved != full) == native
    assert_close(halved, full, atol=0, rtol=0.02)


class RecordingEncoder(torch.nn.Flatten):
    def forward(self, image):
        self.seen = image
        return super().forward(image)


@pytest.mark.parametrize("shape", [(9, 8, 3), (3, 9, 8), (9, 8)], ids=str)
@pytest.mark.parametrize("stack", [1, 2])
def test_custom_encoder_gets_augmented_images_in_the_env_layout(shape, stack):
    spaces = Spaces.from_gym_spaces(gym.spaces.Box(0, 255, shape, "uint8"), DISCRETE_ACTIONS)
    spaces = dataclasses.replace(spaces, frame_stack=stack)
    settings = create_learner(network={"encoder": RecordingEncoder}).settings.network
    representation, (frames,) = (
        CustomRepresentation(spaces, settings),
        sample_observations(spaces, 1),
    )
    representation(
        [frames], Augmentation(torch.tensor([[1, -2]]), torch.tensor([0.5]), max_shift=2)
    )
    down, across = (2 + shape.index(side) for side in (9, 8))
    moved = frames.index_select(down, (torch.arange(9) + 1).clamp(0, 8))
    moved = moved.index_select(across, (torch.arange(8) - 2).clamp(0, 7))
    assert torch.equal(representation.encoder.seen, (moved if stack > 1 else moved[:, 0]) * 0.5)


def test_consistency_is_the_cosine_distance_with_a_detached_target():
    predicted = torch.tensor([[3.0, 0], [1, 1], [0, 2], [-1, 0]], requires_grad=True)
    real = torch.tensor([[5.0, 0]] * 4, requires_grad=True)
    loss = create_learner().network.consistency.compute_distance(predicted, real)
    assert_close(loss, torch.tensor([0, 1 - math.sqrt(0.5), 1, 2]))
    loss.sum().backward()
    assert real.grad is None and predicted.grad[2].tolist() == [-0.5, 0]
