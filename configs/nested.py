"""Reads, writes and traverses nested configuration dicts."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lzapp.errors import LzappError, require

SCIENTIFIC_PATTERN = re.compile(r"[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$")
INTEGER_PATTERN = re.compile(r"[-+]?(\d[\d_]*|0o[0-7]+)$")
INT_TAG, FLOAT_TAG = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
MAX_SCIENTIFIC_INTEGER = 1e16  # from here on, Python writes floats with an exponent


def parse_scientific(text: str) -> int | float:
    """Return `text` as an int if it is whole, such as 1.5E+5, and otherwise as a float."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < MAX_SCIENTIFIC_INTEGER else value


class ConfigLoader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does, keeps dates and times as strings, and rejects duplicate keys.

    In YAML 1.1, 020000 is octal, 10:30 is base 60, and 1e5 is a string.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """Construct the document, after detecting whether it is a run's config.yaml."""
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        keys = {str(key.value) for key, _ in entries}
        self.is_run_config = {"ckpt_path", "checkpoint_every"} <= keys
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Construct a mapping. Raises `LzappError` if it has a duplicate key."""
        keys = [str(key.value) for key, _ in node.value]
        for key in keys:
            require(keys.count(key) == 1, f"'{key}' is given twice, and one would be ignored.")
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """Return the value of a scalar that YAML 1.1 or 1.2 resolves as a number."""
        text = node.value.replace("_", "")
        # Release 0.1.0 wrote strings such as 09123 to config.yaml without quotes.
        if ":" in text or (self.is_run_config and re.fullmatch(r"[-+]?0\d*[89]\d*", text)):
            return node.value
        if SCIENTIFIC_PATTERN.match(text):
            return parse_scientific(text)
        if node.tag == FLOAT_TAG:
            return self.construct_yaml_float(node)
        return int(text, 10 if text.lstrip("+-").isdigit() else 0)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `ConfigLoader` would read as numbers."""


for _class in (ConfigLoader, _Dumper):
    _class.add_implicit_resolver(INT_TAG, INTEGER_PATTERN, list("+-0123456789"))
    _class.add_implicit_resolver(FLOAT_TAG, SCIENTIFIC_PATTERN, list("+-.0123456789"))
ConfigLoader.add_constructor(INT_TAG, ConfigLoader.construct_number)
ConfigLoader.add_constructor(FLOAT_TAG, ConfigLoader.construct_number)
ConfigLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def dump_yaml(value: Any, **style: Any) -> str:
    """Return YAML that `parse_yaml` reads back as `value`. `style` is passed to `yaml.dump`."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style)


def parse_yaml(text: str) -> Any:
    """Return the value of a YAML document. Raises `yaml.YAMLError` or `ValueError` if invalid."""
    return yaml.load(text, ConfigLoader)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file. Raises `LzappError` if it is unreadable or has none."""
    try:
        content = parse_yaml(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise LzappError(f"Cannot read {path}: {error}") from error
    require(isinstance(content, dict), f"{path} must hold keys and values, such as 'name: value'.")
    return content


def iterate_leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each leaf. An empty mapping is a leaf."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge_nested(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`. Neither argument is modified."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            value = merge_nested(base[key], value)
        result[key] = value
    return result


def copy_containers(value: Any) -> Any:
    """Return a copy of nested dicts and lists that shares the leaves, such as tensors."""
    if isinstance(value, dict):
        value = copy.copy(value)  # a state_dict carries its modules' versions as an attribute
        for key in value:
            value[key] = copy_containers(value[key])
        return value
    return [copy_containers(item) for item in value] if isinstance(value, list) else value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested dicts and lists, with `function` applied to each key and leaf."""
    if isinstance(value, dict):
        return {function(key): map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    return function(value)
