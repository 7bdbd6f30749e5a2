"""Printing what a command wrote."""

import time

from unshard import registry
from unshard.tools.cli.terminal import in_units, say


def summarise(report: registry.Report, start: float) -> None:
    """Print what was read and written, and how long that took since `start`."""
    # A change that the flags asked for is part of what was written, and no news.
    asked = "".join(f". {loss[:-1]}" for loss in report.losses if loss not in report.notes)
    others = " and the saves before it" if report.format == "average" else ""
    say(
        f"Read   {report.source}{others} ({report.format})",
        f"Wrote  {report.output}: {report.architecture or 'PEFT adapter'}, "
        f"{report.tensors} tensors, {' and '.join(report.dtypes)}, "
        f"{in_units(report.size)} in {time.monotonic() - start:.1f} s{asked}",
        *([f"Pushed {report.url}"] if report.url else []),
        *(f"{'Dropped' if note in report.losses else 'Note':6} {note}" for note in report.notes),
    )
