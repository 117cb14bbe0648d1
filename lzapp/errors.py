"""The exception that commands report in one line, and helpers for errors and warnings."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, SupportsIndex

EXTRA_INSTALL_NOTES = {
    "box2d": ", with SWIG and a C++ compiler installed",
    "dmc": ", and then pip install --no-deps dm_control",
}


class LzappError(ValueError):
    """An error that the user can fix: in a setting, a file, an environment or a model's output."""


def require(condition: object, message: str) -> None:
    """Raise `LzappError(message)` unless `condition` is true."""
    if not condition:
        raise LzappError(message)


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest match of `word` in `known`, or ""."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def create_missing_extra_error(needed_by: str, extra: str) -> LzappError:
    """Return an error that says how to install the pip `extra` that `needed_by` requires."""
    return LzappError(
        f'{needed_by} needs the {extra} extra: run pip install ".[{extra}]" in the lzapp checkout'
        f"{EXTRA_INSTALL_NOTES.get(extra, '')}."
    )


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional `module`, or raise the error of `create_missing_extra_error`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise create_missing_extra_error(needed_by, extra) from error


class _NonRaisingFilters(list[Any]):
    """A `warnings.filters` that discards new filters with the action "error"."""

    def insert(self, index: SupportsIndex, entry: Any) -> None:
        if entry[0] != "error":
            super().insert(index, entry)

    def append(self, entry: Any) -> None:
        self.insert(len(self), entry)


@contextmanager
def disable_warning_errors() -> Iterator[None]:
    """Ignore process-wide "error" warning filters, whether set before or inside this block.

    Some environment packages set one, which turns any library's deprecation into an exception.
    A filter inside a nested `warnings.catch_warnings` still raises. The caller's filters are
    restored on exit.
    """
    with warnings.catch_warnings():
        filters = (entry for entry in warnings.filters if entry[0] != "error")
        warnings.filters = _NonRaisingFilters(filters)
        yield
