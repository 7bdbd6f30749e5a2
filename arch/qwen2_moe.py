"""Qwen2-MoE and Qwen1.5-MoE: routed experts beside one gated, shared expert."""

from unshard.arch.language.rules import Direct
from unshard.arch.moe import SOFTMAX_MOE, shared_expert
from unshard.arch.qwen2 import WINDOW

DENSE = "layer in (mlp_only_layers or []) or not num_experts or (layer + 1) % decoder_sparse_step"

QWEN2_MOE = SOFTMAX_MOE.derive(
    "qwen2_moe",
    classes="Qwen2Moe",
    defaults={
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "use_sliding_window": False,
        "sliding_window": 4096,
    },
    values={"qkv_bias": "qkv_bias", "o_bias": False, "dense": DENSE, "window": WINDOW},
    layer=(
        *shared_expert("mlp.shared_expert", "shared_expert_intermediate_size"),
        Direct(
            megatron="mlp.shared_experts.gate_weight",
            hf="mlp.shared_expert_gate.weight",
            shape=(1, "hidden_size"),
            when="not dense",
        ),
    ),
    from_run={
        "qkv_bias": "add_qkv_bias",
        "mlp_only_layers": "dense_layers",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    },
)
