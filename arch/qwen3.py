"""Qwen3: Qwen2 with norms on Q and K, and its biases left to the config."""

from unshard.arch.qwen2 import QWEN2

QWEN3 = QWEN2.derive(
    "qwen3",
    classes="Qwen3",
    defaults={"head_dim": 128, "attention_bias": False},
    values={"qk_norm": True, "qkv_bias": "attention_bias", "o_bias": "attention_bias"},
)
