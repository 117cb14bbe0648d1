"""All copies of a user's component compute the same function, or the component is refused."""

import array
import collections
import dataclasses
import functools
import logging
import random
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import pytorch_lightning as pl
import torch
import toys
from networks import create_learner, randomize_weights, sample_observations
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    create_trainer,
    load_checkpoint,
    run_command,
    train_module,
)
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import lzapp
from lzapp.commands.export import export_agent
from lzapp.datamodules.policy import AgentInput
from lzapp.kernels.execution.cpu_runner import CpuRunner
from lzapp.kernels.execution.fallbacks import report_fallback
from lzapp.kernels.execution.llvm_backend import LlvmBackend
from lzapp.kernels.execution.onnx_backend import OnnxBackend
from lzapp.lightning_modules import training_loop as loop
from lzapp.lightning_modules.networks.component_guard import ComponentGuards
from lzapp.lightning_modules.networks.python_state import PythonState

GLOBAL_GAIN = 1.0


class FadeInEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.call_count = nn.Linear(4, 16), 0

    @property
    def gain(self):
        return min(1.0, self.call_count / 20)

    def forward(self, observation):
        self.call_count += self.training
        return self.gain * self.linear(observation)


class ExtraStateEncoder(FadeInEncoder):
    capturable = True

    def get_extra_state(self):
        return {"call_count": self.call_count}

    def set_extra_state(self, state):
        self.call_count = state["call_count"]


class LoggingEncoder(FadeInEncoder):
    def forward(self, observation):
        self.call_count += 1
        self.last_output = self.linear(observation)
        return self.last_output


def test_a_python_counter_that_changes_the_output_is_refused():
    with pytest.raises(lzapp.LzappError, match=r"FadeInEncoder .*encoder\.call_count") as error:
        train_module("CartPole-v1", {"network": {"encoder": FadeInEncoder}}, **SHORT_RUN_SETTINGS)
    assert "\n" not in str(error.value)


def test_attributes_that_do_not_affect_the_output_may_change():
    module = train_module(
        "CartPole-v1", {"network": {"encoder": LoggingEncoder}}, **SHORT_RUN_SETTINGS
    )
    assert module.agent().network.representation.encoder.call_count > 8


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def make_closure():
    value = 1.0

    def set_value(new_value):
        nonlocal value
        value = new_value

    return lambda: value, set_value


class Gains(nn.Module):
    """Multiplies its input by one value of each kind of Python state."""

    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.nested = types.SimpleNamespace(schedule={"gains": [1.0]})
        self.slotted, self.queue, self.array = Slotted(), collections.deque([1.0]), np.ones(1)
        self.tensor, self.activation = torch.ones(()), nn.LeakyReLU()
        self.get_value, self.set_value = make_closure()
        self.partial = functools.partial(torch.mul, other=1.0)

    def forward(self, x):
        gain = self.nested.schedule["gains"][0] * self.slotted.value * self.queue[0] * self.tensor
        gain = gain * float(self.array[0]) * self.class_gain * GLOBAL_GAIN * self.get_value()
        return self.activation(self.partial(x * gain))


class CapturableGains(Gains):
    capturable = True


CHANGES = {
    r"nested.schedule\['gains'\]\[0\]": lambda x: x.nested.schedule["gains"].insert(0, 0.5),
    "slotted.value": lambda x: setattr(x.slotted, "value", 0.5),
    r"queue\[0\]": lambda x: x.queue.appendleft(0.5),
    "array": lambda x: x.array.fill(0.5),
    "tensor": lambda x: x.tensor.fill_(0.5),
    "activation.negative_slope": lambda x: setattr(x.activation, "negative_slope", 0.5),
    "lambda>.value": lambda x: x.set_value(0.5),
    "partial.keywords": lambda x: x.partial.keywords.update(other=0.5),
    "Gains.class_gain": lambda _: setattr(Gains, "class_gain", 0.5),
    "GLOBAL_GAIN": lambda _: globals().update(GLOBAL_GAIN=0.5),
}


