"""Slow storage, object stores, resuming, casts to fp16, and the bytes read for each one kept."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from checkpoints import Generated, size_of
from contenders import CP, UNSHARD, Contender, check_weights, convert
from measure import Failure
from reverse_scenarios import write_hf
from scenarios import DIST_TP2, DIST_TP8, FSDP_BF16, FSDP_FP32, WARM, Scenario
from targets import counted, faster, megabytes, within
from write_fsdp import write_fsdp

from unshard.registry import verify

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from support.buckets import server

_HERE = Path(__file__).parent
_READ = "bytes read for each written"


def _last(job, word):
    """What follows `word` on the line of the log that starts with it."""
    lines = job.log.read_text().splitlines()
    return next(line for line in lines[::-1] if line.startswith(word)).removeprefix(word)


def watched(name, milliseconds=0, command="convert", check=check_weights):
    def figures(job):
        reads, size = json.loads(_last(job, "reads "))
        return {"counts": {"reads": reads, _READ: size / size_of(job.output)}}

    launch = [sys.executable, _HERE / "watched.py", str(milliseconds)]
    return Contender(
        name,
        lambda job: [*launch, job.source, command, job.source, job.output, "--no-fsync"],
        check,
        figures=figures,
    )


def _tiny(weights):
    """From 2**-27 to 2**-13, where fp16 is subnormal and most casts take a slow path."""
    values = weights._values
    values *= 2.0 ** -(10 + torch.arange(len(values), dtype=torch.int32) % 11).to(values.dtype)
    return weights


@dataclass(frozen=True)
class Tiny:
    dtype: torch.dtype

    def prepare(self, work, scale):
        def write(weights, folder):
            write_fsdp(_tiny(deepcopy(weights)), folder, world=4)

        name = f"fsdp-tiny-{self.dtype.itemsize}"
        made = Generated(name, "1.5b", write, self.dtype).prepare(work, scale)
        _tiny(made.truth)
        return made


def _between_buckets(job):
    s3 = server()
    s3.empty()
    source = s3.put(f"{s3.bucket()}/ckpt", job.source)
    job.model = f"{s3.bucket()}/model"
    s3.reset()
    return [UNSHARD, "convert", source, job.model, "--max-shard-size", "256MB"]


def _check_bucket(job):
    job.output.mkdir()
    for name, data in server().snapshot(job.model).items():
        (job.output / name).write_bytes(data)
    check_weights(job)


def _requests(job):
    s3 = server()
    written = sum(map(len, s3.snapshot(job.model).values()))
    counts = {"requests for each GB written": len(s3.requests) / written * 1e9, **s3.counts}
    return {"counts": {_READ: s3.bytes_sent / written, **counts}}


_DIE = """import os, sys
from unshard.registry import convert
convert(*sys.argv[1:3], max_shard_size=sys.argv[3], resume=True,
        progress=lambda done, total: done > 0.8 * total and os._exit(9))
"""


def resuming(name, killed):
    def command(job):
        size = str(size_of(job.source) // 16)
        if killed:
            subprocess.run([sys.executable, "-c", _DIE, job.source, job.output, size])
        return [UNSHARD, "convert", job.source, job.output, "--max-shard-size", size, "--resume"]

    def check(job):
        if killed != ("kept from an earlier run" in job.log.read_text()):
            raise Failure("it did not resume as it should")
        check_weights(job)

    return Contender(name, command, check)


def _beside_its_hf_model(write):
    """The HF folder is the only way to these two checkpoints."""

    def run(weights, folder):
        hf = folder.with_name("hf")
        write_hf(weights, folder.rename(hf))
        write(hf, folder)

    return run


def _to_megatron(hf, folder):
    subprocess.run([UNSHARD, "to-megatron", hf, folder], check=True, capture_output=True)
    shutil.rmtree(hf)


def _saved_by_bridge(hf, folder):
    subprocess.run([sys.executable, _HERE / "bridge_peer.py", "save", hf, folder], check=True)


def _check_back(job):
    if not verify(job.source, source=job.output).ok:
        raise Failure("the checkpoint does not convert back to its source")


def _bridge_figures(job):
    return dict(zip(("seconds", "peak_mb"), json.loads(_last(job, "export "))))


def _from_bridge(job):
    flags = "--hf-config", job.source.with_name("hf"), "--no-fsync"
    return [UNSHARD, "convert", job.source, job.output, *flags]


FSDP_32 = Generated("fsdp-32", "1.5b", partial(write_fsdp, world=32))
FSDP_SMALL = Generated("fsdp-small", "0.5b", partial(write_fsdp, world=8))
OSS_HF = Generated("oss-hf", "gpt-oss", write_hf)
OSS_DIST = Generated("oss-dist", "gpt-oss", _beside_its_hf_model(_to_megatron))
OF_BRIDGE = Generated("bridge", "0.5b", _beside_its_hf_model(_saved_by_bridge))
BRIDGE = Contender(
    "Bridge",
    lambda job: [sys.executable, _HERE / "bridge_peer.py", "export", job.source, job.output],
    partial(check_weights, tied_copy=True),
    figures=_bridge_figures,
)

# Each is (contenders, targets).
SLOWED = [watched("unshard", 5), watched("no delay")], [within(2, "no delay"), megabytes(256)]
HALVING = [convert("float16"), CP], [within(2), megabytes(256)]
READ_ONCE = [counted(1.1, _READ), megabytes(256)]
BUCKETS = [Contender("unshard", _between_buckets, _check_bucket, figures=_requests)]
RESUMED = [resuming("unshard", True), resuming("from the start", False)]
TO_MEGATRON = [watched("unshard", command="to-megatron", check=_check_back), CP]
BESIDE_BRIDGE = [Contender("unshard", _from_bridge, check_weights), BRIDGE], [faster(2, "Bridge")]

SCENARIOS = [
    Scenario("latency", "FSDP, world 4, 5 ms for each open and read", FSDP_BF16, *SLOWED, WARM),
    Scenario("latency-32", "FSDP, world 32, 5 ms for each", FSDP_32, *SLOWED, WARM),
    Scenario("latency-dist", "torch_dist, TP=2, 5 ms for each", DIST_TP2, *SLOWED, WARM),
    Scenario("fp16", "FSDP, bf16 to fp16", FSDP_BF16, *HALVING, WARM),
    Scenario("fp16-wide", "FSDP, fp32 to fp16", FSDP_FP32, *HALVING, WARM, 2),
    Scenario("fp16-tiny", "FSDP, tiny bf16 values to fp16", Tiny(torch.bfloat16), *HALVING, WARM),
    Scenario("fp16-wide-tiny", "FSDP, tiny fp32 to fp16", Tiny(torch.float32), *HALVING, WARM, 2),
    Scenario("reads-tp8", "Bytes read: TP=8", DIST_TP8, [watched("unshard")], READ_ONCE, WARM, 1),
    Scenario("oss", "GPT-OSS to HF", OSS_DIST, [watched("unshard"), CP], READ_ONCE, WARM),
    Scenario("oss-back", "GPT-OSS to Megatron", OSS_HF, TO_MEGATRON, READ_ONCE, WARM),
    Scenario("s3", "FSDP, between buckets of moto", FSDP_SMALL, BUCKETS, READ_ONCE[:1], WARM, 1),
    Scenario("resume", "Killed at 80%", FSDP_BF16, RESUMED, [within(0.6, "from the start")], WARM),
    Scenario("vs-bridge", "Beside Megatron-Bridge's export", OF_BRIDGE, *BESIDE_BRIDGE, WARM, 1),
]
