"""The tiny HF models, and how a peer is to build each."""

from collections.abc import Callable
from typing import NamedTuple

from recording import own_code
from recording.models import saved

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_HEAD = {"head_dim": 4}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
_SOFTMAX = TEXT | _HEAD | _ROUTED | {"num_experts": 4, "norm_topk_prob": True}
_GROUPS = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
_SIGMOID = TEXT | _ROUTED | _GROUPS | {"n_routed_experts": 4, "n_shared_experts": 1}
_LATENT = _SIGMOID | {
    "num_key_value_heads": 4,
    "q_lora_rank": 10,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 2,
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_MTP = {"num_nextn_predict_layers": 1}
_DELTA_NET = TEXT | {
    "head_dim": 8,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
}
_QWEN_VIT = {
    "depth": 2,
    "hidden_size": 4,
    "intermediate_size": 6,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 16,
}
_VIT = {
    "num_hidden_layers": 2,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_attention_heads": 2,
    "patch_size": 2,
    "image_size": 8,
}
_AUDIO = {
    "num_mel_bins": 4,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 6,
    "d_model": 4,
    "max_source_positions": 6,
}


def _mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def _multimodal(model_type, text, vision=None, **fields):
    vision = {"vision_config": vision} if vision else {}
    return saved(model_type, {"text_config": text, **vision, **fields})


def _omni(model_type, text, vision, audio):
    thinker = {
        "text_config": text | _mrope(1, 1, 0),
        "vision_config": _QWEN_VIT | vision,
        "audio_config": _AUDIO | {"output_dim": 16} | audio,
    }
    return saved(model_type, {"thinker_config": thinker, "enable_audio_output": False})


_GEMMA = TEXT | _HEAD | _WINDOW | {"global_head_dim": 8, "tie_word_embeddings": True}
_K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA_VIT = _VIT | _HEAD | {"num_key_value_heads": 2, "position_embedding_size": 4}
_GEMMA_AUDIO = {
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [4, 2],
    "output_proj_dims": 6,
}
_GEMMA_FIELDS = {
    "global_head_dim": 8,
    "head_dim": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 2,
    "allow_global_per_layer_attribute_access": True,
}


def _gemma4(vocab, **text):
    sizes = {"vocab_size": vocab, "vocab_size_per_layer_input": vocab}
    dense = _GEMMA | sizes | {"hidden_size_per_layer_input": 2, "use_double_wide_mlp": True}
    return _multimodal("gemma4", dense | text, _GEMMA_VIT, audio_config=_GEMMA_AUDIO)


_GEMMA4_MOE = _multimodal(
    "gemma4",
    _GEMMA
    | _K_IS_V
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 6},
    _GEMMA_VIT,
)
_GEMMA4_UNIFIED = _multimodal(
    "gemma4_unified",
    _GEMMA | _K_IS_V,
    {"patch_size": 2, "pooling_kernel_size": 1, "mm_posemb_size": 4}
    | {"mm_embed_dim": 8, "output_proj_dims": 8},
    audio_config={"audio_embed_dim": 6},
)
_LLAMA4 = _multimodal(
    "llama4",
    TEXT
    | _HEAD
    | {"num_hidden_layers": 4, "intermediate_size": 6, "intermediate_size_mlp": 12}
    | {"num_local_experts": 2, "interleave_moe_layer_step": 2},
    _VIT | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 6),
)
_QWEN2_5_OMNI = _omni("qwen2_5_omni", TEXT, {"fullatt_block_indexes": [1]}, {})
_QWEN3_OMNI = _omni(
    "qwen3_omni_moe",
    _SOFTMAX,
    {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
    {"downsample_hidden_size": 2},
)
_INDEXER = {"index_head_dim": 8, "index_n_heads": 2, "indexer_rope_interleave": True}
_MIMO = TEXT | _WINDOW | _ROUTED | _MTP | {"head_dim": 6, "v_head_dim": 4, "n_routed_experts": 4}
_MAMBA = {name: value for name, value in TEXT.items() if name != "num_hidden_layers"} | {
    "layers_block_type": ["mamba", "attention", "mlp"],
    "head_dim": 4,
    "mamba_num_heads": 4,
    "mamba_head_dim": 4,
    "ssm_state_size": 2,
    "n_groups": 2,
}
_MAMBA_MOE = (
    _MAMBA
    | _ROUTED
    | {
        "layers_block_type": ["mamba", "attention", "moe"],
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 10,
    }
)


_DENSE_BEAM = (TEXT | _HEAD | _WINDOW) | {
    "mlp_layer_types": ["dense", "dense"],
    "rope_parameters": {
        "sliding_attention": None,
        "full_attention": {"rope_type": "default", "rope_theta": 5e4},
    },
}


class Case(NamedTuple):
    model: Callable
    """Gives its config and its tensors' shapes, as the Hub has them."""
    layout: dict = {"tp": 2}  # noqa: RUF012
    settings: dict = {}  # noqa: RUF012
    old_fields: dict = {}  # noqa: RUF012
    """What the peer reads from a config, and transformers no longer has there."""


def _without_head(model):
    def headless():
        config, shapes = model()
        return config, {name: shape for name, shape in shapes.items() if name != "lm_head.weight"}

    return headless


def _sparse(model, old_fields=(), **settings):
    settings = {"sequence_parallel": True, "moe_token_dispatcher_type": "alltoall"} | settings
    return Case(model, {"tp": 2, "ep": 2}, settings, dict(old_fields))


CASES = {
    "bailing-mtp-bridge": _sparse(own_code.bailing(_SIGMOID | _HEAD | _MTP)),
    "beamdense-bridge": Case(saved("beam", _DENSE_BEAM)),
    "deepseekmoe-swift": _sparse(own_code.deepseek_moe(_SIGMOID | _HEAD)),
    "exaone45-bridge": Case(
        _multimodal(
            "exaone4_5",
            TEXT | _WINDOW | _MTP | {"model_type": "exaone4"},
            _QWEN_VIT | {"hidden_size": 8, "num_heads": 4, "num_key_value_heads": 2},
        )
    ),
    "exaonemoe-mtp-bridge": _sparse(saved("exaone_moe", _SOFTMAX | _GROUPS | _WINDOW | _MTP)),
    "gemma4-bridge": Case(_gemma4(128), {"tp": 1}, old_fields=_GEMMA_FIELDS),
    "gemma4-swift": Case(
        _gemma4(
            40, num_hidden_layers=4, num_kv_shared_layers=2, layer_types=_WINDOW["layer_types"] * 2
        ),
        old_fields=_GEMMA_FIELDS,
    ),
    "gemma4moe-bridge": _sparse(_GEMMA4_MOE, _GEMMA_FIELDS),
    "gemma4moe-swift": _sparse(_GEMMA4_MOE, _GEMMA_FIELDS),
    "gemma4unified-swift": Case(
        _GEMMA4_UNIFIED,
        old_fields=_GEMMA_FIELDS | {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
    ),
    "glm4v-swift": Case(
        _multimodal(
            "glm4v",
            TEXT | _mrope(1, 0, 0, partial_rotary_factor=0.5) | {"attention_bias": True},
            _QWEN_VIT | {"image_size": 4},
        ),
        {"pp": 2},
    ),
    "glm5-mtp-bridge": _sparse(saved("glm_moe_dsa", _LATENT | _INDEXER | _MTP), mtp_num_layers=1),
    "hyv3-mtp-bridge": _sparse(saved("hy_v3", _SOFTMAX | _MTP | {"first_k_dense_replace": 1})),
    "internlm3-swift": Case(saved("internlm3", TEXT | _HEAD, "InternLM3ForCausalLM")),
    "internvl-swift": _sparse(
        _multimodal(
            "internvl", _SOFTMAX | {"model_type": "qwen3_moe"}, _VIT, tie_word_embeddings=False
        )
    ),
    "internvlchat-swift": Case(own_code.internvl(TEXT | _HEAD, _VIT)),
    "kimik25-bridge": _sparse(own_code.kimi_k25(_LATENT), trust_remote_code=True),
    "kimik25-swift": _sparse(own_code.kimi_k25(_LATENT)),
    "kimivl-swift": _sparse(own_code.kimi_vl(_LATENT)),
    "llama4-swift": _sparse(_LLAMA4),
    "llamanemotron-bridge": Case(own_code.llama_nemotron(TEXT)),
    "mimov2flash-mtp-bridge": _sparse(
        saved("mimo_v2_flash", _MIMO | {"mlp_layer_types": ["dense", "sparse"]} | own_code.MIMO),
        {"sliding_window_size": 5, "rope_theta": 5e6, "partial_rotary_factor": 0.334},
    ),
    "mimov2-mtp-swift": _sparse(
        own_code.mimo_v2(_MIMO | {"mlp_layer_types": ["dense", "sparse"]} | own_code.MIMO),
        mtp_num_layers=1,
    ),
    "nemotronvl-bridge": Case(
        own_code.nemotron(_MAMBA, "NemotronH_Nano_VL_V2", "NemotronH_Nano_VL_V2", 16, video=False),
        settings={
            "mamba_num_heads": 4,
            "mamba_head_dim": 4,
            "mamba_state_dim": 2,
            "mamba_num_groups": 2,
            "kv_channels": 4,
        },
        old_fields={"hybrid_override_pattern": "M*-"},
    ),
    "nemotronomni-bridge": _sparse(
        own_code.nemotron(_MAMBA_MOE, *["NemotronH_Nano_Omni_Reasoning_V3"] * 2)
    ),
    "nemotronsuperomni-mtp-bridge": _sparse(
        own_code.nemotron(_MAMBA_MOE | _MTP, *["NemotronH_Super_Omni_Reasoning_V3"] * 2)
    ),
    "nemotronhomni-mtp-bridge": _sparse(
        own_code.nemotron(
            _MAMBA_MOE | _MTP,
            "nemotron_h_omni",
            "NemotronH_Omni_Reasoning_V3",
            video_temporal_patch_size=2,
        )
    ),
    "qwen3embedding-swift": Case(
        _without_head(saved("qwen3", TEXT | _HEAD, "Qwen3Model")),
        settings={"task_type": "embedding"},
    ),
    "qwen3asr-bridge": Case(own_code.qwen3_asr(TEXT | _HEAD)),
    "qwen3asr-swift": Case(own_code.qwen3_asr(TEXT | _HEAD)),
    "minicpmv46-swift": Case(
        _multimodal(
            "minicpmv4_6",
            _DELTA_NET | {"model_type": "qwen3_5_text"},
            _VIT | {"hidden_size": 4, "insert_layer_id": 0},
            insert_layer_id=0,
        )
    ),
    "museglimmer-swift": Case(
        _multimodal(
            "muse_glimmer",
            TEXT | _HEAD | _WINDOW,
            _VIT | {"pos_emb_height": 2, "pos_emb_width": 2},
            out_hidden_size=8,
            projector_hidden_size=6,
        )
    ),
    "olmoe-swift": _sparse(saved("olmoe", TEXT | {"num_experts": 4, "num_experts_per_tok": 2})),
    "qwen25omni-bridge": Case(_QWEN2_5_OMNI),
    "qwen25omni-swift": Case(_QWEN2_5_OMNI),
    "qwen2audio-bridge": Case(_multimodal("qwen2_audio", TEXT, audio_config=_AUDIO)),
    "qwen2vl-swift": Case(
        _multimodal(
            "qwen2_vl",
            TEXT | _mrope(1, 1, 0),
            {"depth": 2, "embed_dim": 4, "hidden_size": 16, "mlp_ratio": 3}
            | {"num_heads": 1, "patch_size": 2},
        )
    ),
    "qwen35moe-hfnet-swift": _sparse(
        saved(
            "qwen3_5_moe",
            {
                "text_config": _DELTA_NET
                | _ROUTED
                | {"num_experts": 2, "shared_expert_intermediate_size": 4},
                "vision_config": _QWEN_VIT | {"num_position_embeddings": 4},
            },
            as_in_memory=True,
        )
    ),
    "qwen3omni-bridge": _sparse(_QWEN3_OMNI),
    "qwen3omni-swift": _sparse(_QWEN3_OMNI),
    "sarvammoe-bridge": _sparse(
        saved("sarvam_moe", _SIGMOID | _HEAD, "SarvamMoEForCausalLM"), {"rope_theta": 8e6}
    ),
}
"""A name ends in the peer. `hfnet` is ms-swift with USE_MCORE_GDN=0."""
