"""A jsonargparse parser mode that parses each value once, with `ConfigLoader`'s rules."""

from typing import Any

import yaml
from jsonargparse import get_loader, set_dumper, set_loader

from lzapp.configs.nested import ConfigLoader, dump_yaml, map_leaves

PARSER_MODE = "lzapp"


class _QuotedString(str):
    """A string that jsonargparse does not parse again, as it would turn the `str` 'NO' to False."""


class _Loader(ConfigLoader):
    def construct_string(self, node: yaml.ScalarNode) -> str:
        is_ambiguous = node.style and not _is_plain_string(node.value)
        return _QuotedString(node.value) if is_ambiguous else node.value


def _is_plain_string(text: str) -> bool:
    """Return whether `text` parses as itself."""
    try:
        return yaml.load(text, ConfigLoader) == text
    except (yaml.YAMLError, ValueError):
        return False


def _load_value(text: str) -> Any:
    value = yaml.load(text, _Loader)
    # jsonargparse's own loader keeps templates such as {epoch} as strings.
    return text if isinstance(value, dict) and get_loader("yaml")(text) == text else value


def to_builtin_strings(value: Any) -> Any:
    """Return a copy of parsed dicts and lists in which every string has exactly type `str`."""
    return map_leaves(lambda leaf: str(leaf) if type(leaf) is _QuotedString else leaf, value)


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_string)
set_loader(PARSER_MODE, _load_value, exceptions=(yaml.YAMLError,))
set_dumper(PARSER_MODE, lambda value: dump_yaml(to_builtin_strings(value)))
