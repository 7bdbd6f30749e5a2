"""IBM's Granite: Llama with constant factors, which Megatron has as its muP settings."""

from typing import Any

from unshard.arch import StackedExperts
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.mistral import MIXTRAL
from unshard.arch.families.moe import router

_FACTORS: dict[str, Any] = {
    "derivable": False,
    "expects": {
        "softmax_scale": "attention_multiplier",
        "use_mup": "run or embedding_multiplier != 1 or logits_scaling != 1",
        "mup_embedding_mult": "embedding_multiplier",
        "mup_output_mult": "1 / logits_scaling",
    },
    "needs": {
        "residual_multiplier == 1": "Megatron does not scale what a layer adds to the residual"
    },
}
_DEFAULTS = dict.fromkeys(
    ("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"), 1.0
)

GRANITE = LLAMA.derive("granite", classes="Granite", defaults=_DEFAULTS, **_FACTORS)

GRANITE_MOE = MIXTRAL.derive(
    "granitemoe",
    classes="GraniteMoe",
    without=("sliding_window", *MIXTRAL.loaded_names),
    defaults=_DEFAULTS | {"num_key_value_heads": None, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    values={"window": "None", "attention_bias": "attention_bias"},
    layer=(
        router("block_sparse_moe.router.layer"),
        StackedExperts(
            megatron="mlp.experts",
            gate="block_sparse_moe.input_linear.weight",
            up="block_sparse_moe.input_linear.weight",
            down="block_sparse_moe.output_linear.weight",
            width="intermediate_size",
        ),
    ),
    **_FACTORS,
)

FAMILIES = GRANITE, GRANITE_MOE
