"""Converts checkpoints, replay files and config.yaml from older stored formats to the current one.

Each format has its tables and one function in `MIGRATIONS`. The public `migrate_*` functions are
called where stored data is read, so the rest of lzapp knows only the current format. A change to
a setting, a weight name or a stored key extends the latest format until that is released, and then
starts a new one.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lzapp.configs.nested import copy_containers
from lzapp.errors import LzappError, require

StoredDict = dict[Any, Any]
KeyRenames = Mapping[str, Mapping[str, str]]  # {location: {old key: new key}}
SECTIONS = ("data", "model")


@dataclass(frozen=True)
class StoredData:
    """The data that a migration modifies in place. Whatever a file lacks is empty.

    Attributes:
        config: Any of the sections `data` and `model`.
        checkpoint: A Lightning checkpoint, of which `config` is then a part.
        env_state: One environment's entry in a replay file.
        is_template: Whether `config` is a `--print_config` template, and so describes no run.
    """

    config: StoredDict = field(default_factory=dict)
    checkpoint: StoredDict = field(default_factory=dict)
    env_state: StoredDict = field(default_factory=dict)
    is_template: bool = False


# Format 1 to 2.

# Each value reproduces the behaviour of older runs, whatever the current default is.
FORMAT_2_ADDED_SETTINGS: dict[str, StoredDict] = {
    "data": {
        "explorer": None,
        "explorer_kwargs": {},
        "val_share": 0.0,
        "episode_cap": 0,
        "lag": 0,
        "dataset": None,
        "dataset_share": 0.5,
        "dataset_lanes": 128,
        "teacher": None,
        "imitation_steps": 10_000,
        "sketch": 0,
    },
    "model": {"subclass": None, "subclass_kwargs": {}},
    "model.search": {
        "val_min_range": None,
        "trust": 1.0,
        "prior_weight": 1.0,
        "max_range": 100.0,  # larger than any range of Q
        "compile": False,
    },
    "model.network": {
        "spacing": 0.0,
        "centre_images": False,
        "dynamics": None,
        "dynamics_kwargs": {},
        "prediction": None,
        "prediction_kwargs": {},
        "min_support": 0.05,
        "memory": False,
        "memory_width": 128,
        "codes": 0,
        "cell_policy": False,
        "policy_hidden": 0,
        "reward_hidden": 0,
    },
    "model.targets": {"sequence": 128, "sequence_samples": 16},
    "model.loss": {
        "sameness": 0.0,
        "motion": 0.0,
        "extra": {},
        "extra_weights": {},
        "extra_kwargs": {},
        "behaviour": 0.0,
        "chance": 1.0,
        "ending": 0.0,
        "observation": 0.0,
    },
    "model.optimizer": {"bfloat16": False, "averaged": 0.0},
}
REPLACED_SETTINGS = {"model.search.shallow": "model.search.trust"}


def _migrate_to_format_2(stored: StoredData) -> None:
    model = _get_group(stored.config, "model")
    for settings in [model, *_get_group(model, "members").values()]:
        search = _get_group(settings, "search")
        if "shallow" in search:
            search["trust"] = float(not search.pop("shallow"))
        loss = _get_group(settings, "loss")
        if loss.get("continuous_policy", "") is None and not stored.is_template:
            loss["continuous_policy"] = "fitted"
    if not stored.is_template:  # a template takes new settings from the current rules
        _add_settings(stored.config, FORMAT_2_ADDED_SETTINGS)
    _disable_custom_encoder_augmentation(model)

    if checkpoint := stored.checkpoint:
        metadata, data = checkpoint["lzapp"], stored.config["data"]
        members = list(model["members"] or ["agent"])
        # Only the mean of the best checkpoint's validation returns was stored.
        returns = [metadata["merit"]] * data["val_episodes"]
        is_scored = returns and metadata["merit"] > -math.inf and metadata["spaces"]["players"] == 1
        metadata.setdefault("chosen", [[checkpoint["global_step"], returns]] if is_scored else [])
        metadata.setdefault("promoted", members if metadata["promotions"] else [])
        metadata.setdefault("masked", None)
        metadata.setdefault("subclass_acts", False)
        stored.config.setdefault("name", None)
        stored.config.setdefault("init_from", None)
        if datamodule := _find_datamodule_state(checkpoint):
            datamodule.setdefault("ordered", datamodule["updates"])
        for _, prefix, weights in _iterate_networks(checkpoint):
            _add_statistics(weights, prefix)

    if env_state := stored.env_state:
        env_state.pop("bursts", None)  # the state of an explorer that no longer exists
        env_state.setdefault("explorer", {})
        env_state.setdefault("pasts", {})
        env_state["episode"].setdefault("cuts", 0)


def _add_statistics(weights: StoredDict, prefix: str) -> None:
    """Give each normalised feature its own batch count, and a model a stochasticity of 0."""
    for key, gain in list(weights.items()):
        if key.startswith(f"{prefix}representation.readers.") and key.endswith("standardiser.gain"):
            count_key = key.removesuffix("gain") + "batches"
            weights[count_key] = weights[count_key] * (gain > 0)
    if f"{prefix}prefixes.scale" in weights:
        weights.setdefault(f"{prefix}luck.leak", weights[f"{prefix}prefixes.scale"] * 0)


def _disable_custom_encoder_augmentation(model: StoredDict) -> None:
    """Set `loss.shift` and `loss.intensity` to 0 for custom encoders, which ignored them."""
    disabled = {"shift": 0, "intensity": 0.0}
    shared = {key: value for key, value in _get_group(model, "loss").items() if key in disabled}
    encoder = _get_group(model, "network").get("encoder")
    for member in _get_group(model, "members").values():
        loss = _get_group(member, "loss")
        if _get_group(member, "network").get("encoder", encoder):
            if not encoder or disabled.keys() & loss.keys():
                _get_group(member, "loss", create=True).update(disabled)
        elif encoder:  # this member has the built-in encoder, and must not inherit the change below
            _get_group(member, "loss", create=True).update(shared | loss)
    if encoder:
        _get_group(model, "loss", create=True).update(disabled)


def add_missing_parameters(groups: list[StoredDict], parameter_count: int) -> None:
    """Extend an optimizer's stored `param_groups` in place to `parameter_count` parameters.

    In format 1, the parameters that a subclass added were in no group, so they get no moments.
    Only the built module knows their count: a state_dict does not distinguish them from buffers.
    """
    missing_count = parameter_count - sum(len(group["params"]) for group in groups)
    groups[0]["params"] = [*groups[0]["params"], *range(-missing_count, 0)]


# Format 2 to 3.

FORMAT_3_ADDED_SETTINGS: dict[str, StoredDict] = {
    "data": {"target_return": None},
    "model.search": {"parallel_leaves": None},
}

# A location is a regular expression for the old path of the parent module, within one network.
FORMAT_3_WEIGHT_RENAMES: KeyRenames = {
    "": {
        "luck": "stochasticity",
        "values": "value_support",
        "prefixes": "prefix_support",
        "outcomes": "chance_model",
    },
    "representation": {"readers": "part_encoders", "backgrounds": "mean_images"},
    r"representation\.readers\.\d+": {
        "values": "category_values",
        "owners": "category_columns",
        "standardiser": "normalizer",
    },
    r"representation\.readers\.\d+\.standardiser": {"change": "mean_squared_change"},
    r"representation\.(readers\.\d+\.standardiser|backgrounds\.\d+)|memory\.(in|out)puts": {
        "batches": "batch_count"
    },
    r"(outcomes\.)?dynamics": {"enter": "input_layer", "leave": "output_layer"},
    "outcomes": {"odds": "prior_head"},
    "prediction": {"by_cell": "cell_policy_head"},
    "prefix": {"read": "input_layers", "recur": "recurrent_layer"},
    "memory": {
        "shut": "gate_bias",
        "still": "static_mask",
        "drive": "input_projection",
        "inputs": "input_norm",
        "outputs": "output_norm",
    },
    "values|prefixes": {
        "mortal": "has_terminated",
        "centres": "bin_centers",
        "rungs": "bin_centers",
        "handicaps": "logit_offsets",
        "anchor": "bin_scale",
        "reached": "target_range",
    },
    "behaviour": {"odds": "logits_head"},
}
# A custom component that has all layers of one of these sets is taken to subclass a built-in one.
FORMAT_2_BUILT_IN_LAYERS = {
    "dynamics": [{"embed", "enter", "leave", "tower"}, {"embed", "enter", "norm"}],
    "prediction": [{"policy", "value", "by_cell"}],
}
# In the following tables a location is a path of new keys, in which * matches every item.
FORMAT_3_METADATA_RENAMES: KeyRenames = {
    "": {"merit": "best_score", "chosen": "best_history", "copies": "training_states"},
    "training_states/*": {"champion": "best_agent", "mean_of": "mean_sample_count"},
    "spaces": {"game": "is_game"},
    "spaces/parts/*": {
        "text": "is_text",
        "sketch": "is_sketch",
        "table": "is_table",
        "given_kind": "reset_dtype_kind",
    },
}
FORMAT_3_DATAMODULE_RENAMES: KeyRenames = {
    "": {"rounds": "vector_steps", "ordered": "scheduled_updates"},
    "budget": {
        "rounds": "total_vector_steps",
        "warmup_rounds": "warmup_vector_steps",
        "pace": "updates_per_vector_step",
        "origin": "rate_origin",
    },
}
FORMAT_3_ENV_STATE_RENAMES: KeyRenames = {
    "": {
        "played": "pending_segments",
        "ahead": "prefetched",
        "rehearsal": "offline_replay",
        "pasts": "recurrent_states",
    },
    "episode": {"seen": "checksum"},
    "offline_replay": {"rounds": "vector_steps", "pasts": "recurrent_states"},
    "pending_segments": {"rounds": "vector_steps"},
    "prefetched": {"shares_random": "workers_use_global_rng"},
    "pending_segments/segments/*": {
        "steps": "transitions",
        "plans": "policy_outputs",
        "present": "is_present",
        "versions": "weight_versions",
    },
    "pending_segments/segments/*/transitions": {"ending": "step_type"},
    "prefetched/layout/*/*": {"memory": "memory_size", "last_frame": "needs_last_frame"},
    "prefetched/batches/*/*": {
        "turn": "player_sign",
        "agreement": "trace_coefficient",
        "best": "best_candidate",
        "version": "weight_version",
        "slots": "indices",
        "born": "insert_step",
        "history": "sequences",
        "imitates": "is_imitation",
    },
    "prefetched/batches/*/*/sequences": {"begun": "not_first_step", "places": "sample_indices"},
    "prefetched/searches/*": {
        "due": "due_update",
        "learner": "learner_index",
        "slots": "indices",
        "born": "insert_step",
        "plan": "policy_output",
    },
}
FORMAT_3_REPLAY_RENAMES = {
    "written": "write_count",
    "ready": "sampleable_counts",
    "fresh_priority": "initial_priorities",
}
# Replay arrays have dotted names, so here a location is a regular expression, as for weights.
FORMAT_3_ARRAY_RENAMES: KeyRenames = {
    "": {"ending": "step_type", "born": "insert_step"},
    r"\d+": {
        "agreement": "trace_coefficient",
        "best": "best_candidate",
        "version": "weight_version",
    },
}
FORMAT_3_EXPLORER_RENAMES: KeyRenames = {
    "": {
        "atlas": "tabular_model",
        "ledger": "scheduler",
        "player": "behavior_policy",
        "played": "rollout_length",
        "delay": "rollout_delay",
        "novelty": "rollout_novelty",
        "surplus": "rollout_advantage",
        "held": "last_action",
        "pace": "action_repeat_mean",
        "drifting": "has_moved_within_cell",
    },
    "scheduler": {
        "stretches": "rollout_counts",
        "length": "mean_length",
        "novelty": "mean_novelty",
        "surplus": "mean_advantage",
        "lowest": "min_reward",
        "highest": "max_reward",
        "unpaid": "stalled_steps",
    },
    "tabular_model": {
        "grid": "discretizer",
        "kept": "buffered_transitions",
        "next_fit": "next_fit_step",
    },
    "tabular_model/discretizer": {"centre": "center", "salt": "hash_weights"},
    "tabular_model/buffered_transitions/*": {
        "before": "features",
        "option": "action_index",
        "after": "next_features",
    },
    "tabular_model/graph": {
        "turns": "sweep_positions",
        "paid": "total_reward",
        "cells.chancy": "cells.is_stochastic",
        "pairs.barred": "pairs.is_illegal",
        "pairs.tries": "pairs.visit_count",
    },
}


def _migrate_to_format_3(stored: StoredData) -> None:
    if not stored.is_template:
        _add_settings(stored.config, FORMAT_3_ADDED_SETTINGS)
    if checkpoint := stored.checkpoint:
        custom_modules = {
            member: _find_custom_modules(checkpoint, member)
            for member in stored.config["model"]["members"] or ["agent"]
        }
        for member, prefix, weights in _iterate_networks(checkpoint):
            _rename_dotted_keys(weights, FORMAT_3_WEIGHT_RENAMES, prefix, custom_modules[member])
        _rename_nested_keys(checkpoint["lzapp"], FORMAT_3_METADATA_RENAMES)
        if datamodule := _find_datamodule_state(checkpoint):
            _rename_nested_keys(datamodule, FORMAT_3_DATAMODULE_RENAMES)
            datamodule.setdefault("validation_steps", 0)
            datamodule["budget"].setdefault("early_finish", None)

    if env_state := stored.env_state:
        _rename_nested_keys(env_state, FORMAT_3_ENV_STATE_RENAMES)
        for segment in _get_group(env_state, "pending_segments").get("segments", ()):
            del segment["lanes"]  # always None
        offline_replays = _get_group(env_state, "offline_replay").get("replay", ())
        for replay in [env_state["replay"], *offline_replays]:
            _replace_keys(replay, FORMAT_3_REPLAY_RENAMES)
            _rename_dotted_keys(replay["arrays"], FORMAT_3_ARRAY_RENAMES)
        # A custom explorer may use some of these keys for other data.
        if env_state["explorer"].keys() >= FORMAT_3_EXPLORER_RENAMES[""].keys():
            _rename_nested_keys(env_state["explorer"], FORMAT_3_EXPLORER_RENAMES)


def _find_custom_modules(checkpoint: StoredDict, member: str) -> tuple[str, ...]:
    """Return the submodules of `member`'s network whose layers the user has named."""
    model = checkpoint["lzapp"]["config"]["model"]
    overrides = _get_group(model, f"members.{member}")
    network = _get_group(model, "network") | _get_group(overrides, "network")
    loss = _get_group(model, "loss") | _get_group(overrides, "loss")
    modules = list(_get_group(loss, "extra"))
    for component, layer_sets in FORMAT_2_BUILT_IN_LAYERS.items():
        prefix = f"members.{member}.network.{component}."
        layers = {key.split(".")[4] for key in checkpoint["state_dict"] if key.startswith(prefix)}
        if network.get(component) and not any(layers >= built_in for built_in in layer_sets):
            modules.append(component)
    return tuple(modules)


