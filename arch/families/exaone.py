"""LG's EXAONE. In a model with a window, the full-attention layers have no rotary embedding."""

from typing import Any

from unshard.arch import Norm
from unshard.arch.families.blocks import (
    DENSE_BY_TYPE,
    FULL_LAYERS,
    MLP_TYPES_FROM_RUN,
    TYPES_FROM_RUN,
    layer_is,
    norms_after,
    prediction,
)
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SIGMOID_MOE, router_bias
from unshard.arch.families.qwen_vl import QWEN2_5_TOWER, merger, tower
from unshard.arch.families.towers import IN_MODEL, language_model, multimodal

_DEFAULTS = {
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-5,
    "sliding_window": 4096,
    "sliding_window_pattern": 4,
    "layer_types": None,
}
_VALUES: dict[str, Any] = {
    **dict.fromkeys(("attention_bias", "mlp_bias"), False),
    "qk_norm": True,
    "window": "sliding_window",
    "sliding": layer_is("sliding_attention", "(layer + 1) % sliding_window_pattern"),
}
_RUN: dict[str, Any] = {
    "expects": {
        "full_attention_layers": FULL_LAYERS,
        "no_rope_freq": "window and [int(not sliding) for layer in range(num_hidden_layers)]",
    },
    "from_run": {"sliding_window": "window_size", "layer_types": TYPES_FROM_RUN},
}
_PREDICTION: dict[str, Any] = {
    "mtp": prediction("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    "mtp_prefix": "mtp",
    "mtp_layer_prefix": "mtp.layers.{depth}",
}

EXAONE4 = LLAMA.derive(
    "exaone4",
    classes="Exaone4",
    without=("input_layernorm", "pre_mlp_layernorm", "attention_bias", "mlp_bias"),
    defaults=_DEFAULTS,
    values=_VALUES,
    layer=norms_after("post_attention_layernorm", "post_feedforward_layernorm"),
    **_RUN,
)

EXAONE_MOE = SIGMOID_MOE.derive(
    "exaone_moe",
    classes="ExaoneMoe",
    without=("n_routed_experts", "n_shared_experts", "num_experts", *SIGMOID_MOE.mtp_copies),
    defaults=_DEFAULTS
    | {
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "routed_scaling_factor": 2.5,
        "n_group": 1,
        "topk_group": 1,
    },
    values=_VALUES
    | {
        "n_shared_experts": "num_shared_experts",
        "by_type": DENSE_BY_TYPE,
        "dense": "layer >= num_hidden_layers or by_type",
    },
    layer=(router_bias("mlp.e_score_correction_bias"),),
    **_PREDICTION,
    settings={"num_experts": "num_moe_experts"},
    expects=_RUN["expects"],
    from_run=_RUN["from_run"]
    | {
        "mlp_layer_types": MLP_TYPES_FROM_RUN,
        "num_shared_experts": SIGMOID_MOE.from_run["n_shared_experts"],
    },
)

_TOWER = QWEN2_5_TOWER.derive(
    "exaone4_5_vision",
    defaults={"num_key_value_heads": 8},
    without=("num_key_value_heads", *(rule.megatron for rule in QWEN2_5_TOWER.model[1:])),
    model=(
        Norm(megatron="merger.patch_norm", hf="merger.ln_q"),
        *merger("merger.", "merger.mlp.0", "merger.mlp.2"),
    ),
)
EXAONE4_5 = multimodal(
    "exaone4_5",
    "Exaone4_5_",
    language_model(EXAONE4.derive("exaone4_5_text", stacked=False, **_PREDICTION), moved=IN_MODEL),
    tower(_TOWER, "model.visual"),
)

FAMILIES = EXAONE4, EXAONE_MOE, EXAONE4_5
