"""Qwen's plain transformers."""

from unshard.arch import Direct
from unshard.arch.families.blocks import FULL_LAYERS, layer_is
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SOFTMAX_MOE, shared_expert

WINDOW = "sliding_window if use_sliding_window else None"

# Qwen2 and Qwen2.5: Llama with a bias on Q, K and V alone.
QWEN2 = LLAMA.derive(
    "qwen2",
    classes="Qwen2",
    without=("attention_bias", "mlp_bias"),
    defaults={
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    values={
        "qkv_bias": True,
        "o_bias": False,
        "mlp_bias": False,
        "window": WINDOW,
        "sliding": layer_is("sliding_attention", "layer >= max_window_layers"),
    },
    expects={"full_attention_layers": FULL_LAYERS},
)

# Qwen3: Qwen2 with norms on Q and K, and its biases left to the config.
QWEN3 = QWEN2.derive(
    "qwen3",
    classes="Qwen3",
    defaults={"head_dim": 128, "attention_bias": False},
    values={"qk_norm": True, "qkv_bias": "attention_bias", "o_bias": "attention_bias"},
)

DENSE = "layer in (mlp_only_layers or []) or not num_experts or (layer + 1) % decoder_sparse_step"

# Qwen2-MoE and Qwen1.5-MoE: routed experts beside one gated, shared expert.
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
        "max_window_layers": 28,
        "layer_types": None,
    },
    values={
        "qkv_bias": "qkv_bias",
        "o_bias": False,
        "dense": DENSE,
        "window": WINDOW,
        "sliding": layer_is("sliding_attention", "layer % 2 == 0 and layer < max_window_layers"),
    },
    expects={"full_attention_layers": FULL_LAYERS},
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

# Qwen3-MoE: Qwen3's attention, and routed experts.
QWEN3_MOE = SOFTMAX_MOE.derive(
    "qwen3_moe",
    classes="Qwen3Moe",
    defaults={
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "use_sliding_window": False,
        "sliding_window": 4096,
    },
    values={"qk_norm": True, "dense": DENSE, "window": WINDOW},
    from_run={"mlp_only_layers": "dense_layers"},
)

FAMILIES = QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE
