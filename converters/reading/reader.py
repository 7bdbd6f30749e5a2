"""Reading lazy tensors from files into numpy arrays, through small buffers that are reused.

Values travel as unsigned integers of their width, since numpy has no bfloat16 of its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from itertools import chain
from math import prod
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from unshard.converters.reading.direct_reads import Rows, direct_reads
from unshard.converters.reading.open_files import MATRIX_ROOM, OpenFiles
from unshard.converters.reading.range_cache import Fetched, joined, overlap, reach, spans_of
from unshard.converters.tensors.computed import Computed, blocks_of, stored_pieces, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Blob, Box, LazyTensor, Piece, Shape, is_row_major
from unshard.converters.tensors.mean import Mean
from unshard.converters.tensors.numpy_math import Array, NumpyMath

R = TypeVar("R", bound="Reader")
BLOCK = 2 << 20
"""Bytes handled at a time: enough to hide Python's overhead, few enough to stay in cache."""
TASK = 4 * BLOCK
"""Bytes that a thread takes on at a time."""
_MOST_FETCHED = TASK + BLOCK
_MOST_BLOCKS = 256
_WORTH_SKIPPING = 16 << 10


def boxes(tensor: LazyTensor) -> Iterator[Box]:
    """Return the blocks to read a tensor in, in the order of its bytes."""
    if _is_transposed(tensor):
        # Such a block draws on every row of its source, so small ones would read it many times.
        return _boxes(tensor, 8 * BLOCK)
    stores = (piece.store for piece in tensor.pieces)
    compiled = all(isinstance(store, Computed) and store.is_compiled for store in stores)
    # Python's time for each block is what holds the interpreter's lock.
    return _boxes(tensor, TASK if compiled else BLOCK)


def batches(tensors: Iterable[LazyTensor]) -> Iterator[list[tuple[LazyTensor, Box]]]:
    """Yield the tensors' blocks in order, in batches for `Reader.expecting`.

    Blocks that are transposed from one matrix stay together, if that matrix fits in memory.
    """
    batch: list[tuple[LazyTensor, Box]] = []
    filled, matrix = 0, None
    for tensor in tensors:
        shared, cost = _is_transposed(tensor) and _matrix_fits(tensor), _cost(tensor)
        for box in _boxes(tensor, BLOCK) if shared else boxes(tensor):
            size = prod(map(len, box)) * cost
            span = next(spans_of(tensor.crop(box)), None) if shared else None
            # A small block, such as a chunk's header, may lie between a matrix's two halves.
            stays = matrix and (overlap(span, matrix) if span else size < _WORTH_SKIPPING)
            full = filled + max(size, span[2] if span else 0) > TASK
            if batch and (len(batch) >= _MOST_BLOCKS or (full and not stays)):
                yield batch
                batch, filled = [], 0
            batch.append((tensor, box))
            filled, matrix = filled + size, span or (matrix if stays else None)
    yield batch


