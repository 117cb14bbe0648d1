"""Runs in format 2, as release 0.1.0 stored them. Never regenerate format_2.

Each stopped after 8 of its 20 updates. That release also computed `expected.pt`,
`weights_at_14.pt` and `mean_at_20.pt`. `prefetch` is only a checkpoint and its replay, with pending
segments and searches, for test_migration.py.
"""

import shutil
from pathlib import Path

import pytest
import torch
from run_helpers import load_checkpoint, load_replay, run_command

import lzapp
from lzapp.configs import migration
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.data_settings import DataSettings, to_builtin_types
from lzapp.configs.model_settings import ModelSettings
from lzapp.configs.nested import iterate_leaves, read_yaml
from lzapp.lightning_modules.module import PlanningModule
from lzapp.run_config import read_config

FIXTURES = Path(__file__).with_name("format_2")
RUN_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/config.yaml"))


@pytest.fixture(autouse=True)
def copy_datasets(tmp_path):
    shutil.copytree(FIXTURES / "datasets", tmp_path / "datasets")


def resume_copy(name, options=""):
    directory = Path(shutil.copytree(FIXTURES / name, "runs/old"))
    if name in ("pixels", "sketch"):
        options += " --data.env drift:Drift"
    command = f"fit --ckpt_path {directory}/last.ckpt --trainer.accelerator cpu {options}"
    assert run_command(command) == directory
    return directory


def assert_parameters_match(directory, name, weights_file):
    checkpoint = load_checkpoint(FIXTURES / name)
    checkpoint["state_dict"] = load_checkpoint(FIXTURES / name, weights_file)
    expected = migration.migrate_checkpoint(checkpoint)["state_dict"]
    module = PlanningModule.load_from_checkpoint(directory / "last.ckpt")
    for key, parameter in module.named_parameters():
        torch.testing.assert_close(parameter, expected[key], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_checkpoint_gives_released_actions_and_values(name):
    expected = load_checkpoint(FIXTURES / name, "expected.pt")
    plan = lzapp.load(FIXTURES / name / "last.ckpt").plan(expected["observations"])
    torch.testing.assert_close(plan.value, expected["value"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(torch.as_tensor(plan.action), expected["action"], atol=1e-4, rtol=0)
    if "best_value" in expected:
        plan = lzapp.load(FIXTURES / name / "best.ckpt").plan(expected["observations"])
        torch.testing.assert_close(plan.value, expected["best_value"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_resumes_to_released_weights(name, capsys):
    directory = resume_copy(name, "--trainer.max_steps 14")
    assert not capsys.readouterr().err
    assert_parameters_match(directory, name, "weights_at_14.pt")
    before, after = (load_replay(x)[0]["arrays"]["frames.0"] for x in (FIXTURES / name, directory))
    assert torch.equal(after[: len(before)], before)
    formats = (
        load_checkpoint(directory)["lzapp"]["format"],
        read_yaml(directory / "config.yaml")["format"],
    )
    assert formats == (migration.FORMAT_VERSION, migration.FORMAT_VERSION)


def test_run_stopped_in_averaging_window_keeps_its_mean():
    directory = resume_copy("averaging")
    assert_parameters_match(directory, "averaging", "mean_at_20.pt")


@pytest.mark.parametrize("name", ["dataset", "team"])
def test_config_yaml_repeats_the_settings(name):
    directory = run_command(f"fit --config {FIXTURES / name / 'config.yaml'}")
    actual, expected = (read_checkpoint(x / "last.ckpt") for x in (directory, FIXTURES / name))
    for section in migration.SECTIONS:
        assert actual["lzapp"]["config"][section] == expected["lzapp"]["config"][section]
    assert actual["global_step"] == expected["global_step"]


def test_every_current_setting_has_a_value():
    """A setting that is added, renamed or removed needs an entry in the migration."""
    stored = read_checkpoint(FIXTURES / "team" / "last.ckpt")["lzapp"]["config"]
    ignored = {"members": {}, "format": None}
    for config in (stored, read_config(FIXTURES / "team" / "config.yaml")):
        for section, kind in (("data", DataSettings), ("model", ModelSettings)):
            actual, expected = config[section] | ignored, to_builtin_types(kind()) | ignored
            assert dict(iterate_leaves(actual)).keys() == dict(iterate_leaves(expected)).keys()
