"""`unshard convert` and `unshard to-megatron`."""

import os
import time
from argparse import Namespace

from unshard import registry
from unshard.converters.options import ReadOptions, WriteOptions
from unshard.tools.cli.options import keywords
from unshard.tools.cli.terminal import in_units, progress_bar, say


def convert(args: Namespace) -> int:
    """Run `unshard convert`."""
    options = keywords(args, ReadOptions, WriteOptions)
    if args.all:
        from unshard.tools.cli.convert_all import convert_all

        return convert_all(args.src, args.dst, options, summarise)
    start = time.monotonic()
    with progress_bar("Converting") as progress:
        report = registry.convert(args.src, args.dst, **options, progress=progress)
    if not args.distributed or os.environ.get("RANK") == "0":
        summarise(report, start)
    return 0


def to_megatron(args: Namespace) -> int:
    """Run `unshard to-megatron`."""
    start = time.monotonic()
    with progress_bar("Converting") as progress:
        report = registry.to_megatron(
            args.src,
            args.dst,
            layout=args.layout,
            layer_keys=args.layer_keys,
            progress=progress,
            **keywords(args, ReadOptions, WriteOptions),
        )
    summarise(report, start)
    return 0


def summarise(report: registry.Report, start: float) -> None:
    """Print what was read and written, and how long that took since `start`."""
    # A change that the flags asked for is part of what was written, and no news.
    asked = "".join(f". {loss[:-1]}" for loss in report.losses if loss not in report.notes)
    say(
        f"Read   {report.source} ({report.format})",
        f"Wrote  {report.output}: {report.architecture or 'PEFT adapter'}, "
        f"{report.tensors} tensors, {' and '.join(report.dtypes)}, "
        f"{in_units(report.size)} in {time.monotonic() - start:.1f} s{asked}",
        *([f"Pushed {report.url}"] if report.url else []),
        *(f"{'Dropped' if note in report.losses else 'Note':6} {note}" for note in report.notes),
    )
