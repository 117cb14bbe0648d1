"""The compiled update trains as PyTorch does, and falls back to PyTorch where it cannot."""

import copy
import dataclasses

import pytest
import pytorch_lightning as pl
import torch
import toys
from gymnasium.wrappers import TimeLimit
from run_helpers import SHORT_RUN_SETTINGS, assert_identical, create_trainer, train_module
from torch import nn
from torch.testing import assert_close

import lzapp
from lzapp.kernels.compiler import elementwise
from lzapp.kernels.compiler.program import Program
from lzapp.kernels.execution.compiled_function import CompiledFunction
from lzapp.lightning_modules import training_loop as loop

UPDATE_COUNT = 9
DATA = SHORT_RUN_SETTINGS | {"env_steps": 72, "warmup_steps": 40, "updates_per_step": 0.25}
# SGD, since Adam makes whole steps of gradients that are mere rounding.
SGD = {"optimizer": {"name": "sgd", "lr": 0.05, "max_grad_norm": 0.5}}


def create_multi_dim_env():
    return TimeLimit(toys.TargetAction(), 1000)


class UpdateRecorder(pl.Callback):
    """Records the mode and the loss of each update, and calls `change` after the third."""

    def __init__(self, change=None):
        self.change, self.modes, self.losses, self.run_count = change, [], [], 0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.modes.append(
            "full" if module._is_update_applied else "loss" if self.run_count else "eager"
        )
        self.losses.append(float(outputs["loss"]))
        self.run_count = 0
        if self.change and trainer.global_step == 3:
            self.change(module)


@pytest.fixture
def fit(monkeypatch):
    call = CompiledFunction.__call__

    def fit(model=SGD, env=toys.Counter, compiles=True, change=None, callbacks=list, **options):
        def run_and_count(function, *inputs):
            recorder.run_count += 1
            return call(function, *inputs)

        recorder = UpdateRecorder(change)
        monkeypatch.setattr(loop, "MIN_UPDATES_TO_COMPILE", 0 if compiles else UPDATE_COUNT + 1)
        monkeypatch.setattr(CompiledFunction, "__call__", run_and_count)
        trainer = create_trainer(callbacks=[recorder, *callbacks()], limit_val_batches=0, **options)
        pl.seed_everything(0, verbose=False)
        return train_module(
            env, model() if callable(model) else model, trainer=trainer, **DATA
        ), recorder

    return fit


def compare_with_eager(fit, *arguments, atol=1e-5, **options):
    (actual, recorder), (expected, eager) = (
        fit(*arguments, compiles=compiles, **options) for compiles in (True, False)
    )
    assert set(eager.modes) == {"eager"} and recorder.losses == pytest.approx(
        eager.losses, rel=1e-3
    )
    states = [
        (x.state_dict(), x.trainer.optimizers[0].state_dict()["state"]) for x in (actual, expected)
    ]
    assert_close(*states, atol=atol, rtol=1e-3)
    assert_close(
        *([weight.grad for weight in x.parameters()] for x in (actual, expected)),
        atol=1e-4,
        rtol=1e-2,
    )
    return recorder.modes[1:]


@pytest.mark.parametrize(
    ("model", "env"),
    [
        ({}, toys.Counter),
        (SGD, "Pendulum-v1"),
        ({"members": {"a": SGD, "b": SGD | {"algorithm": "MuZero"}}}, toys.Counter),
        (SGD | {"targets": {"value": "mixed", "mixed_after": 0.5, "mixed_age": 0}}, toys.Counter),
        (SGD | {"loss": {"shift": 1, "intensity": 0.05}}, toys.BrightHalf),
        (SGD | {"algorithm": "StochasticMuZero"}, toys.Counter),
        (SGD, create_multi_dim_env),
    ],
    ids=["adamw", "continuous", "team", "mixed", "pixels", "stochastic", "multi-dimensional"],
)
def test_compiled_updates_match_pytorch(fit, model, env):
    modes = compare_with_eager(fit, model, env, atol=1e-5 if model else 1e-4)
    assert modes == ["full"] * (UPDATE_COUNT - 1)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_default_update_calls_pytorch_only_for_random_numbers(fit, env, monkeypatch):
    bind, torch_calls = Program._bind_call, set()
    monkeypatch.setattr(
        Program, "_bind_call", lambda x, call: torch_calls.add(call.function) or bind(x, call)
    )
    assert fit({}, env)[1].modes[1:] == ["full"] * (UPDATE_COUNT - 1)
    assert torch_calls <= {torch.ops.aten.randn.default}


