"""The Python values that a module's code can read besides its state_dict.

They are its attributes at any depth, its classes' attributes, and the globals and closure
variables of its methods. A trace treats them as constants, and a checkpoint does not store them.
"""

import dataclasses
import dis
import enum
import functools
import itertools
import logging
import operator
import os
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_VALUE_COUNT = 20_000
LIBRARY_PACKAGES = {"lzapp", "torch", "numpy", "pytorch_lightning", *sys.stdlib_module_names}
EXTERNAL_INPUT_MODULES = {"time", "os", "_io"}
SCALAR_TYPES = (int, float, complex, str, bytes, range, slice, types.NoneType, np.generic)
SCALAR_TYPES += (enum.Enum, os.PathLike, logging.Logger, torch.dtype, torch.device)  # type: ignore[assignment]
RNG_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
CONTAINER_TYPES = (dict, list, set, deque, tuple, frozenset)
IGNORED_MODULE_ATTRIBUTES = {*vars(nn.Module()), "component_guards"}
Children = Iterable[tuple[str, Any]]  # (path, value)


def is_library_code(definition: Any) -> bool:
    """Return whether a class or function is defined in one of `LIBRARY_PACKAGES`."""
    return _is_library_name(getattr(definition, "__module__", None) or "builtins")


def has_user_code(module: nn.Module) -> bool:
    """Return whether the class of `module`, or of any submodule, is not library code."""
    return not all(is_library_code(type(layer)) for layer in module.modules())


def get_component_name(module: nn.Module) -> str:
    """Return the name of the first user class in `module`, or else that of its own class."""
    classes = [
        value_class
        for value_class in map(type, module.modules())
        if not is_library_code(value_class)
    ]
    return [*classes, type(module)][0].__name__


