"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V alone."""

from unshard.arch.llama import LLAMA

WINDOW = "sliding_window if use_sliding_window else None"

QWEN2 = LLAMA.derive(
    "qwen2",
    classes="Qwen2",
    without=("attention_bias", "mlp_bias"),
    defaults={"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096},
    values={"qkv_bias": True, "o_bias": False, "mlp_bias": False, "window": WINDOW},
)
