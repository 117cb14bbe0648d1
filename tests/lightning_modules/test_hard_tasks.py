"""A small task of each hard kind, which the default model must learn."""

import pytest
import tasks
import torch
from run_helpers import create_trainer, get_mean_score, train_module

import lzapp
from lzapp.datamodules.policy import AgentInput

SMALL_DATA = {"env_steps": 2400, "warmup_steps": 600, "batch_size": 64, "validations": 1}


def get_rollout_weight(module):
    return module.agent().network.stochasticity.get_rollout_weight(None).item()


def create_outlier_observation_env():
    return tasks.Glitched(tasks.FarFromZero(), torch.finfo(torch.float32).max)


@pytest.mark.parametrize("env", [tasks.Penalised, create_outlier_observation_env])
def test_one_outlier_does_not_stop_learning(env, monkeypatch):
    monkeypatch.setattr(tasks.RareEventWrapper, "instances", [])
    module = train_module(env, **SMALL_DATA)
    replay = module.loop.replay.get_arrays()
    assert replay["reward"].min() == -1e4 or replay["frames.0"].max() > 1e38
    assert get_mean_score(module) == 10


class RarePenalty(tasks.TabularEnv):
    """Action 0 gives reward 1, and action 1 gives 2 or, once in 50, `-loss`. It has one state."""

    start, actions, steps = (0,), 2, 20

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def get_transitions(self, state, action):
        outcomes = [(0.98, 2), (0.02, -self.loss)] if action else [(1.0, 1)]
        return [(probability, state, reward, False) for probability, reward in outcomes]


@pytest.mark.parametrize(("loss", "bets"), [(20, True), (200, False)])
def test_a_rare_penalty_counts_at_its_expected_cost(loss, bets):
    data = {"env_steps": 8000, "warmup_steps": 4000, "val_episodes": 0}  # to see enough losses
    module = train_module(RarePenalty, env_kwargs={"loss": loss}, **data)
    agent = module.agent()
    replay = module.loop.replay.get_arrays()
    reward = replay["reward"][(replay["reward"] == 2) | (replay["reward"] < 0)]
    predicted = agent.rollout_model(AgentInput((torch.zeros(1, 1, 1),)), torch.ones(1, 1).long())[0]
    assert get_rollout_weight(module) > 0.9  # so prioritised replay oversamples the losses
    assert 2 - predicted.item() == pytest.approx(2 - reward.mean().item(), rel=0.35)
    assert agent.act([0.0]) == bets


def test_stochastic_task_with_reward_offset_is_learned_with_low_rollout_weight():
    module = train_module(tasks.Salaried, **SMALL_DATA | {"env_steps": 9600}, val_episodes=100)
    random_return, optimum = tasks.Salaried().compute_reference_returns()
    assert (get_mean_score(module) - random_return) / (optimum - random_return) > 0.9
    assert get_rollout_weight(module) < 0.2

    module.trainer.save_checkpoint("salaried.ckpt")
    changed = lzapp.EfficientZero(search={"discount": 0.9})
    trainer = create_trainer()
    data = lzapp.SelfPlayDataModule(tasks.Salaried, **SMALL_DATA)
    with pytest.raises(lzapp.LzappError, match="discount cannot change"):
        trainer.fit(changed, datamodule=data, ckpt_path="salaried.ckpt")


class DeterministicWalk(tasks.Salaried):
    start = (4,)

    def get_transitions(self, state, action):
        position = max(-5, min(state[0] + action - 1, 5))
        return [(1.0, (position,), -abs(position), False)]


def test_deterministic_variant_is_learned_with_high_rollout_weight():
    module = train_module(DeterministicWalk, **SMALL_DATA | {"env_steps": 12000}, val_episodes=1)
    assert get_mean_score(module) == -6 and get_rollout_weight(module) > 0.8
