"""The values of a plan's outputs, a block at a time, from files."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from unshard.converters.dtypes import FLOAT32
from unshard.converters.files.casting import cast, widen
from unshard.converters.files.reader import BLOCK, Array, Reader
from unshard.converters.plan.plan import Output
from unshard.converters.tensors import Box, LazyTensor


def boxes(output: Output) -> Iterator[Box]:
    """The blocks of an output, in the order of its bytes."""
    # A transposed block draws on every row of its source, so small ones would read it many times.
    turned = any(
        len(p.strides) > 1 and p.strides[-1] > p.strides[-2] > 0 for p in output.tensor.pieces
    )
    size = 4 if output.computed else max(output.dtype.size, output.tensor.dtype.size)
    return output.boxes(BLOCK * (8 if turned else 1) // size)


class Values(Reader):
    """One thread's means to compute blocks."""

    def __init__(self, open_files: int = 8) -> None:
        super().__init__(open_files)
        # Every block of a merged matrix needs the adapter's same right-hand factor.
        self._operand = lru_cache(maxsize=3)(self._read_wide)

    def _read_wide(self, tensor: LazyTensor) -> Array:
        return widen(self.read(tensor), tensor.dtype, np.empty(tensor.shape, np.float32))

    def bits(self, output: Output, box: Box) -> Array:
        """A block as it is written. Valid until the next call."""
        bits, dtype = self.read(output.tensor.crop(box), "block"), output.tensor.dtype
        if output.computed:
            values = widen(bits, dtype, self.buffer("wide", bits.shape, FLOAT32.numpy))
            with np.errstate(all="ignore"):
                output.adjust(values, box, self._operand)
            bits, dtype = values.view(np.uint32), FLOAT32
        return cast(bits, dtype, output.dtype, self, output.name)

    def block(self, output: Output, box: Box) -> Array:
        """The same as numbers."""
        return self.bits(output, box).view(output.dtype.numpy)
