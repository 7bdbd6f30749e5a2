"""Z.ai's GLM."""

from unshard.arch import GateUp, Naming, Norm, Part
from unshard.arch.families.blocks import MLP_TYPES_FROM_RUN
from unshard.arch.families.deepseek import BY_TYPE, DEEPSEEK_V3, DEEPSEEK_V32, indexer
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SIGMOID_MOE
from unshard.arch.families.towers import IN_MODEL, MROPE, multimodal, towers_at

_AFTER = {"self_attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"}

GLM4 = LLAMA.derive(
    "glm4",
    classes="Glm4",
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
    layer=(
        GateUp(megatron="mlp.linear_fc1", gate="mlp.gate_up_proj", up="mlp.gate_up_proj"),
        *(Norm(megatron=f"{module}.{norm}", hf=norm) for module, norm in _AFTER.items()),
    ),
    producers=("swift",),
    namings=(
        Naming(
            producers=("slime", "mbridge", "megatron-lm", "bridge"),
            renames={f"{module}.{norm}": norm for module, norm in _AFTER.items()},
        ),
    ),
    from_run={"attention_bias": "add_qkv_bias", "partial_rotary_factor": "rotary_percent"},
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
    values={"dense": BY_TYPE},
    from_run={"mlp_layer_types": MLP_TYPES_FROM_RUN},
)

_INDEXES = (
    "indexer_types[layer] != 'shared' if indexer_types else index_topk_pattern[layer] != 'S' "
    "if index_topk_pattern else max(layer - index_skip_topk_offset + 1, 0) % index_topk_freq == 0"
)
# GLM-5, whose layers may reuse an earlier one's choice of positions.
GLM_MOE_DSA = DEEPSEEK_V32.derive(
    "glm_moe_dsa",
    classes="GlmMoeDsa",
    defaults=_LATENT
    | {
        "q_lora_rank": 2048,
        "index_n_heads": 32,
        "indexer_types": None,
        "index_topk_pattern": None,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    },
    values={"indexes": f"layer >= num_hidden_layers or ({_INDEXES})"},
    layer=indexer("indexes"),
    expects={"dsa_indexer_rope_interleaved": True},
    from_run={
        "index_topk_freq": "dsa_indexer_topk_freq",
        "index_skip_topk_offset": "dsa_indexer_skip_topk_offset",
    },
)

TOWER = Part(
    name="vision tower",
    megatron="visual",
    hf="model.visual",
    depth={"blocks": "vision_config.depth or 24"},
)
GLM4V_MOE = multimodal(
    "glm4v_moe",
    "Glm4vMoe",
    GLM4_MOE.derive("glm4v_moe_text", defaults={"attention_bias": True}, expects=MROPE),
    moved=IN_MODEL,
    parts=(TOWER,),
    namings=towers_at(TOWER, mbridge="vision_model", swift="visual.visual"),
)

FAMILIES = GLM4, GLM4_MOE, GLM4_MOE_LITE, GLM_MOE_DSA, GLM4V_MOE
