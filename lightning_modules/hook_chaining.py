"""Keeps a module's `on_...` hooks running in subclasses whose overrides do not call them."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

Hook = Callable[..., Any]


class HookChainingMixin:
    """Runs each `on_...` hook of its direct subclass after any override that has not called it.

    Lightning's own hooks are empty, so users override them without calling `super()`. But the
    direct subclass needs its hooks to end the run, clip gradients and save checkpoints.
    """

    _base_hooks: ClassVar[dict[str, Hook]]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._called_hooks: set[str] = set()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if HookChainingMixin in cls.__bases__:
            names = [name for name in vars(cls) if name.startswith("on_")]
            cls._base_hooks = {name: _record_call(getattr(cls, name)) for name in names}
            for name, base_hook in cls._base_hooks.items():
                setattr(cls, name, base_hook)
        for name, base_hook in cls._base_hooks.items():
            if (override := getattr(cls, name)) is not base_hook:
                setattr(cls, name, _chain_hooks(override, base_hook))


def _record_call(base_hook: Hook) -> Hook:
    @functools.wraps(base_hook)
    def call_hook(self: HookChainingMixin, *args: Any, **kwargs: Any) -> Any:
        self._called_hooks.add(base_hook.__name__)
        return base_hook(self, *args, **kwargs)

    return call_hook


def _chain_hooks(override: Hook, base_hook: Hook) -> Hook:
    @functools.wraps(override)
    def call_hooks(self: HookChainingMixin, *args: Any, **kwargs: Any) -> Any:
        self._called_hooks.discard(base_hook.__name__)
        result = override(self, *args, **kwargs)
        if base_hook.__name__ not in self._called_hooks:
            base_hook(self, *args, **kwargs)
        return result

    return call_hooks
