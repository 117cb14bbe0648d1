"""A run reads, overwrites and deletes only its own files, and locks its directory."""

import os
import resource
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from run_helpers import (
    TINY_RUN_OPTIONS,
    assert_identical,
    find_latest_run,
    load_checkpoint,
    read_metric_column,
    run_command,
)

import lzapp
from lzapp.callbacks.checkpoints import CheckpointCallback
from lzapp.configs import checkpoint_files
from lzapp.lightning_modules.learner import Learner

FIT_COMMAND = f"fit --config cartpole {TINY_RUN_OPTIONS}"


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    run_command(f"{FIT_COMMAND} --trainer.max_steps 15 --trainer.default_root_dir {root}")
    return next(root.iterdir())


@pytest.fixture
def directory(original_directory):
    """A run that stopped after 15 of its 20 updates."""
    return Path(shutil.copytree(original_directory, "runs/mine"))


def resume_run(directory, options=""):
    return run_command(f"fit --ckpt_path {directory}/last.ckpt --trainer.accelerator cpu {options}")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def mock_validation_returns(monkeypatch, *returns):
    scores = iter(returns)
    monkeypatch.setattr(
        "lzapp.datamodules.evaluation.Evaluator.__call__", lambda *_: {"return": [next(scores)]}
    )


def corrupt_largest_tensor(path):
    entry = max(
        zipfile.ZipFile(path).infolist(),
        key=lambda info: ("/data/" in info.filename, info.file_size),
    )
    with path.open("r+b") as file:
        file.seek(entry.header_offset + 200)
        file.write(bytes(entry.file_size // 2))


def test_directory_has_one_writer(directory, monkeypatch):
    errors = []

    def resume_concurrently(*_):
        with pytest.raises(SystemExit, match="in use by a run") as error:
            resume_run(directory)
        errors.append(error)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointCallback, "on_fit_start", resume_concurrently)
        resume_run(directory, "--trainer.max_steps 17")
    assert len(errors) == 1 and load_checkpoint(resume_run(directory))["global_step"] == 20


def test_checkpoint_is_read_once_and_must_not_change_before_locking(directory, monkeypatch):
    read = checkpoint_files.read_archive
    paths = []

    def read_and_record(path):
        paths.append(path.name)
        return read(path)

    def read_and_touch(path):
        content = read(path)
        os.utime(path, (1, 1))
        return content

    monkeypatch.setattr(checkpoint_files, "read_archive", read_and_record)
    resume_run(directory, "--trainer.max_steps 17")
    assert sorted(paths) == ["best.ckpt", "last.ckpt"]
    monkeypatch.setattr(checkpoint_files, "read_archive", read_and_touch)
    with pytest.raises(SystemExit, match="has just saved"):
        resume_run(directory)


def test_resume_keeps_user_files(directory):
    user_files = ["replay-15-1-0.pt.bak", "replay-notes.pt", "replay-10-1-0.pt", "metrics.tmp"]
    for name in [*user_files, "replay-17-1-0.pt.tmp"]:  # the last is left by a save that was killed
        (directory / name).write_text("mine")
    resume_run(directory)
    assert {name for name, text in read_files(directory).items() if text == b"mine"} == set(
        user_files
    )
    assert not (directory / "replay-15-1-0.pt").exists()


def test_checkpoint_outside_its_run_directory_branches(directory):
    project = Path(shutil.copytree(directory, "project", ignore=shutil.ignore_patterns("run.json")))
    (project / "config.yaml").write_text("data: {env: CartPole-v1}\nseed_everything: 0")
    (project / "metrics.csv").write_text("step,sales\n1,2\n")
    before = read_files(project)
    branch = resume_run(project)
    assert branch.parent == Path("runs") and read_files(project) == before
    assert not read_metric_column(branch, "sales")


def test_files_of_another_run_are_not_used(directory, monkeypatch):
    mock_validation_returns(monkeypatch, 900.0, 900.0, 1.0)
    other = run_command(f"{FIT_COMMAND} --trainer.max_steps 15")
    shutil.copy(other / "best.ckpt", directory)
    shutil.copy(directory / "replay-15-1-0.pt", other)
    resume_run(directory)
    assert load_checkpoint(directory, "best.ckpt")["lzapp"]["best_score"] == 1
    assert load_checkpoint(directory, "best.ckpt.kept-1")["lzapp"]["best_score"] == 900
    with pytest.raises(SystemExit, match="another run's"):
        resume_run(other)


def test_branch_inherits_best_checkpoint_only_from_its_history(monkeypatch):
    mock_validation_returns(monkeypatch, 50.0, 1.0, 90.0, 2.0, 3.0)
    parent = run_command(f"{FIT_COMMAND} --trainer.max_steps 15")
    snapshot = Path(shutil.copytree(parent, "past"))
    resume_run(parent)
    later = run_command(f"fit --ckpt_path {snapshot}/last.ckpt --trainer.default_root_dir branches")
    assert load_checkpoint(later, "best.ckpt")["lzapp"]["best_score"] == 50
    assert (
        load_checkpoint(later, "best.ckpt")["lzapp"]["run"]
        == load_checkpoint(later)["lzapp"]["run"]
    )
    shutil.copy(snapshot / "last.ckpt", parent / "early.ckpt")
    shutil.copy(snapshot / "replay-15-1-0.pt", parent)
    earlier = run_command(f"fit --ckpt_path {parent}/early.ckpt")
    assert earlier != parent and load_checkpoint(earlier, "best.ckpt")["lzapp"]["best_score"] == 3


@pytest.mark.parametrize(
    "change", ["--data.env_kwargs.sutton_barto_reward true", "--data.val_max_steps 3"]
)
def test_changed_task_gets_a_new_directory_and_best_checkpoint(directory, change):
    before = read_files(directory)
    branch = resume_run(directory, change)
    assert branch != directory and read_files(directory) == before
    best_scores = [
        load_checkpoint(path, "best.ckpt")["lzapp"]["best_score"] for path in (branch, directory)
    ]
    assert best_scores[0] == read_metric_column(branch, "val/return")[-1] < best_scores[1]


def test_failed_resume_keeps_the_saved_config(directory):
    before = read_files(directory)
    with pytest.raises(SystemExit, match="NaN"):
        resume_run(directory, "--model.optimizer.lr 1e30")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="File too large"):
            resume_run(directory, "--model.optimizer.lr 0.5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    after = read_files(directory)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("config.yaml", "last.ckpt", "best.ckpt"))
    resume_run(directory, "--model.optimizer.lr 0.25 --seed_everything true")
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert (config["model"]["optimizer"]["lr"], config["seed_everything"]) == (0.25, 0)


@pytest.mark.parametrize("name", ["last.ckpt", "replay-15-1-0.pt"])
def test_corrupt_tensor_data_is_detected(directory, name):
    corrupt_largest_tensor(directory / name)
    torch.load(directory / name)  # does not detect the corruption
    with pytest.raises(SystemExit, match=f"{name} is.* damaged"):
        resume_run(directory)


def test_corrupt_best_checkpoint_and_metrics_are_backed_up(directory):
    corrupt_files = {
        "best.ckpt": (directory / "best.ckpt").read_bytes()[:5000],
        "metrics.csv": (directory / "metrics.csv").read_bytes().replace(b",", b";"),
    }
    for name, content in corrupt_files.items():
        (directory / name).write_bytes(content)
    assert (
        resume_run(directory) == directory and read_metric_column(directory, "env_steps")[-1] == 160
    )
    assert all(
        (directory / f"{name}.kept-1").read_bytes() == corrupt_files[name] for name in corrupt_files
    )
    assert lzapp.load(directory / "best.ckpt").act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.envs 8", "saved with data.envs 4"),
        ("--data.envs 80", "saved with data.envs 4"),
        ("--trainer.max_steps 15", "max_steps must be larger"),
        ("--trainer.default_root_dir memory://x", "mounted file system"),
        ("--trainer.default_root_dir runs/x --model.network.width 6", "do not fit"),
    ],
)
def test_invalid_resume_is_rejected_and_writes_no_files(directory, options, message):
    with pytest.raises(SystemExit, match=message):
        resume_run(directory, options)
    assert {path.parent for path in Path().rglob("*") if path.is_file()} == {directory}


