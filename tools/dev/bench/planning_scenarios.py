"""Planning at the largest real counts, and plain conversions, beside the first release."""

import os
import pickle
from dataclasses import replace
from functools import partial

from checkpoints import Generated
from contenders import convert, inspect
from models import CONFIGS, deepseek_v3, qwen2
from release import released
from scenarios import DIST_TP2, FSDP_BF16, RANKS_TP2, WARM, Scenario
from targets import Target, faster, megabytes, within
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


def _in_less_memory(who, peer):
    def ratio(own, other):
        return own["peak_mb"] / other["peak_mb"]

    return Target(f"{who}: at most the memory of {peer}", (who, peer), ratio, 1)


FSDP_768 = Generated("fsdp-768", "768-tensors", partial(write_fsdp, world=256))
KIMI = Generated("kimi", "kimi", partial(write_with_optimizer, tp=1, ep=16))
KIMI_ETP8 = Generated("kimi-etp8", "kimi", partial(write_with_optimizer, tp=8, ep=2))

NOW, THEN = "unshard inspect", "release inspect"
PLANNING = [inspect(), released(inspect())]
# The release runs twice: the gap between the two is what chance alone does.
_CONTROL = replace(released(convert()), name="release again")
NO_SLOWER = [convert(), _CONTROL, released(convert())], [within(1, "release")], ("primed",)

SCENARIOS = [
    Scenario("dist-vs-release", "torch_dist, beside the release", DIST_TP2, *NO_SLOWER),
    Scenario("ranks-vs-release", "mp_rank, beside the release", RANKS_TP2, *NO_SLOWER),
    Scenario("fsdp-vs-release", "FSDP, beside the release", FSDP_BF16, *NO_SLOWER),
    Scenario(
        "plan-fsdp-768",
        "Planning FSDP at world 256 with 768 tensors",
        FSDP_768,
        PLANNING,
        [faster(5, THEN, NOW), megabytes(100, NOW)],
        WARM,
        max_repeats=2,
    ),
    Scenario(
        "plan-kimi",
        "Planning Kimi-K2's counts, with the optimizer's entries",
        KIMI,
        PLANNING,
        [faster(2, THEN, NOW), _in_less_memory(NOW, THEN)],
        WARM,
        max_repeats=2,
    ),
    Scenario(
        "kimi-etp8", "Converting Kimi-K2's counts at ETP=8", KIMI_ETP8, [convert()], [], WARM, 1
    ),
]
