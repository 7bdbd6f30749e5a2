"""Small inputs of an encoder that lie outside the box in hand, and are fetched separately."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from unshard.converters.reading.reader import Reader
from unshard.converters.tensors.computed import Block, Computed, Math, operations, stored_pieces
from unshard.converters.tensors.dtypes import FLOAT32, DType
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Shape, zeros


class _Memo:
    def __init__(self) -> None:
        self.value: float | None = None
        self.lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Maximum(Computed):
    """The largest number in the fp32 tensors `parts`, as a tensor of one element.

    Every block of an NVFP4 matrix needs this number, so it is found only once. From files, the
    first thread that needs the number reads `parts`. A running job gathers `parts` and calls
    `remember` before each export.
    """

    parts: tuple[LazyTensor, ...]

    def __post_init__(self) -> None:
        self._memo: _Memo
        object.__setattr__(self, "_memo", _Memo())

    def remember(self, value: float) -> None:
        """Store the largest of the numbers."""
        self._memo.value = value

    def known(self, box: Box, read: Callable[[LazyTensor], Iterator[Block]]) -> Block:
        with self._memo.lock:
            if self._memo.value is None:
                blocks = (block for part in self.parts for block in read(part))
                self.remember(max(float(block.view(np.float32).max()) for block in blocks))
        return np.array([self._memo.value], np.float32).view(FLOAT32.bits)

    def compute(self, math: Math, blocks: Sequence[Block], box: Box, dtype: DType) -> Block:
        assert self._memo.value is not None
        return math.xp.full_like(blocks[0], self._memo.value)


def maximum(name: str, numbers: LazyTensor) -> LazyTensor:
    """Return the largest number in an fp32 tensor."""
    return Maximum(name, zeros((1,), FLOAT32), (numbers,)).tensor(FLOAT32)


def maxima_in(tensors: Iterable[LazyTensor]) -> list[Maximum]:
    """Return each `Maximum` that the tensors' single numbers are made from, in a fixed order."""
    steps = (step for tensor in tensors if tensor.shape == (1,) for step in operations(tensor))
    return list(dict.fromkeys(step for step in steps if isinstance(step, Maximum)))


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