# The function that converts the preceding format to each format.
MIGRATIONS: dict[int, Callable[[StoredData], None]] = {
    2: _migrate_to_format_2,
    3: _migrate_to_format_3,
}
FORMAT_VERSION = max(MIGRATIONS)

# Format 1 stored no version with its settings. Only lzapp wrote sections with all of these keys.
FORMAT_1_SECTION_KEYS = {
    "data": "env env_kwargs wrappers frame_stack action_repeat max_episode_steps subprocess "
    "info_metrics env_steps envs segment_steps warmup_steps random_share updates_per_step "
    "final_updates batch_size capacity opponent opening_moves validations val_episodes "
    "val_max_steps val_opponent positions",
    "model": "algorithm search network targets loss optimizer arena members decision decider "
    "observers",
}
# config.yaml lists every Trainer option, and Lightning may since have removed some. Those that are
# null or have these default values are dropped, since the user did not set them.
DEFAULT_TRAINER_OPTIONS = {
    "accelerator": "auto",
    "strategy": "auto",
    "num_nodes": 1,
    "fast_dev_run": False,
    "overfit_batches": 0.0,
    "accumulate_grad_batches": 1,
    "inference_mode": True,
    "use_distributed_sampler": False,
    "detect_anomaly": False,
    "barebones": False,
    "sync_batchnorm": False,
    "reload_dataloaders_every_n_epochs": 0,
    "enable_autolog_hparams": True,
}


