"""The models and targets of `live.py`, and its exports as contenders for `run.py`."""

import json
import math
import sys
from pathlib import Path

from contenders import Contender
from models import hf_shapes, qwen2
from scenarios import WARM, Scenario
from targets import counted, faster, megabytes

from unshard.registry.api.live.opening import BUCKET_SIZE as BUCKET

# The full one is Qwen2.5-0.5B, 0.99 GB.
CONFIGS = {"full": qwen2(24, 896, 4864, 14, 2, 151936), "tiny": qwen2(2, 96, 160, 12, 2, 256)}
KEPT = "bytes read for each kept"


def memory_bound(config):
    """Two buckets and the largest tensor, in MB."""
    return round((2 * BUCKET + 2 * max(map(math.prod, hf_shapes(config).values()))) / 1e6)


def _contender(export, script="live.py"):
    def command(job):
        options = ["--only", export, "--scale", job.scale, "--work", job.output.parent]
        return [sys.executable, Path(__file__).with_name(script), "--json", *options]

    def figures(job):
        lines = job.log.read_text().splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))[export]

    # The command checks its own output, and `peak_mb` is the most that a rank added.
    return Contender(export, command, lambda job: None, figures=figures)


_BOUND = memory_bound(CONFIGS["full"])
LIVE = (
    [_contender(export) for export in ("baseline", "saver", "stream", "save_hf")],
    [faster(3, "baseline", "saver"), megabytes(_BOUND, "stream"), megabytes(_BOUND, "save_hf")],
)
OVERLAP = [_contender("in-turns"), _contender("overlapped")], [faster(1, "in-turns", "overlapped")]
LOAD = (
    [_contender(way, "live_load.py") for way in ("own-columns", "load_hf")],
    [counted(1.05, KEPT, "load_hf")],
)
SCENARIOS = [
    Scenario("live", "A running model, TP=2 x PP=2, 0.99 GB", None, *LIVE, WARM, 1),
    Scenario("live-overlap", "Its stream, to a reader that takes 1 GB/s", None, *OVERLAP, WARM, 1),
    Scenario("live-load", "load_hf at TP=4, 0.95 GB", None, *LOAD, WARM, 1),
]
