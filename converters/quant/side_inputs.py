"""Small inputs of an encoder that lie outside the box in hand, and are fetched separately."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unshard.converters.reading.reader import Reader, batches
from unshard.converters.tensors.computed import Block, Computed, Math, stored_pieces
from unshard.converters.tensors.dtypes import FLOAT32, DType
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Shape, zeros


class _Memo:
    def __init__(self) -> None:
        self.value: float | None = None
        self.lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Maximum(Computed):
    """The largest number in several fp32 tensors, as a tensor of one element.

    Every block of an NVFP4 matrix needs this number, so it is found only once. From files, the
    first thread that needs the number reads `parts`. A running job gathers `parts` and calls
    `remember` before each export.
    """

    parts: tuple[LazyTensor, ...]

    @cached_property
    def _memo(self) -> _Memo:
        return _Memo()

    def remember(self, value: float) -> None:
        """Store the largest number in `parts`."""
        self._memo.value = value

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        with self._memo.lock:
            if self._memo.value is None:
                self.remember(self._read())
        values = math.xp.full_like(math.floats(blocks[0], FLOAT32), self._memo.value)
        return math.rounded(values, dtype, self.name)

    def _read(self) -> float:
        largest = 0.0
        with Reader() as reader:
            for batch in batches(self.parts):
                blocks = [tensor.crop(box) for tensor, box in batch]
                with reader.expecting(blocks):
                    for block in blocks:
                        largest = max(largest, float(reader.block(block).view(np.float32).max()))
        return largest


def maximum(name: str, parts: Iterable[LazyTensor]) -> LazyTensor:
    """Return the largest number in several fp32 tensors."""
    return Maximum(name, zeros((1,), FLOAT32), tuple(parts)).tensor(FLOAT32)


def maxima_in(tensors: Iterable[LazyTensor]) -> list[Maximum]:
    """Return every `Maximum` that the tensors are computed from, in a repeatable order."""
    found: dict[Maximum, None] = {}
    for tensor in tensors:
        if tensor.dtype == FLOAT32 and tensor.shape == (1,):
            for store in (piece.store for piece in tensor.pieces):
                while isinstance(store, Computed) and not isinstance(store, Maximum):
                    store = store.source.pieces[0].store
                if isinstance(store, Maximum):
                    found[store] = None
    return list(found)


@dataclass(frozen=True, eq=False)
class _FromFiles(Computed):
    """The values of `stored` in fp32, which each rank reads for itself."""

    stored: LazyTensor

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        with Reader() as reader:
            values = reader.math.floats(reader.block(self.stored.crop(box)), self.stored.dtype)
            return math.xp.asarray(values.copy(), device=blocks[0].device)


def beside(weights: LazyTensor, name: str, stored: LazyTensor) -> LazyTensor:
    """Return a tensor from files in a form that can be an input together with `weights`.

    The ranks of a running job exchange only what they hold in memory.
    """
    first = next(stored_pieces(weights), None)
    if first is None or not isinstance(first.store, Held):
        return stored
    return _FromFiles(name, zeros(stored.shape, FLOAT32), stored).tensor(FLOAT32)


@dataclass(frozen=True, eq=False)
class _Constant(Computed):
    numbers: Shape

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        for place, index in enumerate(box[0]):
            blocks[0][place] = self.numbers[index]
        return blocks[0]


def constant(name: str, numbers: Shape, dtype: DType) -> LazyTensor:
    """Return a vector of these integers."""
    return _Constant(name, zeros((len(numbers),), dtype), numbers).tensor(dtype)
