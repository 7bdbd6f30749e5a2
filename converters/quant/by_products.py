"""Scales that were found while a matrix's codes were computed, kept until they are written."""

import threading
from collections.abc import Hashable

from unshard.converters.tensors.lazy import Box
from unshard.converters.tensors.numpy_math import Array

_MOST_BYTES = 48 << 20


class Shelf:
    """Boxes of several tensors. When it is full, the oldest tensor's boxes are forgotten."""

    def __init__(self) -> None:
        self._boxes: dict[Hashable, dict[Box, Array]] = {}
        self._size, self._lock = 0, threading.Lock()

    def put(self, tensor: Hashable, box: Box, values: Array) -> None:
        """Keep a box of a tensor."""
        with self._lock:
            if self._boxes.setdefault(tensor, {}).setdefault(box, values) is values:
                self._size += values.nbytes
            while self._size > _MOST_BYTES:
                oldest = self._boxes.pop(next(iter(self._boxes)))
                self._size -= sum(each.nbytes for each in oldest.values())

    def take(self, tensor: Hashable, box: Box) -> Array | None:
        """Return a box if a kept box contains it. A kept box is forgotten once its end is taken."""
        with self._lock:
            kept = self._boxes.get(tensor, {})
            for outer, values in kept.items():
                sides = list(zip(box, outer))
                if all(own.start >= side.start and own.stop <= side.stop for own, side in sides):
                    if all(own.stop == side.stop for own, side in sides):
                        self._size -= kept.pop(outer).nbytes
                        if not kept:
                            del self._boxes[tensor]
                    return values[
                        tuple(slice(o.start - s.start, o.stop - s.start) for o, s in sides)
                    ]
        return None
