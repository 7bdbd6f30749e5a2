"""Export from a running megatron-core model at TP=2 x PP=2, over gloo on the CPU (Linux).

Prints each export's time, the bytes that the ranks send, and each rank's extra memory.
Exit status: 0 all is well, 1 a target was missed at the full scale.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[3] / "tests"))

import torch
import torch.distributed as dist
from live_peer import broadcasting_saver, shards_of
from live_scenarios import BUCKET, CONFIGS, memory_bound
from models import Weights
from safetensors import safe_open

from support import megatron as mcore
from support.ranks import run_ranks
from unshard.converters.live.exchange import Exchange
from unshard.registry import get_weight_saver, iter_hf_weights, save_hf

ENGINE_RATE = 1e9
"""Bytes a second, which is near what gloo moves on one machine."""


def _baseline(models, config, folder):
    return broadcasting_saver(models[0], config)


def _saver(models, config, folder):
    return get_weight_saver("qwen2")(models, config, torch.bfloat16)


def _stream(models, config, folder):
    for _ in iter_hf_weights(models, config, bucket_size=BUCKET):
        pass


def _to_an_engine(models, config, folder):
    """The reader waits, as it does for an engine in another process."""
    for _, tensor in iter_hf_weights(models, config, bucket_size=BUCKET):
        time.sleep(tensor.nbytes / ENGINE_RATE)


def _to_an_engine_in_turns(models, config, folder):
    """The same, but no bucket travels while the reader waits."""
    send = Exchange._send

    def send_and_wait(*args):
        for request in send(*args):
            request.wait()
        return []

    with mock.patch.object(Exchange, "_send", send_and_wait):
        _to_an_engine(models, config, folder)


def _save_hf(models, config, folder):
    save_hf(models, config, folder, bucket_size=BUCKET, max_shard_size="300MB")


EXPORTS = {
    "baseline": _baseline,
    "saver": _saver,
    "stream": _stream,
    "overlapped": _to_an_engine,
    "in-turns": _to_an_engine_in_turns,
    "save_hf": _save_hf,
}


def _model(truth):
    models = mcore.build_model(truth.config, dtype=torch.bfloat16, perform_initialization=False)
    for name, parameter in models[0].named_parameters():
        parameter.data.copy_(shards_of(name, truth))
    return models


def _count_traffic():
    """Makes the two ways of sending tensors add their bytes to the list that this returns."""
    sent, broadcast, batch = [], dist.broadcast, dist.batch_isend_irecv

    def counted_broadcast(tensor, src, group=None, **options):
        sent.append(tensor.nbytes * (dist.get_world_size(group) - 1) * (dist.get_rank() == src))
        return broadcast(tensor, src, group, **options)

    def counted_batch(posts):
        sent.extend(post.tensor.nbytes for post in posts if post.op is dist.isend)
        return batch(posts)

    dist.broadcast, dist.batch_isend_irecv = counted_broadcast, counted_batch
    return sent


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _check(tensors, truth):
    names = []
    for name, tensor in tensors:
        assert torch.equal(tensor, truth[name]), f"{name} has wrong values"
        names.append(name)
    assert sorted(names) == sorted(truth.names), "tensors are missing or repeated"


def _read(folder):
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _rank(export, truth, folder, repeats):
    warnings.filterwarnings("ignore", module="megatron")
    mcore.init_parallel(tp=2, pp=2)
    models, sent, seconds = _model(truth), _count_traffic(), []
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before, cpu = _memory("VmRSS"), time.process_time()
    for _ in range(repeats):
        result = None
        sent.clear()
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
        dist.barrier()
        start = time.perf_counter()
        result = EXPORTS[export](models, truth.config, folder)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    figures = seconds, time.process_time() - cpu, sum(sent), _memory("VmHWM") - before
    if export in ("stream", "overlapped", "in-turns"):
        _check(iter_hf_weights(models, truth.config, bucket_size=BUCKET), truth)
    elif dist.get_rank() == 0:
        _check(_read(folder) if export == "save_hf" else result.items(), truth)
    return figures


def measure(export, truth, work, repeats):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        ranks = run_ranks(4, _rank, export, truth, Path(folder) / "model", repeats, timeout=600)
    seconds, cpu, sent, extra = zip(*ranks)
    return {
        "seconds": statistics.median(seconds[0]),
        "first_seconds": seconds[0][0],
        "cpu_seconds": sum(cpu) / repeats,
        "sent_mb": sum(sent) / 1e6,
        "extra_mb": [size / 1e6 for size in extra],
        "peak_mb": max(extra) / 1e6,
    }


def verdicts(figures, bound):
    if {"baseline", "saver"} <= figures.keys():
        ratio = figures["baseline"]["seconds"] / figures["saver"]["seconds"]
        yield ratio >= 3, f"saver: at least 3x as fast as the baseline ({ratio:.2f})"
    if {"in-turns", "overlapped"} <= figures.keys():
        ratio = figures["in-turns"]["seconds"] / figures["overlapped"]["seconds"]
        yield ratio >= 1, f"overlapped: at least as fast as in turns ({ratio:.2f})"
    for export in sorted({"stream", "save_hf"} & figures.keys()):
        peak = figures[export]["peak_mb"]
        yield peak <= bound, f"{export}: at most {bound} MB more on any rank ({peak:.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    parser.add_argument("--scale", choices=CONFIGS, default="full")
    parser.add_argument("--repeats", type=int, default=5, help="calls per median (default: 5)")
    parser.add_argument("--work", type=Path, help="a folder on the disk that save_hf writes to")
    parser.add_argument("--json", action="store_true", help="print the figures and judge nothing")
    arguments = parser.parse_args()
    truth = Weights(CONFIGS[arguments.scale])
    figures = {e: measure(e, truth, arguments.work, arguments.repeats) for e in arguments.only}
    if arguments.json:
        print(json.dumps(figures))
        return 0
    for export, own in figures.items():
        print(
            f"{export:<11}{own['seconds']:6.2f} s (first call {own['first_seconds']:.2f} s, "
            f"CPU {own['cpu_seconds']:.2f} s){own['sent_mb']:7.0f} MB sent, extra MB by rank:",
            *(f"{size:.0f}" for size in own["extra_mb"]),
        )
    judged = list(verdicts(figures, memory_bound(truth.config)))
    for met, text in judged:
        print("met   " if met else "MISSED", text)
    return int(arguments.scale == "full" and not all(met for met, _ in judged))


if __name__ == "__main__":
    sys.exit(main())