@pytest.fixture(autouse=True)
def reset_shared_state():
    report_fallback.cache_clear()
    yield
    Gains.class_gain = globals()["GLOBAL_GAIN"] = 1.0


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_by_a_callback_is_refused_with_its_path(path):
    learner = create_learner(network={"encoder": Gains})
    learner.create_agent()
    CHANGES[path](learner.network.representation.encoder)
    for transfer in (learner.state_dict, learner.create_agent):
        with pytest.raises(lzapp.LzappError, match=path):
            transfer()


@pytest.mark.parametrize("path", CHANGES)
def test_the_fast_check_detects_each_change(path):
    module = Gains()
    state = PythonState(module, "module")
    module(torch.ones(2))
    assert state.is_unchanged() and not state.untracked
    CHANGES[path](module)
    assert not state.is_unchanged()
    state.restore_values()
    assert state.is_unchanged() or path == "tensor"


class NormalizingEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, observation):
        self.mean.lerp_(observation.detach().mean(0), 0.1)
        return observation - self.mean


class ObjectStateEncoder(ExtraStateEncoder):
    def get_extra_state(self):
        return Slotted()


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(NormalizingEncoder, r"encoder\.mean in eval mode"), (ObjectStateEncoder, "get_extra_state")],
)
def test_state_that_copies_cannot_share_is_refused_at_the_start(encoder, message):
    with pytest.raises(lzapp.LzappError, match=message):
        train_module("CartPole-v1", {"network": {"encoder": encoder}}, **SHORT_RUN_SETTINGS)


class UnregisteredEncoder(nn.Module):
    """Applies a value that `create_value(self)` returns, and that no state_dict holds."""

    def __init__(self, create_value):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.value = create_value(self)

    def forward(self, observation):
        value = self.value[0] if isinstance(self.value, list) else self.value
        return value(observation) if callable(value) else observation * torch.as_tensor(value)


def create_unregistered_learner(create_value):
    encoder_kwargs = {"create_value": create_value}
    return create_learner(
        network={"encoder": UnregisteredEncoder, "encoder_kwargs": encoder_kwargs}
    )


@pytest.mark.parametrize(
    "create_value",
    [
        lambda _: torch.randn(4),
        lambda _: np.random.rand(4).astype(np.float32),
        lambda _: random.random(),
        lambda _: [nn.Linear(4, 4)],
        lambda module: lambda x: x * module.scale,
    ],
    ids=["tensor", "array", "float", "layer in a list", "closure over self"],
)
def test_constructor_state_outside_the_state_dict_is_refused(create_value):
    network = {"encoder": UnregisteredEncoder, "encoder_kwargs": {"create_value": create_value}}
    with pytest.raises(lzapp.LzappError, match="which its state_dict does not restore"):
        train_module("CartPole-v1", {"network": network}, **SHORT_RUN_SETTINGS)


class ListEncoder(UnregisteredEncoder):
    def __init__(self):
        super().__init__(lambda _: [nn.Linear(4, 4)])


def test_a_stored_run_with_unregistered_state_opens_with_a_warning(monkeypatch):
    def fit(trainer, ckpt_path=None):
        data = lzapp.SelfPlayDataModule("CartPole-v1", **SHORT_RUN_SETTINGS)
        module = lzapp.EfficientZero(network={"encoder": ListEncoder})
        trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
        return trainer

    with monkeypatch.context() as patch:  # as in a release without the check
        patch.setattr(ComponentGuards, "check_initial_state", lambda *_, **__: None)
        fit(create_trainer(max_steps=2)).save_checkpoint("stored.ckpt")
    with pytest.warns(UserWarning, match="which its state_dict does not restore"):
        assert lzapp.load("stored.ckpt", parts=[ListEncoder]).act([0.0] * 4) in (0, 1)
    with pytest.warns(UserWarning, match="which its state_dict does not restore"):
        assert fit(create_trainer(max_steps=4, max_epochs=-1), "stored.ckpt").global_step == 4


