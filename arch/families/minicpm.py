"""OpenBMB's MiniCPM-V 4.6: Qwen3.5 beside a SigLIP tower."""

from unshard.arch.families.qwen_next import QWEN3_5_TEXT
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    language_model,
    module,
    multimodal,
    placed,
)

_TOWERS = module("vision tower", "model.vision_tower"), module("merger", "model.merger")

MINICPMV4_6 = multimodal(
    "minicpmv4_6",
    "MiniCPMV4_6",
    language_model(QWEN3_5_TEXT, moved=IN_MODEL),
    *placed(_TOWERS, IN_SWIFT),
    producers=("swift",),
)

FAMILIES = (MINICPMV4_6,)
