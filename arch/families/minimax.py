"""MiniMax-M2: Mixtral's names, a sigmoid router, and norms over all heads."""

from unshard.arch import Naming
from unshard.arch.families.blocks import all_head_norms
from unshard.arch.families.mistral import MIXTRAL
from unshard.arch.families.moe import router_bias

MINIMAX_M2 = MIXTRAL.derive(
    "minimax_m2",
    classes="MiniMaxM2",
    without=("sliding_window", "moe_router_pre_softmax"),
    defaults={
        "head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
        "rotary_dim": None,
    },
    values={
        "window": "None",
        "by_share": "int(head_dim * (partial_rotary_factor or 0))",
        "rotary_dim": "by_share or rotary_dim or head_dim",
        "rotary_share": "rotary_dim / head_dim",
    },
    layer=(*all_head_norms(), router_bias("block_sparse_moe.e_score_correction_bias")),
    namings=(
        Naming(
            producers=("swift", "slime"), renames={"q_layernorm": "q_norm", "k_layernorm": "k_norm"}
        ),
    ),
    # Producers add these norms in their own way, and set Megatron's switch either way.
    expects={"moe_router_score_function": "'sigmoid'", "qk_layernorm": "run"},
    from_run={
        "partial_rotary_factor": "rotary_percent",
        "rotary_dim": "int(kv_channels * rotary_percent)",
        # transformers takes these for granted, and servers read them.
        "scoring_func": "'sigmoid'",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "'per_layer'",
    },
)

FAMILIES = (MINIMAX_M2,)
