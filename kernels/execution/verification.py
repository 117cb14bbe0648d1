"""The equivalence check that every back end passes before it replaces PyTorch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lzapp.kernels.compiler.errors import UnsupportedError

Outputs = tuple[Tensor, ...]
# Far above the rounding errors of float32, and far below the effect of a wrong formula.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 2e-4  # for an element of an inference output
CHANGE_TOLERANCE, NORM_TOLERANCE = 1e-2, 1e-6  # for the norm of a tensor that an update writes
INPUT_NOISE_SCALES = (1.0, 0.0, 4.0, 0.1, 1.0)  # of successive rows


class MismatchError(UnsupportedError):
    """A back end ran, and its output differs from PyTorch's."""


def require_equivalent(
    actual: Sequence[Tensor], expected: Sequence[Tensor], initial: Sequence[Tensor] | None = None
) -> None:
    """Compare a back end's tensors with PyTorch's. Integers and booleans must be equal.

    Args:
        actual: The back end's tensors.
        expected: PyTorch's. Without `initial`, each is [B, ...] and compared element by element.
        initial: For an update, the values before it. The norm of the error is then compared with
            the norm of the change, since single elements of a gradient can be pure rounding.

    Raises:
        MismatchError: If a shape, a dtype or a value differs.
    """
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        result, reference = result.detach(), reference.detach()
        if (result.shape, result.dtype) != (reference.shape, reference.dtype):
            is_close = False
        elif torch.equal(result, reference):
            continue
        elif not reference.is_floating_point():
            is_close = False
        elif initial is None:
            is_close = _are_elements_close(result.numpy(), reference.numpy())
        else:
            tolerance = CHANGE_TOLERANCE * (reference - initial[index]).norm()
            tolerance += NORM_TOLERANCE * (1 + reference.norm())
            is_close = bool((result - reference).norm() <= tolerance)
        if not is_close:
            raise MismatchError(f"output {index} differs from PyTorch's")


def _are_elements_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        if (np.abs(actual - expected) <= ABSOLUTE_TOLERANCE).all():
            return True
        # A small element carries the rounding errors of the large ones in its row.
        actual, expected = (array.reshape(len(array), -1) for array in (actual, expected))
        magnitudes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
        tolerance = ABSOLUTE_TOLERANCE * np.maximum(np.median(magnitudes, 1, keepdims=True), 1)
        return bool(np.isclose(actual, expected, RELATIVE_TOLERANCE, tolerance, True).all())


def verify_inference(
    function: Callable[..., Outputs],
    reference: Callable[..., Outputs],
    examples: Sequence[Tensor],
    row_count: int,
) -> None:
    """Compare `function` with `reference` on `row_count` perturbed rows of the inputs `examples`.

    Raises:
        MismatchError: If their outputs differ.
    """

    def call(callee: Callable[..., Outputs], arrays: list[np.ndarray]) -> Outputs:
        return callee(*(torch.from_numpy(array.copy()) for array in arrays))

    generator = np.random.default_rng(row_count)
    rows = [x.detach().numpy()[np.arange(row_count) % len(x)] for x in examples]
    try:
        inputs = [_perturb_input(array, generator) for array in rows]
        expected = call(reference, inputs)
    except Exception:  # the reference accepts only some values; an error on real ones propagates
        inputs, expected = rows, call(reference, rows)
    require_equivalent(call(function, inputs), expected)


def _perturb_input(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    if array.dtype.kind == "f":
        scales = np.resize(INPUT_NOISE_SCALES, len(array)).reshape(-1, *[1] * (array.ndim - 1))
        noise = generator.standard_normal(array.shape, np.float32)
        return (np.nan_to_num(array) + scales * noise).astype(array.dtype)
    low, high = min(int(array.min()), 0), max(int(array.max()), 1)
    return generator.integers(low, high, array.shape, array.dtype, endpoint=True)
