"""Restricts a stored configuration's imports to known suites and code that the user names again."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import yaml

from lzapp.configs.data_settings import (
    DataSettings,
    ImportPurpose,
    is_checkpoint_path,
    to_builtin_types,
)
from lzapp.configs.model_settings import ModelSettings
from lzapp.errors import LzappError

Config = Mapping[str, Any]
Components = Iterable[Any] | Any  # classes or paths, one of them, or comma-separated paths
# A registered id, optionally of a known suite, or a built-in game. Ids that start with GymV
# import a module named in their arguments.
TRUSTED_ENV = re.compile(
    r"(?!.*GymV)((ale_py:|shimmy:)?[\w-]+/[\w.-]+|[\w-]+|openspiel:\w+(\([\w=,.()-]*\))?)"
)
TRUSTED_WRAPPER = re.compile(r"gymnasium\.wrappers[.:](?!Record|Human)[A-Z]\w+")


def resolve_allowed_imports(
    saved: Config,
    overrides: Config,
    parts: Components = (),
    uses: Collection[ImportPurpose] = tuple(ImportPurpose),
) -> dict[str, Any]:
    """Return a copy of `saved` in which the user's value replaces each reference to code.

    Args:
        saved: A stored configuration, which is untrusted.
        overrides: Settings by dotted name. One that names code replaces the stored value.
        parts: Components that the user trusts. Each replaces the stored path that equals its
            import path, or else that ends in its class name.
        uses: What the caller will import code for. Components for other purposes become None.

    Raises:
        LzappError: If the user has not named some required code. It lists the options to add.
    """
    components = _list_components(parts)
    missing_paths = []

    def replace_path(key: str, path: Any, purpose: ImportPurpose) -> Any:
        if purpose not in uses or key in overrides:
            return overrides.get(key)
        component = _match_component(path, components)
        if component is None:
            missing_paths.append(str(path))
        return component

    config = _map_components(saved, replace_path)
    untrusted = find_untrusted_env_imports(saved) if ImportPurpose.ENVIRONMENT in uses else {}
    config["data"] |= {key.removeprefix("data."): overrides.get(key) for key in untrusted}
    missing_settings = {key: value for key, value in untrusted.items() if key not in overrides}
    if options := _format_options(missing_settings, missing_paths):
        message = (
            "The checkpoint names code that it may not import by itself. If you trust it, name it "
            f"again: add {' '.join(options)}"
        )
        if missing_paths:
            message += f" (in Python, parts={list(dict.fromkeys(missing_paths))})"
        raise LzappError(message)
    return config


def get_required_import_options(saved: Config, resuming: bool) -> list[str]:
    """Return the shell-quoted options that a command needs to import the code in `saved`.

    The teacher is needed only when `resuming`.
    """
    paths = find_component_paths(saved)
    if not resuming:
        paths.pop("data.teacher", None)
    return _format_options(find_untrusted_env_imports(saved), paths.values())


def find_component_paths(saved: Config) -> dict[str, Any]:
    """Return the class path of each custom component in `saved`, by dotted setting name."""
    paths: dict[str, Any] = {}
    _map_components(saved, lambda key, path, _: paths.setdefault(key, path))
    return paths


def find_untrusted_env_imports(saved: Config) -> dict[str, Any]:
    """Return "data.env" and "data.wrappers" with their values, if they import unknown code."""
    data = saved["data"]
    untrusted = {}
    if not TRUSTED_ENV.fullmatch(str(data["env"])):
        untrusted["data.env"] = data["env"]
    paths = [
        path
        for wrapper in data["wrappers"]
        for path in (wrapper if isinstance(wrapper, dict) else [wrapper])
    ]
    if not all(TRUSTED_WRAPPER.fullmatch(str(path)) for path in paths):
        untrusted["data.wrappers"] = data["wrappers"]
    return untrusted


def _map_components(
    saved: Config, replace: Callable[[str, Any, ImportPurpose], Any]
) -> dict[str, Any]:
    """Return a copy with `replace(dotted key, path, purpose)` for each component's class path."""

    def map_group(group: Any, values: Any, prefix: str) -> Any:
        if not isinstance(values, Mapping):
            return values  # validation rejects it later
        result = dict(values)
        for entry in dataclasses.fields(group):
            key = f"{prefix}.{entry.name}"
            value = values.get(entry.name)
            purpose = entry.metadata.get(ImportPurpose)
            if not value or (purpose is ImportPurpose.TEACHING and _is_agent_reference(value)):
                continue
            if purpose and isinstance(value, Mapping):
                value = {name: replace(f"{key}.{name}", x, purpose) for name, x in value.items()}
            elif purpose:
                value = replace(key, value, purpose)
            elif dataclasses.is_dataclass(entry.type):
                value = map_group(entry.type, value, key)
            elif entry.name == "members" and isinstance(value, Mapping):
                value = {name: map_group(group, x, f"{key}.{name}") for name, x in value.items()}
            result[entry.name] = value
        return result

    return {
        **saved,
        "data": map_group(DataSettings, saved["data"], "data"),
        "model": map_group(ModelSettings, saved["model"], "model"),
    }


def _is_agent_reference(teacher: Any) -> bool:
    """Return whether `teacher` is a checkpoint path or an agent's `repr`. Neither names code."""
    return is_checkpoint_path(teacher) or bool(
        re.fullmatch(r"<[\w.<>]+ object at \w+>", str(teacher))
    )


def _list_components(parts: Components) -> list[Any]:
    if isinstance(parts, str):
        return [path.strip() for path in parts.split(",")]
    return [parts] if callable(parts) else list(parts or ())


def _match_component(path: Any, components: list[Any]) -> Any:
    """Return the component with this path, or else the only one with its class name, or None.

    The class name finds a class that has moved, such as from a notebook to a module.
    """

    def split_path(target: Any) -> list[str]:
        return re.split("[.:]", str(to_builtin_types(target)))

    for component in components:
        if split_path(component) == split_path(path):
            return component
    matches = [x for x in components if split_path(x)[-1] == split_path(path)[-1]]
    return matches[0] if len(matches) == 1 else None


def _format_options(settings: Config, paths: Iterable[Any]) -> list[str]:
    joined = ",".join(dict.fromkeys(map(str, paths)))
    options = {**settings, "parts": joined} if joined else settings
    return [f"--{key} {shlex.quote(_format_option_value(value))}" for key, value in options.items()]


def _format_option_value(value: Any) -> str:
    text = value if isinstance(value, str) else yaml.safe_dump(value, default_flow_style=True)
    return text.strip()
