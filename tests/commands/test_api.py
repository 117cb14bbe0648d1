"""`lzapp.fit`, subclasses, names and loggers."""

import gc
import os
import random
import signal
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
import toys
import yaml
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    load_checkpoint,
    load_training_state,
    read_metric_column,
    run_command,
    run_tiny_fit,
    train_module,
)

import lzapp
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.nested import read_yaml
from lzapp.metrics_csv import read_metrics

CUSTOM_MODULE_SOURCE = """
import torch, lzapp
open("imported", "w").close()

class ExtraParameters(lzapp.MuZero):
    def __init__(self, start=1.0, **settings):
        super().__init__(**settings)
        self.early = torch.nn.Parameter(torch.tensor(start))

    def setup(self, stage):
        super().setup(stage)
        self.late = torch.nn.Linear(self.settings.network.width, 1, bias=False)
        torch.nn.init.ones_(self.late.weight)

    def training_step(self, *arguments):
        return super().training_step(*arguments) - self.early - self.late.weight.sum()

class TanhActivations(lzapp.EfficientZero):
    def setup(self, stage):
        super().setup(stage)
        for layer in list(self.members["agent"].network.modules()):
            for name, child in layer.named_children():
                if isinstance(child, torch.nn.ReLU):
                    setattr(layer, name, torch.nn.Tanh())
"""
OBSERVATIONS = np.float32([[0.1, 0.2, -0.1, 0.3]])


def fit_tiny(*arguments, **options):
    return run_tiny_fit(lzapp.fit, *arguments, **options)


@pytest.fixture
def custom_module(monkeypatch):
    Path("custom.py").write_text(CUSTOM_MODULE_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("custom", None)


def test_fit_matches_the_command():
    options = "--model.optimizer.lr 1 --trainer.gradient_clip_val 2 --seed_everything 5 --name a"
    cli_directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.env Acrobot-v1 {options}"
    )
    overrides = {"model": {"optimizer": {"lr": np.int64(1)}}, "trainer": {"gradient_clip_val": 2}}
    result = fit_tiny("Acrobot-v1", "cartpole", seed=np.int64(5), name="a", **overrides)
    assert (cli_directory, result.folder) == (Path("runs/a"), Path("runs/a-2"))
    assert_identical(load_training_state(result.folder), load_training_state(cli_directory))
    assert (result.folder / "config.yaml").read_text() == (
        cli_directory / "config.yaml"
    ).read_text()
    assert sorted(os.listdir(result.folder)) == sorted(os.listdir(cli_directory))
    assert result.metrics == read_metrics(result.folder / "metrics.csv") != []
    assert_identical(
        result.agent.network.state_dict(),
        lzapp.load(cli_directory / "best.ckpt").network.state_dict(),
    )
    resumed = lzapp.fit(ckpt_path=result.folder / "last.ckpt")
    assert (resumed.folder, resumed.metrics) == (result.folder, result.metrics)


