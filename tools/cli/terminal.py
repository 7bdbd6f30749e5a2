"""Printing to the terminal. Names come from files, so their control characters are escaped."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

_LONGEST = 4000
_MOST_PROBLEMS = 40


def inert(text: object) -> str:
    """Return text with its control characters escaped, and shortened if it is very long."""
    line = str(text)
    if len(line) > _LONGEST:
        line = f"{line[: _LONGEST // 2]} ... {line[-_LONGEST // 2 :]}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def say(*lines: object, file: TextIO | None = None) -> None:
    """Print lines, in whatever encoding the stream has."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for line in lines:
        print(inert(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def complain(kind: str, *problems: str) -> None:
    """Print errors or warnings to the standard error, one on each line."""
    say(*(f"{kind}: {problem}" for problem in problems[:_MOST_PROBLEMS]), file=sys.stderr)
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        say(f"{kind}: and {more} more; `unshard inspect --json` lists them all.", file=sys.stderr)


def say_json(value: object) -> None:
    """Print a value as JSON."""
    print(json.dumps(value, indent=2))


def say_table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows with their columns aligned."""
    cells = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    say(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def in_units(size: float) -> str:
    """Write a number of bytes for people, such as `3.09 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Give a callback that draws a progress bar, or `None` if there is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        title,
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
