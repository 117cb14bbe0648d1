"""Each of the Trainer's options and stock callbacks either works or is rejected at start-up."""

import inspect
import logging
import resource
import shlex
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
import yaml
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    load_checkpoint,
    read_metric_column,
    run_command,
    train_module,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

import lzapp
from lzapp.kernels.execution import host_memory as memory
from lzapp.lightning_modules.trainer_checks import UNSUPPORTED_CALLBACKS, require_supported_trainer

# Without averaging, since only a run that validates can select the averaged weights.
FIT = (
    f"fit --config cartpole {TINY_RUN_OPTIONS} --data.env_steps 64 --trainer.log_every_n_steps 2 "
    "--model.optimizer.averaged 0"
)
UPDATE_COUNT = 8
# Groups of options that do not affect the trained weights.
NEUTRAL_OPTIONS = [
    {
        "accelerator": "auto" if not torch.cuda.is_available() else "cpu",
        "strategy": "auto",
        "devices": 1,
        "num_nodes": 1,
        "precision": 32,
        "max_epochs": 3,
        "max_time": "00:01:00:00",
        "limit_test_batches": 1,
        "limit_predict_batches": 1,
        "val_check_interval": 3,
        "check_val_every_n_epoch": 1,
        "num_sanity_val_steps": 2,
        "enable_progress_bar": False,
        "deterministic": True,
        "benchmark": False,
        "inference_mode": False,
        "use_distributed_sampler": True,
        "detect_anomaly": True,
        "reload_dataloaders_every_n_epochs": 1,
        "default_root_dir": "elsewhere",
        "enable_autolog_hparams": False,
        "plugins": "pytorch_lightning.plugins.environments.LightningEnvironment",
    },
    {"limit_val_batches": 0, "log_every_n_steps": 0, "logger": False, "max_steps": 99},
    {"val_check_interval": "00:00:00:01"},
]
TESTED_BELOW = {"callbacks", "enable_checkpointing", "enable_model_summary", "fast_dev_run"}
TESTED_BELOW |= {"gradient_clip_val", "gradient_clip_algorithm", "profiler"}
REJECTED_OPTIONS = [
    ("accumulate_grad_batches", 4),
    ("barebones", True),
    ("check_val_every_n_epoch", 2),
    ("gradient_clip_val", -1),
    ("limit_train_batches", 1),
    ("limit_val_batches", 0.5),
    ("max_epochs", 0),
    ("max_steps", 0),
    ("min_epochs", 2),
    ("min_steps", 99),
    ("model_registry", "mine"),
    ("overfit_batches", 1),
    ("plugins", "AsyncCheckpointIO"),
    ("precision", "bf16-true"),
    ("precision", 64),
    ("strategy", "ddp_spawn"),
    ("strategy", "ddp_fork"),
    ("strategy", "fsdp"),
    ("strategy", "deepspeed"),
    ("sync_batchnorm", "true --trainer.strategy ddp"),
    ("val_check_interval", 0),
    ("val_check_interval", "00:00:00:01 --trainer.devices 2"),
]
WORKING_CALLBACKS = [
    {
        "Callback": {},
        "Checkpoint": {},
        "DeviceStatsMonitor": {},
        "EarlyStopping": {"monitor": "val/return", "mode": "max"},
        "LambdaCallback": {},
        "LearningRateMonitor": {},
        "ModelCheckpoint": {"monitor": "val/return", "mode": "max"},
        "ModelSummary": {},
        "Timer": {},
        "TQDMProgressBar": {},
    },
    {"RichModelSummary": {}, "RichProgressBar": {}},
    {"ProgressBar": {}},
]


def format_trainer_options(options):
    return " ".join(f"--trainer.{name} {value}" for name, value in options.items())


def format_callbacks(callbacks):
    listed = [{"class_path": name, "init_args": values} for name, values in callbacks.items()]
    return f"--trainer.callbacks {shlex.quote(yaml.safe_dump(listed, default_flow_style=True))}"


