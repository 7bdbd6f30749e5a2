"""Baidu's ERNIE 4.5, which rotates adjacent channels."""

from typing import Any

from unshard.arch import Direct
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SOFTMAX_MOE, shared_expert

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "use_bias": False,
}
_VALUES: dict[str, Any] = {"attention_bias": "use_bias", "mlp_bias": "use_bias"}

ERNIE4_5 = LLAMA.derive(
    "ernie4_5",
    classes="Ernie4_5",
    class_names={"lm": "Ernie4_5ForCausalLM"},
    without=("attention_bias", "mlp_bias"),
    defaults=_DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128},
    values=_VALUES,
    rotary_interleaved=True,
    from_run={"use_bias": "add_bias_linear"},
)

ERNIE4_5_MOE = SOFTMAX_MOE.derive(
    "ernie4_5_moe",
    classes="Ernie4_5_Moe",
    without=("num_experts", "num_experts_per_tok", "norm_topk_prob"),
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 4,
        "moe_k": 6,
        "moe_num_experts": 64,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    values=_VALUES
    | {
        "num_experts": "moe_num_experts",
        "norm_topk_prob": True,
        "outside": "layer < moe_layer_start_index or -1 < moe_layer_end_index < layer",
        "dense": "outside or (layer + 1) % moe_layer_interval",
    },
    rotary_interleaved=True,
    layer=(
        Direct(
            megatron="mlp.router.expert_bias",
            hf="mlp.moe_statics.e_score_correction_bias",
            shape=("num_experts",),
            unsqueezed=True,
            keep_dtype=True,
            when="not dense",
        ),
        *shared_expert(
            "mlp.shared_experts",
            "moe_num_shared_experts * moe_intermediate_size",
            "moe_num_shared_experts and not dense",
        ),
    ),
    hf_only=("model.mtp_*",),
    settings={"moe_num_experts": "num_moe_experts", "moe_k": "moe_router_topk"},
    from_run={
        "use_bias": "add_bias_linear",
        "moe_layer_start_index": "len(dense_layers)",
        "moe_num_shared_experts": "moe_shared_expert_intermediate_size // moe_ffn_hidden_size",
    },
)

FAMILIES = ERNIE4_5, ERNIE4_5_MOE
