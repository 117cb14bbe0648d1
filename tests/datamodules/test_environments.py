"""Spaces, wrappers, limits and Atari, from the environment to replay and validation."""

import warnings
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from run_helpers import SHORT_RUN_SETTINGS, get_mean_score, train_module

import lzapp
from lzapp.datamodules.replay.storage import TERMINATED, TRUNCATED
from lzapp.datamodules.spaces.spaces import Spaces

TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"


def get_first_env_values(module, field, count):
    array = module.loop.replay.get_arrays()[field]
    return array[:count].flatten().tolist()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("end_type", ["terminated", "truncated", "both"])
def test_each_episode_stores_its_steps_and_its_last_observation(mode, end_type):
    def make_vector(num_envs):
        return SyncVectorEnv([lambda: toys.Counter(3, end_type)] * num_envs, autoreset_mode=mode)

    module = train_module(
        make_vector if mode else lambda: toys.Counter(3, end_type),
        **SHORT_RUN_SETTINGS,
        segment_steps=2,
    )
    assert get_first_env_values(module, "frames.0", 8) == [0, 1, 2, 3] * 2
    assert get_first_env_values(module, "reward", 8) == [1, 2, 3, 0] * 2
    assert (
        get_first_env_values(module, "step_type", 8)
        == [0, 0, 0, TRUNCATED if end_type == "truncated" else TERMINATED] * 2
    )
    assert module.scores["return"] == [6] * 4


@pytest.mark.parametrize(
    ("env", "options", "traits"),
    [
        ("FrozenLake-v1", {}, {"few_actions"}),
        ("Blackjack-v1", {}, {"few_actions"}),
        (TAXI, {"is_rainy": True}, set()),
        ("CartPole-v1", {}, {"few_actions"}),
        ("CartPole-v1", {"max_episode_steps": 1000}, {"few_actions", "long_episodes"}),
    ],
)
def test_defaults_follow_from_the_kind_of_environment(env, options, traits):
    actual = lzapp.SelfPlayDataModule(env, env_kwargs=options).env_factory.traits
    assert actual == {"environment", "one_player", "discrete", *traits}


@pytest.mark.parametrize("kind", list(toys.SPACES)[:-2])
def test_every_kind_of_space_trains_and_acts(kind):
    spatial = (
        {"network": {"spatial": True, "channels": 4}} if kind in ("mixed", "channels_first") else {}
    )
    agent = train_module(
        toys.RandomObservations,
        spatial,
        env_kwargs={"kind": kind},
        frame_stack=2,
        **SHORT_RUN_SETTINGS,
    ).agent()
    env = toys.RandomObservations(kind)
    assert env.action_space.contains(agent.act(env.reset(seed=0)[0]))


@pytest.mark.parametrize(
    ("kind", "cause"), [("sequence", "'items' is Sequence"), ("unbounded", "unbounded")]
)
def test_unsupported_spaces_are_named(kind, cause):
    with pytest.raises(lzapp.LzappError, match=cause):
        lzapp.SelfPlayDataModule(toys.RandomObservations, env_kwargs={"kind": kind})


@pytest.mark.parametrize(
    "options",
    [{"mask": "info"}, {"mask": "observation"}, {"kind": "multi", "mask": "tuple"}],
    ids=str,
)
@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_masks_apply_in_acting_and_reanalysis(options, rule):
    model = {"search": {"rule": rule}, "targets": {"target_every": 1, "reanalyse": 512}}
    arrays = train_module(
        toys.RandomObservations, model, env_kwargs=options, **SHORT_RUN_SETTINGS
    ).loop.replay.get_arrays()
    reanalysed = (arrays["0.weight_version"] > 0) & (arrays["0.weight_version"] < 1000)
    assert reanalysed.sum() > 50
    assert arrays["0.policy"][reanalysed][~arrays["legal"][reanalysed]].sum() == 0
    torch.testing.assert_close(arrays["0.policy"][reanalysed].sum(1), torch.ones(reanalysed.sum()))


def test_actions_decode_to_env_space():
    shifted = Spaces.from_gym_spaces(*toys.SPACES["shifted"]).actions
    assert shifted.decode(torch.arange(3)).tolist() == [-1, 0, 1]
    box = Spaces.from_gym_spaces(
        toys.TargetAction.observation_space, toys.TargetAction.action_space
    ).actions
    assert box.decode(torch.tensor([[-1.0, 1], [1, -1]])).tolist() == [[0, 9], [1, -5]]
    multi = Spaces.from_gym_spaces(*toys.SPACES["multi"]).actions
    assert multi.encode(multi.decode(torch.arange(6))).tolist() == list(range(6))


def test_warm_up_reaches_both_bounds():
    actions = train_module(toys.TargetAction, **SHORT_RUN_SETTINGS).loop.replay.get_arrays()[
        "action"
    ]
    assert actions.amin(0).tolist() == [-1, -1] and actions.amax(0).tolist() == [1, 1]


