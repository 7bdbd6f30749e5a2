"""Checking the CRC-32 that torch's files record for each tensor, on the bytes as they are read.

A stored tensor is often read in many parts, by several threads and in any order. Each part's CRC is
taken while the part is still in the CPU's cache, and the CRCs of neighbouring parts are combined.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from unshard.arch import UnshardError
from unshard.converters.tensors.lazy import Blob

_SHOWN = 4


class Run(NamedTuple):
    """The bytes of a file from `start` up to `end`, and their CRC."""

    start: int
    end: int
    crc: int


class Checksums:
    """The CRCs of everything that has been read so far. Threads may share one."""

    def __init__(self) -> None:
        self.unfinished: dict[Blob, list[Run]] = {}
        """The sorted runs of each blob that has been read only in part."""
        self.failed: set[Blob] = set()
        self._finished: set[Blob] = set()
        self._lock = threading.Lock()

    def add(self, blob: Blob, start: int, views: Sequence[memoryview]) -> None:
        """Count bytes of a blob that were read from `start` into byte views of one length."""
        if not blob.crc or blob in self._finished:
            return
        size = len(views) * len(views[0])
        if size == blob.size:
            if _crc_of(views, 0, size) != blob.crc:
                self.failed.add(blob)
            return
        with self._lock:
            gaps = list(_gaps(self.unfinished.get(blob, ()), start, start + size))
        self.merge({blob: [Run(a, b, _crc_of(views, a - start, b - start)) for a, b in gaps]})

    def expect(self, blobs: Iterable[Blob]) -> None:
        """Count these blobs as unfinished, although none of their bytes may have been read."""
        self.merge({blob: [] for blob in blobs if blob.crc})

    def merge(self, parts: Mapping[Blob, Sequence[Run]]) -> None:
        """Add runs, such as another process's, and judge each blob that they complete."""
        with self._lock:
            for blob in parts.keys() - self._finished:
                runs = self.unfinished.setdefault(blob, [])
                for run in parts[blob]:
                    _insert(runs, run)
                if len(runs) == 1 and runs[0].end - runs[0].start == blob.size:
                    self._finished.add(blob)
                    del self.unfinished[blob]
                    if runs[0].crc != blob.crc:
                        self.failed.add(blob)

    def unread(self) -> dict[Blob, list[tuple[int, int]]]:
        """Return the start and end of each stretch that the unfinished blobs still lack."""
        with self._lock:
            return {
                blob: list(_gaps(runs, blob.start, blob.start + blob.size))
                for blob, runs in self.unfinished.items()
            }

    def failures(self) -> list[str]:
        """Describe each blob whose bytes do not have the recorded CRC."""
        return [
            f"{blob.path}: {blob.size:,} bytes from byte {blob.start:,} fail their checksum, so "
            "the checkpoint itself is damaged"
            for blob in sorted(self.failed.copy())
        ]

    def refuse(self) -> None:
        """Raise an error if any blob has failed."""
        if self.failed:
            way_out = "Copy that file again from where it was saved, or use another save."
            raise UnshardError(*(f"{text}. {way_out}" for text in self.failures()[:_SHOWN]))


def _crc_of(views: Sequence[memoryview], start: int, end: int) -> int:
    """Return the CRC of the bytes from `start` to `end`, counted through all the views."""
    width, crc = len(views[0]), 0
    if end - start < width * len(views):
        first, last = start // width, (end - 1) // width
        views = [
            views[index][max(start - index * width, 0) : end - index * width]
            for index in range(first, last + 1)
        ]
    for view in views:
        crc = crc32(view, crc)
    return crc


def _gaps(runs: Sequence[Run], start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the stretches from `start` to `end` that none of the sorted runs covers."""
    for index in range(bisect_right(runs, start, key=lambda run: run.end), len(runs)):
        run = runs[index]
        if run.start >= end:
            break
        if run.start > start:
            yield start, run.start
        start = run.end
    if start < end:
        yield start, end


def _insert(runs: list[Run], new: Run) -> None:
    """Put a run among the sorted runs, joined with those that it touches."""
    at = bisect_left(runs, new)
    before = runs[at - 1] if at else None
    after = runs[at] if at < len(runs) else None
    if (before and before.end > new.start) or (after and after.start < new.end):
        return  # Another thread read some of these bytes meanwhile. The rest is read at the end.
    if after and after.start == new.end:
        new = _joined(new, runs.pop(at))
    if before and before.end == new.start:
        runs[at - 1] = _joined(before, new)
    else:
        runs.insert(at, new)


def _joined(first: Run, second: Run) -> Run:
    crc = crc32_combine(first.crc, second.crc, second.end - second.start)
    return Run(first.start, second.end, crc)
