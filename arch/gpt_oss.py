"""GPT-OSS: biases everywhere, attention sinks, and stacked, interleaved experts."""

from unshard.arch.language.experts import InterleavedExperts
from unshard.arch.language.rules import Direct
from unshard.arch.moe import SOFTMAX_MOE, router

GPT_OSS = SOFTMAX_MOE.derive(
    "gpt_oss",
    classes="GptOss",
    # Its activation is fixed, and its window and YaRN settings are not in a run's arguments.
    without=("hidden_act", "rope_scaling", "position_embedding_type"),
    derivable=False,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    },
    values={"norm_topk_prob": True, "window": "sliding_window"},
    layer=(
        Direct(
            megatron="self_attention.core_attention.softmax_offset",
            hf="self_attn.sinks",
            shape=("num_attention_heads",),
        ),
        router("mlp.router", bias=True),
        InterleavedExperts(
            megatron="mlp.experts",
            gate_up="mlp.experts.gate_up_proj",
            down="mlp.experts.down_proj",
            width="intermediate_size",
            bias=True,
        ),
    ),
    expects={
        "softmax_type": "'learnable'",
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": "swiglu_limit",
    },
)
