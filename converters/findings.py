"""What unshard finds out about a model, gathered so that one run reports all of it."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import sqrt
from typing import NamedTuple

from unshard.arch import UnshardError

Sums = dict[str, tuple[float, float]]


class Problems(list[str]):
    """Reasons to refuse, which no flag overrides."""

    @contextmanager
    def collecting(self, about: str = "") -> Iterator[None]:
        """Record an `UnshardError` that the block raises, and go on after the block."""
        try:
            yield
        except UnshardError as error:
            self.extend(f"{about}: {text}" if about else text for text in error.problems)

    def refuse(self) -> None:
        """Raise all the problems as one error, if there are any."""
        if self:
            raise UnshardError(*dict.fromkeys(self))


class about:  # A class, since it is entered for every chunk and a generator would be slow.
    """Put the name of a file or tensor before any `UnshardError` that the block raises."""

    def __init__(self, subject: object) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, UnshardError):
            raise UnshardError(*(f"{self._subject}: {text}" for text in error.problems)) from None


class Mismatch(NamedTuple):
    """A contradiction between the config, an option and the run's own files."""

    text: str
    setting: str = ""


class RoundingErrors:
    """The squared error of quantising each tensor, and the tensor's squared norm, so far."""

    def __init__(self) -> None:
        self.sums: Sums = defaultdict(lambda: (0.0, 0.0))
        self._lock = threading.Lock()

    def add(self, name: str, error: float, norm: float) -> None:
        """Count one more block of a tensor."""
        with self._lock:
            errors, norms = self.sums[name]
            self.sums[name] = errors + error, norms + norm

    def pool(self, members: Iterable[Sums]) -> None:
        """Replace this process's sums with the total of a whole group's, its own included."""
        members, self.sums = list(map(dict, members)), defaultdict(lambda: (0.0, 0.0))
        for sums in members:
            for name, (error, norm) in sums.items():
                self.add(name, error, norm)

    def worst(self) -> tuple[float, str] | None:
        """Return the largest relative error, and the name of the tensor that has it."""
        ratios = ((sqrt(error / norm), name) for name, (error, norm) in self.sums.items() if norm)
        return max(ratios, default=None)


@dataclass(kw_only=True)
class Findings:
    """Everything that is known about how a model differs from its checkpoint.

    One rule decides where a finding goes. If the result may not be the model that the run trained,
    the finding is a problem, a mismatch or a drop, and `refuse` raises it. A note is for something
    that leaves the model right. An assumption is for something that no file can show either way.
    """

    allow_mismatch: bool = False
    allow_lossy: bool = False
    problems: Problems = field(default_factory=Problems)
    mismatches: list[Mismatch] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """Weights of the checkpoint that the result lacks, although nobody asked for that."""
    changes: list[str] = field(default_factory=list)
    """Differences from the checkpoint that follow from an option, such as a cast."""
    notes: list[str] = field(default_factory=list)
    unproven: list[str] = field(default_factory=list)
    """What no file shows, and so could be wrong without anything noticing."""
    rounding: RoundingErrors = field(default_factory=RoundingErrors)
    """Filled while quantised tensors are computed."""

    def mismatch(self, text: str, setting: str = "") -> None:
        """Record a contradiction, as a clause with no full stop. It needs `allow_mismatch`."""
        self.mismatches.append(Mismatch(text, setting))

    def drop(self, text: str) -> None:
        """Record weights that the result would lack, as a sentence. That needs `allow_lossy`."""
        self.dropped.append(text)

    def changed(self, text: str) -> None:
        """Record a change that the user asked for, as a sentence. It needs no flag."""
        self.changes.append(text)

    def leave_out(self, text: str) -> None:
        """Record weights that the chosen kind of model has no place for. Unlike a drop, it needs no
        flag, since it follows from the choice of a head or of a producer.
        """
        self.changed(text)
        self.notes.append(text)

    def assume(self, text: str) -> None:
        """Record a note about something that the files cannot show."""
        self.notes.append(text)
        self.unproven.append(text)

    def include(self, other: "Findings") -> None:
        """Add the findings of a model that this one is made from."""
        self.problems += other.problems
        self.mismatches += other.mismatches
        self.dropped += other.dropped
        self.changes += other.changes
        self.notes += other.notes
        self.unproven += other.unproven

    @property
    def refusals(self) -> list[str]:
        """Every reason to stop, each with its way out.

        Mismatches come first, since a wrong config also causes a problem for each tensor.
        """
        found: list[str] = []
        if not self.allow_mismatch:
            way_out = "Correct it, or go on with --allow-mismatch (allow_mismatch=True in Python)."
            found += (f"{mismatch.text}. {way_out}" for mismatch in self.mismatches)
        found += self.problems
        if not self.allow_lossy:
            way_out = "To accept that, give --allow-lossy (allow_lossy=True in Python)."
            found += (f"{text} {way_out}" for text in self.dropped)
        return list(dict.fromkeys(found))

    def refuse(self) -> None:
        """Raise all the refusals as one error, if there are any."""
        if refusals := self.refusals:
            raise UnshardError(*refusals)

    @property
    def remarks(self) -> list[str]:
        """What the user should know about a result: the notes, and whatever a flag let pass."""
        found = list(self.notes)
        if self.allow_mismatch:
            found += (f"Going on although {mismatch.text}." for mismatch in self.mismatches)
        if self.allow_lossy:
            found += self.dropped
        return list(dict.fromkeys(found))

    @property
    def losses(self) -> list[str]:
        """Every way in which the result holds less than the checkpoint, asked for or not."""
        return list(dict.fromkeys([*self.dropped, *self.changes]))
