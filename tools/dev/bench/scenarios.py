"""The benchmarks of plain conversions. Each other `*scenarios.py` has a table like this one."""

from dataclasses import dataclass
from functools import partial

import torch
from checkpoints import CORPUS, CorpusCase, Generated
from contenders import (
    CP,
    CP_AND_SYNC,
    HELP,
    TORCH_LOADER,
    VERL_MERGER,
    convert,
    convert_without_torch,
    inspect,
)
from targets import faster, megabytes, seconds, within
from write_fsdp import write_fsdp
from write_megatron import write_mp_rank, write_torch_dist


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    checkpoint: object  # None, or anything with `prepare(work, scale) -> Input`
    contenders: list
    targets: list
    caches: tuple = ("warm", "cold")
    max_repeats: int | None = None


DIST_TP2 = Generated("dist-tp2", "1.5b", partial(write_torch_dist, tp=2))
DIST_TP8 = Generated("dist-tp8", "1.5b", partial(write_torch_dist, tp=8))
DIST_LARGE = Generated("dist-large", "15b", partial(write_torch_dist, tp=2))
DIST_DEEPSEEK = Generated("deepseek", "deepseek", partial(write_torch_dist, tp=1, ep=32))
RANKS_TP2 = Generated("ranks-tp2", "1.5b", partial(write_mp_rank, tp=2))
FSDP_BF16 = Generated("fsdp-bf16", "1.5b", partial(write_fsdp, world=4))
FSDP_FP32 = Generated("fsdp-fp32", "1.5b", partial(write_fsdp, world=4), dtype=torch.float32)
FSDP_LORA = Generated("fsdp-lora", "1.5b", partial(write_fsdp, world=4), lora=True)
FSDP_256 = Generated("fsdp-256", "narrow", partial(write_fsdp, world=256))

# Each is (contenders, targets).
LIKE_A_COPY = [convert(), CP], [within(1.5), megabytes(256)]
SYNCED = [convert(synced=True), CP_AND_SYNC], [within(1.25), megabytes(256)]
BESIDE_VERL = [convert(), VERL_MERGER], [faster(10, "verl")]
BESIDE_TORCH = [convert(), TORCH_LOADER], [faster(5, "torch")]
CASTING = [convert("bfloat16"), CP], [within(2), megabytes(256)]
MERGING = [convert(), CP], [within(4), megabytes(512)]
PLANNING = (
    [inspect(open_files=256), convert(open_files=256)],
    [seconds(10, "unshard inspect"), megabytes(1000, "unshard inspect"), megabytes(1000)],
)
# One conversion through each reader and each kind of arithmetic; any failure is an error.
WITHOUT_TORCH = [
    convert_without_torch(CORPUS / "megatron-dist-qwen2-tied-tp2-pp2" / "ckpt"),
    convert_without_torch(CORPUS / "megatron-ranks-qwen2-tied-tp2-pp2-vpp2" / "ckpt"),
    convert_without_torch(CORPUS / "fsdp-v2-qwen2-tied" / "ckpt", "--dtype", "bfloat16"),
    convert_without_torch(CORPUS / "fsdp-lora" / "ckpt"),
]
SMALL_CASE = CorpusCase("megatron-dist-qwen2-tied-tp2-pp2")
WARM = ("warm",)

SCENARIOS = [
    Scenario("dist", "torch_dist, TP=2", DIST_TP2, *LIKE_A_COPY),
    Scenario("synced", "torch_dist, TP=2, with both sides synced", DIST_TP2, *SYNCED),
    Scenario("dist-vs-torch", "torch_dist, beside PyTorch's loader", DIST_TP2, *BESIDE_TORCH),
    Scenario("ranks", "mp_rank, TP=2", RANKS_TP2, *LIKE_A_COPY),
    Scenario("fsdp", "FSDP, world 4", FSDP_BF16, *LIKE_A_COPY),
    Scenario("fsdp-vs-verl", "FSDP, beside verl's merger", FSDP_BF16, *BESIDE_VERL),
    Scenario("cast", "FSDP, fp32 to bf16", FSDP_FP32, *CASTING),
    Scenario("lora", "FSDP, LoRA merge at rank 32", FSDP_LORA, *MERGING),
    Scenario("tp8", "torch_dist, TP=8", DIST_TP8, *LIKE_A_COPY),
    Scenario("plan-deepseek", "DeepSeek-V3's counts, ulimit -n 256", DIST_DEEPSEEK, *PLANNING),
    Scenario("plan-world256", "FSDP, world 256, ulimit -n 256", FSDP_256, *PLANNING),
    Scenario("help", "unshard --help", None, [HELP], [seconds(0.3)], WARM),
    Scenario("corpus", "A corpus case", SMALL_CASE, [convert()], [seconds(0.7)], WARM),
    Scenario("no-torch", "Conversion imports no torch", None, WITHOUT_TORCH, [], WARM, 1),
    Scenario("large", "torch_dist, ten times the size", DIST_LARGE, *LIKE_A_COPY, max_repeats=2),
]