@pytest.mark.parametrize(
    "create_value",
    [
        lambda _: torch.randn(4, generator=torch.Generator().manual_seed(0)),
        lambda _: lambda x: x + np.random.rand(),
    ],
    ids=["seeded tensor", "global NumPy noise"],
)
def test_reproducible_constructor_state_is_accepted(create_value):
    learner = create_unregistered_learner(create_value)
    learner.network.representation.encoder.unused_counter = 1
    learner.create_agent()


def test_the_guard_does_not_modify_a_shared_layer():
    layer = nn.Linear(4, 4)
    expected = layer.weight.clone()
    create_unregistered_learner(lambda _: layer)
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("value", [bytearray([1]), array.array("f", [1])], ids=["bytes", "array"])
def test_a_change_in_a_python_buffer_is_refused(value):
    learner = create_unregistered_learner(lambda _: lambda x: x * value[0])
    value[0] = 2
    with pytest.raises(lzapp.LzappError, match="value, which changed"):
        learner.state_dict()


def test_extra_state_without_a_setter_is_refused():
    class Encoder(nn.Flatten):
        def get_extra_state(self):
            return 1

    with pytest.raises(lzapp.LzappError, match=r"cannot load its state_dict.*_extra_state"):
        train_module("CartPole-v1", {"network": {"encoder": Encoder}}, **SHORT_RUN_SETTINGS)


class ExtraStatePrediction(toys.Heads):
    gain = 1.0

    def forward(self, latent):
        return super().forward(latent * self.gain)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


@pytest.mark.parametrize("backend", [LlvmBackend, OnnxBackend])
def test_extra_state_reaches_a_compiled_actor(backend, monkeypatch):
    monkeypatch.setattr(CpuRunner, "backend_classes", (backend,))
    learner = create_learner(network={"prediction": ExtraStatePrediction})
    agent_input = AgentInput(sample_observations(learner.spaces, 3))
    for gain in (0.5, 0.5005, 3.0):  # the first change is too small for a trial to detect
        learner.network.prediction.gain = gain
        agent = learner.get_validation_agent()
        assert torch.equal(
            agent.run_initial_inference(agent_input)[1],
            learner.create_agent().run_initial_inference(agent_input)[1],
        )
        assert type(agent.run_initial.backend) is backend


def test_extra_state_is_trained_resumed_loaded_and_exported():
    part = f"{__name__}.ExtraStateEncoder"
    fit = f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} --model.network.encoder {part}"
    uninterrupted, resumed = run_command(fit), run_command(f"{fit} --trainer.max_steps 7")
    run_command(f"fit --ckpt_path {resumed}/last.ckpt --parts {part}")
    assert_close(
        load_checkpoint(resumed)["state_dict"],
        load_checkpoint(uninterrupted)["state_dict"],
        atol=0,
        rtol=0,
    )
    run_command(f"{fit} --init_from {resumed}/last.ckpt --trainer.max_steps 1")
    agent = lzapp.load(resumed / "last.ckpt", parts=part)
    assert agent.network.representation.encoder.gain == 1
    run_command(f"export {resumed}/last.ckpt --parts {part} --episodes 0")
    batch = torch.randn(6, 4)
    session = onnxruntime.InferenceSession("onnx/initial.onnx")
    (latent,) = session.run(["latent"], {"observation": batch.numpy()})
    expected = agent.network.representation([batch[:, None]])
    assert_close(torch.tensor(latent), expected, atol=1e-4, rtol=1e-4)


class ScheduledLoss(nn.Module):
    capturable = True

    def __init__(self):
        super().__init__()
        self.gains = CapturableGains()

    def forward(self, inputs):
        return self.gains(inputs.unrolled.latent[..., 0].square())


class CountingLoss(nn.Module):
    capturable = True

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def forward(self, inputs):
        self.counts["calls"] += self.training
        return self.counts["calls"] * inputs.unrolled.latent[..., 0].square()


class RandomLoss(nn.Module):
    capturable = True

    def forward(self, inputs):
        return random.uniform(1, 1.001) * inputs.unrolled.latent[..., 0].square()


