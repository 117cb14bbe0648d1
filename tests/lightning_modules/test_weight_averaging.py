"""The averaged weights replace the trained ones only if validation finds them no worse."""

import copy
import math
from unittest.mock import Mock

import pytest
import pytorch_lightning as pl
import torch
from bandits import POLICY_BIAS, Bandit, ConstantReward, ForcedPolicies, make_bias
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    get_mean_score,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
    train_module,
)
from torch import nn

import lzapp
from lzapp.lightning_modules.networks.normalization import RunningNormalizer
from lzapp.lightning_modules.weight_averaging import (
    TailAverager,
    get_averaged_tensors,
    load_averaged_weights,
)

DATA = {
    "env_steps": 160,
    "envs": 4,
    "warmup_steps": 32,
    "batch_size": 8,
    "updates_per_step": 0.25,
    "val_episodes": 4,
}


class WeightRecorder(pl.Callback):
    """Records the first learner's state at the start, after each update, and at the end."""

    def __init__(self):
        self.states = []

    def record_state(self, trainer, module, *_):
        learner, *_ = module.learners.values()
        self.states.append(copy.deepcopy(learner.network.state_dict()))

    on_train_start = on_train_batch_end = on_train_end = record_state


def record_states(averaged, data=DATA, **trainer_options):
    recorder = WeightRecorder()
    model = {"optimizer": {"averaged": averaged}, "network": {"memory": True}}
    trainer = create_trainer(callbacks=[recorder], **trainer_options)
    (learner,) = train_module(ConstantReward, model, trainer=trainer, **data).learners.values()
    return learner, recorder.states


def fit_bandit(*callbacks, data=None, **options):
    trainer = {"accelerator": "cpu", "enable_progress_bar": False, "callbacks": [*callbacks]}
    data = DATA | {"validations": 1} | (data or {})
    return lzapp.fit(Bandit, seed=0, data=data, trainer=trainer, **options)


def get_network_state(checkpoint):
    return {key.split(".", 3)[3]: value for key, value in checkpoint["state_dict"].items()}


