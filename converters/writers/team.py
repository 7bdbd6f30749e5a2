"""The processes that share one piece of work. Here, a team of one."""

from collections.abc import Iterator
from contextlib import contextmanager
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
