"""Merges the options of `fit` and `validate` from presets, files, checkpoints and arguments."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import yaml

from lzapp.configs.data_settings import (
    OBSERVATION_SETTINGS,
    TASK_SETTINGS,
    ImportPurpose,
    to_builtin_types,
)
from lzapp.configs.import_policy import resolve_allowed_imports
from lzapp.configs.migration import FORMAT_VERSION, migrate_config
from lzapp.configs.migration import SECTIONS as VERSIONED_SECTIONS
from lzapp.configs.model_settings import SETTINGS_GROUPS, get_evaluation_overrides
from lzapp.configs.nested import (
    SCIENTIFIC_PATTERN,
    copy_containers,
    iterate_leaves,
    merge_nested,
    parse_scientific,
    read_yaml,
)
from lzapp.configs.resolution import get_warm_start_settings, get_warm_start_traits
from lzapp.errors import LzappError, format_suggestion, require

Config = dict[str, Any]
PERSISTENT_TRAINER_OPTIONS = (
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "deterministic",
    "limit_val_batches",
    "val_check_interval",
    "log_every_n_steps",
)
SECTIONS = ("trainer", "data", "model", *(f"model.{group}" for group in SETTINGS_GROUPS))


def find_presets() -> dict[str, Path]:
    """Return the path of each built-in preset by name."""
    paths = (Path(str(entry)) for entry in files("lzapp.configs").iterdir())
    return {p.stem: p for p in sorted(paths) if p.suffix == ".yaml" and p.stem != "derived"}


def read_config(path: Path) -> dict[str, Any]:
    """Return a config file's content, migrated if it is a run's config.yaml."""
    return migrate_config(read_yaml(path), path)


@dataclass
class CommandLine:
    """The sources of a command's options, in increasing precedence.

    Attributes:
        config_files: The name and content of each config file.
        options: The remaining command-line arguments.
    """

    config_files: list[tuple[str, Config]]
    options: list[str]

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> Self:
        """Read the `--config` files in `arguments`, and expand short forms like `--model X`."""
        words = [part for word in arguments for part in _split_option(word)]
        config_files = []
        name_configs: list[tuple[str, Config]] = []
        options = []
        while words:
            option = words.pop(0)
            if not words or not option.startswith("-") or words[0].startswith("--"):
                options.append(option)
            elif option in ("-c", "--config"):
                name = words.pop(0)
                config = read_config(_resolve_config_path(name))
                config_files.append((name, _drop_empty_sections(config)))
            elif option.lstrip("-") in SECTIONS and words[0].strip() in ("", "null", "~"):
                words.pop(0)
            elif option == "--model" and re.fullmatch(r"[\w.]+(:[\w.]+)?", words[0]):
                key, value = parse_model_option(words.pop(0))
                options += [f"--model.{key}", value]
            elif option == "--name":  # passed as a config, so that it always stays a string
                name_configs.append(("typed", {"name": words.pop(0)}))
            elif SCIENTIFIC_PATTERN.match(words[0]):
                options += [option, str(parse_scientific(words.pop(0)))]
            else:
                options += [option, words.pop(0)]
        return cls(config_files + name_configs, options)

    def to_parser_arguments(self, for_trainer: bool) -> list[str]:
        """Return the arguments of the `trainer` section, or else all others.

        Quotes and tags keep the type of each file's values.
        """
        words = []
        for _, config in self.config_files:
            config = {
                name: {k: v for k, v in x.items() if k != "format"}
                if name in VERSIONED_SECTIONS
                else x
                for name, x in config.items()
                if _is_trainer_key(str(name)) == for_trainer
            }
            text = yaml.safe_dump(
                config, default_style='"', default_flow_style=True, sort_keys=False
            )
            words += ["--config", text] if config else []
        is_trainer_option = False
        for word in self.options:
            if word.startswith("--") or word == "-h":
                is_trainer_option = _is_trainer_key(word[2:])
            if is_trainer_option == for_trainer:
                words.append(word)
        return words

    def get_trainer_keys(self) -> list[str]:
        """Return the dotted key of each Trainer option that a file or an argument sets."""
        keys = [word[2:] for word in self.options if word.startswith("--")]
        keys += [key for _, config in self.config_files for key, _ in iterate_leaves(config)]
        return [key for key in keys if key.startswith("trainer.")]

    def add_format_versions(self, overrides: Config) -> Config:
        """Return `overrides` with "format" restored in sections from a run's config.yaml."""
        result = dict(overrides)
        for _, config in self.config_files:
            for name in VERSIONED_SECTIONS:
                if "format" in config.get(name, {}):
                    result[name] = overrides[name] | {"format": FORMAT_VERSION}
        return result

    def find_source(self, key: str) -> str:
        """Return the last config file that set the dotted `key`, or "typed" for an argument."""
        options = [word[2:].rstrip("+") for word in self.options if word.startswith("--")]
        sources = [
            name for name, config in self.config_files if key in dict(iterate_leaves(config))
        ]
        is_option = any(f"{x}.".startswith(f"{key}.") or key.startswith(f"{x}.") for x in options)
        return "typed" if is_option or not sources else sources[-1]


