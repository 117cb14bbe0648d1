"""Maps the tensors of a trace to buffers. Views share a buffer, so they cost nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lzapp.kernels.compiler.ir import Buffer, View


def list_tensors(*trees: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts, several times faster than a pytree."""
    tensors = []
    for tree in trees:
        if isinstance(tree, (tuple, list)):
            tensors += list_tensors(*tree)
        elif isinstance(tree, dict):
            tensors += list_tensors(*tree.values())
        elif isinstance(tree, Tensor):
            tensors.append(tree)
    return tensors


def get_storage_address(tensor: Tensor) -> int:
    """Return the address of the storage of `tensor`, which all of its views share."""
    return tensor.untyped_storage().data_ptr()


def view_storage(tensor: Tensor) -> Tensor:
    """Return a flat tensor over the whole storage of `tensor`, outside autograd."""
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


class BufferTable:
    """The current buffer of each storage that a trace has seen."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._copies: dict[Buffer, dict[View, Tensor]] = {}
        self._tensors: list[Tensor] = []  # kept alive, so that no address is reused

    def __contains__(self, tensor: Tensor) -> bool:
        return get_storage_address(tensor) in self._buffers

    def add(self, tensor: Tensor, is_scratch: bool = True) -> Tensor:
        """Give the storage of `tensor` a new buffer, and return `tensor`.

        Unless `is_scratch`, a program uses that storage itself.
        """
        self._tensors.append(tensor)
        buffer = Buffer(tensor.untyped_storage().nbytes(), None if is_scratch else tensor)
        self._buffers[get_storage_address(tensor)] = buffer
        return tensor

    def add_constant(self, tensor: Tensor) -> Tensor:
        """Give the storage of `tensor` a constant buffer, and return `tensor`."""
        self.get_buffer(self.add(tensor, is_scratch=False)).is_constant = True
        return tensor

    def allocate(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialised tensor with a scratch buffer."""
        return self.add(torch.empty(shape, dtype=dtype))

    def get_buffer(self, tensor: Tensor) -> Buffer:
        """Return the buffer of `tensor`. Raises KeyError if it has none."""
        return self._buffers[get_storage_address(tensor)]

    def get_view(self, tensor: Tensor) -> View:
        """Return the window of its buffer that `tensor` covers."""
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        pairs = zip(shape, tensor.stride(), strict=True)
        strides = tuple(stride if size > 1 else 0 for size, stride in pairs)
        return View(self.get_buffer(tensor), tensor.dtype, offset, shape, strides)

    def get_output_view(self, tensor: Tensor) -> View:
        """Return the view in which to store a new value for every element of `tensor`.

        A scratch buffer that is overwritten entirely is replaced, so that its loop can be fused.
        """
        buffer = self.get_buffer(tensor)
        if buffer.tensor is None and tensor.nbytes == buffer.byte_count:
            self.add(tensor)
        return self.get_view(tensor)

    def get_copies(self, tensor: Tensor) -> dict[View, Tensor]:
        """Return the cache of row-major copies of views of the buffer of `tensor`."""
        return self._copies.setdefault(self.get_buffer(tensor), {})
