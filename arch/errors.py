"""The errors that unshard raises on purpose."""

from collections.abc import Iterable


class UnshardError(ValueError):
    """Input was refused, or work failed. Each problem names its cause and the way out."""

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(str(problem) for problem in self.args)

    def __str__(self) -> str:
        return "\n".join(self.problems)


class UnknownArchitectureError(UnshardError):
    """No spec goes by this name."""


class MissingFieldError(UnshardError):
    """An expression needs a name that its scope lacks."""

    field = ""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def spans(numbers: Iterable[int]) -> str:
    """Numbers as runs: `0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return listing((f"{a}-{b}" if a != b else a for a, b in runs), most=16)