def _boxes(tensor: LazyTensor, size: int) -> Iterator[Box]:
    computed = any(isinstance(piece.store, Computed) for piece in tensor.pieces)
    return blocks_of(tensor, size // (max(4, tensor.dtype.size) if computed else tensor.dtype.size))


def _cost(tensor: LazyTensor) -> int:
    """Estimate the most bytes that are read for one element of a tensor."""
    store = tensor.pieces[0].store if tensor.pieces else None
    return 4 * store.density if isinstance(store, Computed) else tensor.dtype.size


def _is_transposed(tensor: LazyTensor) -> bool:
    """Tell whether a tensor is the transpose of what is stored."""
    if not tensor.pieces:
        return False
    first = tensor.pieces[0]
    stored = None if isinstance(first.store, Blob) else next(stored_pieces(tensor), None)
    return _by_columns(first) or (stored is not None and _by_columns(stored))


def _by_columns(piece: Piece) -> bool:
    return len(piece.strides) > 1 and piece.strides[-1] > piece.strides[-2] > 0


def _matrix_fits(tensor: LazyTensor) -> bool:
    first = tensor.crop([range(1)] * (len(tensor.shape) - 2))
    return sum(size for _, _, size in joined(spans_of(first), 0)) <= MATRIX_ROOM


class Reader:
    """Reads blocks of lazy tensors for one thread, and owns that thread's buffers."""

    def __init__(self, files: OpenFiles | None = None) -> None:
        self._files, self._shared = files or OpenFiles(), files is not None
        self._fetched: Fetched | None = None
        self._ahead = False
        self.math = NumpyMath()
        # Every block of a merged matrix needs the adapter's same right-hand factor.
        self._operand = lru_cache(maxsize=3)(self._read_operand)
        # Blocks of one kind lie in the same places of the buffer.
        self._views = lru_cache(maxsize=16)(self._views_of)

    def __enter__(self: R) -> R:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if not self._shared:
            self._files.close()

    @contextmanager
    def expecting(self, tensors: Sequence[LazyTensor]) -> Iterator[None]:
        """Announce the blocks that are read next: about `TASK` bytes, or one of `batches`.

        Slow storage is asked for all of them at once, and a transposed matrix is read only once.
        """
        with ExitStack() as stack:
            if any(map(_is_transposed, tensors)):
                spans = joined(chain.from_iterable(map(spans_of, tensors)), 0)
                large = sum(size for _, _, size in spans) > _MOST_FETCHED
                room = stack.enter_context(self._files.matrix_room()) if large else self._room()
                self._fetched = Fetched(self._files, spans, room)
            else:
                self._fetch_if_slow(tensors)
            self._ahead = True
            try:
                yield
            finally:
                self._ahead, self._fetched = False, None

    def _fetch_if_slow(self, tensors: Iterable[LazyTensor]) -> None:
        self._fetched, spans = None, chain.from_iterable(map(spans_of, tensors))
        if (first := next(spans, None)) and self._files.is_slow(first[0]):
            self._fetched = Fetched(self._files, chain([first], spans), self._room())

    def _room(self) -> Array:
        return self.math.scratch("fetched", _MOST_FETCHED)

    def read(self, tensor: LazyTensor) -> Array:
        """Return the tensor's bits in a new array."""
        return self.block(tensor).copy()

    def block(self, tensor: LazyTensor) -> Array:
        """Return the tensor's bits. They must not be changed, and last until the next call."""
        self.math.release(0)
        if not self._ahead:
            self._fetch_if_slow([tensor])
        return self._as_fetched(tensor)

    def bytes_of(self, blocks: Sequence[LazyTensor]) -> Iterator[memoryview]:
        """Yield the bytes of each announced block. They last until the next block is taken."""
        # All reads are planned first: Python is far slower after a copy has emptied the caches.
        plain = [None if self._fetched or b.nbytes > BLOCK else direct_reads(b) for b in blocks]
        for block, reads in zip(blocks, plain):
            if reads is None:
                yield self.block(block).reshape(-1).view(np.uint8).data
                continue
            for blob, start, rows in reads:
                # Single stretches come in many sizes, and would push the long lists out.
                views = self._views(rows) if len(rows.starts) > 1 else self._views_of(rows)
                self._files.scatter(blob.path, start, views)
                if self._files.checksums:
                    self._files.checksums.add(blob, start, views)
            yield self._buffer[: block.nbytes]

    @cached_property
    def _buffer(self) -> memoryview:
        return self.math.scratch("copied", BLOCK).data

    def _views_of(self, rows: Rows) -> list[memoryview]:
        return [self._buffer[start : start + rows.width] for start in rows.starts]

    def pair(self, first: LazyTensor, second: LazyTensor) -> tuple[Array, Array]:
        """Return two blocks that are valid together. Slow storage is asked for both at once."""
        self.math.release(0)
        if not self._ahead:
            self._fetch_if_slow([first, second])
        return self._as_fetched(first), self._as_fetched(second)

    def _as_fetched(self, tensor: LazyTensor) -> Array:
        """Return a block, with no second copy if its bytes were fetched in the right order."""
        if self._fetched and len(tensor.pieces) == 1:
            _, store, offset, strides = tensor.pieces[0]
            if isinstance(store, Blob) and is_row_major(tensor.shape, strides):
                start, size = store.start + offset * tensor.dtype.size, tensor.nbytes
                if (data := self._fetched.get(store.path, start, size)) is not None:
                    self._count(store, start, data[:size])
                    return data[:size].view(tensor.dtype.bits).reshape(tensor.shape)
        return self._assembled(tensor)

    def _assembled(self, tensor: LazyTensor) -> Array:
        if len(tensor.pieces) == 1 and isinstance(tensor.pieces[0].store, Computed):
            return np.ascontiguousarray(self._computed(tensor.pieces[0], tensor.dtype))
        out = self.math.empty(tensor.shape, tensor.dtype.bits)
        self.fill(out, tensor)
        return out

    def fill(self, out: Array, tensor: LazyTensor) -> None:
        """Put a block's bits into an array of its shape."""
        in_use = self.math.in_use
        for piece in tensor.pieces:
            target = out[piece.slices] if out.ndim else out
            if isinstance(piece.store, Blob):
                start = piece.store.start + piece.offset * out.itemsize
                self._fill_view(target, piece.store, start, piece.strides)
            else:
                target[...] = self._computed(piece, tensor.dtype) if piece.store else 0
            self.math.release(in_use)

    def _computed(self, piece: Piece, dtype: DType) -> Array:
        assert isinstance(piece.store, Computed)
        box, view = window(piece)
        made = piece.store.known(box, self._in_blocks)
        if made is None:
            made = self._from_inputs(piece.store, box, dtype)
        made = np.ascontiguousarray(made)
        steps = [stride * made.itemsize for stride in view.strides]
        return np.ndarray(view.shape, made.dtype, made.data, view.offset * made.itemsize, steps)

    def _from_inputs(self, store: Computed, box: Box, dtype: DType) -> Any:
        main, *others = store.inputs(box)
        blocks: Any
        if isinstance(store, Mean):
            blocks = self._one_by_one([main, *others])
        else:
            blocks = [self._assembled(main), *map(self._operand, others)]
        with np.errstate(all="ignore"):
            return store.compute(self.math, blocks, box, dtype)

    def _in_blocks(self, tensor: LazyTensor) -> Iterator[Array]:
        return self._one_by_one(map(tensor.crop, boxes(tensor)))

    def _one_by_one(self, tensors: Iterable[LazyTensor]) -> Iterator[Array]:
        """Yield the blocks in turn, each in the buffers of the one before."""
        in_use = self.math.in_use
        for tensor in tensors:
            self.math.release(in_use)
            yield self._assembled(tensor)

    def _read_operand(self, tensor: LazyTensor) -> Array:
        return self._assembled(tensor).copy()

    def read_stretch(self, blob: Blob, start: int, out: Array) -> None:
        """Fill a contiguous array from byte `start` of a blob's file."""
        self._files.is_slow(blob.path)  # If the storage is slow, more threads will join.
        self._files.read_into(blob.path, start, out)
        self._count(blob, start, out)

    def _count(self, blob: Blob, start: int, data: Array) -> None:
        if self._files.checksums:
            self._files.checksums.add(blob, start, [data.reshape(-1).view(np.uint8).data])

    def _fill_view(self, out: Array, blob: Blob, start: int, strides: Shape) -> None:
        """Fill an array from a strided view of a blob, which begins at byte `start` of its file."""
        steps = tuple([stride * out.itemsize for stride in strides])
        span = reach(out.shape, strides) * out.itemsize
        data = self._fetched.get(blob.path, start, span) if self._fetched else None
        # A large transpose is cut up below, since that is four times as fast in tiles.
        if data is not None and (span <= BLOCK or steps[-1] == out.itemsize):
            self._count(blob, start, data[:span])
            out[...] = np.ndarray(out.shape, out.dtype, data.data, strides=steps)
            return
        if out.flags.c_contiguous and is_row_major(out.shape, strides):
            self.read_stretch(blob, start, out)
            return
        axis = max((a for a in range(out.ndim) if out.shape[a] > 1), key=steps.__getitem__)
        count, step = out.shape[axis], steps[axis]
        gap = BLOCK if self._files.slow or data is not None else _WORTH_SKIPPING
        sparse = step - (span - (count - 1) * step) >= gap
        if span <= BLOCK and not sparse:
            raw = self.math.scratch("span", span)
            self.read_stretch(blob, start, raw)
            out[...] = np.ndarray(out.shape, out.dtype, raw.data, strides=steps)
            return
        # The stretch of the file is too long, or mostly gaps, so it is cut along its slowest axis.
        batch = 1 if sparse else max(1, min(BLOCK // step, count // 2))
        for first in range(0, count, batch):
            part = out[(*(slice(None),) * axis, slice(first, first + batch))]
            self._fill_view(part, blob, start + first * step, strides)
