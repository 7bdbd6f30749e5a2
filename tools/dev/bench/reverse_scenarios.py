"""The benchmarks of `to-megatron`."""

import json
import shutil

import torch
from checkpoints import Generated
from contenders import CP, UNSHARD, Contender
from measure import Failure
from safetensors.torch import save_file
from scenarios import Scenario
from targets import megabytes, within

from unshard.registry import verify

_SHARD = 10**9


def write_hf(weights, folder):
    for path in (folder / "huggingface").iterdir():
        shutil.move(path, folder)
    (folder / "huggingface").rmdir()
    shards, filled = [[]], 0
    for name in weights.names:
        if filled >= _SHARD:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled += weights[name].nbytes
    files = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: weights[name].clone() for name in names}, folder / file)
        files |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _check(job):
    """torch's own reader finds the embedding, and every tensor converts back to the source's."""
    from torch.distributed import checkpoint

    wanted = job.truth["model.embed_tokens.weight"]
    found = {"embedding.word_embeddings.weight": torch.empty_like(wanted)}
    checkpoint.load(found, checkpoint_id=job.output, no_dist=True)
    if not all(map(wanted.equal, found.values())):
        raise Failure("the embedding has wrong values")
    if not verify(job.source, source=job.output).ok:
        raise Failure("the checkpoint does not convert back to its source")


def _command(job):
    return [UNSHARD, "to-megatron", job.source, job.output, "--no-fsync"]


HF = Generated("hf", "1.5b", write_hf)
TO_MEGATRON = Contender("unshard", _command, _check)
SCENARIOS = [
    Scenario("to-megatron", "to-megatron", HF, [TO_MEGATRON, CP], [within(2), megabytes(256)]),
]
