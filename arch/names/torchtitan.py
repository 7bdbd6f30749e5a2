"""torchtitan's names. They are alike in all its models, but the order of their rows is not."""

import re

from unshard.arch.names.rewrites import Rewrite, Rewrites

MARKER_NAME = re.compile(r"tok_embeddings\.weight|layers\.\d+\.attention_norm\.weight")
LORA = re.compile(r"\.lora_[ab]\.weight$")


def _renames(**names: str) -> list[Rewrite]:
    return [
        Rewrite(rf"(?<![^.]){old.replace('__', '[.]')}(?![^.])", [new])
        for old, new in names.items()
    ]


def _experts(stored: str, name: str) -> Rewrite:
    pattern = rf"moe\.(?:routed_experts\.(?:inner_experts\.)?|experts\.){stored}(?:_E[FD]{{2}})?$"
    return Rewrite(pattern, [f"mlp.experts.*.{name}.weight"], [["unstack"]])


_RENAMES = [
    Rewrite(r"^(layers|norm)\.", ["model.\\1."]),
    Rewrite(r"^tok_embeddings\.", ["model.embed_tokens."]),
    Rewrite(r"^output\.", ["lm_head."]),
    Rewrite(r"attention\.(?:qkv_linear\.)?w([qkvo])\.", ["self_attn.\\1_proj."]),
    *_renames(
        attention_norm="input_layernorm",
        ffn_norm="post_attention_layernorm",
        attention="self_attn",
        moe__router__gate="mlp.gate",
        feed_forward="mlp",
        moe="mlp",
        w1="gate_proj",
        w2="down_proj",
        w3="up_proj",
    ),
]
_EXPERTS = [_experts("w1", "gate_proj"), _experts("w2", "down_proj"), _experts("w3", "up_proj")]
_ROUTING_BIAS = r"moe\.expert_bias(?:_E)?$"
_PLAIN = Rewrites([*_EXPERTS, Rewrite(_ROUTING_BIAS, [])], _RENAMES)
_INTERLEAVED = Rewrites([Rewrite(r"(\.w[qk]\.weight)$", ["\\1"], [["rotary"]])], _RENAMES)
_LATENT = Rewrites(
    [*_EXPERTS, Rewrite(_ROUTING_BIAS, ["mlp.gate.e_score_correction_bias"])],
    [
        *_RENAMES,
        *_renames(
            wq_a="q_a_proj",
            wq_b="q_b_proj",
            q_norm="q_a_layernorm",
            wkv_a="kv_a_proj_with_mqa",
            wkv_b="kv_b_proj",
            kv_norm="kv_a_layernorm",
        ),
    ],
)
BY_CLASSES = {"Llama": _INTERLEAVED, "Qwen3": _PLAIN, "Qwen3Moe": _PLAIN, "DeepseekV3": _LATENT}
CONFIG = {"rope_interleave": True}
"""What a config must not contradict, since the rows are written as they are."""
