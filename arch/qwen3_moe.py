"""Qwen3-MoE: Qwen3's attention, and routed experts."""

from unshard.arch.moe import SOFTMAX_MOE
from unshard.arch.qwen2 import WINDOW
from unshard.arch.qwen2_moe import DENSE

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
