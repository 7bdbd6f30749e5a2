"""`unshard convert --all`."""

import time
from argparse import Namespace
from collections import Counter

from unshard.arch import UnshardError
from unshard.converters.options import ReadOptions, WriteOptions, split_options
from unshard.tools.cli.options import keywords
from unshard.tools.cli.summary import summarise
from unshard.tools.cli.terminal import complain, progress_bar, say
from unshard.tools.convert_all import series


def convert_all(args: Namespace) -> int:
    """Convert a run's saves. A save that fails sets the exit status, and stops no other."""
    reading, writing = split_options(keywords(args, ReadOptions, WriteOptions))
    counts = Counter({"converted": 0, "skipped": 0, "failed": 0})
    for step in series(args.src, args.dst, reading, writing, args.last, args.steps):
        if step.unfinished:
            say(f"Later  {step.source} is not finished: {step.unfinished}.")
            counts["left for later"] += 1
            continue
        start = time.monotonic()
        try:
            with progress_bar(f"Converting {step.output.name}") as progress:
                outcome = step.run(progress)
        except (UnshardError, OSError) as error:
            problems = error.problems if isinstance(error, UnshardError) else [str(error)]
            complain("error", f"{step.source} is not converted.", *problems)
            counts["failed"] += 1
            continue
        if isinstance(outcome, str):
            say(f"Kept   {step.output}: {outcome}")
            counts["skipped"] += 1
        else:
            summarise(outcome, start)
            counts["converted"] += 1
    say(", ".join(f"{count} {what}" for what, count in counts.items()) + ".")
    return 2 if counts["failed"] else 0
