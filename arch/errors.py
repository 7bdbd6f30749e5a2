"""The errors that unshard raises on purpose, and helpers for their messages."""

from collections.abc import Iterable


class UnshardError(ValueError):
    """An input was refused, or the work failed.

    Each argument describes one problem, with its cause and its remedy.

    >>> UnshardError("rank 1 is missing.", "the config is missing.").problems
    ('rank 1 is missing.', 'the config is missing.')
    """

    @property
    def problems(self) -> tuple[str, ...]:
        """Return the problems, one string each."""
        return tuple(str(problem) for problem in self.args)

    def __str__(self) -> str:
        return "\n".join(self.problems)


class UnknownArchitectureError(UnshardError):
    """No registered spec has the requested name, `model_type` or class name."""


class MissingFieldError(UnshardError):
    """An expression uses a name that neither the config nor the spec defines."""

    field = ""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items with commas, and count the rest.

    >>> listing("abcd", most=2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def spans(numbers: Iterable[int]) -> str:
    """Write numbers as ranges.

    >>> spans([0, 1, 2, 3, 7])
    '0-3, 7'
    """
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return listing((f"{a}-{b}" if a != b else a for a, b in runs), most=16)
