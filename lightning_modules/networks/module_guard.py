"""Detects changes to a network that invalidate a trace of it."""

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from lzapp.lightning_modules.networks.components import are_capturable
from lzapp.lightning_modules.networks.python_state import PythonState, has_user_code

get_hooks = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_get_members = operator.attrgetter("__dict__", "_modules", "_parameters", "_buffers")
_get_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_get_requires_grad = operator.attrgetter("requires_grad")


class ModuleGuard:
    """A snapshot of the attributes, hooks and tensor addresses of every layer of `network`.

    It is checked in each update, so it keeps flat lists.

    Attributes:
        fallback_reason: Why `network` cannot be traced, or an empty string.
        python_state: The Python values that user code can read, if `network` has such code.
    """

    def __init__(self, network: nn.Module) -> None:
        layers = list(network.modules())
        self._tables = [table for x in layers for table in (*_get_members(x), *get_hooks(x))]
        self._weights = list(network.parameters())
        self._tensors = [*self._weights, *network.buffers()]
        self._objects, self._values = self._read_state()
        hooks = [*map(get_hooks, layers), *map(_get_gradient_hooks, self._weights)]
        self.fallback_reason = _find_unknown_code(network)
        if any(map(any, hooks)):
            self.fallback_reason = "a layer or a parameter has a hook"
        self.python_state: PythonState | None = None
        if not self.fallback_reason and has_user_code(network):
            self.python_state = PythonState(network, "networks")
            if untracked := self.python_state.untracked:
                self.fallback_reason = f"changes to {untracked[0]} cannot be detected"

    def is_valid(self) -> bool:
        """Return whether the network still matches the snapshot."""
        if self.python_state and not self.python_state.is_unchanged():
            return False
        objects, values = self._read_state()
        return values == self._values and all(map(operator.is_, objects, self._objects))

    def _read_state(self) -> tuple[list[Any], list[Any]]:
        """Return the objects to compare by identity, and the values to compare by equality."""
        objects = list(itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))))
        has_hooks = map(any, map(_get_gradient_hooks, self._weights))
        addresses = map(Tensor.data_ptr, self._tensors)
        requires_grad = map(_get_requires_grad, self._weights)
        return objects, [len(objects), *addresses, *requires_grad, *has_hooks]


def _find_unknown_code(layer: nn.Module) -> str:
    """Describe the first user code that is not declared capturable, or return an empty string."""
    layer_class = type(layer)
    if not layer_class.__module__.startswith(("lzapp.", "torch.nn.")):
        return (
            ""
            if are_capturable(layer)
            else f"{layer_class.__name__} does not set capturable = True"
        )
    for name in vars(layer):
        if callable(getattr(layer_class, name, None)):
            return f"{layer_class.__name__}.{name} has been replaced"
    return next(filter(None, map(_find_unknown_code, layer.children())), "")