def test_order_of_keys_does_not_matter():
    spaces, (observations, _) = Spaces.from_gym_spaces(*toys.SPACES["mixed"]), toys.SPACES["mixed"]
    observation = observations.sample()
    backwards = dict(reversed(observation.items()))
    torch.testing.assert_close(spaces.encode(observation, False), spaces.encode(backwards, False))


def test_short_episodes_are_not_favoured_in_validation():
    assert (
        get_mean_score(train_module(toys.UnevenLengths, **SHORT_RUN_SETTINGS | {"val_episodes": 2}))
        == 50.5
    )
    assert (
        len(
            train_module(toys.Counter, **SHORT_RUN_SETTINGS | {"val_episodes": 131}).scores[
                "return"
            ]
        )
        == 131
    )


def test_wrappers_repeats_and_limits_apply_in_subprocesses():
    options = {"env_kwargs": {"length": 99}, "wrappers": [{"toys.ScaledReward": {"factor": 10}}]}
    module = train_module(
        "toys:Counter",
        subprocess=True,
        action_repeat=2,
        max_episode_steps=2,
        **options,
        **SHORT_RUN_SETTINGS,
    )
    assert module.scores["return"] == [100] * 4
    assert get_first_env_values(module, "step_type", 3) == [0, 0, TRUNCATED]
    module.data.close()


def test_max_episode_steps_raises_registered_limit():
    assert (
        get_mean_score(
            train_module("MountainCar-v0", max_episode_steps=230, **SHORT_RUN_SETTINGS), "length"
        )
        == 230
    )


def test_factory_may_take_arrays():
    module = train_module(
        lambda length: toys.Counter(length[0]),
        env_kwargs={"length": np.array([2])},
        **SHORT_RUN_SETTINGS,
    )
    assert module.get_checkpoint_metadata()["config"]["data"]["env_kwargs"] == {"length": [2]}


def create_atari_vec_env(training):
    pytest.importorskip("ale_py")
    data = lzapp.SelfPlayDataModule("ALE/MsPacman-v5")
    data.resolve_settings(lzapp.EfficientZero())
    vec_env = data.env_factory.create_vec_env([0, 1], 0, training, torch.device("cpu"))
    vec_env.reset()
    return vec_env


@pytest.mark.parametrize("training", [True, False])
def test_atari_clips_and_counts_lives_only_in_training(training):
    vec_env, results = create_atari_vec_env(training), []
    assert vec_env.agent_input.observation[0].dtype == torch.uint8
    while not results or 0 not in results[-1].episode_metrics:
        results.append(vec_env.step(torch.tensor([3, 2])))
    rewards, game = [result.reward[0] for result in results], results[-1].episode_metrics[0]
    assert sum(result.terminated[0] for result in results) == (3 if training else 1)
    assert set(rewards) == ({0, 1} if training else {0, 10})
    assert game["return"] == 10 * np.count_nonzero(rewards)
    assert game["human_normalised"] == pytest.approx((game["return"] - 307.3) / (6951.6 - 307.3))


def test_atari_skips_four_frames_and_replays_exactly():
    vec_env, other = create_atari_vec_env(True), create_atari_vec_env(True)
    for step in range(120):
        vec_env.step(torch.tensor([step % 5, 2]))
    assert not other.load_state_dict(vec_env.state_dict()).any()
    frames = [vec_env.envs.step(np.array([0, 0]))[4]["episode_frame_number"][0] for _ in range(2)]
    assert frames[1] - frames[0] == 4


def test_atari_validation_steps_only_active_games_with_equal_results():
    pytest.importorskip("ale_py")
    short = {"max_num_frames_per_episode": 200}
    env_factory = lzapp.SelfPlayDataModule("ALE/MsPacman-v5", env_kwargs=short).env_factory
    batched, independent = (
        env_factory.create_vec_env([0, 1], 0, x, torch.device("cpu")) for x in (True, False)
    )
    independent.episode_quota[:] = 1, 2
    for vec_env in (batched, independent):
        vec_env.reset()
    sends, steps = [mock.Mock(wraps=game.send) for game in independent.envs.emulators], np.zeros(2)
    for game, send in zip(independent.envs.emulators, sends, strict=True):
        game.send = send
    while independent.episode_indices[1] < 2:
        is_active = independent.episode_indices < independent.episode_quota
        observation = [
            vec_env.step(torch.tensor([3, 2])).final.observation[0]
            for vec_env in (batched, independent)
        ]
        assert torch.equal(observation[0][is_active], observation[1][is_active])
        steps += is_active
    assert [send.call_count for send in sends] == steps.tolist() and steps[0] < steps[1]


def test_hooks_on_registered_env_cause_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        lzapp.SelfPlayDataModule(lambda: toys.ScaledReward(gym.make("CartPole-v1")))
    assert not [str(x.message) for x in caught if "Env.reset" in str(x.message)]
