"""The processes that share one piece of work. Here, a team of one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
PATIENCE = 5.0
"""Seconds between meetings."""


class Team:
    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        return [value]

    def first(self, value: T) -> T:
        return self.gather(value)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all members; an error in the block on any of them is raised on each."""
        yield

    def each(self, work: Callable[[], None], long: bool) -> None:
        """Does `work`, as in a `together` block.

        NCCL ends a job in which a rank waits for ten minutes, so during `long` work the members
        keep meeting.
        """
        if not long or self.size == 1:
            with self.together():
                return work()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(work)
            while not all(self.gather(not wait([running], PATIENCE).not_done)):
                pass
        with self.together():
            return running.result()


def shared_out(sizes: Sequence[int], members: int) -> list[int]:
    """Who takes each item: the largest first, each to the member with the least so far."""
    loads, owners = [0] * members, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
