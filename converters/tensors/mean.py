"""The mean of several tensors. It is computed only from files, and so only with numpy."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from unshard.converters.tensors.computed import Block, Computed, Math
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor
from unshard.converters.tensors.numpy_math import NumpyMath


@dataclass(frozen=True, eq=False)
class Mean(Computed):
    """The weighted mean of `source` and `others`. It is summed in fp32, and rounded once."""

    others: tuple[LazyTensor, ...]
    weights: tuple[float, ...]
    exact: ClassVar[bool] = True

    def inputs(self, box: Box) -> list[LazyTensor]:
        return [tensor.crop(box) for tensor in (self.source, *self.others)]

    def compute(self, math: Math, blocks: Iterable[Block], box: Box, dtype: DType) -> Block:
        """Take the blocks one at a time, so that the memory does not grow with their number."""
        assert isinstance(math, NumpyMath)
        total = math.empty(tuple(map(len, box)), np.dtype(np.float32))
        total.fill(-0.0)  # Unlike 0.0, this changes no value that is added to it.
        for block, tensor, weight in zip(blocks, (self.source, *self.others), self.weights):
            math.add(total, block, tensor.dtype, weight)
        total /= sum(self.weights)
        return math.rounded(total, dtype, self.name)