def migrate_checkpoint(checkpoint: StoredDict, source: object = "The checkpoint") -> StoredDict:
    """Return a copy of `checkpoint` in the current format. It shares the tensors.

    Replay shards are not converted. The DataModule's state keeps their version under "format", to
    be passed to `migrate_env_state` when they are read.

    Raises:
        LzappError: If it is not an lzapp checkpoint, or its format is unknown. `source` names it.
    """
    metadata = _get_group(checkpoint, "lzapp")
    require("format" in metadata, f"{source} is not an lzapp checkpoint.")
    version = metadata["format"]
    if version == FORMAT_VERSION:
        return dict(checkpoint)
    checkpoint = copy_containers(checkpoint)
    metadata = checkpoint["lzapp"]
    _apply_migrations(StoredData(metadata.get("config", {}), checkpoint), version, source)
    _find_datamodule_state(checkpoint).setdefault("format", version)
    metadata.update(format=FORMAT_VERSION, config=add_format_version(metadata["config"]))
    return checkpoint


def migrate_env_state(env_state: StoredDict, version: int) -> StoredDict:
    """Return a copy of one environment's entry in a replay file, converted from `version`."""
    env_state = copy_containers(env_state)
    _apply_migrations(StoredData(env_state=env_state), version, "The replay")
    return env_state