class GradientHalver(pl.Callback):
    def on_after_backward(self, trainer, module):
        next(module.parameters()).grad /= 2


class PenalizedModule(lzapp.EfficientZero):
    def training_step(self, batches, index):
        other = get_learner(self)(batches[0]._replace(reward=-batches[0].reward), 0.0).total
        penalty = next(self.parameters()).square().sum()
        return 3 * super().training_step(batches, index) + other + penalty


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": lambda: [GradientHalver()]},
        {"model": lambda: PenalizedModule(**SGD)},
        {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"},
    ],
    ids=["callback", "subclass", "clipping"],
)
def test_hooks_between_stages_receive_the_gradients(fit, options):
    assert set(compare_with_eager(fit, **options)) == {"loss"}


def get_learner(module):
    return next(iter(module.learners.values()))


def freeze_dynamics(module):
    get_learner(module).network.dynamics.requires_grad_(False)


def change_loss_weight(module):
    settings = get_learner(module).settings
    loss = dataclasses.replace(settings.loss, value=5.0)
    get_learner(module).settings = dataclasses.replace(settings, loss=loss)


def reallocate_tensors(module):
    for weight in module.parameters():
        weight.data = weight.data.clone()
    optimizer = module.trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def add_forward_hook(module):
    get_learner(module).network.prediction.register_forward_pre_hook(lambda _, x: x[0] * 2)


def add_optimizer_hook(module):
    module.trainer.optimizers[0].register_step_post_hook(lambda *_: freeze_dynamics(module))


class CallCounter(nn.Module):
    calls = 0

    def forward(self, x):
        CallCounter.calls += 1
        return x


def add_custom_layer(module):
    get_learner(module).network.prediction.trunk.append(CallCounter())


@pytest.mark.parametrize(
    ("change", "mode"),
    [
        (freeze_dynamics, "full"),
        (change_loss_weight, "full"),
        (reallocate_tensors, "full"),
        (add_optimizer_hook, "loss"),
        (add_forward_hook, "eager"),
        (add_custom_layer, "eager"),
    ],
)
def test_change_during_the_run_takes_effect(fit, change, mode):
    assert compare_with_eager(fit, change=change) == ["full"] * 2 + [mode] * (UPDATE_COUNT - 3)


def test_wrong_lowering_is_detected_without_side_effects(fit, monkeypatch):
    monkeypatch.setitem(elementwise.OPERATORS, "tanh_backward", lambda grad, y: grad * (1 - y))
    (actual, recorder), (expected, _) = (
        fit({}, "Pendulum-v1", compiles) for compiles in (True, False)
    )
    assert set(recorder.modes[2:]) == {"eager"}
    assert_identical(actual.state_dict(), expected.state_dict())


def test_resumed_run_is_bit_identical(fit, tmp_path):
    def save_checkpoint(module):
        module.trainer.save_checkpoint(tmp_path / "third.ckpt")

    uninterrupted, _ = fit({}, "Pendulum-v1", change=save_checkpoint)
    recorder, resumed = UpdateRecorder(), type(uninterrupted)()
    data = lzapp.SelfPlayDataModule("Pendulum-v1", **DATA)
    trainer = create_trainer(callbacks=[recorder], limit_val_batches=0)
    trainer.fit(resumed, datamodule=data, ckpt_path=tmp_path / "third.ckpt")
    assert recorder.modes == ["full"] * (UPDATE_COUNT - 3)
    assert_identical(resumed.state_dict(), uninterrupted.state_dict())
    assert_identical(
        copy.deepcopy(resumed.members).state_dict(), uninterrupted.members.state_dict()
    )


def test_divergence_is_reported_at_its_update(fit):
    def fill_with_nan(module):
        next(module.parameters()).data.fill_(torch.nan)

    with pytest.raises(lzapp.LzappError, match=r"At update 3 .* loss/"):
        fit(change=fill_with_nan)