def parse_model_option(model: Any) -> tuple[str, Any]:
    """Return the key and value in `model` that `--model NAME` or `--model PATH` sets."""
    name = model.removeprefix("lzapp.") if isinstance(model, str) else ""
    return ("algorithm", name) if name.isidentifier() else ("subclass", model)


def merge_sections(base: Config, changes: Config, prefix: str = "") -> Config:
    """Return `base` updated like a config file: sections merge, and other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        if f"{prefix}{key}" in SECTIONS and isinstance(value, Mapping | None):
            value = merge_sections(base.get(key, {}), dict(value or {}), f"{prefix}{key}.")
        result[key] = value
    return result


def _is_trainer_key(key: str) -> bool:
    return key.partition(".")[0] == "trainer"


def _split_option(word: str) -> list[str]:
    is_pair = word.startswith("--") and not word.startswith("--print_config")
    return word.split("=", 1) if is_pair else [word]


def _drop_empty_sections(config: Config, prefix: str = "") -> Config:
    result = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if name not in SECTIONS:
            result[key] = value
        elif value is not None:
            require(isinstance(value, dict), f"{name} must hold settings, not {value!r}.")
            result[key] = _drop_empty_sections(value, f"{name}.")
    return result


def _resolve_config_path(name: str) -> Path:
    path = Path(name).expanduser()
    presets = find_presets()
    if path.is_file():
        return path
    if name in presets:
        return presets[name]
    hint = format_suggestion(name, presets) or f" The presets are {', '.join(presets)}."
    raise LzappError(f"'{name}' is neither a preset nor a file.{hint}")


def merge_checkpoint_config(
    overrides: Config,
    saved: Config,
    resuming: bool,
    uses: Collection[ImportPurpose] = tuple(ImportPurpose),
) -> Config:
    """Return a checkpoint's configuration, updated with the user's options.

    Args:
        overrides: The options that the user set.
        saved: The checkpoint's configuration.
        resuming: Whether training resumes. Otherwise the checkpoint is validated.
        uses: What code will be imported for: see `resolve_allowed_imports`.

    Raises:
        LzappError: If `saved` needs code that the user has not named, or `init_from` differs.
    """
    uses = [purpose for purpose in uses if resuming or purpose is not ImportPurpose.TEACHING]
    saved = resolve_allowed_imports(
        saved, dict(iterate_leaves(overrides)), overrides.get("parts"), uses
    )
    trainer = {
        key: value
        for key, value in saved["trainer"].items()
        if key in PERSISTENT_TRAINER_OPTIONS and re.fullmatch(r"[\w.:+-]+", str(value))
    }
    base = {"model": saved["model"], "data": saved["data"], "trainer": trainer if resuming else {}}
    if resuming:
        base |= {"seed_everything": saved["seed_everything"], "name": saved["name"]}
        require(
            overrides.get("init_from") in (None, saved["init_from"]),
            "init_from starts a new run, and ckpt_path resumes one: give only one of them.",
        )
        overrides = overrides | {"init_from": saved["init_from"]}
        overrides = {key: value for key, value in overrides.items() if key != "name" or value}
        if isinstance(overrides.get("seed_everything"), bool):  # a bool requests any seed
            overrides = overrides | {"seed_everything": saved["seed_everything"]}
    else:
        # Validation uses the val_ settings, so an override must replace those too.
        changes = overrides.get("model", {}).get("search", {})
        base = merge_nested(base, {"model": {"search": get_evaluation_overrides(changes)}})
        base["data"] |= dict.fromkeys(("positions", "dataset", "teacher"))
    return merge_nested(base, overrides)


def merge_warm_start_config(overrides: Config, saved: Config) -> Config:
    """Return the configuration of a run that is initialised from a checkpoint's weights.

    From the checkpoint's configuration `saved` it keeps the model settings, except those derived
    from either run's warm start traits. It keeps the task too, unless `overrides` names another
    environment. Raises as `resolve_allowed_imports` does.
    """
    env = overrides.get("data", {}).get("env")
    is_same_env = env is None or to_builtin_types(env) == saved["data"]["env"]
    keys = (*TASK_SETTINGS, *OBSERVATION_SETTINGS) if is_same_env else OBSERVATION_SETTINGS
    data = {key: saved["data"][key] for key in keys}
    model = copy_containers(saved["model"])
    traits = get_warm_start_traits(data | overrides.get("data", {}), overrides["init_from"])
    traits |= get_warm_start_traits(saved["data"], saved["init_from"])
    for key in get_warm_start_settings(traits):
        section, *groups, name = key.split(".")
        if section == "model":
            functools.reduce(dict.__getitem__, groups, model).pop(name, None)
    base = {"data": {"env": None, "wrappers": []} | data, "model": model}
    return merge_nested(
        resolve_allowed_imports(base, dict(iterate_leaves(overrides)), overrides.get("parts")),
        overrides,
    )
