"""Runs in format 1, and the migration of all formats. Never regenerate format_1."""

import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from run_helpers import assert_identical, create_trainer, load_checkpoint, load_replay, run_command

import lzapp
from lzapp.configs import migration
from lzapp.configs.checkpoint_files import read_checkpoint
from lzapp.configs.data_settings import DataSettings, to_builtin_types
from lzapp.configs.model_settings import ModelSettings
from lzapp.configs.nested import iterate_leaves, read_yaml
from lzapp.datamodules.exploration.policy_scheduler import BehaviorPolicyScheduler
from lzapp.lightning_modules.module import PlanningModule
from lzapp.lightning_modules.networks.normalization import RunningNormalizer
from lzapp.lightning_modules.weight_averaging import get_averaged_tensors
from lzapp.run_config import read_config

FIXTURES = Path(__file__).with_name("format_1")
FORMAT_2_FIXTURES = Path(__file__).with_name("format_2")
ALL_CHECKPOINTS = sorted(Path(__file__).parent.glob("format_*/*/last.ckpt"))
COMMAND_RUNS = ["EfficientZero", "MuZero", "AlphaZero", "continuous", "pixels", "team"]
# These runs stopped during random actions, which the current explorer samples differently.
EXPLORING_RUNS = ["EfficientZero", "continuous"]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-3}


@pytest.fixture(autouse=True)
def use_format_1_statistics(monkeypatch):
    """Format 1 normalised by unweighted means. With those, a run must reproduce its weights."""

    def update_statistics(self, rows):
        self.batch_count.fill_(self.batch_count.max() + 1)
        offsets = rows.double() - self.mean
        shift = offsets.mean(0) / self.batch_count
        self.variance += (offsets.square().mean(0) - self.variance) / self.batch_count - shift**2
        self.mean += shift
        std = self.variance.relu_().sqrt()
        self.gain.copy_(torch.where(std > 1e-6 * self.mean.abs(), 1 / std, 0))

    monkeypatch.setattr(RunningNormalizer, "update_statistics", update_statistics)


def assert_weights_match_release(weights, name):
    def drop_added_statistics(state_dict):
        return {
            key: weight.max() if key.endswith("normalizer.batch_count") else weight
            for key, weight in state_dict.items()
            if not key.endswith("stochasticity.leak")
        }

    checkpoint = load_checkpoint(FIXTURES / name)
    initial = migration.migrate_checkpoint(checkpoint)["state_dict"]
    checkpoint["state_dict"] = load_checkpoint(FIXTURES / name, "weights_at_14.pt")
    expected = drop_added_statistics(migration.migrate_checkpoint(checkpoint)["state_dict"])
    actual = drop_added_statistics(weights)

    def compute_distance(other):
        return sum((other[key] - x).norm() for key, x in expected.items() if x.ndim == 2)

    if name in EXPLORING_RUNS:
        assert compute_distance(actual) < 0.25 * compute_distance(initial)
    else:
        torch.testing.assert_close(actual, expected, **TOLERANCE)


@pytest.mark.parametrize("name", [*COMMAND_RUNS, "own_trainer"])
def test_checkpoint_gives_released_values(name):
    expected = load_checkpoint(FIXTURES / name, "expected.pt")
    for file, key in (("last.ckpt", "value"), ("best.ckpt", "best_value")):
        if key in expected:
            output = lzapp.load(FIXTURES / name / file).plan(expected["observations"])
            torch.testing.assert_close(output.value, expected[key], **TOLERANCE)