def migrate_config(config: StoredDict, source: object) -> StoredDict:
    """Return a config file's content in the current format.

    A run's config.yaml is converted, and its sections get a "format" key. A `--print_config`
    template is converted and loses its null values. A hand-written file is returned unchanged.

    Raises:
        LzappError: If the format is unknown. `source` names the file.
    """
    has_stored_sections = all(_get_section_version(name, config.get(name)) for name in SECTIONS)
    if "format" not in config and not has_stored_sections:
        return config
    # `--print_config` without an environment leaves these settings null.
    data = _get_group(config, "data")
    required_keys = (
        "dataset" if data.get("dataset") else "env",
        "envs",
        "capacity",
        "opening_moves",
    )
    is_template = any(data.get(key) is None for key in required_keys)
    config = copy_containers(config)
    _apply_migrations(StoredData(config, is_template=is_template), config.pop("format", 1), source)
    if options := _get_group(config, "trainer"):
        config["trainer"] = {
            name: value
            for name, value in options.items()
            if value is not None and (name, value) not in DEFAULT_TRAINER_OPTIONS.items()
        }
    if not is_template:
        return add_format_version(config)
    for name in SECTIONS:
        if section := _get_group(config, name):
            config[name] = {key: value for key, value in section.items() if value is not None}
    return config


