"""Ant Group's Ling 2, which transformers runs only with the repository's own code."""

from unshard.arch import Embedding, FusedQKV, Linear
from unshard.arch.families.blocks import head_norms
from unshard.arch.families.moe import SIGMOID_MOE, router_bias

_QKV = "attention.query_key_value"

BAILING_MOE_V2 = SIGMOID_MOE.derive(
    "bailing_moe_v2",
    classes="BailingMoeV2",
    without=("n_routed_experts", "n_shared_experts", "num_experts", *SIGMOID_MOE.mtp_copies),
    derivable=False,
    defaults={
        **dict.fromkeys(("use_bias", "use_qkv_bias"), False),
        **dict.fromkeys(("use_qk_norm", "moe_router_enable_expert_bias"), True),
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "routed_scaling_factor": 1.0,
        "n_group": 8,
        "topk_group": 4,
    },
    values={
        "n_shared_experts": "num_shared_experts",
        "qk_norm": "use_qk_norm",
        "qkv_bias": "use_qkv_bias",
        "o_bias": "use_bias",
        "rotary_share": "partial_rotary_factor",
    },
    model=(Embedding(megatron="embedding.word_embeddings", hf="model.word_embeddings"),),
    layer=(
        FusedQKV(megatron="self_attention.linear_qkv", q=_QKV, k=_QKV, v=_QKV, bias="qkv_bias"),
        *head_norms("attention.query_layernorm", "attention.key_layernorm"),
        Linear(
            megatron="self_attention.linear_proj",
            hf="attention.dense",
            shape=("hidden_size", "num_attention_heads * head_dim"),
            bias="o_bias",
        ),
        router_bias("mlp.gate.expert_bias", "moe_router_enable_expert_bias and not dense"),
    ),
    mtp=tuple(rule.model_copy(update={"hf": rule.megatron}) for rule in SIGMOID_MOE.mtp),
    settings={"num_experts": "num_moe_experts"},
)

FAMILIES = (BAILING_MOE_V2,)
