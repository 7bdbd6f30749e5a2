"""Reading lazy tensors from files into numpy arrays, through small buffers that are reused.

Values travel as unsigned integers of their width, since numpy has no bfloat16 of its own.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from operator import mul
from types import TracebackType
from typing import TypeVar

import numpy as np

from unshard.converters.files.numpy_math import Array, NumpyMath
from unshard.converters.files.open_files import OpenFiles
from unshard.converters.storage.ranges import SLOW_GAP, Range, at_once, merged
from unshard.converters.tensors.computed import Computed, blocks_of, stored_pieces, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, Piece, Shape, is_row_major

R = TypeVar("R", bound="Reader")
BLOCK = 2 << 20
"""Bytes handled at a time: enough to hide Python's overhead, few enough to stay in cache."""
TASK = 4 * BLOCK
"""Bytes that a thread takes on at a time."""
_MOST_FETCHED = TASK + 2 * BLOCK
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
    """One thread's buffers."""

    def __init__(self, files: OpenFiles | None = None) -> None:
        self._files, self._shared = files or OpenFiles(), files is not None
        self._fetched: dict[str, tuple[list[int], list[Array]]] = {}
        self._ahead = False
        self.math = NumpyMath()
        # Every block of a merged matrix needs the adapter's same right-hand factor.
        self._operand = lru_cache(maxsize=3)(self._read_operand)

    def __enter__(self: R) -> R:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if not self._shared:
            self._files.close()

    @contextmanager
    def expecting(self, tensors: Iterable[LazyTensor]) -> Iterator[None]:
        """Names the blocks that come next, of about `TASK` bytes in all.

        Slow storage is then asked for all of them at once, in merged ranges.
        """
        self._fetch(tensors)
        self._ahead = True
        try:
            yield
        finally:
            self._ahead = False

    def _fetch(self, tensors: Iterable[LazyTensor]) -> None:
        self._fetched = {}
        wanted: dict[str, list[Range]] = defaultdict(list)
        for path, start, size in (span for tensor in tensors for span in _spans(tensor)):
            if not self._files.is_slow(path):
                return
            if size <= _MOST_FETCHED:
                wanted[path].append((start, size))
        for gap in (SLOW_GAP, _WORTH_SKIPPING // 4):
            spans = [(path, *span) for path in wanted for span in merged(wanted[path], gap)]
            if (total := sum(size for _, _, size in spans)) <= _MOST_FETCHED:
                break
        room, reads = self.math.scratch("fetched", min(total, _MOST_FETCHED)), []
        for path, start, size in spans:
            if size <= len(room):  # What does not fit is read when it is needed.
                reads.append((path, start, room[:size]))
                room = room[size:]
        at_once(lambda read: self._files.read_into(*read), reads)
        for path, start, data in reads:
            starts, parts = self._fetched.setdefault(path, ([], []))
            starts.append(start)
            parts.append(data)

    def _at_hand(self, path: str, start: int, size: int) -> Array | None:
        starts, parts = self._fetched.get(path, ((), ()))
        if (index := bisect_right(starts, start) - 1) < 0:
            return None
        data = parts[index][start - starts[index] :]
        return data if len(data) >= size else None

    def read(self, tensor: LazyTensor) -> Array:
        """The tensor's bits, in a new array."""
        return self.block(tensor).copy()

    def block(self, tensor: LazyTensor) -> Array:
        """The tensor's bits, valid until the next call."""
        self.math.release(0)
        return self.next_block(tensor)

    def next_block(self, tensor: LazyTensor) -> Array:
        """As `block`, but what earlier calls returned stays valid too."""
        if not self._ahead:
            self._fetch([tensor])
        return self._assembled(tensor)

    def _assembled(self, tensor: LazyTensor) -> Array:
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
        blocks = [self._assembled(main), *map(self._operand, others)]
        with np.errstate(all="ignore"):
            made = np.ascontiguousarray(piece.store.compute(self.math, blocks, box, dtype))
        steps = [stride * made.itemsize for stride in view.strides]
        return np.ndarray(view.shape, made.dtype, made.data, view.offset * made.itemsize, steps)

    def _read_operand(self, tensor: LazyTensor) -> Array:
        return self._assembled(tensor).copy()

    def read_into(self, out: Array, path: str, start: int) -> None:
        self._files.is_slow(path)  # More threads may join if it is.
        self._files.read_into(path, start, out)

    def _fill(self, out: Array, path: str, start: int, strides: Shape) -> None:
        steps = tuple([stride * out.itemsize for stride in strides])
        span = _reach(out.shape, strides) * out.itemsize
        if self._fetched and (data := self._at_hand(path, start, span)) is not None:
            out[...] = np.ndarray(out.shape, out.dtype, data.data, strides=steps)
            return None
        if out.flags.c_contiguous and is_row_major(out.shape, strides):
            return self.read_into(out, path, start)
        axis = max(range(out.ndim), key=lambda axis: steps[axis] * (out.shape[axis] > 1))
        count, step = out.shape[axis], steps[axis]
        gap = BLOCK if self._files.slow else _WORTH_SKIPPING
        sparse = count > 1 and step - (span - (count - 1) * step) >= gap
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


def _reach(shape: Shape, strides: Shape) -> int:
    """Elements from a view's first to its last."""
    return 1 + sum(map(mul, shape, strides)) - sum(strides)


def _spans(tensor: LazyTensor) -> Iterator[tuple[str, int, int]]:
    """The file, start and size of each stretch of bytes that a tensor draws on."""
    width = tensor.dtype.size
    for piece in tensor.pieces:
        if isinstance(store := piece.store, Blob):
            size = _reach(piece.shape, piece.strides) * width
            yield store.path, store.start + piece.offset * width, size
        elif isinstance(store, Computed):
            for each in store.inputs(window(piece)[0]):
                yield from _spans(each)
