"""Read several files at once when storage is slow."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_AT_ONCE = 16
_PATIENCE = 0.01


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, Callable[[], R]]]:
    """Yield each item with a function that returns `read(item)`, or raises its error.

    Threads only slow quick reads down, so they start once a good part of the time goes on waiting.
    """
    rest, began, waited = iter(items), time.thread_time(), 0.0

    def read_now() -> R:
        nonlocal waited
        idle = time.perf_counter() - time.thread_time()
        result = read(item)
        waited += time.perf_counter() - time.thread_time() - idle
        return result

    for item in rest:
        yield item, read_now
        if waited > _PATIENCE + (time.thread_time() - began) / 4:
            break
    waiting: deque[tuple[T, Future[R]]] = deque()
    with ThreadPoolExecutor(_AT_ONCE, "unshard") as pool:
        for item in rest:
            waiting.append((item, pool.submit(read, item)))
            if len(waiting) > _AT_ONCE:
                item, future = waiting.popleft()
                yield item, future.result
        for item, future in waiting:
            yield item, future.result
