"""Shared by the Numba kernels: compiler options, raw memory access and a vectorisable exp."""

import functools
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils
from numba.core.compiler import Compiler
from numba.extending import intrinsic, is_jitted, lower_builtin, type_callable
from numba.np.arrayobj import populate_array

# Constants may depend on the host's features, whichever CPU Numba is told to target.
_HOST_FEATURES = binding.get_host_cpu_features().flatten()
CACHE_LINE_BITS = 512


@functools.cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _get_cache_key(function: Callable[..., Any]) -> str:
    """Hash this file, that of `function`, the host, and the constants and kernels in its scope."""
    scope = function.__globals__
    files = _hash_file(__file__), _hash_file(function.__code__.co_filename)
    constants = [(name, value) for name, value in scope.items() if isinstance(value, int | float)]
    callees = [value.py_func.__qualname__ for value in scope.values() if is_jitted(value)]
    return hashlib.sha256(f"{files}{_HOST_FEATURES}{constants}{callees}".encode()).hexdigest()[:12]


def jit_kernel(
    function: Callable[..., Any], cache: bool = True, **options: Any
) -> Callable[..., Any]:
    """Compile `function` with Numba and `options`, without the GIL. `cache` keeps it on disk."""
    fastmath = {"reassoc", "contract", "arcp", "nsz"}  # infinities and NaN keep their meaning
    options.update(nogil=True, error_model="numpy", fastmath=fastmath, no_cfunc_wrapper=True)
    # Numba checks only the file that defines a function, but inlines constants and functions of
    # others. It names its cache files after the function.
    function.__qualname__ += f"_{_get_cache_key(function)}"
    try:
        return numba.njit(cache=cache, **options)(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**options)(function)


class _HelperCompiler(Compiler):
    """Leaves a helper as IR. Numba would optimise and assemble it again for each caller."""

    def __init__(self, typing_context: Any, context: Any, _library: Any, *args: Any) -> None:
        def keep_as_ir() -> None:
            library._finalized = True
            library._get_module_for_linking()  # caches a copy for the callers
            for function in library._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"  # gets no machine code

        library = context.codegen().create_library("helper")
        library._optimize_final_module = keep_as_ir
        super().__init__(typing_context, context, library, *args)


# Only kernels can call a helper, and their cache holds its code. It allocates nothing, so it needs
# no reference counting.
jit_helper = functools.partial(
    jit_kernel, cache=False, no_cpython_wrapper=True, _nrt=False, pipeline_class=_HelperCompiler
)
jit_inline = functools.partial(jit_helper, forceinline=True)
jit_intrinsic: Callable[..., Any] = intrinsic  # its callers omit the first parameter


@jit_intrinsic
def as_pointer(_typing: Any, address: Any) -> Any:
    """In a kernel, cast the integer `address` to a void pointer."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), generate_code


@jit_intrinsic
def as_typed_pointer(_typing: Any, address: Any, dtype: Any) -> Any:
    """In a kernel, cast `address` to a pointer to `dtype`. It compiles faster than an array."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.instance_type)(address, dtype), generate_code


# `pointer[line, index]` is an element of a cache line. It compiles and runs faster than an array.
@type_callable(operator.getitem)
def _type_line_read(_context: Any) -> Any:
    return lambda pointer, index: pointer.dtype if _is_line_access(pointer, index) else None


@type_callable(operator.setitem)
def _type_line_write(_context: Any) -> Any:
    return lambda pointer, index, _: numba.none if _is_line_access(pointer, index) else None


def _is_line_access(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, numba.types.CPointer) and isinstance(index, numba.types.BaseTuple)


@lower_builtin(operator.getitem, numba.types.CPointer, numba.types.BaseTuple)
@lower_builtin(operator.setitem, numba.types.CPointer, numba.types.BaseTuple, numba.types.Any)
def _lower_line_access(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    dtype, fields = signature.args[0].dtype, cgutils.unpack_tuple(builder, args[1])
    line, index = (
        context.cast(builder, field, kind, numba.intp)
        for field, kind in zip(fields, signature.args[1], strict=True)
    )
    offset = builder.mul(line, cgutils.intp_t(CACHE_LINE_BITS // dtype.bitwidth))
    element = builder.gep(args[0], [builder.add(offset, index)])
    if len(args) == 2:
        return builder.load(element)
    builder.store(context.cast(builder, args[2], signature.args[2], dtype), element)
    return context.get_dummy_value()


@jit_intrinsic
def as_array(_typing: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """In a kernel, view `address` as a C array. Unlike `numba.carray`, a helper can call it."""
    array_type = numba.types.Array(dtype.instance_type, len(shape), "C")

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        sizes = cgutils.unpack_tuple(builder, args[1])
        strides = [cgutils.intp_t(context.get_abi_sizeof(array.data.type.pointee))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(args[0], array.data.type)
        populate_array(array, data, sizes, strides, strides[-1], None)
        return array._getvalue()

    shape_type = numba.types.UniTuple(numba.intp, len(shape))
    return array_type(address, shape_type, dtype), generate_code


@jit_intrinsic
def move_bytes(_typing: Any, destination: Any, source: Any, byte_count: Any) -> Any:
    """In a kernel, copy `byte_count` bytes between two addresses, which may overlap."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memmove(builder, *pointers, args[2], 1)  # type: ignore[call-arg]

    return numba.types.void(destination, source, byte_count), generate_code


@jit_kernel
def copy_if_changed(source: int, destination: int, byte_count: int) -> bool:
    """Copy `byte_count` bytes between two addresses if they differ, and return whether they did."""
    source_bytes = as_typed_pointer(source, np.uint8)
    destination_bytes = as_typed_pointer(destination, np.uint8)
    difference = np.uint8(0)
    for index in range(byte_count):
        difference = np.uint8(difference | (source_bytes[index] ^ destination_bytes[index]))
    if difference:
        move_bytes(destination, source, byte_count)
    return difference != 0


@jit_inline
def fast_exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, to about six digits, and at least 1e-37."""
    lower_bound = np.float32(-85.0)
    x = (lower_bound if x < lower_bound else x) * np.float32(1.4426950408889634)
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
    bits = np.float32(x + np.float32(12582912.0)).view(np.int32)
    exponent = np.int32(bits - 0x4B400000)
    residual = (x - np.float32(exponent)) * np.float32(0.6931471805599453)
    series = np.float32(1 / 720) * residual + np.float32(1 / 120)
    series = (series * residual + np.float32(1 / 24)) * residual + np.float32(1 / 6)
    series = (
        (series * residual + np.float32(1 / 2)) * residual + np.float32(1)
    ) * residual + np.float32(1)
    return series * np.int32((exponent + 127) << 23).view(np.float32)
