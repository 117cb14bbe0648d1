"""Small tasks that must be learned, in seconds, under a plain Trainer."""

import pytest
import torch
import toys
from exhaustive_play import count_lost_positions
from run_helpers import (
    SHORT_RUN_SETTINGS,
    assert_identical,
    create_trainer,
    get_mean_score,
    train_module,
)

import lzapp

QUICK_DATA = {"env_steps": 2400, "warmup_steps": 300, "batch_size": 32, "val_episodes": 40}
SMALL_MODEL = {"targets": {"unroll": 2, "target_every": 20, "acting_every": 20, "reanalyse": 32}}
V1 = {"search": {"rule": "puct", "simulations": 16}}
V1["targets"] = SMALL_MODEL["targets"] | {"cut_traces": False, "off_policy_steps": 300}
V2 = {"targets": SMALL_MODEL["targets"] | {"value": "mixed", "mixed_age": 200}}
SHORT_PREFIX = {"network": {"prefix_horizon": 2}}


@pytest.mark.parametrize(
    "model",
    [
        lzapp.EfficientZero(**SMALL_MODEL, **SHORT_PREFIX),
        lzapp.EfficientZero(**V1, **SHORT_PREFIX),
        lzapp.EfficientZero(**V2, network={"prefix_horizon": 2, "projection_width": 32}),
        lzapp.MuZero(**SMALL_MODEL),
    ],
    ids=["EfficientZero", "V1", "V2", "MuZero"],
)
def test_learns_a_delayed_reward(model):
    assert get_mean_score(train_module(toys.CombinationLock, model, **QUICK_DATA)) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.001, "units": 1e4},
        {"scale": 10_000, "units": 1e-5},
        {"scale": 10_000, "unrewarded_steps": 80},
    ],
    ids=str,
)
def test_learns_at_any_scale_and_after_a_late_first_reward(options):
    module = train_module(
        toys.CombinationLock, SMALL_MODEL | SHORT_PREFIX, env_kwargs=options, **QUICK_DATA
    )
    assert get_mean_score(module, "is_success") == 1
    last_cue = module.agent().plan([[5 * options.get("units", 1), 2 * options.get("units", 1)]])
    assert last_cue.value.item() == pytest.approx(options["scale"], rel=0.2)


def test_learns_from_pixels():
    model = SMALL_MODEL | {
        "network": {"spatial": True, "channels": 8, "hidden": 64, "prefix_horizon": 2}
    }
    model |= {"optimizer": {"lr": 0.004}}
    model |= {"loss": {"shift": 1, "intensity": 0.05}, "search": {"simulations": 4}}
    assert (
        get_mean_score(train_module(toys.BrightHalf, model, **QUICK_DATA | {"env_steps": 1400}))
        == 1
    )


@pytest.mark.parametrize("loss", ["full", "simple"])
def test_learns_continuous_actions(loss):
    model = (
        SMALL_MODEL
        | SHORT_PREFIX
        | {"loss": {"continuous_policy": loss}, "search": {"c_scale": 1.0}}
    )
    data = QUICK_DATA | {"env_steps": 2400, "updates_per_step": 0.5}
    assert get_mean_score(train_module(toys.TargetAction, model, **data)) > -0.15  # -0.6 at random


GAME_DATA = {"env_steps": 6000, "envs": 32, "warmup_steps": 300, "updates_per_step": 0.05}


@pytest.mark.parametrize("algorithm", ["AlphaZero", "MuZero", "EfficientZero"])
def test_learns_a_game_by_self_play(algorithm):
    model = {"algorithm": algorithm, "search": {"simulations": 4, "val_simulations": 2}}
    model |= {"targets": {"acting_every": 10, "target_every": 10}}
    module = train_module(
        toys.Nim, model, **GAME_DATA, batch_size=32, opening_moves=2, val_episodes=0
    )
    states = torch.tensor([[stones, 0] for stones in range(1, 8)])
    plan = module.agent().plan(states)
    winning = states[:, 0] % 3 != 0
    assert (plan.action[winning] + 1).tolist() == [1, 2, 1, 2, 1]
    assert torch.equal(plan.value[:6] > 0, winning[:6])


def test_learns_against_a_bot():
    data = GAME_DATA | {"opponent": "random", "batch_size": 32, "val_episodes": 100}
    module = train_module(
        toys.Nim, SMALL_MODEL | SHORT_PREFIX | {"search": {"simulations": 8}}, **data
    )
    assert module.settings.algorithm == "EfficientZero"
    assert get_mean_score(module) > 0.6


def test_alphazero_learns_a_puzzle_whose_positions_repeat():
    module = train_module(
        toys.Ring, {"search": {"simulations": 8, "val_simulations": 8}}, **GAME_DATA
    )
    assert module.agent().plan(torch.arange(1, 9)[:, None]).action.tolist() == [0] * 4 + [1] * 4


def test_the_exhaustive_check_finds_an_untrained_agents_losses():
    module = train_module(
        "tictactoe", {"search": {"val_simulations": 1}}, **SHORT_RUN_SETTINGS | {"val_episodes": 0}
    )
    assert count_lost_positions(module.agent(), module.data.env_factory.game) > 0


def test_a_result_depends_on_the_seed_and_not_on_speed_or_validation():
    def train_weights(seed=0, sleep=0.0, **trainer):
        options = {"env_kwargs": {"sleep": sleep}, "trainer": create_trainer(**trainer)}
        return train_module(toys.Counter, seed=seed, **SHORT_RUN_SETTINGS, **options).state_dict()

    expected = train_weights()
    assert_identical(train_weights(sleep=0.005), expected)
    assert_identical(train_weights(val_check_interval=2), expected)
    with pytest.raises(AssertionError):
        assert_identical(train_weights(seed=1), expected)