def migrate_section(name: str, values: Mapping[str, Any]) -> StoredDict:
    """Return the section `name`, "data" or "model", in the current format.

    Users read a section with `torch.load` and pass it to a module's constructor, which calls this.
    Values that do not come from a stored run are returned unchanged, in a new dict.
    """
    config = {name: dict(values)}
    if (version := _get_section_version(name, values)) is not None:
        config = copy_containers(config)
        _apply_migrations(StoredData(config), version, f"The section '{name}'")
        config = add_format_version(config)
    return config[name]


def add_format_version(config: StoredDict) -> StoredDict:
    """Return `config` with a "format" key in each section, since users pass on single sections."""
    names = [name for name in SECTIONS if isinstance(config.get(name), dict)]
    return config | {name: config[name] | {"format": FORMAT_VERSION} for name in names}


def get_replacement_hint(key: str) -> str:
    """Return a sentence that names the successor of the dotted setting `key`, or ""."""
    return f" {REPLACED_SETTINGS[key]} has replaced it." if key in REPLACED_SETTINGS else ""


def _apply_migrations(stored: StoredData, version: object, source: object) -> None:
    if type(version) is not int or version < 1:
        raise LzappError(f"{source} has no known format.")
    require(
        version <= FORMAT_VERSION,
        f"{source} has format {version}, and this lzapp reads up to {FORMAT_VERSION}. "
        "Upgrade lzapp to open it.",
    )
    for next_version in range(version + 1, FORMAT_VERSION + 1):
        MIGRATIONS[next_version](stored)


