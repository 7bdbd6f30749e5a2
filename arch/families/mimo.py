"""Xiaomi's MiMo."""

from unshard.arch import Direct, Fused, Module, Norm
from unshard.arch.families.blocks import FULL_LAYERS, attention, layer_is, prediction
from unshard.arch.families.moe import SIGMOID_MOE, fp32_router
from unshard.arch.families.qwen import QWEN2
from unshard.arch.families.towers import IN_SWIFT, language_model, module, multimodal, placed

MIMO = QWEN2.derive(
    "mimo",
    classes="MiMo",
    derivable=False,
    mtp=prediction(
        "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm", swapped=True
    ),
    mtp_prefix="model.mtp_layers.{depth}",
)

_MORE_HEADS = "swa_num_key_value_heads or 2 * num_key_value_heads"

# Values are narrower than keys, and sliding layers have sinks and more KV heads.
MIMO_V2_FLASH = SIGMOID_MOE.derive(
    "mimo_v2_flash",
    classes="MiMoV2Flash",
    without=(
        "num_key_value_heads",
        "rope_theta",
        "rope_scaling",
        "rms_norm_eps",
        *SIGMOID_MOE.mtp_copies,
    ),
    derivable=False,
    defaults={
        **dict.fromkeys(("layer_types", "mlp_layer_types", "rope_parameters")),
        **dict.fromkeys(("swa_num_key_value_heads", "routed_scaling_factor")),
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "partial_rotary_factor": 0.334,
        "sliding_window": 128,
        "attention_value_scale": 0.707,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "n_group": 1,
        "topk_group": 1,
    },
    synonyms={"rms_norm_eps": "layernorm_epsilon"},
    values={
        "predicts": "layer >= num_hidden_layers",
        "listed_sliding": layer_is("sliding_attention", "hybrid_layer_pattern[layer]"),
        "listed_dense": layer_is("dense", "not moe_layer_freq[layer]", "mlp_layer_types"),
        "sliding": "predicts or listed_sliding",
        "dense": "predicts or listed_dense",
        "num_key_value_heads": f"({_MORE_HEADS}) if sliding else num_key_value_heads",
        "local_base": "rope_parameters.sliding_attention.rope_theta or swa_rope_theta",
        "global_base": "rope_parameters.full_attention.rope_theta or rope_theta",
        "n_shared_experts": 0,
        "o_bias": False,
        "routed_scaling_factor": "routed_scaling_factor or 1.0",
        "rotary_share": (
            "rope_parameters.full_attention.partial_rotary_factor or partial_rotary_factor"
        ),
        "window": "sliding_window",
    },
    layer=(
        *attention("self_attn", value_dim="v_head_dim"),
        Norm(megatron="pre_mlp_layernorm", hf="post_attention_layernorm", when="not predicts"),
        Norm(megatron="pre_mlp_layernorm", hf="pre_mlp_layernorm", when="predicts"),
        Direct(
            megatron="self_attention.core_attention.softmax_offset",
            hf="self_attn.attention_sink_bias",
            shape=("num_attention_heads",),
            when="add_swa_attention_sink_bias if sliding else add_full_attention_sink_bias",
        ),
    ),
    stacked=False,
    mtp=prediction("enorm", "hnorm", "eh_proj", "final_layernorm"),
    mtp_prefix="model.mtp.layers.{depth}",
    settings={
        "rms_norm_eps": "layernorm_epsilon",
        "attention_value_scale": "attention_value_scale",
        "v_head_dim": "v_head_dim",
    },
    expects={
        "rotary_base": "[local_base, global_base]",
        "hybrid_attention_pattern": "[int(sliding) for layer in range(num_hidden_layers)]",
        "softmax_type": "run",
    },
)

_FUSED = "attention_projection_layout == 'fused_qkv'"
_V2_TEXT = MIMO_V2_FLASH.derive(
    "mimo_v2_text",
    without=("num_key_value_heads", "mlp.router"),
    defaults={"num_key_value_heads": 4, "attention_projection_layout": None},
    values={"kv_heads": f"({_MORE_HEADS}) if sliding else num_key_value_heads"},
    layer=(
        # The published matrix has a group for each KV head of a global layer, in every layer.
        Fused(
            megatron="self_attention.linear_qkv",
            sections={
                "q": "num_attention_heads * head_dim",
                "k": "kv_heads * head_dim",
                "v": "kv_heads * v_head_dim",
            },
            groups="kv_heads",
            modules=(
                Module(
                    hf="self_attn.qkv_proj",
                    sections=("q", "k", "v"),
                    groups="num_key_value_heads",
                    when=_FUSED,
                ),
                *(
                    Module(hf=f"self_attn.{s}_proj", sections=(s,), when=f"not {_FUSED}")
                    for s in "qkv"
                ),
            ),
            bias="qkv_bias",
        ),
        Direct(
            megatron="self_attention.core_attention.softmax_offset",
            hf="self_attn.attention_sink_bias",
            shape=("num_attention_heads",),
            model_dtype=True,
            when="sliding and add_swa_attention_sink_bias",
        ),
        fp32_router("mlp.gate"),
    ),
    expects={
        "rotary_base": "global_base",
        "swa_rope_theta": "local_base",
        "num_query_groups": "num_key_value_heads",
        "full_attention_layers": FULL_LAYERS,
    },
)
# MiMo-V2.5 and later. ms-swift builds the vision tower, but not the audio modules.
MIMO_V2 = multimodal(
    "mimo_v2",
    "MiMoV2",
    language_model(_V2_TEXT),
    *placed((module("vision tower", "visual", when="vision_config"),), IN_SWIFT),
    class_names={},
    defaults={"vision_config": None},
    hf_only=("audio_encoder.*", "speech_embeddings.*"),
    producers=("swift",),
)

FAMILIES = MIMO, MIMO_V2_FLASH, MIMO_V2
