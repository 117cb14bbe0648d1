"""The elementwise half of the operator table: ATen operators as expressions.

Each function takes its operator's arguments, with an expression for each tensor. The transcendental
functions are polynomials, accurate to a few float32 ulps, because LLVM's intrinsics would call the
C library once for each element.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from lzapp.kernels.compiler.errors import require_supported
from lzapp.kernels.compiler.ir import Expression


def _maximum(x: Expression, y: Any) -> Expression:
    """NaN in either operand gives NaN, as in PyTorch."""
    if isinstance(y, Expression):
        return x.where((x > y) | x.ne(x), y)
    return x.coerce(y).where(x < y, x)


def _minimum(x: Expression, y: Any) -> Expression:
    if isinstance(y, Expression):
        return x.where((x < y) | x.ne(x), y)
    return x.coerce(y).where(x > y, x)


def clamp(x: Expression, min: Any = None, max: Any = None) -> Expression:
    """Return `x` limited to [`min`, `max`]. A bound of None does not apply."""
    if min is not None:
        x = _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _evaluate_polynomial(x: Expression, coefficients: list[float]) -> Expression:
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Expression) -> Expression:
    """Return e to the power of a float32 `x`; 0 where the result would be subnormal."""
    bounded, rounding_offset = clamp(x, -87.0, 89.0), 1.5 * 2**23
    shifted = bounded * (1 / math.log(2)) + rounding_offset  # its low bits hold the exponent
    exponent = shifted - rounding_offset
    residual = bounded - exponent * (355 / 512) - exponent * (math.log(2) - 355 / 512)
    # Half the power and twice the series, since the exponent reaches 128 before e^x overflows.
    power = ((shifted.bitcast(torch.int32) + 126) * 2**23).bitcast(x.dtype)
    series = _evaluate_polynomial(residual, [2 / math.factorial(n) for n in range(8)])
    return x.coerce(0).where(x < -87.0, series * power)


def log(x: Expression) -> Expression:
    """Return the natural logarithm of a float32 `x`."""
    bits = x.bitcast(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # so that the mantissa lies between √½ and √2
    mantissa = (bits - exponent * 2**23).bitcast(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _evaluate_polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    positive_result = (series + exponent.to(x.dtype) * math.log(2)).where(x < math.inf, x)
    return positive_result.where(x > 0, x.coerce(-math.inf).where(x.eq(0), math.nan))


def tanh(x: Expression) -> Expression:
    """Return the hyperbolic tangent of a float32 `x`."""
    series = x * _evaluate_polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return series.where(x.abs() < 0.25, 1 - 2 / (1 + exp(2 * x)))


def _log1p(x: Expression) -> Expression:
    rounded = 1 + x
    return x.where(rounded.eq(1) | x.eq(math.inf), log(rounded) * (x / (rounded - 1)))


def _sigmoid(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    return x.where(x * beta > threshold, _log1p(exp(x * beta)) / beta)


def _sign(x: Expression) -> Expression:
    return x.coerce(x > 0) - (x < 0)


def _erf(x: Expression) -> Expression:
    """Abramowitz and Stegun 7.1.26, with an absolute error of 1.5e-7."""
    coefficients = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    series = _evaluate_polynomial(1 / (1 + 0.3275911 * x.abs()), coefficients)
    return _sign(x) * (1 - series * exp(-x * x))


def _gelu(x: Expression, approximate: str = "none") -> Expression:
    if approximate == "tanh":
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return x * 0.5 * (1 + _erf(x * math.sqrt(0.5)))


def _scale(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _pow(x: Expression, exponent: Any) -> Expression:
    require_supported(exponent in (0.5, 1, 2, 3, 4))
    if exponent == 0.5:
        return x.sqrt()
    return functools.reduce(operator.mul, [x] * int(exponent))


def _remainder(x: Expression, y: Any) -> Expression:
    remainder = x.fmod(y)
    has_wrong_sign = remainder.ne(0) & ((remainder < 0) ^ (y < 0))
    return (remainder + y).where(has_wrong_sign, remainder)


def _divide(x: Expression, y: Any, rounding_mode: str | None = None) -> Expression:
    if rounding_mode is None:
        return x / y
    remainder = _remainder(x, y) if rounding_mode == "floor" else x.fmod(y)
    quotient = (x - remainder) / y
    return quotient.apply("rint") if x.dtype.is_floating_point else quotient


# Tensors arrive cast to the result's dtype, or for a comparison to their common dtype.
OPERATORS: dict[str, Callable[..., Expression]] = {
    "add": lambda x, y, alpha=1: x + _scale(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scale(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scale(x, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": _remainder,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "abs": Expression.abs,
    "sgn": _sign,
    "sign": _sign,
    "sqrt": Expression.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "pow": _pow,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "relu": lambda x: _maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, x * slope),
    "threshold_backward": lambda grad, x, threshold: grad.coerce(0).where(x <= threshold, grad),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "where": lambda condition, x, y: x.where(condition, y),
    "masked_fill": lambda x, mask, value: x.coerce(value).where(mask, x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda x: x ^ -1,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": lambda x: x.eq(0),
    "clone": lambda x, **_: x,
    "to_copy": lambda x, **_: x,
    "copy": lambda _, x, non_blocking=False: x,
    "zero": lambda x: x.coerce(0),
    "fill": Expression.coerce,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Expression.eq,
    "ne": Expression.ne,
    "isnan": lambda x: x.ne(x),
}
FLOAT32_OPERATORS: dict[str, Callable[..., Expression]] = {
    "exp": exp,
    "log": log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": tanh,
    "atanh": lambda x: 0.5 * _log1p(2 * x / (1 - x)),
    "erf": _erf,
    "floor": lambda x: x.apply("floor"),
    "trunc": lambda x: x.apply("trunc"),
    "gelu": _gelu,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * tanh(_softplus(x)),
    "elu": lambda x, alpha=1: x.where(x > 0, (exp(x) - 1) * alpha),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: grad.where(
        x * beta > threshold, grad * _sigmoid(x * beta)
    ),
}
