"""Reading byte ranges. Where each read has to wait, neighbours merge and many are in flight."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from unshard.converters.storage.url import IN_FLIGHT, Url

T = TypeVar("T")
R = TypeVar("R")
Handle = int | Url
"""An open file."""
Range = tuple[int, int]
"""A start and a size."""
SLOW = 0.0005
"""Seconds for a small read. A local SSD takes a fifth of this, and a network more."""
SLOW_GAP = 64 << 10
"""Bytes that are cheaper to read and drop than one more slow read is."""
LONGEST = 4 << 20
"""Of one read, since one connection is slower than several."""


def read_some(fd: Handle, start: int, size: int) -> bytes:
    """Fewer bytes only where the file ends."""
    if isinstance(fd, Url):
        return fd.read_range(start, size)
    data = os.pread(fd, size, start)
    while len(data) < size and (more := os.pread(fd, size - len(data), start + len(data))):
        data += more
    return data


def fill(fd: Handle, views: Sequence[memoryview], start: int) -> bool:
    """Fills views of one length, in order. Whether the file had enough bytes."""
    width = len(views[0])
    size, done = width * len(views), 0
    if isinstance(fd, Url):
        data = memoryview(fd.read_range(start, size))
        if whole := len(data) == size:
            for index, view in enumerate(views):
                view[:] = data[index * width : (index + 1) * width]
        return whole
    left = views
    while done < size and (more := os.preadv(fd, left, start + done)):
        if (done := done + more) < size:
            left = [views[done // width][done % width :], *views[done // width + 1 :]]
    return done == size


def is_slow(fd: Handle) -> bool:
    """Times a few reads, at places that are unlikely to be cached."""
    if isinstance(fd, Url):
        return True
    size, fast = os.fstat(fd).st_size, 0
    for seventh in (3, 5, 1, 6):
        began = time.perf_counter()
        os.pread(fd, 1, size * seventh // 7)
        fast += time.perf_counter() - began < SLOW
    return fast < 2


def merged(ranges: Iterable[Range], gap: int) -> Iterator[Range]:
    """Fewer ranges, in order. Each of the given ones lies whole in one of them."""
    first = end = -1
    for start, size in sorted(ranges):
        apart = start >= end and (start - end > gap or start + size - first > LONGEST)
        if first < 0 or apart:
            if first >= 0:
                yield first, end - first
            first = start
        end = max(end, start + size)
    if first >= 0:
        yield first, end - first


def at_once(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Makes the requests on threads that the whole process shares, so they must not nest.

    None is still running when this returns or raises.
    """
    if len(items) < 2:
        return [request(item) for item in items]
    started = [_threads(os.getpid()).submit(request, item) for item in items]
    try:
        return [each.result() for each in started]
    except BaseException:
        wait([each for each in started if not each.cancel()])
        raise


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(IN_FLIGHT, "unshard-request")
