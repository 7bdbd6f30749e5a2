"""A tensor that is read when it is indexed, with the interface of safetensors' `get_slice`."""

import operator
from collections.abc import Callable
from numbers import Integral
from types import EllipsisType
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import LazyTensor
from unshard.converters.tensors.numpy_math import Array

Tensor = Any
"""A `torch.Tensor` or a `numpy.ndarray`."""
Wrap = Callable[[Array, DType], Tensor]
"""Turns the bits that were read into a framework's tensor, without copying them."""


class TensorSlice:
    """A tensor that has not been read. Indexing it reads only the part that is asked for."""

    def __init__(self, tensor: LazyTensor, reader: ArrayReader, wrap: Wrap) -> None:
        self._tensor, self._reader, self._wrap = tensor, reader, wrap

    def get_shape(self) -> list[int]:
        """Return the whole tensor's shape."""
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """Return the type as safetensors names it, such as `BF16`."""
        return self._tensor.dtype.code

    def __getitem__(self, index: Any) -> Tensor:
        """Read the part that integers, slices with positive steps and `...` select.

        For any other index, such as a list of rows, the whole tensor is read.
        """
        given = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(each, slice | Integral | EllipsisType) for each in given):
            return self[...][index]
        box, kept = [], []
        for size, each in zip(self._tensor.shape, _for_each_axis(given, len(self._tensor.shape))):
            if not isinstance(each, slice):
                at = range(size)[operator.index(each)]
                box.append(range(at, at + 1))
            elif (side := range(size)[each]).step > 0:
                box.append(side)
                kept.append(len(side))
            else:
                raise ValueError("a slice's step must be positive.")
        part = self._tensor.crop(box)
        read = self._reader.read if part.shape == self._tensor.shape else self._reader.read_part
        return self._wrap(read(part).reshape(kept), part.dtype)


def _for_each_axis(given: list[Any], axes: int) -> list[Any]:
    """Expand an index to one entry for each axis."""
    at = next((at for at, each in enumerate(given) if each is ...), len(given))
    before, after = given[:at], given[at + 1 :]
    if len(before) + len(after) > axes:
        raise IndexError(f"there are too many indexes for a tensor with {axes} axes.")
    return before + [slice(None)] * (axes - len(before) - len(after)) + after


def as_numpy(bits: Array, dtype: DType) -> Array:
    """Be the `Wrap` for numpy, with ml_dtypes' types for bfloat16 and FP8."""
    return bits.view(dtype.numpy)


def as_torch(device: Any) -> Wrap:
    """Return the `Wrap` for torch tensors on a device."""
    try:
        import torch
    except ImportError:
        raise UnshardError(
            'framework="pt" needs torch. Install it, or use framework="np".'
        ) from None

    def wrap(bits: Array, dtype: DType) -> Tensor:
        signed = torch.from_numpy(bits.view(f"i{dtype.size}"))
        return signed.view(getattr(torch, dtype.name)).to(device)

    return wrap