def test_best_checkpoint_has_each_members_promoted_weights(monkeypatch):
    promotions = iter([True, True, False, True])  # a and b, then only b
    play_promotion_match = Learner.play_promotion_match
    weights = []

    def play_scripted_match(learner, *arguments):
        weights.append({name: x.clone() for name, x in learner.state_dict().items()})
        with monkeypatch.context() as patch:
            patch.setattr(learner.best_agent, "load_weights", lambda _: None)
            match, _ = play_promotion_match(learner, *arguments)
        if promoted := next(promotions):
            learner.best_agent.load_weights(learner.network.state_dict())
        return match, promoted

    monkeypatch.setattr(Learner, "play_promotion_match", play_scripted_match)
    run_command(f"fit --config tictactoe {TINY_RUN_OPTIONS} --model.members '{{a: {{}}, b: {{}}}}'")
    best = load_checkpoint(find_latest_run(), "best.ckpt")["state_dict"]
    for member, expected in (("a", weights[0]), ("b", weights[3])):
        assert_identical({name: best[f"members.{member}.{name}"] for name in expected}, expected)


def test_export_replaces_all_files_of_an_earlier_export(directory):
    game = run_command(f"fit --config tictactoe {TINY_RUN_OPTIONS} --trainer.max_steps 1")
    Path("team.yaml").write_text(f"members: {{a: {directory}/best.ckpt}}")
    run_command(f"export {game}/best.ckpt -o onnx/separate")
    kept = {"separate/initial.onnx", "separate/agent.onnx"}
    for source, written in [
        ("team.yaml", {"a/initial.onnx", "a/recurrent.onnx", "a/agent.onnx"}),
        (f"{directory}/best.ckpt", {"initial.onnx", "recurrent.onnx", "agent.onnx"}),
        (f"{game}/best.ckpt", {"initial.onnx", "agent.onnx"}),
    ]:
        run_command(f"export {source} --episodes 0")
        assert {str(p.relative_to("onnx")) for p in Path("onnx").rglob("*.*")} == written | kept
