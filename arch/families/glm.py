"""Z.ai's GLM."""

from unshard.arch import Naming, Norm, Spec
from unshard.arch.families.blocks import DENSE_BY_TYPE, JOINED_GATE_UP, MLP_TYPES_FROM_RUN
from unshard.arch.families.deepseek import DEEPSEEK_V3, DEEPSEEK_V32, indexer, slime_indexer
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SIGMOID_MOE
from unshard.arch.families.towers import (
    IN_MODEL,
    IN_SWIFT,
    MROPE,
    language_model,
    module,
    multimodal,
    towers_at,
)
from unshard.arch.names.megatron import hybrid_naming

_AFTER = {"self_attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"}

# GLM-4-9B, in the repositories whose names end in `-hf`.
GLM = LLAMA.derive(
    "glm",
    classes="Glm",
    without=("mlp_bias",),
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
    values={"o_bias": False, "mlp_bias": False, "rotary_share": "partial_rotary_factor"},
    rotary_interleaved=True,
    layer=(JOINED_GATE_UP,),
    from_run={
        "attention_bias": "add_qkv_bias",
        "partial_rotary_factor": "rotary_percent",
        # The HF class defaults to padding token 151329, which may lie beyond the vocabulary.
        "pad_token_id": "None",
    },
)

# GLM-4-0414 and GLM-Z1, with norms after attention and MLP too.
GLM4 = GLM.derive(
    "glm4",
    classes="Glm4",
    layer=tuple(Norm(megatron=f"{at}.{norm}", hf=norm) for at, norm in _AFTER.items()),
    producers=("swift",),
    namings=(
        Naming(
            producers=("slime", "mbridge"),
            renames={f"{at}.{norm}": norm for at, norm in _AFTER.items()},
        ),
    ),
)

# GLM-4.5 and GLM-4.6: grouped-query attention with partial rotary, and sigmoid-routed experts.
GLM4_MOE = SIGMOID_MOE.derive(
    "glm4_moe",
    classes="Glm4Moe",
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    values={"o_bias": False, "qk_norm": "use_qk_norm", "rotary_share": "partial_rotary_factor"},
    from_run={
        "attention_bias": "add_qkv_bias",
        "use_qk_norm": "qk_layernorm",
        "partial_rotary_factor": "rotary_percent",
    },
)

_LATENT = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "mlp_layer_types": None}

# GLM-4.7-Flash
GLM4_MOE_LITE = DEEPSEEK_V3.derive(
    "glm4_moe_lite",
    classes="Glm4MoeLite",
    defaults=_LATENT
    | {
        "q_lora_rank": 768,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.8,
        "num_experts_per_tok": 4,
    },
    values={"dense": DENSE_BY_TYPE},
    from_run={"mlp_layer_types": MLP_TYPES_FROM_RUN},
)

# GLM-5, whose layers may reuse an earlier one's choice of positions.
GLM_MOE_DSA = DEEPSEEK_V32.derive(
    "glm_moe_dsa",
    classes="GlmMoeDsa",
    hf_forms=dict.fromkeys(DEEPSEEK_V32.mtp_copies, False),
    defaults=_LATENT
    | {
        "q_lora_rank": 2048,
        "index_n_heads": 32,
        "indexer_types": None,
        "index_topk_pattern": None,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    },
    values={
        "by_frequency": "max(layer - index_skip_topk_offset + 1, 0) % index_topk_freq == 0",
        "by_pattern": "index_topk_pattern[layer] != 'S' if index_topk_pattern else by_frequency",
        "by_type": "indexer_types[layer] != 'shared' if indexer_types else by_pattern",
        "indexes": "layer >= num_hidden_layers or by_type",
    },
    layer=indexer("indexes"),
    producers=("bridge-0.6", "megatron-lm", "mbridge", "swift"),
    namings=(hybrid_naming("bridge"), slime_indexer("indexes")),
    expects={"dsa_indexer_rope_interleaved": True},
    from_run={
        "index_topk_freq": "dsa_indexer_topk_freq",
        "index_skip_topk_offset": "dsa_indexer_skip_topk_offset",
    },
)


def _with_vision(name: str, classes: str, text: Spec) -> Spec:
    tower = module("vision tower", "model.visual", blocks="vision_config.depth or 24")
    namings = towers_at(tower, mbridge="vision_model", swift=IN_SWIFT)
    return multimodal(name, classes, language_model(text, moved=IN_MODEL), tower, namings=namings)


_GLM4V_TEXT = GLM4.derive(
    "glm4v_text",
    defaults={"head_dim": None, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    values={"attention_bias": True},
    expects=MROPE,
)
_GLM4V_MOE_TEXT = GLM4_MOE.derive(
    "glm4v_moe_text", defaults={"attention_bias": True}, expects=MROPE
)
GLM4V = _with_vision("glm4v", "Glm4v", _GLM4V_TEXT)
GLM4V_MOE = _with_vision("glm4v_moe", "Glm4vMoe", _GLM4V_MOE_TEXT)

FAMILIES = GLM, GLM4, GLM4_MOE, GLM4_MOE_LITE, GLM_MOE_DSA, GLM4V, GLM4V_MOE