@pytest.mark.parametrize("name", COMMAND_RUNS)
def test_run_resumes_with_its_replay_to_released_weights(name, capsys):
    directory = Path(shutil.copytree(FIXTURES / name, "runs/old"))
    before = load_replay(directory)[0]["arrays"]["frames.0"]
    options = "--trainer.max_steps 14 --trainer.accelerator cpu"
    if name == "pixels":
        options += " --data.env drift:Drift"
    run_command(f"fit --ckpt_path {directory}/last.ckpt {options}")
    assert not capsys.readouterr().err
    assert_weights_match_release(load_checkpoint(directory)["state_dict"], name)
    assert torch.equal(load_replay(directory)[0]["arrays"]["frames.0"][: len(before)], before)
    formats = (
        load_checkpoint(directory)["lzapp"]["format"],
        read_yaml(directory / "config.yaml")["format"],
    )
    assert formats == (migration.FORMAT_VERSION, migration.FORMAT_VERSION)


@pytest.mark.parametrize("name", ["MuZero", "team", "own_trainer"])
def test_plain_trainer_resumes_with_the_stored_settings(name):
    path = FIXTURES / name / "last.ckpt"
    config = torch.load(path)["lzapp"]["config"]
    module = lzapp.EfficientZero(**config["model"])
    data = lzapp.SelfPlayDataModule(**config["data"])
    create_trainer(max_epochs=-1, max_steps=14).fit(module, datamodule=data, ckpt_path=path)
    assert_weights_match_release(module.state_dict(), name)


@pytest.mark.parametrize("name", ["pixels", "team"])
def test_config_yaml_repeats_the_run(name):
    directory = run_command(f"fit --config {FIXTURES / name / 'config.yaml'}")
    # The weights differ, since initial weights and warm-up actions are now sampled differently.
    new, old = (read_checkpoint(path / "last.ckpt") for path in (directory, FIXTURES / name))
    for section in migration.SECTIONS:
        assert new["lzapp"]["config"][section] == old["lzapp"]["config"][section]
    assert new["global_step"] == old["global_step"]
    assert new["state_dict"].keys() == old["state_dict"].keys()


