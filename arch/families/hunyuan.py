"""Tencent's Hunyuan V3."""

from unshard.arch.families.blocks import DENSE_BY_TYPE, MLP_TYPES_FROM_RUN
from unshard.arch.families.moe import SIGMOID_MOE, router, router_bias, shared_expert

HY_V3 = SIGMOID_MOE.derive(
    "hy_v3",
    classes="HYV3",
    without=(
        "n_routed_experts",
        "n_shared_experts",
        "num_experts",
        "routed_scaling_factor",
        "n_group",
        "topk_group",
        "norm_topk_prob",
        *SIGMOID_MOE.mtp_copies,
    ),
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11158840.0,
        "num_shared_experts": 1,
        "router_scaling_factor": 2.826,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
    },
    values={
        "qk_norm": True,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": "router_scaling_factor",
        "dense": DENSE_BY_TYPE,
    },
    layer=(
        router("mlp.router.gate"),
        router_bias("mlp.expert_bias"),
        *shared_expert("mlp.shared_mlp", "num_shared_experts * moe_intermediate_size"),
    ),
    mtp=tuple(rule.model_copy(update={"hf": rule.megatron}) for rule in SIGMOID_MOE.mtp),
    settings={"num_experts": "num_moe_experts"},
    from_run={
        "mlp_layer_types": MLP_TYPES_FROM_RUN,
        "num_shared_experts": SIGMOID_MOE.from_run["n_shared_experts"],
        "router_scaling_factor": "moe_router_topk_scaling_factor",
        # Inference servers read these fields, though transformers does not.
        "expert_hidden_dim": "moe_ffn_hidden_size",
        "route_norm": True,
        "qk_norm": True,
    },
)

FAMILIES = (HY_V3,)
