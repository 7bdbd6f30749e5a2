"""`unshard convert` and `unshard to-megatron`."""

import os
import time
from argparse import Namespace

from unshard import registry
from unshard.tools.cli.options import architecture, reading
from unshard.tools.cli.terminal import in_units, progress_bar, say


def convert(args: Namespace) -> int:
    start = time.monotonic()
    with progress_bar("Converting") as progress:
        report = registry.convert(
            args.src,
            args.dst,
            **reading(args),
            dtype=args.dtype,
            quantize=args.quantize,
            head=args.head,
            max_shard_size=args.max_shard_size,
            overwrite=args.overwrite,
            fsync=args.fsync,
            lora=args.lora,
            push=args.push,
            public=args.public,
            workers=args.workers,
            distributed=args.distributed,
            progress=progress,
        )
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