def test_removed_trainer_option_is_dropped_and_newer_format_is_rejected():
    config = read_yaml(FIXTURES / "MuZero" / "config.yaml")
    config["trainer"]["long_gone"] = None
    Path("old.yaml").write_text(yaml.safe_dump(config))
    trainer = read_config(Path("old.yaml"))["trainer"]
    assert trainer["max_steps"] == 8 and not {"long_gone", "barebones"} & trainer.keys()
    config["format"] = 99
    Path("new.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit, match=r"new\.yaml has format 99.*Upgrade"):
        run_command("fit --config new.yaml")


@pytest.mark.parametrize("name", ["MuZero", "team"])
def test_every_current_setting_has_a_value(name):
    """A setting that is added, renamed or removed needs an entry in the migration."""
    path = FIXTURES / name
    stored = read_checkpoint(path / "last.ckpt")["lzapp"]["config"]
    for config in (stored, read_config(path / "config.yaml")):
        for section, kind in (("data", DataSettings), ("model", ModelSettings)):
            old = config[section] | {"members": {}, "format": None}
            current = to_builtin_types(kind()) | {"members": {}, "format": None}
            assert dict(iterate_leaves(old)).keys() == dict(iterate_leaves(current)).keys()


def test_hand_written_config_is_not_migrated():
    Path("mine.yaml").write_text("data: {env: Taxi-v3}\nmodel: {search: {simulations: 3}}")
    assert read_config(Path("mine.yaml")) == read_yaml(Path("mine.yaml"))


def test_settings_pass_through_every_format_in_members_too(monkeypatch):
    def migrate_to_next_format(stored):
        if model := stored.config.get("model"):
            model["previous_trust"] = model["search"]["trust"]

    version = migration.FORMAT_VERSION + 1
    monkeypatch.setitem(migration.MIGRATIONS, version, migrate_to_next_format)
    monkeypatch.setattr(migration, "FORMAT_VERSION", version)
    checkpoint = load_checkpoint(FIXTURES / "team")
    config_file = read_yaml(FIXTURES / "team" / "config.yaml")
    for config in (checkpoint["lzapp"]["config"], config_file):
        config["model"]["search"]["shallow"] = True
        config["model"]["members"]["b"]["search"]["shallow"] = False
    original = yaml.safe_dump(checkpoint["lzapp"]["config"])
    for model in (
        migration.migrate_checkpoint(checkpoint)["lzapp"]["config"]["model"],
        migration.migrate_config(config_file, "config.yaml")["model"],
        migration.migrate_section("model", checkpoint["lzapp"]["config"]["model"]),
    ):
        assert (model["format"], model["previous_trust"]) == (version, 0)
        assert model["members"]["b"]["search"]["trust"] == 1
        assert "shallow" not in model["search"] | model["members"]["b"]["search"]
    assert yaml.safe_dump(checkpoint["lzapp"]["config"]) == original


def flatten(value, path=""):
    """Return each leaf of nested dicts, lists and tuples by its path."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    leaves = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        leaves |= flatten(item, f"{path}/{key}")
    return leaves


def assert_contains(actual, expected, ignored_keys=()):
    """Assert that `actual` has every leaf of `expected`, at the same path and with equal value."""
    actual = flatten(actual)
    expected = flatten({key: x for key, x in expected.items() if key not in ignored_keys})
    assert not expected.keys() - actual.keys()
    for path, value in expected.items():
        assert (
            torch.equal(actual[path], value) if torch.is_tensor(value) else actual[path] == value
        ), path


def resume_and_save(path):
    """Return the module and a checkpoint of its state, after resuming but before any update."""

    class StopTraining(Exception):
        pass

    class SaveAtStart(pl.Callback):
        def on_train_start(self, trainer, module):
            module.on_train_start()  # which restores the frozen copies
            trainer.save_checkpoint("resaved.ckpt")
            raise StopTraining

    config = read_checkpoint(path)["lzapp"]["config"]
    module = PlanningModule(**config["model"])
    trainer = create_trainer(max_epochs=-1, callbacks=[SaveAtStart()])
    with pytest.raises(StopTraining):
        trainer.fit(module, datamodule=lzapp.SelfPlayDataModule(**config["data"]), ckpt_path=path)
    return module, load_checkpoint(Path(), "resaved.ckpt")


@pytest.mark.parametrize("path", ALL_CHECKPOINTS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_no_stored_key_is_dropped_or_ignored(path):
    """Restoring tolerates some unknown keys, so a missed rename would silently lose state."""
    shutil.copytree(FORMAT_2_FIXTURES / "datasets", "datasets")
    stored = load_checkpoint(path.parent)
    migrated = migration.migrate_checkpoint(stored)
    module, resaved = resume_and_save(path)

    def get_tensor_ids(value):
        return {id(leaf) for leaf in flatten(value).values() if torch.is_tensor(leaf)}

    version = stored["lzapp"]["format"]
    assert len(flatten(migrated)) >= len(flatten(stored))
    assert version == 1 or get_tensor_ids(migrated) == get_tensor_ids(stored)
    assert_identical(resaved["state_dict"], migrated["state_dict"])
    # The commands' callbacks restore these keys. A plain Trainer does not.
    assert_contains(
        resaved["lzapp"],
        migrated["lzapp"],
        ("config", "run", "best_score", "best_history", "masked"),
    )
    for name, learner in module.learners.items():
        if mean := migrated["lzapp"]["training_states"][name].get("mean"):
            # Format 2 also averaged this estimate, which now keeps its latest value.
            averaged_keys = mean.keys() - {"stochasticity.leak"}
            assert averaged_keys == get_averaged_tensors(learner.network).keys()

    data = migrated["SelfPlayDataModule"]
    assert_contains(resaved["SelfPlayDataModule"], data, ("format", "run", "shards"))
    (shard,) = data["shards"]
    if isinstance(shard, str):
        shard = load_checkpoint(path.parent, Path(shard).name)
    for index, stored_state in shard.items():
        state = migration.migrate_env_state(stored_state, version)
        stored_state.pop("bursts", None)  # the state of format 1's explorer, which was removed
        stored_keys = [key for key in flatten(stored_state) if not key.endswith("/lanes")]  # None
        assert len(flatten(state)) >= len(stored_keys)
        assert_contains(resaved["SelfPlayDataModule"]["shards"][0][index], state, ("run",))
        # The scheduler would save unknown keys again.
        scheduler = state["explorer"].get("scheduler")
        assert not scheduler or scheduler.keys() == BehaviorPolicyScheduler().state_dict().keys()


def test_custom_layers_keep_their_names():
    checkpoint = load_checkpoint(FORMAT_2_FIXTURES / "averaging")
    model = checkpoint["lzapp"]["config"]["model"]
    model["network"] |= {"dynamics": "my.Dynamics", "prediction": "my.Heads"}
    model["loss"]["extra"] = {"outcomes": "my.Loss"}
    keys = ["dynamics.enter.bias", "prediction.by_cell.bias", "outcomes.odds.bias"]
    keys += ["representation.encoder.read.bias", "representation.encoder.values.bias"]
    weights = {f"members.agent.network.{key}": 0 for key in keys} | {"values.anchor": 0}
    checkpoint["state_dict"] = weights
    checkpoint["lzapp"]["copies"]["agent"]["mean"] = dict.fromkeys(keys, 0)
    migrated = migration.migrate_checkpoint(checkpoint)
    assert migrated["state_dict"] == weights
    assert list(migrated["lzapp"]["training_states"]["agent"]["mean"]) == keys


def test_subclass_of_built_in_dynamics_inherits_the_renames():
    checkpoint = load_checkpoint(FORMAT_2_FIXTURES / "averaging")
    expected = migration.migrate_checkpoint(checkpoint)["state_dict"].keys()
    checkpoint["lzapp"]["config"]["model"]["network"]["dynamics"] = "my.VectorDynamicsSubclass"
    assert migration.migrate_checkpoint(checkpoint)["state_dict"].keys() == expected


def test_custom_explorer_state_keeps_its_keys():
    state = load_checkpoint(FORMAT_2_FIXTURES / "continuous", "replay-8-1-0.pt")[0]
    state["explorer"] = {"held": 1, "played": 2}
    assert migration.migrate_env_state(state, 2)["explorer"] == state["explorer"]


def test_state_of_a_datamodule_subclass_is_migrated():
    checkpoint = load_checkpoint(FORMAT_2_FIXTURES / "continuous")
    expected = migration.migrate_checkpoint(checkpoint)["SelfPlayDataModule"]["budget"]
    checkpoint["CustomDataModule"] = checkpoint.pop("SelfPlayDataModule")
    assert migration.migrate_checkpoint(checkpoint)["CustomDataModule"]["budget"] == expected


def test_custom_encoder_stays_unaugmented():
    def get_augmentation(encoder, members):
        model = load_checkpoint(FIXTURES / "MuZero")["lzapp"]["config"]["model"]
        model["network"]["encoder"], model["members"] = encoder, members
        model["loss"] |= {"shift": 4, "intensity": 0.5}
        settings = ModelSettings.resolve(migration.migrate_section("model", model))
        return [(x.loss.shift, x.loss.intensity) for x in settings.get_member_settings().values()]

    custom = {"network": {"encoder": "my.Encoder"}}
    built_in = {"network": {"encoder": None}}
    assert get_augmentation(None, {}) == [(4, 0.5)] and get_augmentation("my.Encoder", {}) == [
        (0, 0)
    ]
    assert get_augmentation(None, {"a": custom, "b": {}}) == [(0, 0), (4, 0.5)]
    members = {"a": {"loss": {"shift": 2}}, "b": built_in | {"loss": {"shift": 1}}, "c": {}}
    assert get_augmentation("my.Encoder", members) == [(0, 0), (1, 0.5), (0, 0)]
