"""Reading lazy tensors from files into numpy arrays, through small buffers that are reused."""

import os
from math import prod
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unshard.arch import UnshardError
from unshard.converters.files.disk import reason
from unshard.converters.tensors import Blob, LazyTensor, Shape, is_row_major

Array = NDArray[Any]
R = TypeVar("R", bound="Reader")
BLOCK = 2 << 20
"""Bytes handled at a time: enough to hide Python's overhead, few enough to stay in cache."""
_WORTH_SKIPPING = 16 << 10


class Reader:
    """One thread's open files and buffers."""

    def __init__(self, open_files: int = 8) -> None:
        self._open_files = open_files
        self._fds: dict[str, int] = {}
        self._buffers: dict[str, Array] = {}

    def __enter__(self: R) -> R:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def fd(self, path: str) -> int:
        fd = self._fds.pop(path, None)
        if fd is None:
            if len(self._fds) >= self._open_files:
                os.close(self._fds.pop(next(iter(self._fds))))
            try:
                fd = os.open(path, os.O_RDONLY)
            except OSError as error:
                raise UnshardError(f"{path}: cannot be opened ({reason(error)}).") from None
        self._fds[path] = fd
        return fd

    def buffer(self, purpose: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An array that is valid until the next call with this purpose."""
        size = prod(shape) * dtype.itemsize
        if purpose not in self._buffers or len(self._buffers[purpose]) < size:
            self._buffers[purpose] = np.empty(size, np.uint8)
        return self._buffers[purpose][:size].view(dtype).reshape(shape)

    def read(self, tensor: LazyTensor, purpose: str | None = None) -> Array:
        """The tensor's bits, in a new array or in the buffer named `purpose`."""
        bits = tensor.dtype.bits
        out = self.buffer(purpose, tensor.shape, bits) if purpose else np.empty(tensor.shape, bits)
        for piece in tensor.pieces:
            target = out[piece.slices] if out.ndim else out
            if piece.store is None:
                target[...] = 0
            else:
                assert isinstance(piece.store, Blob)
                start = piece.store.start + piece.offset * bits.itemsize
                self._fill(target, piece.store.path, start, piece.strides)
        return out

    def read_into(self, out: Array, path: str, start: int) -> None:
        view, fd = out.reshape(-1).view(np.uint8).data, self.fd(path)
        while view:
            try:
                done = os.preadv(fd, [view], start)
            except OSError as error:
                raise UnshardError(f"{path}: cannot be read ({reason(error)}).") from None
            if not done:
                raise UnshardError(f"{path}: it was truncated while being read. Run again.")
            view, start = view[done:], start + done

    def _fill(self, out: Array, path: str, start: int, strides: Shape) -> None:
        if out.flags.c_contiguous and is_row_major(out.shape, strides):
            return self.read_into(out, path, start)
        steps = tuple(stride * out.itemsize for stride in strides)
        span = out.itemsize + sum((size - 1) * step for size, step in zip(out.shape, steps))
        axis = max(range(out.ndim), key=lambda axis: steps[axis] * (out.shape[axis] > 1))
        count, step = out.shape[axis], steps[axis]
        sparse = count > 1 and step - (span - (count - 1) * step) >= _WORTH_SKIPPING
        if span <= BLOCK and not sparse:
            raw = self.buffer("span", (span,), np.dtype(np.uint8))
            self.read_into(raw, path, start)
            out[...] = np.ndarray(out.shape, out.dtype, raw.data, strides=steps)
            return None
        # Too long a stretch of the file, or mostly gaps: cut it along its slowest axis.
        batch = 1 if sparse else max(1, min(BLOCK // step, count // 2))
        for first in range(0, count, batch):
            part = out[(*(slice(None),) * axis, slice(first, first + batch))]
            self._fill(part, path, start + first * step, strides)
        return None
