"""What reading and planning find, gathered so that one run shows it all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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


class Loss(NamedTuple):
    """A way in which the output holds less than the source's weights."""

    text: str
    asked: bool = False
    """It follows from an option, such as a cast, so it is no surprise."""


class Mismatch(NamedTuple):
    """The config or an option contradicts the run."""

    text: str
    setting: str = ""
    moves_rows: bool = False
    """It changes which rows go where, not only what the model computes."""


Strictness = Literal["strict", "allowing", "live"]


@dataclass
class Findings:
    """All that planning has to say. The summary, `verify` and `prune` share its losses."""

    notes: list[str] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    unproven: list[str] = field(default_factory=list)
    """What was taken on trust, and would go unnoticed if it were wrong."""

    def lose(self, text: str, asked: bool = False) -> None:
        self.losses.append(Loss(text, asked))

    def assume(self, text: str) -> None:
        self.notes.append(text)
        self.unproven.append(text)

    def settle(self, strictness: Strictness) -> None:
        """Makes each mismatch a problem or a note.

        A training job cannot be told to go on, so it is stopped only for wrong weights.
        """
        for text, _, moves_rows in dict.fromkeys(self.mismatches):
            if strictness == "strict":
                self.problems.append(f"{text}. Correct it, or go on with --allow-mismatch.")
            elif strictness == "allowing":
                self.notes.append(f"Going on although {text}.")
            elif moves_rows:
                self.problems.append(f"{text}. Give this model's config and weights.")
            else:
                self.notes.append(f"The model and its config differ: {text}.")

    @property
    def remarks(self) -> list[str]:
        """What the user did not ask for, and should know."""
        surprises = (loss.text for loss in self.losses if not loss.asked)
        return list(dict.fromkeys([*self.notes, *surprises]))

    @property
    def lost(self) -> list[str]:
        return list(dict.fromkeys(loss.text for loss in self.losses))
