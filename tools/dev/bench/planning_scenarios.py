"""Planning at the largest real counts."""

import os
import pickle
from dataclasses import replace
from functools import partial

from checkpoints import Generated
from contenders import convert, inspect
from models import CONFIGS, deepseek_v3, qwen2
from scenarios import WARM, Scenario
from targets import megabytes
from torch.distributed.checkpoint.metadata import MetadataIndex
from write_fsdp import write_fsdp
from write_megatron import write_torch_dist

_EIGHT_WAYS = {"moe_intermediate_size": 16, "num_attention_heads": 8, "num_key_value_heads": 8}
CONFIGS["full"]["768-tensors"] = qwen2(64, 256, 512, 4, 2, 1000)
CONFIGS["tiny"]["768-tensors"] = qwen2(1, 32, 48, 4, 2, 300)
CONFIGS["full"]["kimi"] = deepseek_v3(61, 1, 384) | _EIGHT_WAYS
CONFIGS["tiny"]["kimi"] = deepseek_v3(3, 1, 16) | _EIGHT_WAYS


def write_with_optimizer(weights, folder, **sizes):
    """Adds the entries of a reshardable Adam. Planning never reads their bytes, which are holes."""
    write_torch_dist(weights, folder, **sizes)
    folder = folder / "dist_ckpt"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    entries = {k: v for k, v in metadata.state_dict_metadata.items() if hasattr(v, "chunks")}
    stored = [(at, info) for at, info in metadata.storage_data.items() if at.fqn in entries]
    ends = {path.name: path.stat().st_size for path in folder.glob("*.distcp")}
    for state in "fp32_param", "exp_avg", "exp_avg_sq":
        keys = {key: f"optimizer.state.{state}.{key}" for key in entries}
        for key, entry in entries.items():
            # As in a real save, the entries share no objects.
            metadata.state_dict_metadata[keys[key]] = pickle.loads(pickle.dumps(entry))
        for at, info in stored:
            index = MetadataIndex(keys[at.fqn], at.offset, at.index)
            metadata.storage_data[index] = replace(info, offset=ends[info.relative_path])
            ends[info.relative_path] += info.length
    for name, end in ends.items():
        os.truncate(folder / name, end)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


FSDP_768 = Generated("fsdp-768", "768-tensors", partial(write_fsdp, world=256))
KIMI = Generated("kimi", "kimi", partial(write_with_optimizer, tp=1, ep=16))
KIMI_ETP8 = Generated("kimi-etp8", "kimi", partial(write_with_optimizer, tp=8, ep=2))

SCENARIOS = [
    Scenario(
        "plan-fsdp-768",
        "Planning FSDP at world 256 with 768 tensors",
        FSDP_768,
        [inspect()],
        [megabytes(100, "unshard inspect")],
        WARM,
        max_repeats=2,
    ),
    Scenario(
        "plan-kimi",
        "Planning Kimi-K2's counts, with the optimizer's entries",
        KIMI,
        [inspect()],
        [megabytes(512, "unshard inspect")],
        WARM,
        max_repeats=2,
    ),
    Scenario(
        "kimi-etp8", "Converting Kimi-K2's counts at ETP=8", KIMI_ETP8, [convert()], [], WARM, 1
    ),
]
