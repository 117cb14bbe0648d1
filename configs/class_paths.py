"""Imports and instantiates a component that a setting names by class path."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lzapp.configs.data_settings import to_builtin_types
from lzapp.configs.imports import import_object
from lzapp.errors import LzappError


@dataclass(frozen=True)
class ClassPath:
    """A component's factory and arguments. Its errors become `LzappError`s that name the setting.

    Attributes:
        setting: The setting's dotted name.
        target: A class or function, or its import path.
        arguments: Keyword arguments for `target`.
    """

    setting: str
    target: str | Callable[..., Any]
    arguments: Mapping[str, Any]

    def import_target(self) -> Any:
        """Return the class or function."""
        try:
            return import_object(self.target)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, LzappError) else error
            raise self.create_error(
                f"cannot be imported: {_format_error(cause or error)}"
            ) from error

    def instantiate(self, spec: object) -> Any:
        """Call the target. It receives `spec` if it has a parameter named `blueprint`."""
        factory = self.import_target()
        with self.wrap_errors("cannot be built"):
            arguments = dict(self.arguments)
            if "blueprint" in inspect.signature(factory).parameters:
                arguments.setdefault("blueprint", spec)
            return factory(**arguments)

    @contextmanager
    def wrap_errors(self, failure: str) -> Iterator[None]:
        """Convert exceptions in the block to `LzappError`s that start with `failure`."""
        try:
            yield
        except LzappError:
            raise
        except Exception as error:
            raise self.create_error(f"{failure}: {_format_error(error)}") from error

    def create_error(self, description: str) -> LzappError:
        """Return an error whose message is the setting, the target and `description`."""
        return LzappError(
            f"{self.setting} ({to_builtin_types(self.target)}) {description.rstrip('.')}."
        )


def _format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
