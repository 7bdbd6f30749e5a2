"""Sarvam's two models, which are Ling 2 and DeepSeek-V3 with other defaults."""

from unshard.arch.families.bailing import BAILING_MOE_V2
from unshard.arch.families.deepseek import DEEPSEEK_V3

_DEFAULTS = {
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_SYNONYMS = {"num_experts": "n_routed_experts", "num_shared_experts": "n_shared_experts"}

SARVAM_MOE = BAILING_MOE_V2.derive(
    "sarvam_moe",
    classes="SarvamMoE",
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts_per_tok": 6,
        "partial_rotary_factor": 1.0,
        "rope_theta": 8e6,
    },
    synonyms=_SYNONYMS | {"use_qkv_bias": "attention_bias"},
)

SARVAM_MLA = DEEPSEEK_V3.derive(
    "sarvam_mla",
    classes="SarvamMLA",
    without=("num_experts",),
    defaults=_DEFAULTS | {"q_lora_rank": None},
    synonyms=_SYNONYMS,
)

FAMILIES = SARVAM_MOE, SARVAM_MLA
