"""Targets are compared with hand-computed values."""

import pytest
import torch
from replays import create_episode, create_replay, gather_batch
from torch.testing import assert_close

from lzapp.configs.model_settings import TargetSettings
from lzapp.lightning_modules.losses.targets import compute_targets


def compute_episode_targets(
    *episodes,
    indices=(0,),
    discount=0.5,
    horizon=2,
    age=0,
    progress=0,
    segment_length=1000,
    **overrides,
):
    defaults = {"unroll": 2, "td_steps": 5, "bootstrap": "network"}
    settings = TargetSettings(**defaults | overrides)
    replay = create_replay(
        *episodes, unroll=settings.unroll, td_steps=settings.td_steps, segment_length=segment_length
    )
    return compute_targets(
        gather_batch(replay, list(indices), age), settings, discount, horizon, progress
    )


@pytest.mark.parametrize(("ending", "first"), [("terminated", 1.75), ("truncated", 2.75)])
def test_only_a_truncation_bootstraps(ending, first):
    next_episode = create_episode([100] * 6, values=[50] * 7)
    assert (
        compute_episode_targets(
            create_episode([1, 1, 1], ending, [3, 3, 3, 8]), next_episode
        ).value[0, 0]
        == first
    )


def test_steps_past_a_termination_are_absorbing():
    targets = compute_episode_targets(
        create_episode([1, 2], values=[9, 9, 9]), create_episode([7] * 9), unroll=4, horizon=1
    )
    assert targets.value.tolist() == [[2, 2, 0, 0, 0]]
    assert targets.prefix.tolist() == [[1, 2, 0, 0]]
    assert targets.has_target.all()
    assert targets.has_action.tolist() == [[True, True, False, False, False]]


@pytest.mark.parametrize("ending", ["truncated", None], ids=["truncation", "newest data"])
def test_steps_past_a_truncation_are_masked(ending):
    targets = compute_episode_targets(create_episode([1, 2], ending, [9, 9, 8]), unroll=4)
    assert targets.value[0, :2].tolist() == [4, 6]
    assert (
        targets.has_target.tolist()
        == targets.has_action.tolist()
        == [[True, True, False, False, False]]
    )


def test_the_prefix_resets_at_its_horizon():
    assert compute_episode_targets(create_episode([1, 2, 3, 4, 5]), unroll=4).prefix.tolist() == [
        [1, 3, 3, 7]
    ]


@pytest.mark.parametrize("segment_length", [1, 10])
def test_targets_do_not_depend_on_segment_length(segment_length):
    long = create_episode(list(range(25)), "truncated", list(range(26, 0, -1)))
    assert_close(
        compute_episode_targets(long, indices=range(25), segment_length=segment_length),
        compute_episode_targets(long, indices=range(25)),
    )


def test_n_step_and_lambda_returns():
    steps = create_episode([1, 2, 4, 8], values=[0, 10, 20, 40, 0], search_values=[0, 0, 60, 0, 0])
    assert compute_episode_targets(steps, td_steps=2).value.tolist() == [
        [1 + 1 + 5, 2 + 2 + 10, 4 + 4]
    ]
    assert compute_episode_targets(steps, td_steps=2, bootstrap="search").value[0, 0] == 1 + 1 + 15
    one_step, two_steps = 1 + 5, 1 + 1 + 5
    assert (
        compute_episode_targets(steps, td_steps=2, td_lambda=0.25).value[0, 0]
        == 0.75 * one_step + 0.25 * two_steps
    )


@pytest.mark.parametrize(("age", "steps"), [(0, 3), (99, 3), (100, 2), (10_000, 1)])
def test_the_off_policy_correction_shortens_old_returns(age, steps):
    targets = compute_episode_targets(
        create_episode([1] * 9), discount=1.0, td_steps=3, off_policy_steps=100, age=age
    )
    assert targets.value[0, 0] == steps


@pytest.mark.parametrize(("cut", "expected"), [(True, [1 + 30, 30, 1]), (False, [3, 2, 1])])
def test_a_return_stops_at_an_action_that_search_rejects(cut, expected):
    steps = create_episode([1, 1, 1], values=[20, 30, 40, 0])
    steps.policy_outputs[0].policy[1, 0] = torch.tensor([0.0, 1.0])
    assert compute_episode_targets(steps, discount=1.0, cut_traces=cut).value.tolist() == [expected]


@pytest.mark.parametrize(
    ("kind", "progress", "age", "expected"),
    [("search", 0, 0, 7), ("mixed", 0.2, 9000, 1), ("mixed", 0.5, 10, 1), ("mixed", 0.5, 9000, 7)],
)
def test_search_based_and_mixed_values(kind, progress, age, expected):
    steps = create_episode([1], search_values=[7, 7])
    assert compute_episode_targets(
        steps, value=kind, progress=progress, age=age
    ).value.tolist() == [[expected, 0, 0]]


@pytest.mark.parametrize(
    ("rewards", "players", "expected"),
    [
        ([0, 0, 1], [0, 1, 0, 1], [1, -1, 1]),
        ([0, 0, 0], [0, 1, 0, 1], [0, 0, 0]),
        ([0, 0, 1], [0, 1, 1, 0], [-1, 1, 1]),
        ([2, 3, 1], [1, 0, 1, 0], [0, 2, 1]),
    ],
    ids=["win", "draw", "extra turn", "intermediate rewards"],
)
def test_two_player_signs(rewards, players, expected):
    game = create_episode(rewards, values=[0.5] * 4, players=players)
    assert compute_episode_targets(game, discount=1.0).value.tolist() == [expected]
    assert (
        compute_episode_targets(game, indices=range(3), discount=1.0, unroll=0).value[:, 0].tolist()
        == expected
    )
