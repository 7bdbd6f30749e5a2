"""Gathering every problem of an input, so that one run shows them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from unshard.arch import UnshardError


class Problems(list[str]):
    @contextmanager
    def noted(self, about: str = "") -> Iterator[None]:
        """Records a refusal inside the block, and goes on after it."""
        try:
            yield
        except UnshardError as error:
            self.extend(f"{about}: {text}" if about else text for text in error.problems)

    def refuse(self) -> None:
        if self:
            raise UnshardError(*dict.fromkeys(self))


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Names the file or tensor in any refusal from the block."""
    try:
        yield
    except UnshardError as error:
        raise UnshardError(*(f"{subject}: {text}" for text in error.problems)) from None
