"""Reading lazy tensors from files into numpy arrays, through small buffers that are reused.

Values travel as unsigned integers of their width, since numpy has no bfloat16 of its own.
"""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import TracebackType
from typing import TypeVar

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.files.disk import reason
from unshard.converters.files.numpy_math import Array, NumpyMath
from unshard.converters.tensors.computed import Computed, blocks_of, stored_pieces, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, Piece, Shape, is_row_major

R = TypeVar("R", bound="Reader")
BLOCK = 2 << 20
"""Bytes handled at a time: enough to hide Python's overhead, few enough to stay in cache."""
_WORTH_SKIPPING = 16 << 10


def boxes(tensor: LazyTensor) -> Iterator[Box]:
    """The blocks to read a tensor in, in the order of its bytes."""
    # A transposed block draws on every row of its source, so small ones would read it many times.
    turned = any(
        len(piece.strides) > 1 and piece.strides[-1] > piece.strides[-2] > 0
        for piece in (*tensor.pieces[:1], *islice(stored_pieces(tensor), 1))
    )
    computed = any(isinstance(piece.store, Computed) for piece in tensor.pieces)
    size = max(4, tensor.dtype.size) if computed else tensor.dtype.size
    return blocks_of(tensor, BLOCK * (8 if turned else 1) // size)


class Reader:
    """One thread's open files and buffers."""

    def __init__(self, open_files: int = 8) -> None:
        self._open_files = open_files
        self._fds: dict[str, int] = {}
        self.math = NumpyMath()
        # Every block of a merged matrix needs the adapter's same right-hand factor.
        self._operand = lru_cache(maxsize=3)(self._read_operand)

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

    def read(self, tensor: LazyTensor) -> Array:
        """The tensor's bits, in a new array."""
        return self.block(tensor).copy()

    def block(self, tensor: LazyTensor) -> Array:
        """The tensor's bits, valid until the next call."""
        self.math.release(0)
        return self.next_block(tensor)

    def next_block(self, tensor: LazyTensor) -> Array:
        """As `block`, but what earlier calls returned stays valid too."""
        if len(tensor.pieces) == 1 and isinstance(tensor.pieces[0].store, Computed):
            return np.ascontiguousarray(self._computed(tensor.pieces[0], tensor.dtype))
        out = self.math.empty(tensor.shape, tensor.dtype.bits)
        in_use = self.math.in_use
        for piece in tensor.pieces:
            target = out[piece.slices] if out.ndim else out
            if isinstance(piece.store, Blob):
                start = piece.store.start + piece.offset * out.itemsize
                self._fill(target, piece.store.path, start, piece.strides)
            else:
                target[...] = self._computed(piece, tensor.dtype) if piece.store else 0
            self.math.release(in_use)
        return out

    def _computed(self, piece: Piece, dtype: DType) -> Array:
        assert isinstance(piece.store, Computed)
        box, view = window(piece)
        main, *others = piece.store.inputs(box)
        blocks = [self.next_block(main), *map(self._operand, others)]
        with np.errstate(all="ignore"):
            made = np.ascontiguousarray(piece.store.compute(self.math, blocks, box, dtype))
        steps = [stride * made.itemsize for stride in view.strides]
        return np.ndarray(view.shape, made.dtype, made.data, view.offset * made.itemsize, steps)

    def _read_operand(self, tensor: LazyTensor) -> Array:
        return self.next_block(tensor).copy()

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
            raw = self.math.scratch("span", span)
            self.read_into(raw, path, start)
            out[...] = np.ndarray(out.shape, out.dtype, raw.data, strides=steps)
            return None
        # Too long a stretch of the file, or mostly gaps: cut it along its slowest axis.
        batch = 1 if sparse else max(1, min(BLOCK // step, count // 2))
        for first in range(0, count, batch):
            part = out[(*(slice(None),) * axis, slice(first, first + batch))]
            self._fill(part, path, start + first * step, strides)
        return None