def get_error_message(command):
    with pytest.raises(SystemExit) as exit_info:
        run_command(command)
    assert exit_info.value.code.startswith("lzapp: error") and "\n" not in exit_info.value.code
    assert not list(Path().rglob("*.ckpt"))
    return exit_info.value.code


@pytest.fixture(scope="module")
def baseline_weights(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    run_command(f"{FIT} --trainer.default_root_dir {root}")
    return load_checkpoint(next(root.iterdir()))["state_dict"]


def test_every_option_and_callback_is_classified():
    options = {
        name for group in (*NEUTRAL_OPTIONS, dict(REJECTED_OPTIONS), TESTED_BELOW) for name in group
    }
    assert set(inspect.signature(pl.Trainer).parameters) <= options
    working = {name for group in WORKING_CALLBACKS for name in group}
    for name in pl.callbacks.__all__:
        is_rejected = issubclass(getattr(pl.callbacks, name), tuple(UNSUPPORTED_CALLBACKS))
        assert is_rejected != (name in working), name


@pytest.mark.parametrize(
    "options",
    [*map(format_trainer_options, NEUTRAL_OPTIONS), *map(format_callbacks, WORKING_CALLBACKS)],
    ids=lambda x: x[:60],
)
def test_supported_options_give_identical_weights(options, baseline_weights):
    directory = run_command(f"{FIT} {options}")
    assert_identical(load_checkpoint(directory)["state_dict"], baseline_weights)
    assert load_checkpoint(directory, "best.ckpt")["state_dict"].keys() == baseline_weights.keys()
    assert (
        read_metric_column(directory, "env_steps")[-1] == 64
        and min(read_metric_column(directory, "step")) >= 0
    )
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("name", "value"), REJECTED_OPTIONS, ids=str)
def test_rejected_option_is_named_in_the_error(name, value):
    assert name in get_error_message(f"{FIT} --trainer.{name} {value}").lower()


@pytest.mark.parametrize("kind", UNSUPPORTED_CALLBACKS, ids=lambda kind: kind.__name__)
def test_rejected_callback_is_named_in_the_error(kind):
    trainer = create_trainer()
    trainer.callbacks.append(type("Mine", (kind,), {"__init__": lambda _: None})())
    with pytest.raises(lzapp.LzappError, match="callback Mine is not supported"):
        require_supported_trainer(trainer)


def test_plain_trainer_rejects_unsupported_callbacks():
    trainer = create_trainer(callbacks=[pl.callbacks.EMAWeightAveraging()])
    with pytest.raises(lzapp.LzappError, match="EMAWeightAveraging is not supported"):
        train_module("CartPole-v1", trainer=trainer, **SHORT_RUN_SETTINGS)


def test_command_rejects_weight_averaging_callback():
    assert "EMAWeightAveraging" in get_error_message(
        f"{FIT} --trainer.callbacks+ EMAWeightAveraging"
    )


def test_options_that_shorten_a_run():
    assert load_checkpoint(run_command(f"{FIT} --trainer.fast_dev_run 2"))["global_step"] == 2
    early_stopping = format_callbacks(
        {"EarlyStopping": {"monitor": "val/return", "stopping_threshold": 1e9}}
    )
    directory = run_command(f"{FIT} {early_stopping}")
    assert load_checkpoint(directory)["global_step"] == UPDATE_COUNT / 2
    branch = run_command(
        f"fit --ckpt_path {directory}/last.ckpt --trainer.enable_checkpointing false"
    )
    assert branch != directory and not list(branch.glob("*.ckpt"))
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.max_epochs 1")
    assert load_checkpoint(directory)["global_step"] == UPDATE_COUNT


