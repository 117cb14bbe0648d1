"""Converts an exception of the user's environment into a one-line `LzappError`."""

from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym

from lzapp.errors import LzappError, create_missing_extra_error

STEP_RESULT_MESSAGE = "It must return (observation, reward, terminated, truncated, info)."
SHARED_INSTANCE_MESSAGE = (
    "data.env gives the same environment object at every call, so parallel episodes and "
    "validation would share it. Make a new one each time."
)
# From a word in the message of a DependencyNotInstalled to the extra that installs the package.
EXTRAS_BY_KEYWORD = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "media"}


def wrap_error(error: Exception, error_source: str = "The environment") -> LzappError:
    """Return `error` as an `LzappError` whose message starts with `error_source`."""
    if isinstance(error, LzappError):
        return error
    if isinstance(error, gym.error.DependencyNotInstalled):
        for keyword, extra in EXTRAS_BY_KEYWORD.items():
            if keyword in str(error).lower():
                return create_missing_extra_error(error_source, extra)
    # A wrapper raises this when the environment inside it has the old step API.
    if isinstance(error, ValueError) and "to unpack (expected 5, got 4)" in str(error):
        return LzappError(f"{error_source} returned 4 values. {STEP_RESULT_MESSAGE}")
    return LzappError(f"{error_source} raised {type(error).__name__}: {error}")


@contextmanager
def wrap_env_errors(error_source: str = "The environment") -> Iterator[None]:
    """Raise any exception within the context as an `LzappError` that names `error_source`."""
    try:
        yield
    except LzappError:
        raise
    except (EOFError, BrokenPipeError, ConnectionResetError) as error:
        raise LzappError(f"An environment's process has died: {error!r}") from error
    except Exception as error:
        raise wrap_error(error, error_source) from error