def test_local_classes_train_and_resume_exactly_after_an_interrupt(capsys):
    class LocalEnv(toys.CombinationLock):
        pass

    class Encoder(toys.Encoder):
        pass

    class Interrupt(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6:
                signal.raise_signal(signal.SIGINT)

    model = {"network": {"encoder": Encoder, "encoder_kwargs": {"features": 5}}}
    uninterrupted = fit_tiny(lambda: LocalEnv(), model=model)
    with pytest.raises(KeyboardInterrupt):
        fit_tiny(LocalEnv, model=model, name="cut", trainer={"callbacks": Interrupt()})
    assert "lzapp.fit(..., ckpt_path='runs/cut/last.ckpt')" in capsys.readouterr().out
    assert load_checkpoint(Path("runs/cut"))["global_step"] == 7
    with pytest.raises(lzapp.LzappError, match="name it again"):
        lzapp.fit(ckpt_path="runs/cut/last.ckpt")
    resumed = lzapp.fit(LocalEnv, ckpt_path="runs/cut/last.ckpt", parts=Encoder)
    assert resumed.folder == Path("runs/cut") and resumed.agent.act([5, 0]) in (0, 1)
    assert_identical(load_training_state(resumed.folder), load_training_state(uninterrupted.folder))


def test_object_settings_reach_the_agent_but_are_not_stored():
    class Recording(lzapp.MuZero):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.save_hyperparameters()

    network = {
        "encoder": lambda layer: layer(),
        "encoder_kwargs": {"layer": torch.nn.Softsign},
        "prediction": lambda blueprint: toys.Heads(blueprint),
    }
    result = fit_tiny("CartPole-v1", name=7, model={"subclass": Recording, "network": network})
    assert isinstance(result.agent.network.representation.encoder, torch.nn.Softsign)
    last = Path("runs/7/last.ckpt")
    module = Recording.load_from_checkpoint(last, weights_only=True, network=network)
    assert_identical(module.state_dict(), load_checkpoint(result.folder)["state_dict"])


@pytest.mark.parametrize("scheduled", [False, True])
def test_unschedulable_optimizer_is_rejected(scheduled):
    class CustomOptimizer(lzapp.MuZero):
        def configure_optimizers(self):
            first, *rest = self.parameters()
            if not scheduled:
                return torch.optim.Adam([{"params": [first]}, {"params": rest}])
            optimizer = torch.optim.Adam([first, *rest])
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(lzapp.LzappError, match="one group of parameters for each member"):
        train_module("CartPole-v1", CustomOptimizer(), **SHORT_RUN_SETTINGS)


def test_overrides_need_not_call_super():
    class HookMixin:
        def on_train_batch_end(self, *_):
            assert self.global_step <= 20

        def on_before_optimizer_step(self, optimizer): ...

    class WithoutSuper(HookMixin, lzapp.EfficientZero):
        def on_train_start(self): ...
        def on_load_checkpoint(self, checkpoint): ...
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1

    class WithSuper(WithoutSuper):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)

    clipped = {"optimizer": {"max_grad_norm": 0.01}}
    baseline = fit_tiny("CartPole-v1", model=clipped)
    interrupted = fit_tiny(
        "CartPole-v1", model=clipped | {"subclass": WithSuper}, trainer={"max_steps": 5}
    )
    resumed = lzapp.fit(ckpt_path=interrupted.folder / "last.ckpt", model=WithSuper)
    assert_identical(load_training_state(resumed.folder), load_training_state(baseline.folder))
    assert load_checkpoint(resumed.folder)["mine"] == 1
    assert read_metric_column(resumed.folder, "loss/value") == read_metric_column(
        baseline.folder, "loss/value"
    )


def test_subclass_resumes_with_a_custom_optimizer():
    class CustomOptimizer(lzapp.MuZero):
        def configure_optimizers(self):
            return torch.optim.RMSprop(list(self.parameters())[1:])

    uninterrupted, interrupted = (
        fit_tiny("CartPole-v1", model=CustomOptimizer, trainer={"max_steps": n}) for n in (6, 3)
    )
    lzapp.fit(
        ckpt_path=interrupted.folder / "last.ckpt", model=CustomOptimizer, trainer={"max_steps": 6}
    )
    assert_identical(
        load_training_state(interrupted.folder), load_training_state(uninterrupted.folder)
    )


def test_unloadable_checkpoint_is_rejected_at_the_first_update():
    class NumpyStateCallback(pl.Callback):
        def state_dict(self):
            return {"seen": np.zeros(2)}

    with pytest.raises(lzapp.LzappError, match=r"last\.ckpt could not be opened again.*numpy"):
        fit_tiny("CartPole-v1", name="kept", trainer={"callbacks": NumpyStateCallback()})
    assert not list(Path("runs/kept").glob("*.ckpt*"))


def test_fit_returns_an_agent_without_checkpointing():
    for is_checkpointing in (True, False):
        result = fit_tiny(toys.Nim(), trainer={"enable_checkpointing": is_checkpointing})
        assert isinstance(result.agent.game, toys.Nim)
        assert (result.folder / "best.ckpt").exists() == is_checkpointing


def test_repeated_fits_leak_no_resources():
    def get_process_state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        counts = (threading.active_count(), psutil.Process().num_fds())
        return counts, handlers, sys.stdout, dict(os.environ), random.getstate()

    class ReferenceRecorder(pl.Callback):
        def on_train_end(self, trainer, module):
            references.extend(map(weakref.ref, [trainer, module, module.data.env_factory]))

    references = []
    fit_tiny("CartPole-v1")
    gc.collect()
    random.seed(77)
    torch.manual_seed(77)
    before, rng_state = get_process_state(), torch.get_rng_state()
    for seed in range(2):
        fit_tiny("CartPole-v1", seed=seed, trainer={"callbacks": [ReferenceRecorder()]})
    with pytest.raises(lzapp.LzappError, match="fell over"):
        fit_tiny(toys.Counter, data={"env_kwargs": {"fault": "raise", "fault_after": 25}})
    assert get_process_state() == before and torch.equal(torch.get_rng_state(), rng_state)
    assert [reference() for reference in references] == [None] * 6


