"""Beam: gated attention with norms on both sides, and a rotary embedding by type of layer."""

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

_ROUTING = {
    "moe_router_topk": "num_experts_per_tok",
    "moe_router_score_function": "'sigmoid'",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
    "moe_router_num_groups": "n_group or 1",
    "moe_router_group_topk": "topk_group or 1",
}

_BEAM = BIASED_MOE.derive(
    "beam",
    classes="Beam",
    without=("rope_theta", "rope_scaling", "mlp.router", "num_experts", "num_experts_per_tok"),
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
        "own_rope": "rope_parameters['sliding_attention' if sliding else 'full_attention']",
        "rotates": "own_rope if rope_parameters else sliding",
        "rope_bases": "[own_rope.rope_theta for layer in range(num_hidden_layers) if own_rope]",
        "has_experts": "[layer for layer in range(num_hidden_layers) if not dense]",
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
        "rotary_base": "rope_bases[0] or run",
        "no_rope_freq": NO_ROPE,
        "full_attention_layers": FULL_LAYERS,
        "final_logit_softcapping": "final_logit_softcapping",
        # The config of a model whose layers are all dense still has the fields for experts.
        "num_moe_experts": "num_experts if has_experts else 0",
        **{name: f"({value}) if has_experts else run" for name, value in _ROUTING.items()},
    },
    needs={
        "not rope_bases or min(rope_bases) == max(rope_bases)": "Megatron has one rotary base",
    },
)

FAMILIES = (two_layers(_BEAM, mlp=("post_mlp_layernorm",)),)
