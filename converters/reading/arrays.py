"""Reading whole lazy tensors into arrays of their own, with their checksums checked."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from math import inf

import numpy as np

from unshard.arch import UnshardError
from unshard.converters.reading.checksums import Checksums
from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.reader import Reader, batches
from unshard.converters.reading.workers import finish_checksums, run_queues
from unshard.converters.tensors.lazy import Box, LazyTensor, slices
from unshard.converters.tensors.numpy_math import Array

_AHEAD = 32 << 20
"""The bytes of small tensors that are read together, to keep threads and slow storage busy."""


class ArrayReader:
    """Reads tensors as arrays of their bits. Several threads may use one at the same time."""

    def __init__(self, workers: int | None) -> None:
        self._workers, self._checksums = workers, Checksums()
        self._files = OpenFiles(self._checksums)
        self.closed = False

    def read(self, tensor: LazyTensor) -> Array:
        """Read a tensor, and check the CRC of each stored tensor that it is made from.

        DeepSpeed has one CRC for all of a rank's weights. So that a small tensor stays cheap, a CRC
        that needs many more bytes is left until later reads have covered most of them.
        """
        (array,) = self._filled([tensor])
        self.finish(max(tensor.nbytes, _AHEAD))
        return array

    def read_part(self, part: LazyTensor) -> Array:
        """Read a slice of a tensor and no more. A CRC is checked once slices have covered it."""
        (array,) = self._filled([part])
        return array

    def read_all(self, tensors: Iterable[LazyTensor]) -> Iterator[Array]:
        """Read the tensors in turn. Every CRC has been checked before the last one is yielded."""
        groups = list(_groups(tensors))
        for group in groups:
            arrays = self._filled(group)
            if group is groups[-1]:
                self.finish()
            while arrays:
                yield arrays.pop(0)

    def finish(self, most: float = inf) -> None:
        """Check the CRC of each stored tensor that was read but for at most `most` bytes."""
        finish_checksums(self._files, self._workers, most)
        self._checksums.refuse()

    def close(self) -> None:
        """Close the source files."""
        self.closed = True
        self._files.close()

    def __del__(self) -> None:
        self.close()

    def _filled(self, tensors: Sequence[LazyTensor]) -> list[Array]:
        if self.closed:
            raise UnshardError("the checkpoint is closed. Read it inside its `with` block.")
        # Each gets an identity of its own, since an untied head may be the embedding's very object.
        tensors = [copy(tensor) for tensor in tensors]
        arrays = {id(tensor): np.empty(tensor.shape, tensor.dtype.bits) for tensor in tensors}

        def fill(reader: Reader, batch: list[tuple[LazyTensor, Box]]) -> None:
            blocks = [tensor.crop(box) for tensor, box in batch]
            with reader.expecting(blocks):
                for block, (tensor, box) in zip(blocks, batch):
                    whole = arrays[id(tensor)]
                    reader.fill(whole[slices(box)] if box else whole, block)

        run_queues([batches(tensors)], fill, self._workers, files=self._files)
        self._checksums.refuse()
        return list(arrays.values())


def _groups(tensors: Iterable[LazyTensor]) -> Iterator[list[LazyTensor]]:
    group: list[LazyTensor] = []
    size = 0
    for tensor in tensors:
        if group and size + tensor.nbytes > _AHEAD:
            yield group
            group, size = [], 0
        group.append(tensor)
        size += tensor.nbytes
    if group:
        yield group
