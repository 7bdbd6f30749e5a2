"""`unshard convert --all`."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from unshard.arch import UnshardError
from unshard.registry import Report
from unshard.tools.cli.terminal import complain, progress_bar, say
from unshard.tools.convert_all import series


def convert_all(
    src: str, dst: str, keywords: dict[str, Any], summarise: Callable[[Report, float], None]
) -> int:
    counts = Counter({"converted": 0, "skipped": 0, "failed": 0})
    for step in series(src, dst, **keywords):
        start = time.monotonic()
        try:
            with progress_bar(f"Converting {step.output.name}") as progress:
                outcome = step.run(progress=progress)
        except (UnshardError, OSError) as error:
            problems = error.problems if isinstance(error, UnshardError) else [str(error)]
            complain("error", f"{step.source} is not converted.", *problems)
            counts["failed"] += 1
            continue
        if isinstance(outcome, str):
            say(f"Kept   {step.output}: {outcome}")
        else:
            summarise(outcome, start)
        counts["skipped" if isinstance(outcome, str) else "converted"] += 1
    say(", ".join(f"{count} {what}" for what, count in counts.items()) + ".")
    return 2 if counts["failed"] else 0
