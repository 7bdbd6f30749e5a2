"""GPT-OSS: biases everywhere, attention sinks, and stacked, interleaved experts."""

from unshard.arch import Direct, InterleavedExperts
from unshard.arch.families.blocks import FULL_LAYERS, TYPES_FROM_RUN, layer_is
from unshard.arch.families.moe import SOFTMAX_MOE, router

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

GPT_OSS = SOFTMAX_MOE.derive(
    "gpt_oss",
    classes="GptOss",
    # The activation is fixed, whatever the config says.
    without=("hidden_act", "rope_scaling", "position_embedding_type"),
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
        "layer_types": None,
        "rope_scaling": _YARN,
    },
    values={
        "norm_topk_prob": True,
        "window": "sliding_window",
        "sliding": layer_is("sliding_attention", "layer % 2 == 0"),
    },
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
        "activation": "'quick_gelu'",
        "full_attention_layers": FULL_LAYERS,
    },
    settings={"rope_scaling": "rope_scaling"},
    from_run={
        "intermediate_size": "moe_ffn_hidden_size",
        "sliding_window": "window_size",
        "layer_types": TYPES_FROM_RUN,
        "swiglu_limit": "activation_func_clamp_value",
    },
)

FAMILIES = (GPT_OSS,)