def test_notebook_progress_updates_one_display(monkeypatch, capsys):
    bundles = []
    handle = types.SimpleNamespace(update=lambda bundle, raw: bundles.append(bundle))
    display = types.SimpleNamespace(display=lambda *_, **__: handle)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr("lzapp.callbacks.progress.is_notebook", lambda: True)
    fit_tiny("CartPole-v1")
    assert "filling replay" in bundles[0]["text/plain"] and "steps/s" not in capsys.readouterr().out
    assert 'value="1.0000"' in bundles[-1]["text/html"] and "160/160" in bundles[-1]["text/html"]


def test_remaining_time_excludes_compilation(monkeypatch):
    clock, lines = [0], {}
    fake = types.SimpleNamespace(monotonic=lambda: clock[0])
    monkeypatch.setattr("lzapp.callbacks.progress.time", fake)

    class AdvanceClock(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            clock[0] += 100 if trainer.global_step == 1 else 1
            lines[trainer.global_step] = trainer.progress_bar_callback._format_line()

    fit_tiny("CartPole-v1", trainer={"callbacks": [AdvanceClock()], "max_steps": 12})
    assert "? left" in lines[2] and "0:00:04 left" in lines[8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {"search": {"simulation": 3}}}, "Did you mean 'simulations'"),
        ({"model": {"search": {"rule": "uct"}}}, "must be puct or gumbel"),
        ({"model": {"search": 3}}, "model.search must hold settings"),
        ({"model": {"search": {"compile": "no"}}}, "False or True"),
        ({"model": {"search": {"shallow": True}}}, "model.search.trust has replaced it"),
        ({"model": "Muzero"}, "Did you mean 'MuZero'"),
        ({"model": dict}, "not a subclass"),
        ({"data": {"envs": 2.5}}, "must be whole"),
        ({"data": {"wrappers": "a.B"}}, "must be a list"),
        ({"data": 3}, "must be a dict"),
        ({"trainer": {"max_step": 3}}, "'trainer.max_steps'"),
        ({"seed": "one"}, "must be whole"),
    ],
    ids=str,
)
def test_invalid_argument_is_named_in_the_error(options, message):
    with pytest.raises(lzapp.LzappError, match=message):
        lzapp.fit("CartPole-v1", **options)
    assert not Path("runs").exists()


def test_resume_keeps_the_name_and_a_new_name_branches():
    first = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --name 1e-3 --trainer.max_steps 3"
    )
    assert run_command(f"fit --ckpt_path {first}/last.ckpt --trainer.max_steps 4") == Path(
        "runs/1e-3"
    )
    assert read_yaml(first / "config.yaml")["name"] == "1e-3"
    branch = run_command(f"fit --ckpt_path {first}/last.ckpt --trainer.max_steps 5 --name '../a b'")
    assert branch.parent == first.parent and read_yaml(branch / "config.yaml")["name"] == "../a b"
    assert load_checkpoint(first)["global_step"] == 4


def test_loggers_receive_the_settings():
    pytest.importorskip("tensorboard")
    loggers = [pl.loggers.TensorBoardLogger("board"), pl.loggers.CSVLogger("table")]
    result = fit_tiny("CartPole-v1", name="logged", trainer={"logger": loggers})
    config = read_yaml(result.folder / "config.yaml")
    for directory in ("board", "table"):
        logged = yaml.safe_load(next(Path(directory).rglob("hparams.yaml")).read_text())
        assert all(logged[key] == config[key] for key in ("name", "data", "model"))


