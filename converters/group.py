"""The processes that share one piece of work. `Group` itself is a single process."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

T = TypeVar("T")


class Group:
    """A group of one process. `TorchGroup` gives the same methods to the ranks of a job."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Return every member's value, on every member."""
        return [value]

    def first(self, value: T) -> T:
        """Return the first member's value, on every member."""
        return self.gather(value)[0]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all members after the block, and raise any member's error on each of them."""
        yield

    def sync_errors_slow(self) -> AbstractContextManager[None]:
        """Do as `sync_errors` does, for a block that may take one member hours.

        The block must make no collective call.
        """
        return self.sync_errors()


def shared_out(sizes: Sequence[int], members: int) -> list[int]:
    """Return the member that takes each item, so that all members get about equal sizes."""
    loads, owners = [0] * members, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
