"""Ai2's OLMoE."""

from unshard.arch import Experts, Naming
from unshard.arch.families.blocks import all_head_norms
from unshard.arch.families.moe import SOFTMAX_MOE

OLMOE = SOFTMAX_MOE.derive(
    "olmoe",
    classes="Olmoe",
    without=("moe_intermediate_size",),
    defaults={
        "rms_norm_eps": 1e-5,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "clip_qkv": None,
    },
    values={"qk_norm": True},
    layer=(
        *all_head_norms(),
        Experts(megatron="mlp.experts", hf="mlp.experts", width="intermediate_size"),
    ),
    namings=(
        Naming(producers=("swift",), renames={"q_layernorm": "q_norm", "k_layernorm": "k_norm"}),
    ),
    from_run={"intermediate_size": "moe_ffn_hidden_size"},
    needs={"not clip_qkv": "Megatron does not clip Q, K and V"},
)

FAMILIES = (OLMOE,)