def test_subclass_trains_all_its_parameters_and_resumes(custom_module):
    command = f"fit --config cartpole {TINY_RUN_OPTIONS} --model custom.ExtraParameters"
    command += " --model.subclass_kwargs.start 2.0"
    uninterrupted, interrupted = (
        run_command(command),
        run_command(f"{command} --trainer.max_steps 7"),
    )
    weights = load_checkpoint(uninterrupted)["state_dict"]
    assert weights["early"] > 2 and (weights["late.weight"] > 1).all()
    assert load_checkpoint(uninterrupted)["lzapp"]["config"]["model"]["algorithm"] == "MuZero"

    del sys.modules["custom"]
    Path("imported").unlink()
    with pytest.raises(SystemExit, match="--parts custom:ExtraParameters"):
        run_command(f"fit --ckpt_path {interrupted}/last.ckpt")
    with pytest.raises(lzapp.LzappError, match="name it again"):
        lzapp.MuZero.load_from_checkpoint(uninterrupted / "last.ckpt")
    value = lzapp.load(uninterrupted / "last.ckpt").plan(OBSERVATIONS).value
    assert not Path("imported").exists()

    run_command(
        f"fit --ckpt_path {interrupted}/last.ckpt --model custom:ExtraParameters "
        "--trainer.accelerator cpu"
    )
    assert_identical(load_training_state(interrupted), load_training_state(uninterrupted))
    module = sys.modules["custom"].ExtraParameters.load_from_checkpoint(uninterrupted / "last.ckpt")
    assert_identical(module.state_dict(), weights)
    assert_identical(module.agent().plan(OBSERVATIONS).value, value)


def test_subclass_kwargs_cannot_name_a_component(custom_module):
    checkpoint = read_checkpoint(Path(__file__).with_name("format_1") / "MuZero" / "last.ckpt")
    model = checkpoint["lzapp"]["config"]["model"]
    model["subclass_kwargs"] = {
        "network": model.pop("network") | {"dynamics": "custom.ExtraParameters"}
    }
    torch.save(checkpoint, "odd.ckpt")
    with pytest.raises(lzapp.LzappError, match="is a setting"):
        lzapp.MuZero.load_from_checkpoint("odd.ckpt")
    with pytest.raises(SystemExit, match="is a setting"):
        run_command("validate --ckpt_path odd.ckpt")
    assert not Path("imported").exists()


def test_network_changing_subclass_is_required_to_act(custom_module):
    result = fit_tiny(config="cartpole", model="custom.TanhActivations")
    with pytest.raises(lzapp.LzappError, match="name it again"):
        lzapp.load(result.folder / "best.ckpt")
    agent = lzapp.load(result.folder / "best.ckpt", parts="custom.TanhActivations", simulations=3)
    assert agent.settings.simulations == 3
    for each in (agent, result.agent):
        assert any(isinstance(layer, torch.nn.Tanh) for layer in each.network.modules())


@pytest.mark.parametrize("in_a_member", [False, True])
def test_network_changing_subclass_takes_its_encoder_from_parts(custom_module, in_a_member):
    class FlatteningEncoder(toys.FlatteningEncoder):
        """The same class name in another module."""

    model = {"network": {"encoder": "toys.FlatteningEncoder"}}
    model = {"subclass": "custom.TanhActivations"} | (
        {"members": {"agent": model}} if in_a_member else model
    )
    best = fit_tiny("toys:BrightHalf", model=model).folder / "best.ckpt"
    agent = lzapp.load(best, parts=["custom.TanhActivations", FlatteningEncoder])
    agent = getattr(agent, "members", {"agent": agent})["agent"]
    assert type(agent.network.representation.encoder) is FlatteningEncoder
    assert agent.data_config["env"] == "toys:BrightHalf"


def test_subclass_resumes_format_1_run_without_its_optimizer_state():
    class Extended(lzapp.EfficientZero):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.extra = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, *arguments):
            return super().training_step(*arguments) + self.extra

    checkpoint = load_checkpoint(Path(__file__).with_name("format_1") / "own_trainer")
    checkpoint["state_dict"]["extra"] = torch.zeros(())
    torch.save(checkpoint, "old.ckpt")
    config = checkpoint["lzapp"]["config"]
    module, data = Extended(**config["model"]), lzapp.SelfPlayDataModule(**config["data"])
    create_trainer(max_epochs=-1).fit(module, datamodule=data, ckpt_path="old.ckpt")
    assert module.extra < 0


def test_loaded_module_continues_training():
    path = Path(__file__).with_name("format_1") / "team" / "best.ckpt"
    module = lzapp.EfficientZero.load_from_checkpoint(path)
    assert_identical(
        module.agent().plan(OBSERVATIONS).value, lzapp.load(path).plan(OBSERVATIONS).value
    )
    before = module.state_dict()["members.b.network.value_support.scale"].clone()
    assert train_module("CartPole-v1", module, **SHORT_RUN_SETTINGS).scores["return"]
    assert module.state_dict()["members.b.network.value_support.scale"] >= before > 0
