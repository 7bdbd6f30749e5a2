"""Beam: gated attention with norms on both sides, and no rotary embedding in its global layers."""

from unshard.arch import Direct, Norm
from unshard.arch.families.blocks import (
    DENSE_BY_TYPE,
    FULL_LAYERS,
    GATED_QKV,
    NO_ROPE,
    layer_is,
    two_layers,
)
from unshard.arch.families.moe import BIASED_MOE, fp32_router

_BEAM = BIASED_MOE.derive(
    "beam",
    classes="Beam",
    without=("rope_theta", "rope_scaling", "mlp.router"),
    defaults={
        **dict.fromkeys(("layer_types", "mlp_layer_types", "rope_parameters")),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window": 512,
        "first_k_dense_replace": 3,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "final_logit_softcapping": 30.0,
    },
    values={
        "dense": DENSE_BY_TYPE,
        "qk_norm": True,
        "window": "sliding_window",
        "sliding": layer_is(
            "sliding_attention", "(layer + 1) % 6 and layer + 1 < num_hidden_layers"
        ),
        "rotates": "sliding",
    },
    layer=(
        GATED_QKV,
        Direct(
            megatron="self_attention.output_gate_bias.bias",
            hf="self_attn.gate_bias",
            shape=("num_attention_heads",),
            cut="column",
        ),
        Norm(megatron="post_self_attn_layernorm", hf="post_attention_layernorm"),
        Norm(megatron="pre_mlp_layernorm", hf="pre_feedforward_layernorm"),
        Norm(megatron="post_mlp_layernorm", hf="post_feedforward_layernorm"),
        fp32_router("mlp.gate"),
    ),
    expects={
        "attention_output_gate": True,
        "rotary_base": "rope_parameters.sliding_attention.rope_theta or run",
        "no_rope_freq": NO_ROPE,
        "full_attention_layers": FULL_LAYERS,
        "final_logit_softcapping": "final_logit_softcapping",
        "moe_router_num_groups": "n_group or 1",
        "moe_router_group_topk": "topk_group or 1",
    },
)

FAMILIES = (two_layers(_BEAM, mlp=("post_mlp_layernorm",)),)