def train_with_loss(loss, change, min_updates, monkeypatch):
    """Return the extra loss at each update, and whether each update was compiled."""
    losses, compiled = [], []

    def record(trainer, module, *_):
        if not trainer.global_step:
            return
        losses.append(float(trainer.callback_metrics["loss/own"]))
        compiled.append(module._is_update_applied)
        if change and trainer.global_step == 3:
            change(module.learners["agent"].network.own.gains)

    monkeypatch.setattr(loop, "MIN_UPDATES_TO_COMPILE", min_updates)
    callbacks = [pl.callbacks.LambdaCallback(on_train_batch_start=record)]
    trainer = create_trainer(callbacks=callbacks, limit_val_batches=0, log_every_n_steps=1)
    model = {"loss": {"extra": {"own": loss}}, "optimizer": {"name": "sgd", "lr": 0.01}}
    train_module(toys.Counter, model, trainer=trainer, **SHORT_RUN_SETTINGS)
    return losses, compiled


@pytest.mark.parametrize(
    ("loss", "change", "reason"),
    [
        (ScheduledLoss, CHANGES[r"nested.schedule\['gains'\]\[0\]"], None),
        (CountingLoss, None, "own.counts['calls']"),
        (RandomLoss, None, "random."),
    ],
    ids=["nested schedule", "nested counter", "random"],
)
def test_a_capturable_loss_gives_pytorchs_result(loss, change, reason, monkeypatch, caplog):
    actual, compiled = train_with_loss(loss, change, 0, monkeypatch)
    expected, _ = train_with_loss(loss, change, 1000, monkeypatch)
    assert actual == pytest.approx(expected, rel=1e-4)
    assert compiled[1:] == [reason is None] * 6
    warnings = [x.message for x in caplog.records if x.name == "lzapp.kernels.fallbacks"]
    assert [reason in message for message in warnings] == ([True] if reason else [])


class RescalingEncoder(nn.Module):
    capturable = True

    def __init__(self, condition=lambda x: x.max() > 1):
        super().__init__()
        self.linear, self.condition = nn.Linear(4, 32), condition

    def forward(self, observation):
        if self.condition(observation):
            observation = observation / 255
        return self.linear(observation - 0.5).relu()


def is_large_or_invalid(x):
    try:
        return bool(x.max() > 100)
    except Exception:
        return False


@pytest.mark.parametrize(
    "condition",
    [lambda x: x.max() > 100, lambda x: len(x[x > 100] * 2), is_large_or_invalid],
    ids=["value", "size", "caught"],
)
def test_an_encoder_that_branches_runs_in_pytorch_and_is_not_exported(condition, caplog):
    network = {"encoder": RescalingEncoder, "encoder_kwargs": {"condition": condition}}
    agent = randomize_weights(
        create_learner(gym.spaces.Box(0, 255, (4,)), network=network)
    ).create_agent()
    for scale in (1, 255):
        batch = (scale * torch.rand(3, 1, 4),)
        assert_close(
            agent.run_initial_inference(AgentInput(batch))[0], agent.network.representation(batch)
        )
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "reads a tensor's values" in caplog.text
    with pytest.raises(lzapp.LzappError, match=r"in RescalingEncoder, .* only the branch"):
        export_agent(agent, Path("onnx"))
    assert not Path("onnx").exists()


class NegativeEnv(toys.Counter):
    observation_space = gym.spaces.Box(-9, 9, (4,))

    def reset(self, **options):
        return np.full(4, -2.5, np.float32), super().reset(**options)[1]

    def step(self, action):
        return np.full(4, -2.5, np.float32), *super().step(action)[1:]


class AbsEncoder(nn.Module):
    def forward(self, observation):
        # The exported form is right only for inputs that are not negative.
        return observation.relu() if torch.compiler.is_exporting() else observation.abs()


def test_an_export_is_checked_on_real_observations():
    code = f"--data.env {__name__}:NegativeEnv --model.network.encoder {__name__}.AbsEncoder"
    directory = run_command(f"fit {TINY_RUN_OPTIONS} {code} --trainer.max_steps 1")
    with pytest.raises(SystemExit, match="would differ from PyTorch"):
        run_command(
            f"export {directory}/last.ckpt --data.env {__name__}:NegativeEnv "
            f"--parts {__name__}.AbsEncoder"
        )


class Lookup(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.table = lookup, nn.Parameter(torch.randn(3, 4))

    def forward(self, index, x):
        return (self.lookup(self.table, index, x),)


LOOKUPS = {
    "embedding": lambda table, index, x: functional.embedding(index, table),
    "gather": lambda table, index, x: x.gather(1, index[:, None]),
    "index_select": lambda table, index, x: table.index_select(0, index),
    "one_hot": lambda table, index, x: functional.one_hot(index, 3).float(),
    "scatter": lambda table, index, x: x.scatter(1, index[:, None], x[:, :1]),
}


@pytest.mark.parametrize("backend", [LlvmBackend, OnnxBackend])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises_pytorchs_error(name, backend, monkeypatch):
    monkeypatch.setattr(CpuRunner, "backend_classes", (backend,))
    module, index, x = Lookup(LOOKUPS[name]), torch.tensor([0, 2]), torch.randn(2, 3)
    runner = CpuRunner(module)
    binding = runner.bind_inputs(index, x)
    assert type(runner.backend) is backend
    for index[0] in (3, -1):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            module(index, x)
        for call in (lambda: runner(index, x), binding.run):
            with pytest.raises(expected.type) as actual:
                call()
            assert str(actual.value) == str(expected.value)


def test_a_compiled_search_raises_pytorchs_error_for_an_index_out_of_range():
    learner = create_learner(actions=gym.spaces.Discrete(8), search={"val_simulations": 16})
    learner.network.dynamics.embed = nn.Embedding(2, learner.settings.network.hidden)
    agent = learner.create_agent()
    state = agent.search_step.recurrent.create_initial_state(
        torch.zeros(1, *agent.network.representation.latent_shape)
    )
    agent.run_search_step(torch.tensor([1]), *state.to_tensors())
    assert type(agent.run_search_step.backend) is LlvmBackend
    with pytest.raises(IndexError, match="index out of range in self"):
        agent.select_actions(AgentInput(sample_observations(agent.spaces, 1)))


def test_an_action_embedding_that_is_too_small_is_refused():
    class Dynamics(nn.Module):
        def __init__(self):
            super().__init__()
            self.prepare_actions = nn.Embedding(2, 1)

        def forward(self, latent, action):
            return latent + action, latent

    with pytest.raises(lzapp.LzappError, match="IndexError: index out of range"):
        create_learner(network={"dynamics": Dynamics})


@pytest.mark.parametrize(
    ("min_updates", "expected"), [(0, "compiled (LLVM)\n"), (300, "PyTorch: a run of fewer than")]
)
def test_start_up_names_the_back_ends(min_updates, expected, monkeypatch, capsys, caplog):
    monkeypatch.setattr(loop, "MIN_UPDATES_TO_COMPILE", min_updates)
    run_command(f"fit --data.env CartPole-v1 {TINY_RUN_OPTIONS} --trainer.max_steps 3")
    output = capsys.readouterr().out
    assert output.count("search       tree: Numba; root: LLVM; model: LLVM\n") == 1
    assert output.count(f"update       {expected}") == 1
    assert "falls back" not in caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("action_repeat", 4),
        ("env", "Other-v0"),
        ("env_kwargs", {"gravity": 1}),
        ("wrappers", ["gymnasium.wrappers.ClipReward"]),
        ("max_episode_steps", 5),
    ],
)
def test_a_team_needs_the_same_environment_for_all_members(key, value):
    first, second = create_learner().create_agent(), create_learner().create_agent()
    first.data_config = {"env": "my:Env", "action_repeat": 1, "env_kwargs": {}, "wrappers": []}
    second.data_config = first.data_config | {"env": "my.Env", "batch_size": 2}
    inner = lzapp.Composite({"a": first, "b": second})
    second.data_config[key] = value
    with pytest.raises(lzapp.LzappError, match=f"'inner' was trained with data.{key}=.* and 'c'"):
        lzapp.Composite({"inner": inner, "c": second})
