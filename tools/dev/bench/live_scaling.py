"""The real plan and schedule of the stream to all ranks, on simulated jobs of up to 1,024 ranks.

No tensor moves. Traffic is a multiple of the exported model's size:

    sent      the busiest sender of each bucket, summed over the buckets
    received  all messages, which every rank takes in and a ring passes on once

`serial` is the share of the cast or quantised blocks that lie on the critical path.

Exit status: 0 all is well, 1 a target was missed.
"""

import argparse
import json
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "tests"))

from support.simulated_job import (
    DEEPSEEK_V3,
    QWEN3_235B,
    Layout,
    critical_share,
    pairs,
    sent_by_rank,
)
from unshard.converters.live.megatron_ranks import AXES
from unshard.converters.live.stream import stream_schedule
from unshard.converters.tensors.dtypes import target_dtype
from unshard.registry.api.live.opening import BUCKET_SIZE

JOBS = [
    ("Qwen3-235B", QWEN3_235B, Layout(8, tp=4, pp=1, ep=8)),
    ("Qwen3-235B", QWEN3_235B, Layout(128, tp=4, pp=8, ep=16)),
    ("Qwen3-235B", QWEN3_235B, Layout(1024, tp=4, pp=8, ep=16)),
    ("DeepSeek-V3", DEEPSEEK_V3, Layout(128, tp=2, pp=8, ep=16)),
    ("DeepSeek-V3", DEEPSEEK_V3, Layout(1024, tp=2, pp=8, ep=16)),
    ("DeepSeek-V3", DEEPSEEK_V3, Layout(1024, tp=2, pp=16, ep=64)),
    ("Qwen3-235B", QWEN3_235B, Layout(32, tp=4, pp=1, ep=32)),
    ("Qwen3-235B", QWEN3_235B, Layout(32, tp=4, pp=2, ep=16)),
    ("Qwen3-235B", QWEN3_235B, Layout(32, tp=2, pp=2, ep=8)),
    ("Qwen3-235B", QWEN3_235B, Layout(32, tp=4, pp=4, ep=8)),
]
COLUMNS = {
    "model": "{}",
    "ranks": "{}",
    "layout": "{}",
    "GB": "{:.0f}",
    "buckets": "{}",
    "sent": "{:.3f}",
    "received": "{:.3f}",
    "serial": "{:.1%}",
    "pairs": "{}",
    "metadata sent, KB": "{:.1f}",
    "received, KB": "{:.1f}",
    "plan, CPU s": "{:.1f}",
    "schedule, CPU s": "{:.1f}",
    "host MB": "{:.0f}",
}


def _peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(model, config, layout, arguments):
    config = config | {"num_hidden_layers": arguments.layers or config["num_hidden_layers"]}
    ranks = layout.ranks(config)
    memory, start = _peak_mb(), time.process_time()
    plan = layout.plan(config, quantize=arguments.quantize, dtype=target_dtype(arguments.dtype))
    planned = time.process_time()
    buckets = stream_schedule(plan, plan.replica_groups, tuple(range(layout.world)), 0, BUCKET_SIZE)
    seconds = planned - start, time.process_time() - planned
    size, sent = plan.hf.size, [sent_by_rank(bucket).values() for bucket in buckets]
    # Each rank says where it sits, and each distinct description is broadcast once.
    row, texts = 8 * (1 + len(AXES)), [len(text) for text in {text for _, text in ranks}]
    figures = (
        *(model, layout.world, str(layout), size / 1e9, len(buckets)),
        sum(max(each, default=0) for each in sent) / size,
        sum(map(sum, sent)) / size,
        critical_share(buckets),
        len(pairs(buckets)),
        *((row + max(texts)) / 1e3, (row * layout.world + sum(texts)) / 1e3),
        *(*seconds, _peak_mb() - memory),
    )
    return dict(zip(COLUMNS, figures))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", type=int, nargs="+", help="rows of the table, from 0")
    parser.add_argument("--quantize", default="keep", choices=["keep", "fp8", "int4"])
    parser.add_argument("--dtype", default="keep", choices=["keep", "float16"])
    parser.add_argument("--layers", type=int, help="plan only this many layers")
    parser.add_argument("--json", action="store_true")
    arguments, rows = parser.parse_args(), []
    if not arguments.json:
        print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for number in arguments.only or range(len(JOBS)):
        with ProcessPoolExecutor(1) as fresh:  # So that each has a peak of its own.
            rows.append(fresh.submit(measure, *JOBS[number], arguments).result())
        cells = (form.format(rows[-1][name]) for name, form in COLUMNS.items())
        print(json.dumps(rows[-1]) if arguments.json else f"| {' | '.join(cells)} |", flush=True)
    return int(any(max(r["sent"], r["received"]) > 2 or r["serial"] > 0.15 for r in rows))


if __name__ == "__main__":
    sys.exit(main())
