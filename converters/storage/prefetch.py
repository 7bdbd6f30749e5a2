"""Reading several files at once, so that slow storage does not serve them in turn."""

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
    """Each item in turn, with a function that gives what `read` returns for it, or raises.

    Threads only get in each other's way while reads are quick, so they start once reads are not.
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