def test_averaging_leaves_training_unchanged_and_ends_on_the_mean():
    _, expected = record_states(0.0)
    learner, actual = record_states(0.25)
    assert_identical(actual[:-1], expected[:-1])
    window = expected[:-1][-((len(expected) - 2) // 4) :]
    assert len(window) > 2
    averaged = get_averaged_tensors(learner.network)
    assert "representation.part_encoders.0.normalizer.mean" in averaged
    excluded = ("value_support.", "prefix_support.", "stochasticity.")
    assert not any(name.startswith(excluded) for name in averaged)
    for name, weight in actual[-1].items():
        samples = torch.stack([state[name] for state in window]).double()
        if name.endswith("normalizer.mean"):
            gains = torch.stack([state[name.removesuffix("mean") + "gain"] for state in window])
            samples *= gains / gains.mean(0)
        average = samples.mean(0).to(weight)
        torch.testing.assert_close(weight, average if name in averaged else expected[-1][name])
    assert not all(torch.equal(actual[-1][name], expected[-1][name]) for name in averaged)
    for agent in learner.get_frozen_agents().values():
        assert_identical(agent.network.state_dict(), actual[-1])


@pytest.mark.parametrize(
    ("data", "options"), [({"val_episodes": 0}, {}), ({}, {"limit_val_batches": 0})]
)
def test_run_without_validation_keeps_trained_weights(data, options):
    learner, states = record_states(0.5, DATA | data, **options)
    assert_identical(states[-1], states[-2])
    assert "mean" not in learner.get_training_state()


@pytest.mark.parametrize(("trained", "averaged"), [(1, 0), (0, 1)])
def test_outputs_and_extended_run_use_the_better_weights(trained, averaged):
    result = fit_bandit(ForcedPolicies([(trained, averaged)]))
    last = load_checkpoint(result.folder)
    state = get_network_state(last)
    assert_identical(state[POLICY_BIAS], make_bias(1))
    assert_identical(get_network_state(load_checkpoint(result.folder, "best.ckpt")), state)
    assert_identical(result.agent.network.state_dict(), state)
    assert read_metric_column(result.folder, "val/return") == [3]
    (copies,) = last["lzapp"]["training_states"].values()
    assert "mean" not in copies
    for name in ("actor", "target"):
        assert not torch.equal(copies[name][POLICY_BIAS], make_bias(0))
        assert torch.equal(copies[name][POLICY_BIAS], make_bias(1)) == bool(averaged)

    recorder = WeightRecorder()
    fit_bandit(recorder, data={"env_steps": 176}, ckpt_path=result.folder / "last.ckpt")
    assert_identical(recorder.states[0], state)


@pytest.mark.parametrize("observer_actions", [(1, 0), (0, 1)])
@pytest.mark.parametrize("controller_actions", [(1, 0), (0, 1)])
def test_each_team_member_keeps_its_better_weights(controller_actions, observer_actions):
    model = {"members": {"controller": {}, "observer": {}}, "observers": ["observer"]}
    trainer = create_trainer(callbacks=[ForcedPolicies([controller_actions, observer_actions])])
    module = train_module(Bandit, model, trainer=trainer, **DATA)
    assert get_mean_score(module) == 3
    for learner in module.learners.values():
        assert_identical(learner.network.state_dict()[POLICY_BIAS], make_bias(1))


class InterruptedEvaluation(pl.Callback):
    """Interrupts the validation from its second evaluation on, which is that of the mean."""

    def on_validation_start(self, trainer, module):
        evaluator = module.data.evaluator
        compute_scores = evaluator.compute_scores

        def play_then_interrupt(*arguments):
            scores = compute_scores(*arguments)
            evaluator.should_stop = lambda: True
            return scores

        evaluator.compute_scores = play_then_interrupt


def test_interrupted_comparison_keeps_trained_weights_and_the_mean():
    trainer = create_trainer(callbacks=[ForcedPolicies([(0, 1)]), InterruptedEvaluation()])
    (learner,) = train_module(Bandit, trainer=trainer, **DATA).learners.values()
    assert_identical(learner.network.state_dict()[POLICY_BIAS], make_bias(0))
    assert_identical(learner.get_training_state()["mean"][POLICY_BIAS], make_bias(1))


def test_checkpoint_from_before_the_final_validation_resumes_to_the_same_weights():
    checkpoint = pl.callbacks.ModelCheckpoint(".", "step", every_n_train_steps=32)
    trainer = create_trainer(callbacks=[checkpoint], enable_checkpointing=True)
    expected = train_module(ConstantReward, trainer=trainer, **DATA)
    assert trainer.global_step == 32
    resumed = lzapp.EfficientZero()
    data = lzapp.SelfPlayDataModule(ConstantReward, **DATA)
    create_trainer().fit(resumed, datamodule=data, ckpt_path="step.ckpt")
    assert_identical(resumed.state_dict(), expected.state_dict())


class CountEvaluations(pl.Callback):
    """Counts evaluations. With `action`, it forces that policy after the weights are selected."""

    def __init__(self, action):
        self.action = action

    def on_validation_start(self, trainer, module):
        evaluator = module.data.evaluator
        evaluator.compute_scores = self.compute_scores = Mock(wraps=evaluator.compute_scores)

    def on_validation_batch_start(self, trainer, module, *_):
        if self.action is not None:
            module.learners["agent"].network.state_dict()[POLICY_BIAS][:] = 2 * make_bias(
                self.action
            )


@pytest.mark.parametrize("actions", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("action", "evaluation_count"), [(None, 2), (0, 3)])
def test_final_validation_replays_only_changed_weights(actions, action, evaluation_count):
    counter = CountEvaluations(action)
    trainer = create_trainer(callbacks=[ForcedPolicies([actions]), counter])
    module = train_module(Bandit, trainer=trainer, **DATA)
    assert counter.compute_scores.call_count == evaluation_count
    assert (get_mean_score(module) == 3) == (action is None)


class UnequalEpisodeCounts(pl.Callback):
    """The mean is worse on the shared episode, and only it gets to a further, easier one."""

    def on_validation_start(self, trainer, module):
        results = iter([[2.0], [1.0, 9.0]])
        module.data.evaluator.compute_scores = lambda *_: {"return": next(results, [2.0])}


def test_comparison_uses_only_episodes_that_both_played():
    trainer = create_trainer(callbacks=[ForcedPolicies([(1, 0)]), UnequalEpisodeCounts()])
    (learner,) = train_module(Bandit, trainer=trainer, **DATA).learners.values()
    assert_identical(learner.network.state_dict()[POLICY_BIAS], make_bias(1))


class DivergingBandit(Bandit):
    """Once `diverges` is set, action 0 gives a NaN reward."""

    diverges = False

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, math.nan if self.diverges and action == 0 else reward, *rest


def test_mean_on_which_the_environment_fails_is_rejected(monkeypatch, capsys):
    def enable_divergence(*_):
        monkeypatch.setattr(DivergingBandit, "diverges", True)

    hooks = pl.callbacks.LambdaCallback(on_validation_start=enable_divergence)
    trainer = create_trainer(callbacks=[ForcedPolicies([(1, 0)]), hooks], num_sanity_val_steps=0)
    module = train_module(DivergingBandit, trainer=trainer, **DATA)
    assert get_mean_score(module) == 3
    assert_identical(module.learners["agent"].network.state_dict()[POLICY_BIAS], make_bias(1))
    assert "averaged weights are rejected" in capsys.readouterr().err


class InvertedAgentModule(lzapp.EfficientZero):
    """Its agent prefers the action that the network does not."""

    def agent(self):
        agent = super().agent()
        weights = agent.network.state_dict()
        agent.load_weights(weights | {POLICY_BIAS: weights[POLICY_BIAS].flip(0)})
        return agent


@pytest.mark.parametrize("actions", [(1, 0), (0, 1)])
def test_weights_are_selected_for_the_agent_of_a_subclass(actions):
    trainer = create_trainer(callbacks=[ForcedPolicies([actions])])
    module = train_module(Bandit, InvertedAgentModule(), trainer=trainer, **DATA)
    assert module.agent().act([0.0] * 4) == 1
    assert get_mean_score(module) == 3


class AnnealedEncoder(nn.Module):
    """Has a buffer, a frozen parameter and extra state that follow its training calls."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)
        self.call_count = 0
        self.norm = nn.BatchNorm1d(8)
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)
        self.register_buffer("temperature", torch.ones(()))

    def get_extra_state(self):
        return {"call_count": self.call_count}

    def set_extra_state(self, state):
        self.call_count = state["call_count"]

    def forward(self, observation):
        if self.training:
            self.call_count += 1
            self.temperature *= 0.9
            self.gain *= 0.9
        return self.norm(self.linear(observation))


def test_user_state_is_not_averaged():
    recorder = WeightRecorder()
    model = {"network": {"encoder": AnnealedEncoder}}
    train_module(ConstantReward, model, trainer=create_trainer(callbacks=[recorder]), **DATA)
    *_, trained, final = recorder.states
    for name in ("temperature", "gain", "norm.running_mean", "_extra_state"):
        key = f"representation.encoder.{name}"
        assert_identical(final[key], trained[key])
    key = "representation.encoder.linear.weight"
    assert not torch.equal(final[key], trained[key])


def test_accepted_mean_plays_a_promotion_match():
    run_directory = run_command(
        f"fit --config tictactoe {TINY_RUN_OPTIONS} --model.optimizer.averaged 0.5"
    )
    last = load_checkpoint(run_directory)
    best = load_checkpoint(run_directory, "best.ckpt")
    (copies,) = last["lzapp"]["training_states"].values()
    assert last["lzapp"]["promotions"] == best["lzapp"]["promotions"] > 0
    assert_identical(get_network_state(best), dict(copies["best_agent"]))


def test_run_resumed_within_the_averaging_window_ends_on_the_same_weights():
    fit = f"fit --config cartpole {TINY_RUN_OPTIONS} --seed_everything 1"
    fit += " --model.optimizer.averaged 0.9"
    reference = run_command(fit)
    resumed = run_command(
        f"{fit} --trainer.max_steps {load_checkpoint(reference)['global_step'] - 2}"
    )
    (copies,) = load_checkpoint(resumed)["lzapp"]["training_states"].values()
    assert copies["mean_sample_count"] > 0
    run_command(f"fit --ckpt_path {resumed}/last.ckpt")
    assert_identical(load_training_state(resumed), load_training_state(reference))


def test_averaged_normalizer_computes_the_mean_output_when_statistics_drift():
    layer = RunningNormalizer(2)
    network = nn.Sequential(layer)
    averager = TailAverager(1.0)
    rows = torch.tensor([[0.0, 1.0], [3.0, 1.0]])
    outputs = []
    for update in range(1, 11):  # the second feature never varies, so its gain stays 0
        layer.mean[0], layer.gain[0] = -0.6 * update, 0.25 - 0.013 * update
        averager.update_average(network, update, 10)
        outputs.append(network(rows))
    load_averaged_weights(network, averager.weights)
    torch.testing.assert_close(network(rows), torch.stack(outputs).mean(0))


@pytest.mark.parametrize(("updates", "expected"), [(1000, 903.0), (2000, 1804.0), (850, 815.0)])
def test_mean_follows_a_changed_budget(updates, expected):
    layer = nn.Linear(1, 1)
    averager = TailAverager(0.2)
    layer.bias.data.fill_(-math.inf)
    for update in range(1, updates + 1):
        layer.weight.data.fill_(update)
        averager.update_average(layer, update, 1000 if update <= 820 else updates)
    assert averager.weights["weight"].item() == pytest.approx(expected, abs=15)
    assert averager.weights["bias"].item() == -math.inf
    assert layer.weight.item() == updates
