"""Records the PyTorch calls of a user's step function, and checks that it still makes them.

A tensor is a *variable* if it depends on the function's arguments. Any other is a *constant*: a
weight, a table, or a tensor that the function creates. The check runs the function but skips the
calls on variables. It takes the same short time for any batch size, and still sees the current
value of every constant and Python number.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.errors import UnsupportedError, require_supported
from lzapp.kernels.compiler.tracer import DispatchMode
from lzapp.kernels.compiler.value_reads import (
    DYNAMIC_SHAPE_OPERATORS,
    SHAPE_ONLY_OPERATORS,
    get_operator_name,
)
from lzapp.kernels.jit import copy_if_changed

FlatFunction = Callable[..., tuple[Tensor, ...]]
SEQUENCE_TYPES = tuple | list
LITERAL_TYPES = (
    int | float | str | None | np.number | torch.dtype | torch.device | torch.memory_format
)
METADATA_QUERIES = {"shape", "size", "ndim", "dim", "numel", "len", "dtype", "device", "is_cpu"}
METADATA_QUERIES |= {"is_floating_point", "is_cuda", "is_mps", "is_nested", "requires_grad"}
# Methods that read only an attribute of their second argument, with the method that takes it.
ATTRIBUTE_METHODS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "view_as": (Tensor.view, "shape"),
    "reshape_as": (Tensor.reshape, "shape"),
    "expand_as": (Tensor.expand, "shape"),
    "type_as": (Tensor.to, "dtype"),
    "to": (Tensor.to, "dtype"),
}


class Variable:
    """A tensor that depends on the arguments. `tensor` is its value during the recording."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Constant:
    """A contiguous copy, `tensor`, of a constant as one call received it."""

    def __init__(self, tensor: Tensor) -> None:
        is_dense = tensor.is_cpu and tensor.layout == torch.strided
        require_supported(is_dense, "a tensor is sparse or not on the CPU")
        self.tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.layout = tensor.shape, tensor.dtype, True
        self._memory = self.tensor.data_ptr(), self.tensor.nbytes

    def update(self, tensor: Tensor) -> bool:
        """Copy `tensor`, which has the same layout, and return whether any byte changed."""
        tensor = tensor.contiguous()
        return copy_if_changed(tensor.data_ptr(), *self._memory)


class RecordedCall(NamedTuple):
    """A call on variables. Its arguments hold a `Variable` or a `Constant` for each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    outputs: list[Variable]  # the tensors in `result`
    mutates_input: bool  # whether it mutates its first argument


_END_OF_CALLS = RecordedCall(object, (), {}, None, [], False)


def replay_calls(
    calls: Sequence[RecordedCall], values: dict[Any, Tensor], outputs: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Run `calls` and return copies of `outputs`.

    `values` maps the input variables, and any constants to replace, to tensors.
    """

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Constant) and argument not in values:
            return argument.tensor.clone()
        return values[argument] if isinstance(argument, Variable | Constant) else argument

    for call in calls:
        args, kwargs = tree_map(resolve, (call.args, call.kwargs))
        result = call.function(*args, **kwargs)
        tensors = args[:1] if result is None else list_tensors(result)
        values |= zip(call.outputs, tensors, strict=True)
    return tuple(resolve(output).clone() for output in outputs)


class _Interceptor(TorchFunctionMode):
    """Passes calls on variables to `on_variable_call`, and the rest to `on_constant_call`."""

    def __init__(self, variables: dict[int, Variable]) -> None:
        super().__init__()
        self.variables = variables  # by the id of the tensor

    def contains_variable(self, values: Any) -> bool:
        for value in values:
            if id(value) in self.variables:
                return True
            if isinstance(value, SEQUENCE_TYPES) and self.contains_variable(value):
                return True
        return False

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.contains_variable(args) or (kwargs and self.contains_variable(kwargs.values())):
            name = get_operator_name(function)
            if name in ATTRIBUTE_METHODS and len(args) == 2 and isinstance(args[1], Tensor):
                method, attribute = ATTRIBUTE_METHODS[name]
                return self.__torch_function__(method, (), (args[0], getattr(args[1], attribute)))
            is_shape_only = name in SHAPE_ONLY_OPERATORS and not self.contains_variable(args[1:])
            if not (name in METADATA_QUERIES or is_shape_only):
                return self.on_variable_call(function, args, kwargs)
        return self.on_constant_call(function, args, kwargs)

    def on_variable_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_constant_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