def test_profiler_report_and_model_summary_are_printed(caplog, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    run_command(f"{FIT} --trainer.profiler simple --trainer.enable_model_summary true")
    output = caplog.text + capsys.readouterr().out
    assert "Profiler Report" in output and "Trainable params" in output


def test_trainer_clipping_works_in_mixed_precision_and_persists(monkeypatch):
    max_gradients = []

    def record_max_gradient(optimizer, *_):
        grads = [weight.grad for weight in optimizer.param_groups[0]["params"]]
        max_gradients.append(max(float(grad.abs().max()) for grad in grads))
        assert optimizer.param_groups[0]["foreach"]

    directory = run_command(f"{FIT} --trainer.max_steps 2")
    clipping = "--trainer.gradient_clip_val 1e-5 --trainer.gradient_clip_algorithm value"
    with register_optimizer_step_post_hook(record_max_gradient):
        resume = f"fit --ckpt_path {directory}/last.ckpt --trainer.accelerator cpu"
        run_command(f"{resume} {clipping} --trainer.precision bf16-mixed --trainer.max_steps 4")
        run_command(resume)
    assert max_gradients == [pytest.approx(1e-5)] * (UPDATE_COUNT - 2)


def test_auto_accelerator_never_selects_mps(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(pl.accelerators.MPSAccelerator, "is_available", lambda: True)
    run_command(f"{FIT} --trainer.accelerator auto --trainer.max_steps 1")
    assert "1 x cpu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fit --trainer.help", "--trainer.accelerator"),
        ("validate --trainer.help", "--trainer.accelerator"),
        ("fit --trainer.logger.help CSVLogger", "--trainer.logger.save_dir"),
    ],
)
def test_trainer_help_lists_lightning_options(command, expected, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(command)
    assert expected in capsys.readouterr().out


def test_empty_sections_and_unicode_are_parsed(capsys):
    kwargs = {"a": "🎲 \x85", "c": "2027-01-01", "d": {1: float("inf")}}
    Path("odd.yaml").write_text(
        "trainer:\nmodel:\n  search:\ndata:\n  env_kwargs:\n"
        '    {a: "🎲 \\x85", c: 2027-01-01, d: {1: .inf}}',
        encoding="utf-8",
    )
    Path("anything.py").write_text("import toys\ndef make(**kwargs): return toys.Counter()")
    Path("empty.yaml").write_text("data:\nmodel:")
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(
            "fit --config odd.yaml --config empty.yaml --data.env anything:make --print_config"
        )
    assert yaml.safe_load(capsys.readouterr().out)["data"]["env_kwargs"] == kwargs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.members '{train: {}}'", "cannot be named 'train'"),
        ("--data.envs 1e6 --data.env_steps 1e9 --data.capacity 1e8", "data.envs is too large"),
        ("--data.envs 1e4 --data.env_steps 1e9 --data.subprocess true", "data.envs is too large"),
        ("--model.network.width 1e6", "from 2 to 65536"),
        ("--model.network.width 8000 --model.network.hidden 8000", "networks need more"),
        ("--data.frame_stack 1e12", "more memory"),
        ("--model.network.blocks 1e6", "from 0 to 1000"),
        ("--data.batch_size 1e8", "lower data.batch_size"),
        ("--data.capacity 1e8 --data.env_steps 1e8", "lower data.capacity"),
    ],
)
def test_oversized_or_invalid_settings_are_rejected(options, message):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        assert message in get_error_message(f"{FIT} {options}")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("controller", "limit", "statistic"),
    [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")],
)
def test_cgroup_limit_bounds_free_memory(controller, limit, statistic, monkeypatch):
    job = Path("groups", controller, "job")
    (job / "step").mkdir(parents=True)
    (job / "step" / limit).write_text("max\n")
    (job / limit).write_text("5000\n")
    (job / "memory.stat").write_text(f"file 3000\n{statistic} 1000\n")
    Path("cgroup").write_text(f"3:cpu:/other\n0:{controller}:/job/step\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", Path("cgroup"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path("groups"))
    assert memory.get_free_host_bytes() == 4000
