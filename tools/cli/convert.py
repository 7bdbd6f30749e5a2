"""`unshard convert` and `unshard to-megatron`."""

import os
import time
from argparse import Namespace

from unshard import registry
from unshard.arch import UnshardError
from unshard.converters.options import ReadOptions, WriteOptions
from unshard.tools.cli.options import keywords
from unshard.tools.cli.summary import summarise
from unshard.tools.cli.terminal import progress_bar


def convert(args: Namespace) -> int:
    """Run `unshard convert`."""
    if args.all:
        from unshard.tools.cli.convert_all import convert_all

        return convert_all(args)
    if args.last is not None or args.steps is not None:
        raise UnshardError("--last and --steps choose among a run's saves. Give --all too.")
    start, options = time.monotonic(), keywords(args, ReadOptions, WriteOptions)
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
