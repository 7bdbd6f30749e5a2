"""Mistral: Llama with no biases, and a sliding window."""

from unshard.arch.llama import LLAMA

MISTRAL = LLAMA.derive(
    "mistral",
    classes="Mistral",
    without=("attention_bias", "mlp_bias"),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    values={"attention_bias": False, "mlp_bias": False, "window": "sliding_window"},
    from_run={"sliding_window": "window_size"},
)
