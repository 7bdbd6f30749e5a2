"""Thinking Machines' Inkling 2: short convolutions, and attention over earlier layers."""

from unshard.arch import Direct, Embedding, Head, Norm, Part, Rule, StackedExperts
from unshard.arch.families.blocks import exact, layer_is, linear, replicated, two_layers
from unshard.arch.families.moe import BIASED_MOE, router_bias
from unshard.arch.families.towers import multimodal
from unshard.arch.language.expr import Expr
from unshard.arch.language.rules import Parallel

_H, _HEADS, _KERNEL = "hidden_size", "num_attention_heads", "conv_kernel_size"
_QUERIES, _KEYS = f"{_HEADS} * head_dim", "num_key_value_heads * head_dim"
_RESIDUALS = "/model.llm.attn_res"
_PROJECTIONS = {
    "q": ("wq_du", _QUERIES),
    "k": ("wk_dv", _KEYS),
    "v": ("wv_dv", _KEYS),
    "r": ("wr_du", f"{_HEADS} * d_rel"),
    "gate": ("gate_attn", _QUERIES),
    "sink": ("attn_sink_proj", _HEADS),
}


def _tensor(megatron: str, hf: str, cut: Parallel, *shape: Expr, when: Expr = True) -> Rule:
    """Return the rule of a bare parameter of the attention."""
    return Direct(
        megatron=f"self_attention.{megatron}", hf=f"attn.{hf}", shape=shape, cut=cut, when=when
    )


def _key_convolution(part: str) -> tuple[Rule, ...]:
    """Return the rules for K or V. Global layers compute their kernel from each token."""
    return (
        _tensor(
            f"{part}_conv_weight", f"{part}_sconv.weight", "column", _KEYS, 1, _KERNEL, when="local"
        ),
        _tensor(
            f"{part}_conv_static", f"{part}_sconv.static_w", "row", _KERNEL, _KEYS, when="not local"
        ),
        _tensor(
            f"{part}_conv_proj",
            f"{part}_sconv.weight_proj",
            "column",
            *(f"num_key_value_heads * {_KERNEL}", _H),
            when="not local",
        ),
        Norm(megatron=f"{part}_input_norm", hf=f"{part}_input_norm", when="not local"),
    )


_ATTENTION = (
    Norm(megatron="input_layernorm", hf="{'attn_norm' if local else 'q_input_norm'}"),
    *(
        linear(f"self_attention.linear_{name}", f"attn.{hf}", rows, _H, "column")
        for name, (hf, rows) in _PROJECTIONS.items()
    ),
    linear("self_attention.linear_proj", "attn.wo_ud", _H, _QUERIES, "row"),
    *_key_convolution("k"),
    *_key_convolution("v"),
    _tensor("q_clip_scale", "q_l2_clip.scale", "column", _HEADS, "head_dim"),
    _tensor("r_clip_scale", "rel_l2_clip.scale", "column", _HEADS, "d_rel"),
    _tensor("rel_proj", "rel_logits_proj.proj", "replicated", "d_rel", "reach"),
    replicated("self_attention.out_conv_weight", _H, "1", _KERNEL, hf="attn_sconv.weight"),
    # A global layer has a query for each of Q, K and V.
    exact("attn_res_query", f"{_RESIDUALS}.attn_queries.{{layer - 1}}", _H, when="layer and local"),
    exact(
        "attn_res_query",
        f"{_RESIDUALS}.attn_queries.{{layer - 1}}",
        3,
        _H,
        when="layer and not local",
    ),
)
_EXPERTS = (
    Norm(megatron="pre_mlp_layernorm", hf="mlp_norm"),
    router_bias("mlp.gate.bias", "use_gate_bias"),
    StackedExperts(
        megatron="mlp.experts",
        gate="mlp.experts.w13_weight",
        up="mlp.experts.w13_weight",
        down="mlp.experts.w2_weight",
        width="moe_intermediate_size",
        alternating=True,
    ),
    replicated("mlp_conv_weight", _H, "1", _KERNEL, hf="mlp_sconv.weight"),
    exact("mlp_res_query", f"{_RESIDUALS}.mlp_queries.{{layer}}", _H),
    exact(
        "output_res_query", f"{_RESIDUALS}.output_query", _H, when="layer + 1 == num_hidden_layers"
    ),
)
_SETTINGS = {
    "sliding_window_size": "inkling2_sliding_window",
    "d_rel": "inkling2_rel_dim",
    "rel_extent": "inkling2_rel_extent",
    "n_layers_per_attn_res_block": "inkling2_attn_res_block_size",
    "final_logit_softcapping": "inkling2_final_logit_softcap",
    "qk_l2_clip_threshold": "inkling2_qk_clip_threshold",
    "rel_l2_clip_threshold": "inkling2_rel_clip_threshold",
    **{
        field: f"inkling2_{field}"
        for field in (
            *("log_scaling_n_floor", "log_scaling_alpha"),
            *("mlp_gate_softcap", "mlp_up_softcap", "unpadded_vocab_size"),
        )
    },
}

_TEXT = BIASED_MOE.derive(
    "inkling2_text",
    without=(
        "self_attention.linear_qkv",
        "num_experts",
        "rope_theta",
        "rope_scaling",
        "rotary_percent",
    ),
    defaults={
        **dict.fromkeys(
            ("layer_types", "local_layer_ids", "sconv_kernel_size", "intermediate_size")
        ),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window_size": 1024,
        "d_rel": 16,
        "rel_extent": 1024,
        "conv_kernel_size": 4,
        "n_layers_per_attn_res_block": 6,
        "final_logit_softcapping": 30.0,
        "qk_l2_clip_threshold": 22.627416997969522,
        "rel_l2_clip_threshold": 8.0,
        "log_scaling_n_floor": 128_000,
        "log_scaling_alpha": 0.1,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "unpadded_vocab_size": 200_058,
        "moe_intermediate_size": 2304,
        "n_routed_experts": 384,
        "num_experts_per_tok": 8,
        "route_scale": 8.0,
        "use_gate_bias": True,
    },
    values={
        "by_number": "(layer + 1) % 6 if local_layer_ids is None else layer in local_layer_ids",
        "local": layer_is("hybrid_sliding", "by_number"),
        "reach": "sliding_window_size if local else rel_extent",
        "conv_kernel_size": "sconv_kernel_size or conv_kernel_size",
        "moe_intermediate_size": "intermediate_size or moe_intermediate_size",
        "num_experts": "n_routed_experts",
        "routed_scaling_factor": "route_scale",
    },
    model=(
        Embedding(megatron="embedding.word_embeddings", hf="model.llm.embed"),
        Norm(megatron="embed_norm", hf="model.llm.embed_norm"),
        Norm(megatron="decoder.final_layernorm", hf="model.llm.norm"),
        Head(megatron="output_layer", hf="model.llm.unembed"),
    ),
    layer_prefix="model.llm.layers",
    layer=(*_ATTENTION, *_EXPERTS),
    settings={"n_routed_experts": "num_moe_experts", **_SETTINGS},
    expects={"position_embedding_type": "'none'"},
)

INKLING2 = multimodal(
    "inkling2",
    "Inkling2",
    Part(
        name="text",
        spec=two_layers(_TEXT, mlp=("mlp_conv_weight", "mlp_res_query", "output_res_query")),
        config="text_config",
    ),
    Part(
        name="vision tower",
        megatron="vision",
        hf="model.visual",
        depth={"layers": "vision_config.num_hidden_layers or 1"},
    ),
)

FAMILIES = (INKLING2,)
