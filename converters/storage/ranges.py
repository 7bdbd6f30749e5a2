"""Read byte ranges. On slow storage, neighbouring ranges are merged and many are read at once."""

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
"""An open file: a descriptor, or an object in a store."""
Range = tuple[int, int]
"""A start and a size."""
SLOW = 0.0005
"""A small read that takes more seconds than this is slow. A local SSD takes a fifth of it."""
SLOW_GAP = 64 << 10
"""The longest gap between two ranges that is cheaper to read through than to skip."""
LONGEST = 4 << 20
"""The most bytes in one merged read, since one connection is slower than several."""


def read_some(fd: Handle, start: int, size: int) -> bytes:
    """Return `size` bytes from `start`, or fewer where the file ends."""
    if isinstance(fd, Url):
        return fd.read_range(start, size)
    data = os.pread(fd, size, start)
    while len(data) < size and (more := os.pread(fd, size - len(data), start + len(data))):
        data += more
    return data


def fill(fd: Handle, views: Sequence[memoryview], start: int) -> bool:
    """Fill views of equal length with the bytes from `start`. Return False if the file ends."""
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
    """Return whether the file's storage is slow, by timing a few reads that miss the cache."""
    if isinstance(fd, Url):
        return True
    size, fast = os.fstat(fd).st_size, 0
    for seventh in (3, 5, 1, 6):
        began = time.perf_counter()
        os.pread(fd, 1, size * seventh // 7)
        if time.perf_counter() - began < SLOW:
            fast += 1
    return fast < 2


def merged(ranges: Iterable[Range], gap: int) -> Iterator[Range]:
    """Join ranges that are at most `gap` bytes apart, in order. No range is ever split."""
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
    """Call `request` for all items at the same time, and return the results in order.

    The whole process shares the threads, so `request` must not call this function. No request is
    still running when this function returns or raises.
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
    """Return the process's pool. A forked process inherits no threads, so it needs its own."""
    return ThreadPoolExecutor(IN_FLIGHT, "unshard-request")
