"""`unshard convert` and `unshard to-megatron`."""

import os
import time
from argparse import Namespace

from unshard import registry
from unshard.tools.cli.options import architecture, reading
from unshard.tools.cli.terminal import in_units, progress_bar, say

_KEYWORDS = (
    *("dtype", "quantize", "head", "lora", "max_shard_size", "overwrite", "fsync", "resume"),
    *("push", "public", "workers", "distributed"),
)


def convert(args: Namespace) -> int:
    keywords = reading(args) | {name: getattr(args, name) for name in _KEYWORDS}
    if args.all:
        from unshard.tools.cli.convert_all import convert_all

        return convert_all(args.src, args.dst, keywords, summarise)
    start = time.monotonic()
    with progress_bar("Converting") as progress:
        report = registry.convert(args.src, args.dst, **keywords, progress=progress)
    if not args.distributed or os.environ.get("RANK") == "0":
        summarise(report, start)
    return 0


def to_megatron(args: Namespace) -> int:
    start = time.monotonic()
    with progress_bar("Converting") as progress:
        report = registry.to_megatron(
            args.src,
            args.dst,
            arch=architecture(args),
            producer=args.producer,
            layout=args.layout,
            layer_keys=args.layer_keys,
            overwrite=args.overwrite,
            fsync=args.fsync,
            workers=args.workers,
            progress=progress,
        )
    summarise(report, start)
    return 0


def summarise(report: registry.Report, start: float) -> None:
    # A loss that the flags asked for is part of what was written, and no news.
    asked = "".join(f". {loss[:-1]}" for loss in report.losses if loss not in report.notes)
    say(
        f"Read   {report.source} ({report.format})",
        f"Wrote  {report.output}: {report.architecture or 'PEFT adapter'}, "
        f"{report.tensors} tensors, {' and '.join(report.dtypes)}, "
        f"{in_units(report.size)} in {time.monotonic() - start:.1f} s{asked}",
        *([f"Pushed {report.url}"] if report.url else []),
        *(f"{'Loss' if note in report.losses else 'Note'}   {note}" for note in report.notes),
    )
