"""Qwen's hybrids: a gated delta net in most layers, and gated attention in the others."""

from typing import Any

from unshard.arch import Experts, Fused, Module, Naming, Norm, Spec, StackedExperts
from unshard.arch.families import delta_net as net
from unshard.arch.families.blocks import (
    attention,
    head_norms,
    layer_is,
    prediction,
    replicated,
    same_names,
)
from unshard.arch.families.qwen import QWEN2_MOE, QWEN3
from unshard.arch.families.towers import MROPE
from unshard.arch.names.megatron import hybrid_naming

_QUERIES, _KV = "num_attention_heads * head_dim", "num_key_value_heads * head_dim"
_GATED_ATTENTION = (
    Fused(
        megatron="self_attention.linear_qkv",
        sections={"q": _QUERIES, "output_gate": _QUERIES, "k": _KV, "v": _KV},
        groups="num_key_value_heads",
        modules=(
            Module(
                hf="self_attn.q_proj", sections=("q", "output_gate"), groups="num_attention_heads"
            ),
            *(Module(hf=f"self_attn.{part}_proj", sections=(part,)) for part in "kv"),
        ),
        rotary={"q": "head_dim", "k": "head_dim"},
        bias="qkv_bias",
        when="not linear",
    ),
    attention("self_attn", "not linear")[1],
    *head_norms(when="not linear"),
)
_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_TYPE = "'full_attention' if layer in softmax_attention_layers else 'linear_attention'"


def _namings(inputs: tuple[Module, ...], swapped_prediction: bool) -> tuple[Naming, ...]:
    """Return the forms in which ms-swift and slime build a model with these `inputs`."""
    # ms-swift keeps HF's order of queries and gates, and groups the net's rows by key head.
    hf_order = attention("self_attn", "not linear", query_dim="2 * head_dim")[0]
    by_key_head: dict[str, Any] = {"stored_groups": "linear_num_key_heads"}
    joined = hf_order, net.PLAIN_NORM
    apart = *joined, *net.in_two(inputs)
    own_norm = (
        Norm(megatron="input_layernorm", hf="input_layernorm", when="not linear"),
        replicated(
            "self_attention.input_layernorm.weight",
            "hidden_size",
            hf="input_layernorm.weight",
            when="linear",
        ),
    )
    built = tuple(rule.megatron for rule in net.built(inputs))
    return (
        Naming(producers=("swift",), values=by_key_head, layer=joined, without=(net.NORM,)),
        Naming(
            producers=("swift",), values=by_key_head, layer=apart, without=(net.NORM, net.INPUT)
        ),
        # With USE_MCORE_GDN=0.
        Naming(
            producers=("swift",),
            layer=(hf_order, *net.as_in_hf(inputs, "self_attention")),
            without=built,
        ),
        Naming(
            producers=("slime",),
            values={"swapped_prediction": swapped_prediction},
            layer=(*own_norm, *net.as_in_hf(inputs, "self_attention.linear_attn")),
            without=built,
        ),
    )


def _hybrid(plain: Spec, inputs: tuple[Module, ...], swapped_prediction: bool = False) -> Spec:
    """Return `plain` with a delta net in most layers. `inputs` are HF's projections into the
    net."""
    return plain.derive(
        "hybrid",
        without=("qkv_bias",),
        defaults={
            **_SIZES,
            "head_dim": 256,
            "attention_bias": False,
            "partial_rotary_factor": 0.25,
            "layer_types": None,
            "full_attention_interval": 4,
            "rope_parameters": None,
        },
        values={
            "by_type": layer_is("linear_attention", "(layer + 1) % full_attention_interval"),
            "predicts": "layer >= num_hidden_layers",
            "linear": "not predicts and by_type",
            "attention_letter": "'G' if linear else '*'",
            "qk_norm": True,
            "qkv_bias": "attention_bias",
            "o_bias": "attention_bias",
            "rotary_share": "partial_rotary_factor",
            "window": "None",
            "stored_groups": 0,
            "swapped_prediction": False,
        },
        layer=(*net.built(inputs), *_GATED_ATTENTION),
        zero_centered=True,
        stacked=False,
        mtp=prediction(
            "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "swapped_prediction"
        ),
        mtp_prefix="mtp",
        mtp_layer_prefix="mtp.layers.{depth}",
        namings=_namings(inputs, swapped_prediction),
        settings=same_names(*_SIZES),
        expects={
            "attention_output_gate": True,
            "experimental_attention_variant": "'gated_delta_net'",
            **MROPE,
        },
        from_run={
            "partial_rotary_factor": "rotary_percent",
            "layer_types": f"[{_TYPE} for layer in range(num_layers)]",
        },
    )


QWEN3_NEXT = _hybrid(QWEN2_MOE, net.BY_KEY_HEAD, swapped_prediction=True).derive(
    "qwen3_next",
    classes="Qwen3Next",
    defaults={
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
)

# Megatron-Bridge 0.8 builds each block of Qwen3.5 as two layers.
_QWEN3_5_FORMS: dict[str, Any] = {
    "producers": ("bridge-0.6", "megatron-lm", "mbridge"),
    "namings": (hybrid_naming("bridge"), *_namings(net.APART, swapped_prediction=False)),
}
QWEN3_5_TEXT = _hybrid(QWEN3, net.APART).derive(
    "qwen3_5_text",
    classes="Qwen3_5Text",
    class_names={"lm": "Qwen3_5ForCausalLM"},
    defaults={"num_key_value_heads": 4},
    mtp_count="mtp_num_hidden_layers",
    **_QWEN3_5_FORMS,
)

_STACK = "mlp.experts.gate_up_proj"
QWEN3_5_MOE_TEXT = _hybrid(QWEN2_MOE, net.APART).derive(
    "qwen3_5_moe_text",
    classes="Qwen3_5MoeText",
    class_names={"lm": "Qwen3_5MoeForCausalLM"},
    without=("norm_topk_prob", "mlp_only_layers", "intermediate_size"),
    defaults={"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
    # Qwen3.5 stacks the experts of its decoder alone, Qwen3.6 all, and the FP8 releases none.
    hf_forms={"stacks_experts": True, "stacks_mtp_experts": False},
    values={
        "norm_topk_prob": True,
        "dense": False,
        "stacks": "stacks_mtp_experts if predicts else stacks_experts",
    },
    layer=(
        StackedExperts(
            megatron="mlp.experts",
            gate=_STACK,
            up=_STACK,
            down="mlp.experts.down_proj",
            width="moe_intermediate_size",
            when="stacks",
        ),
        Experts(
            megatron="mlp.experts",
            hf="mlp.experts",
            width="moe_intermediate_size",
            when="not stacks",
        ),
    ),
    mtp_count="mtp_num_hidden_layers",
    **_QWEN3_5_FORMS,
)

FAMILIES = QWEN3_NEXT, QWEN3_5_TEXT, QWEN3_5_MOE_TEXT
