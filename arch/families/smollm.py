"""Hugging Face's SmolLM3: Llama, with no rotary in every fourth layer."""

from unshard.arch.families.blocks import FULL_LAYERS, NO_ROPE, ROTATES, layer_is
from unshard.arch.families.llama import LLAMA

SMOLLM3 = LLAMA.derive(
    "smollm3",
    classes="SmolLM3",
    defaults={
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "no_rope_layer_interval": 4,
        **dict.fromkeys(("no_rope_layers", "sliding_window", "layer_types")),
    },
    values={
        "rotates": ROTATES,
        "window": "sliding_window if use_sliding_window else None",
        "sliding": layer_is("sliding_attention", "not rotates"),
    },
    expects={"no_rope_freq": NO_ROPE, "full_attention_layers": FULL_LAYERS},
    from_run={
        "no_rope_layers": "[int(not no_rope_freq[layer]) for layer in range(num_layers)]",
        # The HF class defaults to padding token 128004, which may lie beyond the vocabulary.
        "pad_token_id": "None",
    },
)

FAMILIES = (SMOLLM3,)
