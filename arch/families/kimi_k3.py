"""Moonshot's Kimi K3: delta attention, gated latent attention, and attention over residuals.

Megatron-Bridge builds only its language model, and keeps Hugging Face's names inside attention.
"""

from unshard.arch import Direct, Norm, Part, Rule
from unshard.arch.families.blocks import exact, linear, replicated, two_layers
from unshard.arch.families.moe import (
    BIASED_MOE,
    latent_projections,
    numbered_experts,
    router,
    router_bias,
    shared_expert,
)
from unshard.arch.families.towers import module, multimodal
from unshard.arch.language.rules import Parallel

_H, _LATENT, _MOE = "hidden_size", "routed_expert_hidden_size", "block_sparse_moe"
_HEADS, _HEAD = "linear_attn_config.num_heads", "linear_attn_config.head_dim"
_WIDTH, _VALUES = f"{_HEADS} * {_HEAD}", "num_attention_heads * v_head_dim"


def _projection(name: str, rows: str, columns: str, cut: Parallel, when: str) -> Rule:
    return linear(f"self_attention.{name}", f"self_attn.{name}", rows, columns, cut, when)


def _norm(name: str, width: str, when: str) -> Rule:
    return Norm(megatron=f"self_attention.{name}", hf=f"self_attn.{name}", width=width, when=when)


def _residual_attention(name: str, megatron: str = "", hf: str = "") -> tuple[Rule, ...]:
    """Return the rules of the query that weighs the outputs of earlier blocks."""
    return (
        Norm(megatron=f"{megatron}{name}_res_norm", hf=f"{hf}{name}_res_norm"),
        replicated(f"{megatron}{name}_res_proj.weight", "1", _H, hf=f"{hf}{name}_res_proj.weight"),
    )


_DELTA_ATTENTION = (
    *(_projection(f"{part}_proj", _WIDTH, _H, "column", "linear") for part in "qkvg"),
    _projection("b_proj", _HEADS, _H, "column", "linear"),
    _projection("f_a_proj", _HEAD, _H, "replicated", "linear"),
    _projection("f_b_proj", _WIDTH, _HEAD, "column", "linear"),
    _projection("o_proj", _H, _WIDTH, "row", "linear"),
    _norm("o_norm", _HEAD, "linear"),
    *(
        exact(
            f"self_attention.{part}_conv1d.weight",
            f"self_attn.{part}_conv1d.weight",
            *(_WIDTH, 1, "linear_attn_config.short_conv_kernel_size"),
            cut="column",
            when="linear",
        )
        for part in "qkv"
    ),
    exact("self_attention.dt_bias", "self_attn.dt_bias", _WIDTH, cut="column", when="linear"),
    Direct(
        megatron="self_attention.A_log",
        hf="self_attn.A_log",
        shape=(_HEADS,),
        padded_to=_HEAD,
        keep_dtype=True,
        cut="column",
        when="linear",
    ),
)
_LATENT_ATTENTION = (
    _projection("q_a_proj", "q_lora_rank", _H, "replicated", "not linear"),
    _norm("q_a_layernorm", "q_lora_rank", "not linear"),
    _projection("q_b_proj", "q_width", "q_lora_rank", "column", "not linear"),
    _projection(
        "kv_a_proj_with_mqa", "kv_lora_rank + qk_rope_head_dim", _H, "replicated", "not linear"
    ),
    _norm("kv_a_layernorm", "kv_lora_rank", "not linear"),
    _projection("kv_b_proj", "kv_width", "kv_lora_rank", "column", "not linear"),
    _projection("g_proj", _VALUES, _H, "column", "not linear"),
    _projection("o_proj", _H, _VALUES, "row", "not linear"),
)

_TEXT = BIASED_MOE.derive(
    "kimi_k3_text",
    without=(
        *("self_attention.linear_qkv", "self_attention.linear_proj", "num_experts_per_tok"),
        *("head_dim", "num_key_value_heads", "hidden_act"),
        *("rope_theta", "rope_scaling", "rotary_percent"),
    ),
    defaults={"rms_norm_eps": 1e-5, "moe_layer_freq": 1, "use_grouped_topk": False},
    values={
        "linear": "layer + 1 in linear_attn_config.kda_layers",
        "dense": "layer < first_k_dense_replace or layer % moe_layer_freq",
        "q_width": "num_attention_heads * (qk_nope_head_dim + qk_rope_head_dim)",
        "kv_width": "num_attention_heads * (qk_nope_head_dim + v_head_dim)",
        "attention_letter": "'K' if linear else '+'",
    },
    model=_residual_attention("output_attn", "decoder.", "model."),
    layer=(
        *_DELTA_ATTENTION,
        *_LATENT_ATTENTION,
        *_residual_attention("self_attention"),
        *_residual_attention("mlp"),
        router(f"{_MOE}.gate"),
        router_bias(f"{_MOE}.gate.e_score_correction_bias"),
        numbered_experts(f"{_MOE}.experts", "moe_intermediate_size", _LATENT),
        *latent_projections(
            f"{_MOE}.routed_expert_down_proj", f"{_MOE}.routed_expert_up_proj", _LATENT
        ),
        Norm(
            megatron="mlp.routed_expert_norm",
            hf=f"{_MOE}.routed_expert_norm",
            width=_LATENT,
            when="not dense",
        ),
        *shared_expert(f"{_MOE}.shared_experts", "num_shared_experts * moe_intermediate_size"),
    ),
    settings={
        "num_experts_per_token": "moe_router_topk",
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
        "attn_res_block_size": "kimi_attn_res_block_size",
        _LATENT: "moe_latent_size",
    },
    expects={
        # Bridge's own layers compute the `situ` activation, under Megatron's name for SiLU.
        "activation": "'silu'",
        "position_embedding_type": "'none'",
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "moe_router_score_function": "moe_router_activation_func",
        "moe_router_num_groups": "num_expert_group if use_grouped_topk else 1",
        "moe_router_group_topk": "topk_group if use_grouped_topk else 1",
        "kimi_kda_gate_lower_bound": "linear_attn_config.gate_lower_bound",
    },
)

KIMI_K3 = multimodal(
    "kimi_k3",
    "KimiK3",
    Part(
        name="text",
        spec=two_layers(_TEXT, mlp=("mlp_res_norm", "mlp_res_proj")),
        config="text_config",
        hf="language_model",
    ),
    module("vision tower", "vision_tower"),
    module("projector", "mm_projector"),
    unsaved=("vision_tower.*", "mm_projector.*"),
)

FAMILIES = (KIMI_K3,)
