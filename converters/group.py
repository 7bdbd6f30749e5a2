"""The processes that share one piece of work. Here, a team of one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")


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

    def patiently(self) -> AbstractContextManager[None]:
        """`together`, for a block that may take one member hours. It makes no collective call."""
        return self.together()


def shared_out(sizes: Sequence[int], members: int) -> list[int]:
    """Who takes each item: the largest first, each to the member with the least so far."""
    loads, owners = [0] * members, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