class PythonState:
    """A snapshot of every value that is reachable from `root`.

    Args:
        root: The module to inspect.
        name: The prefix of the paths of its attributes.

    Attributes:
        values: A comparable summary of each value, by path.
        untracked: The paths of values whose changes cannot be detected, such as a generator.
    """

    def __init__(self, root: nn.Module, name: str) -> None:
        self.values: dict[str, Any] = {}
        self.untracked: list[str] = []
        self._views: list[Iterable[Any]] = []  # live iterables, compared by identity of the items
        self._readers: list[Callable[[], Any]] = []  # compared by equality of the results
        self._restorers: list[Callable[[], Any]] = []
        self._visited: dict[int, tuple[str, Any]] = {}  # by id; the value is kept alive
        queue = deque[tuple[str, Any]]([(name, root)])
        while queue:
            path, value = queue.popleft()
            if len(self.values) + len(queue) > MAX_VALUE_COUNT:
                self.values[path] = object()
                self.untracked.append(path)
                break
            queue.extend(self._visit_value(path, value))
        self._items = list(itertools.chain.from_iterable(self._views))
        self._results = list(map(operator.call, self._readers))

    def is_unchanged(self) -> bool:
        """Return whether no value has been replaced or mutated. It is fast enough for each update.

        In-place changes to tensors do not count where a compiled function reads them by address.
        """
        items = list(itertools.chain.from_iterable(self._views))
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and list(map(operator.call, self._readers)) == self._results
        )

    def find_differences(self, other: "PythonState") -> list[str]:
        """Return the paths whose values differ in `other`, or exist in only one snapshot."""
        paths = self.values | other.values
        return [path for path in paths if self.values.get(path) != other.values.get(path)]

    def restore_values(self) -> None:
        """Undo all changes since the snapshot, except those to the contents of tensors."""
        for restore in self._restorers:
            restore()

    def _visit_value(self, path: str, value: Any) -> Children:
        if isinstance(value, SCALAR_TYPES):
            self.values[path] = repr(value)
            return ()
        if id(value) in self._visited:
            self.values[path] = self._visited[id(value)][0]
            return ()
        self._visited[id(value)] = path, value
        self.values[path] = type(value)
        if isinstance(value, Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, np.ndarray):
            self.values[path] = hash(value.tobytes())
            self._readers.append(value.tobytes)
            if value.flags.writeable:
                self._restorers.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, (*RNG_TYPES, Iterator)):
            self.values[path] = object() if isinstance(value, Iterator) else type(value)
            self.untracked.append(path)
        elif isinstance(value, types.ModuleType):
            names = () if _is_library_name(value.__name__) else vars(value)
            return self._watch_names(value.__name__, vars(value), _drop_dunder_names(names))
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self.values[path] = getattr(value, "__module__", None), value.__qualname__, id(value)
            return self._visit_definition(path, value)
        elif isinstance(value, weakref.ref):
            return [(path + "()", value())]
        elif _is_runtime_object(value):
            self.untracked.append(path)
        else:
            return [*self._visit_items(path, value), *self._visit_attributes(path, value)]
        return ()

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            return
        self.values[path] = object()  # unequal to all others: reading device memory synchronizes
        if tensor.layout != torch.strided:
            return
        self._readers.append(tensor.data_ptr)
        if tensor.is_cpu:
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
            self.values[path] = hash(flat.view(torch.uint8).numpy().tobytes())
            if tensor.ndim == 0 and not tensor.requires_grad:  # a CUDA graph takes it by value
                self._readers.append(tensor.item)

    def _visit_definition(self, path: str, definition: Any) -> Children:
        if getattr(definition, "__module__", None) in EXTERNAL_INPUT_MODULES:
            self.untracked.append(path)
        if isinstance(definition, types.BuiltinFunctionType):
            return [(f"{path}.__self__", definition.__self__)]
        if is_library_code(definition):
            return ()
        name = definition.__qualname__
        table = vars(definition)
        if isinstance(definition, type):
            methods = [key for key in table if callable(table[key]) and key != "__init__"]
            names = dict.fromkeys([*_drop_dunder_names(table), *methods])
            bases = [(f"{name}.{base.__name__}", base) for base in definition.__bases__]
            return [*self._watch_names(name, table, names, definition), *bases]
        children = [*self._watch_container(name, table)]
        children.append((f"{name}.defaults", (definition.__defaults__, definition.__kwdefaults__)))
        code = definition.__code__
        for variable, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
            for _, contents in self._watch_slots("", cell, ["cell_contents"]):
                children.append((f"{name}.{variable}", contents))
        global_names, all_names = _find_names(code)
        scopes = [(definition.__module__, definition.__globals__, global_names)]
        imported = [x for x in all_names if x in sys.modules and not _is_library_name(x)]
        scopes += [(x, vars(sys.modules[x]), all_names) for x in imported]
        modules = set()
        for prefix, scope, scope_names in scopes:  # of a module, only the names that the code uses
            used = [key for key in scope_names if key in scope or scope_names is global_names]
            for child_path, child in self._watch_names(prefix, scope, _drop_dunder_names(used)):
                if not isinstance(child, types.ModuleType):
                    children.append((child_path, child))
                elif child not in modules:
                    modules.add(child)
                    scopes.append((child.__name__, vars(child), all_names))
        return children

    def _visit_items(self, path: str, value: Any) -> Children:
        if isinstance(value, dict | list | set | deque):
            return self._watch_container(path, value)
        if isinstance(value, tuple | frozenset):
            return [(f"{path}[{index}]", item) for index, item in enumerate(value)]
        return ()

    def _visit_attributes(self, path: str, value: Any) -> Children:
        value_class = type(value)
        if dataclasses.is_dataclass(value) and is_library_code(
            value_class
        ):  # frozen, but with caches
            return [(f"{path}.{x.name}", getattr(value, x.name)) for x in dataclasses.fields(value)]
        slots = [
            name
            for base in value_class.__mro__
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
            and name not in ("__dict__", "__weakref__", "__vectorcalloffset__")
        ]
        children = [*self._watch_slots(path, value, slots)]
        table = {} if isinstance(value, types.MethodType) else getattr(value, "__dict__", None)
        if table is not None:
            self._watch_container(path, table)
        elif not slots and not isinstance(value, CONTAINER_TYPES):  # such as a bytearray
            self.values[path] = repr(value)
            self._readers.append(functools.partial(repr, value))
        if isinstance(value, nn.Module):
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
            table = {k: x for k, x in vars(value).items() if k not in IGNORED_MODULE_ATTRIBUTES}
            table |= value._modules | {f"forward_hooks[{i}]": x for i, x in enumerate(hooks)}
            for key in value._non_persistent_buffers_set:  # not watched: they are read by address
                if (buffer := value._buffers.get(key)) is not None:
                    reader_count = len(self._readers)
                    self._visit_tensor(f"{path}.{key}", buffer)
                    del self._readers[reader_count:]
        children += [(f"{path}.{key}", item) for key, item in (table or {}).items()]
        return (
            children
            if is_library_code(value_class)
            else [*children, (f"{path}.__class__", value_class)]
        )

    def _watch_container(self, path: str, container: Any) -> Children:
        is_mapping = isinstance(container, dict)
        view = container.values() if is_mapping else container
        items = list(view)
        keys = list(container if is_mapping else range(len(container)))

        def restore() -> None:
            if len(view) != len(items) or not all(map(operator.is_, view, items)):
                container.clear()
                for key, item in zip(keys, items, strict=True):
                    if is_mapping:
                        container[key] = item
                    else:
                        (container.add if isinstance(container, set) else container.append)(item)

        self._views.append(view)
        self._restorers.append(restore)
        return [(f"{path}[{key!r}]", item) for key, item in zip(keys, items, strict=True)]

    def _watch_names(
        self, path: str, table: Any, names: Iterable[str], owner: type | None = None
    ) -> Children:
        write = functools.partial(setattr, owner) if owner else table.__setitem__
        return self._watch_values(path, names, table.get, write)

    def _watch_slots(self, path: str, owner: Any, names: Iterable[str]) -> Children:
        def read(name: str) -> Any:
            try:
                return getattr(owner, name)
            except (AttributeError, ValueError):  # an empty slot or cell
                return None

        return self._watch_values(path, names, read, functools.partial(setattr, owner))

    def _watch_values(
        self,
        path: str,
        names: Iterable[str],
        read: Callable[[str], Any],
        write: Callable[[str, Any], Any],
    ) -> Children:
        saved = {name: read(name) for name in names}

        def find_changed() -> list[str]:
            return [name for name, value in saved.items() if read(name) is not value]

        if saved:
            self._readers.append(find_changed)
            self._restorers.append(lambda: [write(name, saved[name]) for name in find_changed()])
        return [(f"{path}.{name}", value) for name, value in saved.items()]


def _is_library_name(module_name: str) -> bool:
    return module_name.partition(".")[0] in LIBRARY_PACKAGES


def _is_runtime_object(value: Any) -> bool:
    """Return whether `value` is an object of the running trainer, which other threads mutate."""
    is_record = isinstance(value, nn.Module | tuple) or dataclasses.is_dataclass(value)
    return not is_record and type(value).__module__.startswith(("lzapp.", "pytorch_lightning."))


def _drop_dunder_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("__")]


@functools.cache
def _find_names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Return the global names and all names that `code` uses, including nested functions."""
    global_names = {x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names.update(_find_names(constant)[0])
            all_names.update(_find_names(constant)[1])
    return sorted(global_names), sorted(all_names)