class StepGuard(_Interceptor):
    """The calls that one run of `function` makes on copies of `inputs`.

    Attributes:
        inputs: A variable for each input.
        calls: The calls on variables, in order.
        outputs: A variable or a constant for each output.

    Raises:
        UnsupportedError: If the function reads a variable's values, draws random numbers, or calls
            an operator that cannot be recorded.
    """

    def __init__(self, function: FlatFunction, inputs: Sequence[Tensor]) -> None:
        super().__init__({})
        self.inputs = [self._add_variable(tensor.clone()) for tensor in inputs]
        self.calls: list[RecordedCall] = []
        self.error: Exception | None = None  # stored, since the function may catch it
        self.is_inside_call = False  # whether the running operator came through this mode
        rng_state = torch.get_rng_state()
        with _BypassDetector(self), self:
            outputs = function(*(variable.tensor for variable in self.inputs))
        if self.error:
            raise self.error
        require_supported(rng_state.equal(torch.get_rng_state()), "it draws random numbers")
        self.outputs = self._to_pattern(tuple(outputs))

    def replay(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of the recorded calls for `inputs`, computed in PyTorch."""
        return replay_calls(self.calls, dict(zip(self.inputs, inputs, strict=True)), self.outputs)

    def update_constants(self, function: FlatFunction) -> list[Constant] | None:
        """Copy the constants that `function` now uses.

        Returns:
            The constants whose values changed, or None if the function's calls have changed.
        """
        matcher = _CallMatcher(self)
        try:
            with matcher:
                outputs = function(*(variable.tensor for variable in self.inputs))
        except Exception:  # an error of the function is raised again when it runs for real
            return None
        is_complete = matcher.is_matching and matcher.expected_call is _END_OF_CALLS
        return matcher.changed if is_complete and matcher.matches(outputs, self.outputs) else None

    def _add_variable(self, tensor: Tensor) -> Variable:
        return self.variables.setdefault(id(tensor), Variable(tensor))

    def _to_pattern(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.variables.get(id(value)) or Constant(value)
        if isinstance(value, SEQUENCE_TYPES):
            return (list if isinstance(value, list) else tuple)(map(self._to_pattern, value))
        literals = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
        is_literal = all(x is ... or isinstance(x, LITERAL_TYPES) for x in literals)
        require_supported(is_literal, f"an argument has the type {type(value).__name__}")
        return value

    def on_constant_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the call, and store any error."""
        self.is_inside_call = True
        try:
            # Dynamo would go on to compile the interceptors.
            is_compiling = torch._C._dynamo.eval_frame.get_eval_frame_callback()
            require_supported(not is_compiling, "it uses torch.compile")
            require_supported(kwargs.get("generator") is None, "it draws random numbers")
            return function(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        finally:
            self.is_inside_call = False

    def on_variable_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run and record the call."""
        with torch.inference_mode(False), torch.no_grad():  # so that tensors have version counters
            return self.on_constant_call(self._record, (function, args, kwargs), {})

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = get_operator_name(function)
        require_supported(kwargs.get("out") is None, f"{name} has an out argument")
        patterns = self._to_pattern(args), {key: self._to_pattern(x) for key, x in kwargs.items()}
        target = args[0] if args and isinstance(args[0], Tensor) else torch.empty(0)
        shape, version = target.shape, _get_version(target)
        result = function(*args, **kwargs)
        has_dynamic_shape = self._has_dynamic_shape(name, args, kwargs)
        require_supported(not has_dynamic_shape, f"the shape of {name} depends on values")
        leaves = (
            [target] if name == "setitem" else [x for x in tree_leaves(result) if x is not None]
        )
        returns_tensors = leaves and all(map(torch.is_tensor, leaves))
        require_supported(returns_tensors, f"{name} reads a tensor's values")
        mutates_input = _get_version(target) != version
        if mutates_input:
            is_tracked = id(target) in self.variables or target._base is None
            reason = f"{name} mutates a shape, or a view of a constant"
            require_supported(is_tracked and target.shape == shape, reason)
        outputs = list(map(self._add_variable, leaves))
        self.calls.append(RecordedCall(function, *patterns, result, outputs, mutates_input))
        return result

    def _has_dynamic_shape(self, name: str, args: Any, kwargs: Any) -> bool:
        values = [*args, *kwargs.values()]
        if name in ("getitem", "setitem"):
            masks = [index for index in list_tensors(args[1]) if index.dtype == torch.bool]
            return self.contains_variable(masks) and (name == "getitem" or np.ndim(args[2]) > 0)
        if name == "one_hot":
            return len(values) == 1 or values[1] < 0
        if name == "repeat_interleave":
            return len(values) == 1 or self.contains_variable(values[1:])
        return name in DYNAMIC_SHAPE_OPERATORS or (name == "where" and len(values) == 1)


class _CallMatcher(_Interceptor):
    """Compares each call on variables with the recording, and returns the recorded result."""

    def __init__(self, guard: StepGuard) -> None:
        super().__init__(guard.variables.copy())
        self.remaining_calls, self.is_matching = iter(guard.calls), True
        self.expected_call = next(self.remaining_calls, _END_OF_CALLS)
        self.changed: list[Constant] = []
        self.mutated: list[Tensor] = []  # kept alive, so that their ids stay unique

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_expected = function is self.expected_call.function and function is not Tensor.to
        if is_expected and args and id(args[0]) in self.variables:  # a shortcut for the usual case
            return self.on_variable_call(function, args, kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)

    def on_variable_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call, self.expected_call = self.expected_call, next(self.remaining_calls, _END_OF_CALLS)
        self.is_matching &= function == call.function and self.matches(args, call.args)
        if kwargs or call.kwargs:
            self.is_matching &= self.matches(list(kwargs.items()), list(call.kwargs.items()))
        if not self.is_matching:
            raise UnsupportedError("a call differs from the recording")
        if call.mutates_input:
            self.variables[id(args[0])] = call.outputs[0]
            self.mutated.append(args[0])
        return call.result

    def matches(self, values: Any, patterns: Any) -> bool:
        if not isinstance(values, SEQUENCE_TYPES) or len(values) != len(patterns):
            return False
        for value, pattern in zip(values, patterns, strict=False):
            pattern_type = type(pattern)
            if pattern_type is Variable:
                is_match = self.variables.get(id(value)) is pattern
            elif pattern_type is Constant:
                is_match = isinstance(value, Tensor) and id(value) not in self.variables
                is_match = is_match and (value.shape, value.dtype, value.is_cpu) == pattern.layout
                if is_match and pattern.update(value):
                    self.changed.append(pattern)
            elif pattern_type is tuple or pattern_type is list:
                is_match = self.matches(value, pattern)
            else:
                is_match = type(value) is pattern_type and value == pattern
            if not is_match:
                return False
        return True


class _BypassDetector(DispatchMode):
    """Detects operators on variables that skip function modes, as those of extensions do."""

    def __init__(self, guard: StepGuard) -> None:
        super().__init__()
        self.guard = guard

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.guard.is_inside_call and self.guard.contains_variable(args):
            self.guard.error = UnsupportedError(f"{function} is called outside Python")
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs or {})


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
