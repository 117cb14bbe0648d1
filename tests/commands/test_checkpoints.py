"""Resuming runs, recovering from faults, and opening untrusted checkpoints."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import toys
from run_helpers import (
    SHORT_RUN_SETTINGS,
    TINY_RUN_OPTIONS,
    assert_identical,
    create_trainer,
    find_latest_run,
    fork_process,
    load_checkpoint,
    load_replay,
    load_training_state,
    read_metric_column,
    run_command,
    train_module,
    wait_for_checkpoint,
    wait_for_process,
)

import lzapp

FIXTURES = Path(__file__).with_name("format_1")
REANALYSIS_OPTIONS = f"{TINY_RUN_OPTIONS} --model.targets.reanalyse 200"
SUBPROCESS_FIT_COMMAND = (
    f"fit --config cartpole {TINY_RUN_OPTIONS} --data.env_steps 600 --data.subprocess true"
)
RUNS = {
    "cartpole": "--config cartpole --data.frame_stack 2 --data.capacity 100",
    "continuous": "--config pendulum --data.max_episode_steps 15 --data.random_share 0.3",
    "pixels": "--data.env toys:BrightHalf --model.loss.shift 1 --data.segment_steps 3",
    "gated game": "--config connect4 --model.network.channels 8 --model.arena.gate 0.5",
    "fixed opponent": "--config tictactoe --model MuZero --data.opponent random",
    "chance": "--data.env 2048 --model StochasticMuZero",
    "team": "--config cartpole --model.members '{a: {}, b: {algorithm: MuZero}}'",
}


@pytest.mark.parametrize("name", RUNS)
def test_resumed_run_is_bit_identical(name):
    expected = run_command(f"fit {REANALYSIS_OPTIONS} {RUNS[name]}")
    resumed = run_command(f"fit {REANALYSIS_OPTIONS} {RUNS[name]} --trainer.max_steps 7")
    env_option = "--data.env toys:BrightHalf" if name == "pixels" else ""
    for stop in ("--trainer.max_steps 10", ""):  # step 10 is a validation's
        run_command(
            f"fit --ckpt_path {resumed}/last.ckpt --trainer.accelerator cpu {env_option} {stop}"
        )
    assert_identical(load_training_state(resumed), load_training_state(expected))
    assert (
        len(read_metric_column(resumed, "val/return"))
        == len(read_metric_column(expected, "val/return")) + 1
    )
    assert read_metric_column(resumed, "step") == sorted(read_metric_column(resumed, "step"))


def test_a_larger_budget_extends_a_finished_run(capsys):
    directory = run_command(f"fit --config cartpole {TINY_RUN_OPTIONS}")
    history = read_metric_column(directory, "val/return")
    run_command(f"fit --ckpt_path {directory}/last.ckpt")
    assert "is finished" in capsys.readouterr().out
    run_command(
        f"fit --ckpt_path {directory}/last.ckpt --data.env_steps 400 --model.optimizer.lr 0"
    )
    assert (
        load_checkpoint(directory)["global_step"],
        read_metric_column(directory, "env_steps")[-1],
    ) == (80, 400)
    assert read_metric_column(directory, "val/return")[:2] == history
    assert load_checkpoint(directory)["optimizer_states"][0]["param_groups"][0]["lr"] == 0
    assert len(list(directory.glob("replay*"))) == 1


@pytest.mark.parametrize(("lag", "updates"), [(0, 12 + 4), (2, 14 + 3)])
def test_new_update_rate_applies_from_the_resumed_update(lag, updates):
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.lag {lag} --trainer.max_steps 12"
    )
    run_command(f"fit --ckpt_path {directory}/last.ckpt --data.updates_per_step 0.125")
    assert (
        load_checkpoint(directory)["global_step"],
        read_metric_column(directory, "env_steps")[-1],
    ) == (updates, 160)


def test_time_limit_restarts_on_resume():
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --trainer.max_steps 5 "
        "--trainer.max_time 00:01:00:00"
    )
    checkpoint = load_checkpoint(directory)
    checkpoint["callbacks"]["Timer"]["time_elapsed"]["train"] = 3600
    torch.save(checkpoint, directory / "last.ckpt")
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.max_time 00:01:00:00")
    assert load_checkpoint(directory)["global_step"] == 20


def test_a_signal_does_not_wait_for_a_long_validation(monkeypatch):
    monkeypatch.setattr("lzapp.callbacks.signals.VALIDATION_GRACE_SECONDS", 0)
    env = (
        "--data.env toys:Counter --data.env_kwargs '{length: -1, fault: signal, fault_after: 100}'"
    )
    with pytest.raises(SystemExit, match="130"):
        run_command(f"fit {env} {TINY_RUN_OPTIONS} --data.val_episodes 1 --data.val_max_steps 1e9")
    assert load_checkpoint(find_latest_run())["global_step"] == 10 and not read_metric_column(
        find_latest_run(), "val/return"
    )


def test_plain_trainer_resumes_bit_identically():
    expected = train_module("CartPole-v1", **SHORT_RUN_SETTINGS).state_dict()
    trainer = create_trainer(max_steps=3)
    train_module("CartPole-v1", trainer=trainer, **SHORT_RUN_SETTINGS)
    trainer.save_checkpoint("plain.ckpt")
    module = lzapp.EfficientZero()
    data = lzapp.SelfPlayDataModule("CartPole-v1", **SHORT_RUN_SETTINGS)
    create_trainer(max_epochs=-1).fit(module, datamodule=data, ckpt_path="plain.ckpt")
    assert_identical(module.state_dict(), expected)
    assert lzapp.load("plain.ckpt").act([0, 0, 0, 0]) in (0, 1)


def test_episodes_that_cannot_be_restored_restart_as_truncated(capsys):
    env = "--data.env toys:Nondeterministic"
    directory = run_command(
        f"fit {env} --data.env_kwargs.length 99 {TINY_RUN_OPTIONS} --trainer.max_steps 5"
    )
    run_command(f"fit --ckpt_path {directory}/last.ckpt {env}")
    assert "4 open episodes" in capsys.readouterr().err
    arrays = load_replay(directory)[0]["arrays"]
    assert arrays["step"].tolist() == [*range(28), *range(12)]  # acting was 3 updates ahead
    assert arrays["step_type"].nonzero().tolist() == [[27]] and arrays["step_type"][27] == 2


def test_missing_replay_is_reported_and_refilled(capsys):
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.warmup_steps 40 --trainer.max_steps 5"
    )
    next(directory.glob("replay*")).unlink()
    run_command(f"fit --ckpt_path {directory}/last.ckpt")
    assert "refilling" in capsys.readouterr().err
    assert load_checkpoint(directory)["global_step"] == 30


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("uninterrupted")
    run_command(f"{SUBPROCESS_FIT_COMMAND} --trainer.default_root_dir {root}")
    return next(root.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_run_resumed_after_a_signal_is_bit_identical(number, uninterrupted_run):
    options = "--checkpoint_every 0.001" if number == signal.SIGKILL else ""
    process = fork_process(f"{SUBPROCESS_FIT_COMMAND} {options}")
    directory = wait_for_checkpoint(process)
    time.sleep(0.2)
    os.killpg(process.pid, number)
    output = wait_for_process(process, -number if number == signal.SIGKILL else 128 + number)
    assert number == signal.SIGKILL or f"lzapp fit --ckpt_path {directory}/last.ckpt" in output
    assert load_checkpoint(directory)["global_step"] < 75
    run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.accelerator cpu")
    assert_identical(load_training_state(directory), load_training_state(uninterrupted_run))
    expected_returns = read_metric_column(uninterrupted_run, "val/return")
    assert read_metric_column(directory, "val/return") == expected_returns


@pytest.mark.parametrize("name", ["last.ckpt.tmp", "replay-20-1-0.pt.tmp"])
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_reported_and_keeps_the_last_checkpoint(name):
    directory = run_command(f"fit --config cartpole {TINY_RUN_OPTIONS} --trainer.max_steps 5")
    (directory / name).symlink_to("/dev/full")
    with pytest.raises(SystemExit, match=r"Cannot write.*No space left"):
        run_command(f"fit --ckpt_path {directory}/last.ckpt")
    assert (
        load_checkpoint(directory)["global_step"] == 5 and (directory / "replay-5-1-0.pt").exists()
    )


def test_best_checkpoint_has_only_the_weights_of_the_best_agent(monkeypatch):
    scores = iter([1.0, 5.0, 2.0, 3.0])
    monkeypatch.setattr(
        "lzapp.datamodules.evaluation.Evaluator.__call__", lambda *_: {"return": [next(scores)]}
    )
    directory = run_command(
        f"fit --config cartpole {TINY_RUN_OPTIONS} --data.validations 4 --trainer.max_steps 15"
    )
    run_command(f"fit --ckpt_path {directory}/last.ckpt")
    assert (
        load_checkpoint(directory, "best.ckpt")["global_step"],
        load_checkpoint(directory)["global_step"],
    ) == (10, 20)
    assert 3 * (directory / "best.ckpt").stat().st_size < (directory / "last.ckpt").stat().st_size
    with pytest.raises(SystemExit, match="only weights"):
        run_command(f"fit --ckpt_path {directory}/best.ckpt")


def write_modified_checkpoint(change, algorithm="MuZero"):
    checkpoint = load_checkpoint(FIXTURES / algorithm)
    change(checkpoint["lzapp"])
    torch.save(checkpoint, "shared.ckpt")
    return "shared.ckpt"


def test_damaged_newer_and_foreign_checkpoints_are_refused():
    Path("short.ckpt").write_bytes((FIXTURES / "MuZero" / "last.ckpt").read_bytes()[:9000])
    with pytest.raises(SystemExit, match="cut short"):
        run_command("validate --ckpt_path short.ckpt")
    with pytest.raises(SystemExit, match="Upgrade lzapp"):
        run_command(
            f"fit --ckpt_path {write_modified_checkpoint(lambda saved: saved.update(format=99))}"
        )
    with pytest.raises(SystemExit, match=r"2 discrete actions.*3 discrete actions"):
        run_command(f"validate --ckpt_path {FIXTURES}/MuZero/last.ckpt --data.env Acrobot-v1")
    with pytest.raises(lzapp.LzappError, match="more than plain data"):
        lzapp.load(write_modified_checkpoint(lambda saved: saved.update(extra=toys.Nim())))


@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("data", {"env": "planted:Env-v0"}),
        ("data", {"env": "planted.make"}),
        ("data", {"env": "shimmy:planted"}),
        ("data", {"wrappers": ["planted.Wrapper"]}),
        ("data", {"wrappers": [{"planted.Wrapper": {}}]}),
        ("data", {"env_kwargs": {"x": {"class_path": "planted.Thing"}}}),
        ("model", {"network": {"encoder": "planted.Encoder"}}),
        ("model", {"network": {"dynamics": "planted.Dynamics"}}),
        ("model", {"members": {"agent": {"loss": {"extra": {"own": "planted.Loss"}}}}}),
        ("model", {"members": {"agent": {"network": {"encoder": "planted.Encoder"}}}}),
        ("trainer", {"precision": {"class_path": "planted.Thing"}, "callbacks": ["planted.Thing"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("command", ["fit --ckpt_path", "validate --ckpt_path", "explain"])
def test_checkpoint_does_not_import_untrusted_code(section, values, command, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    path = write_modified_checkpoint(lambda saved: saved["config"][section].update(values))
    try:
        run_command(f"{command} {path}")
    except SystemExit as stop:
        assert str(stop.code).startswith("lzapp: error")
    else:
        assert section == "trainer"
    assert not Path("imported").exists()
