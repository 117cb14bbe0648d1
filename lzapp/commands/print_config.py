"""`--print_config`: prints every setting of a run with its source."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

from lzapp.configs.data_settings import DataSettings, to_builtin_types
from lzapp.configs.model_settings import ModelSettings
from lzapp.configs.nested import dump_yaml, iterate_leaves, merge_nested
from lzapp.configs.resolution import get_deciding_rules
from lzapp.run import Run
from lzapp.run_config import CommandLine, Config


def print_config(run: Run, trainer: Config, command_line: CommandLine) -> None:
    """Print the complete configuration of `run` as YAML, with the Trainer options `trainer`."""
    config = run.get_base_config(trainer)
    data = run.merged_config.get("data", {})
    rules = {}
    if data.get("env") or data.get("dataset"):
        with redirect_stdout(sys.stderr):  # keep an environment's output out of the YAML
            config |= run.build_modules()
        rules = get_deciding_rules(run.data.traits or ())
    else:
        config |= _create_config_template(run.merged_config)
    config["seed_everything"] = run.merged_config.get("seed_everything", True)
    config["ckpt_path"] = run.overrides.get("ckpt_path")
    overrides = dict(iterate_leaves(run.overrides))
    merged = dict(iterate_leaves(run.merged_config))

    def find_source(key: str, value: Any) -> str | None:
        if key in overrides and (overrides[key] is not None or value is None):
            return command_line.find_source(key)
        if key in merged and key not in overrides:
            return "the checkpoint"
        return f"derived.yaml, when {' and '.join(rules[key])}" if key in rules else None

    print("\n".join(_format_config_lines(config, find_source)))


def _create_config_template(overrides: Config) -> Config:
    """Return `data` and `model` with None for each setting that an environment may determine."""
    template = to_builtin_types({"data": DataSettings(), "model": ModelSettings()})
    for key in get_deciding_rules():
        *groups, name = key.split(".")
        functools.reduce(dict.__getitem__, groups, template)[name] = None
    template = merge_nested(
        template, {name: to_builtin_types(overrides.get(name, {})) for name in template}
    )
    return {name: {k: v for k, v in template[name].items() if k != "format"} for name in template}


def _format_config_lines(
    config: Config, find_source: Callable[[str, Any], str | None], path: tuple[str, ...] = ()
) -> Iterator[str]:
    for key, value in config.items():
        start = f"{'  ' * len(path)}{_format_inline_yaml(key)}:"
        names = (*path, str(key))
        if isinstance(value, dict) and value:
            yield start
            yield from _format_config_lines(value, find_source, names)
        elif source := find_source(".".join(names), value):
            entry = f"{start} {_format_inline_yaml(value)}"
            yield f"{entry:<36}  # {' '.join(source.split())}"
        else:
            yield f"{start} {_format_inline_yaml(value)}"


def _format_inline_yaml(value: Any) -> str:
    return dump_yaml([value], default_flow_style=True, width=math.inf).strip()[1:-1]
