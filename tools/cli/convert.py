"""The commands that write a model: `convert`, `average` and `to-megatron`."""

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
    if _is_first_rank(args):
        summarise(report, start)
    return 0


def average(args: Namespace) -> int:
    """Run `unshard average`."""
    start, options = time.monotonic(), keywords(args, ReadOptions, WriteOptions)
    choices = {name: getattr(args, name) for name in ("weights", "ema", "last", "steps")}
    with progress_bar("Averaging") as progress:
        report = registry.average(args.srcs, args.dst, **choices, **options, progress=progress)
    if _is_first_rank(args):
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


def _is_first_rank(args: Namespace) -> bool:
    return not args.distributed or os.environ.get("RANK") == "0"
