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


class about:  # A class, since it is entered for every chunk and a generator would be slow.
    """Names the file or tensor in any refusal from the block."""

    def __init__(self, subject: object) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, UnshardError):
            raise UnshardError(*(f"{self._subject}: {text}" for text in error.problems)) from None
