"""Dataclass fields with an allowed range, and validation of a dataclass against its field types."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

from lzapp.errors import LzappError, format_suggestion


def bounded_field(default: Any, low: float, high: float = math.inf) -> Any:
    """Return a numeric field whose value must be in the closed interval [low, high]."""
    return field(default=default, metadata={"range": (low, high)})


def inherit_field(
    record: Any, name: str, default: Any = dataclasses.MISSING, high: float = math.inf
) -> Any:
    """Return a copy of the bounded field `name` of the dataclass `record`.

    `default` replaces its default, and `high` lowers its upper bound.
    """
    entry = record.__dataclass_fields__[name]
    low, inherited_high = entry.metadata["range"]
    default = entry.default if default is dataclasses.MISSING else default
    return bounded_field(default, low, min(high, inherited_high))


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or `(annotation,)` for any other type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def is_optional(entry: dataclasses.Field) -> bool:
    """Return whether the field's type includes None."""
    return type(None) in get_union_members(entry.type)


def validate_fields(record: Any, prefix: str = "") -> None:
    """Validate the dataclass `record`, and convert its numbers in place to their declared types.

    Raises:
        LzappError: If a value is invalid. The message has `prefix` before the field's name.
    """
    for entry in dataclasses.fields(record):
        value = getattr(record, entry.name)
        if value is None and is_optional(entry):
            continue
        name = prefix + entry.name
        member_types, container = get_union_members(entry.type), typing.get_origin(entry.type)
        if "range" in entry.metadata:
            value = _validate_number(name, value, int in member_types, *entry.metadata["range"])
        elif choices := _get_choices(member_types):
            value = _validate_choice(name, value, choices)
        elif container is dict and not isinstance(value, Mapping):
            raise LzappError(f"{name} must hold values by name, not {value!r}.")
        elif container is list and not isinstance(value, list | tuple):
            raise LzappError(f"{name} must be a list, not {value!r}.")
        object.__setattr__(record, entry.name, value)


def _validate_number(name: str, value: Any, is_integer: bool, low: float, high: float) -> float:
    if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise LzappError(f"{name} must be {allowed}, not {value!r}.")
    if is_integer and not float(value).is_integer():
        raise LzappError(f"{name} must be whole, not {value!r}.")
    return int(value) if is_integer else float(value)  # type: ignore[call-overload]


def _get_choices(member_types: tuple[Any, ...]) -> list[Any]:
    choices = [False, True] if bool in member_types else []
    for member_type in member_types:
        if typing.get_origin(member_type) is Literal:
            choices += typing.get_args(member_type)
    return choices


def _validate_choice(name: str, value: Any, choices: list[Any]) -> Any:
    if value not in choices:
        names = [str(choice) for choice in choices]
        allowed = f"{', '.join(names[:-1])} or {names[-1]}"
        raise LzappError(
            f"{name} must be {allowed}, not {value!r}.{format_suggestion(str(value), names)}"
        )
    return choices[choices.index(value)]