def _get_section_version(name: str, section: object) -> int | None:
    """Return the format of a stored section, or None for any other value."""
    if not isinstance(section, Mapping):
        return None
    is_format_1 = section.keys() >= set(FORMAT_1_SECTION_KEYS[name].split())
    return section.get("format", 1 if is_format_1 else None)


def _find_datamodule_state(checkpoint: StoredDict) -> StoredDict:
    """Return the state, or {}. Lightning stores it under the name of the DataModule's subclass."""
    states = (value for value in checkpoint.values() if isinstance(value, dict))
    return next((state for state in states if state.keys() >= {"budget", "updates"}), {})


def _iterate_networks(checkpoint: StoredDict) -> Iterator[tuple[str, str, StoredDict]]:
    """Yield the member, key prefix and weights of each network, frozen copy and weight average."""
    metadata = checkpoint["lzapp"]
    for member in metadata["config"]["model"]["members"] or ["agent"]:
        yield member, f"members.{member}.network.", checkpoint["state_dict"]
        for weights in _get_group(metadata, f"copies.{member}").values():
            if isinstance(weights, dict):
                yield member, "", weights


def _get_group(values: object, path: str, create: bool = False) -> StoredDict:
    """Return the dict at a dotted path, or {}. Other types are left for validation to reject."""
    for name in path.split("."):
        if not isinstance(values, dict):
            return {}
        values = values.setdefault(name, {}) if create else values.get(name)
    return values if isinstance(values, dict) else {}


def _add_settings(config: StoredDict, settings: Mapping[str, StoredDict]) -> None:
    """Add missing settings, by dotted group, to those sections that `config` has."""
    for path, values in settings.items():
        if path.split(".")[0] in config:
            group = _get_group(config, path, create=True)
            for name, value in values.items():
                group.setdefault(name, copy_containers(value))


def _rename_nested_keys(root: StoredDict, renames: KeyRenames) -> None:
    """Rename keys in nested dicts and lists. Locations that `root` lacks are skipped."""
    for location, new_keys in renames.items():
        nodes = [root]
        for step in filter(None, location.split("/")):
            nodes = [child for node in nodes for child in _get_children(node, step)]
        for node in nodes:
            if isinstance(node, dict):
                _replace_keys(node, new_keys)


def _get_children(node: object, key: str) -> list[Any]:
    if isinstance(node, dict):
        return list(node.values()) if key == "*" else [node.get(key)]
    return node if isinstance(node, list) else []


def _rename_dotted_keys(
    values: StoredDict, renames: KeyRenames, prefix: str = "", excluded: tuple[str, ...] = ()
) -> None:
    """Rename the components of dotted keys after `prefix`, unless the first is in `excluded`."""
    new_keys = {}
    for key in values:
        old_path = key.removeprefix(prefix).split(".")
        if not key.startswith(prefix) or old_path[0] in excluded:
            continue
        new_path = list(old_path)
        for index, name in enumerate(old_path):
            for location, new_names in renames.items():
                if name in new_names and re.fullmatch(location, ".".join(old_path[:index])):
                    new_path[index] = new_names[name]
        new_keys[key] = prefix + ".".join(new_path)
    _replace_keys(values, new_keys)


def _replace_keys(values: StoredDict, new_keys: Mapping[str, str]) -> None:
    """Replace keys in place, and preserve their order."""
    renamed = {new_keys.get(key, key): value for key, value in values.items()}
    values.clear()
    values.update(renamed)
