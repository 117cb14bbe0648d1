"""Imports a user's classes and functions by path."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from lzapp.errors import LzappError


def import_object(path: str | Callable[..., Any]) -> Any:
    """Return the object at `module:name` or `module.name`, or `path` itself if it is not a string.

    The working directory is added to `sys.path`.

    Raises:
        LzappError: If the module or the attribute does not exist.
    """
    if not isinstance(path, str):
        return path
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise LzappError(f"Cannot import '{path}': {error}") from error
