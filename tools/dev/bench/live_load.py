"""`load_hf` into a megatron-core model at TP=4, over gloo: its time, and the bytes that it reads.

`own-columns` is the same call with each rank reading for itself, which shows what sharing costs.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "tests"))

import torch
import torch.distributed as dist
from live_scenarios import KEPT
from models import Weights, qwen2
from safetensors.torch import save_file

from support import megatron as mcore
from support.ranks import run_ranks
from unshard.converters.live import read_parameters
from unshard.converters.reading.open_files import OpenFiles
from unshard.registry import iter_hf_weights, load_hf

CONFIGS = {"full": qwen2(10, 2048, 5504, 16, 4, 16384), "tiny": qwen2(2, 96, 160, 12, 4, 256)}
WAYS = "own-columns", "load_hf"


def _rank(way, truth, folder, repeats):
    mcore.init_parallel(tp=4)
    models = mcore.build_model(truth.config, dtype=torch.bfloat16, perform_initialization=False)
    if way == "own-columns":
        read_parameters._is_cut_over = lambda *_: False
    sizes, seconds, read_into = [], [], OpenFiles.read_into

    def counted(self, path, start, out):
        sizes.append(out.nbytes)
        return read_into(self, path, start, out)

    OpenFiles.read_into = counted
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        load_hf(models, truth.config, folder)
        seconds.append(time.perf_counter() - start)
    for name, tensor in iter_hf_weights(models, truth.config, ranks=0):
        assert torch.equal(tensor, truth[name]), f"{name} has wrong values"
    kept = sum(parameter.nbytes for parameter in models[0].parameters())
    return statistics.median(seconds), sum(sizes) / repeats / kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--scale", choices=CONFIGS, default="full")
    parser.add_argument("--repeats", type=int, default=3, help="calls per median (default: 3)")
    parser.add_argument("--work", type=Path, help="a folder on the disk to read from")
    parser.add_argument("--json", action="store_true")
    arguments, figures = parser.parse_args(), {}
    truth = Weights(CONFIGS[arguments.scale])
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        save_file({n: truth[n].clone() for n in truth.names}, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(truth.config))
        for way in arguments.only:
            ranks = run_ranks(4, _rank, way, truth, folder, arguments.repeats, timeout=600)
            seconds, read = map(max, zip(*ranks))
            figures[way] = {"seconds": seconds, "counts": {KEPT: read}}
    if arguments.json:
        print(json.dumps(figures))
    for way, own in () if arguments.json else figures.items():
        print(f"{way:<12}{own['seconds']:6.2f} s, {own['counts'][KEPT]:.2f} {KEPT}")


if __name__ == "__main__":
    main()
