"""MiniMax's models, which have Mixtral's names and a sigmoid router."""

from unshard.arch import Naming, Part, Spec, Stack
from unshard.arch.families.blocks import all_head_norms, gated_mlp, layer_is, replicated
from unshard.arch.families.mistral import MIXTRAL
from unshard.arch.families.moe import (
    BIASED_MOE,
    fp32_router,
    numbered_experts,
    router_bias,
    shared_expert,
)
from unshard.arch.families.towers import language_model, module, multimodal

# MiniMax-M2 has norms over all of Q and all of K.
MINIMAX_M2 = MIXTRAL.derive(
    "minimax_m2",
    classes="MiniMaxM2",
    without=("sliding_window", "moe_router_pre_softmax"),
    defaults={
        "head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
        "rotary_dim": None,
    },
    values={
        "window": "None",
        "by_share": "int(head_dim * (partial_rotary_factor or 0))",
        "rotary_dim": "by_share or rotary_dim or head_dim",
        "rotary_share": "rotary_dim / head_dim",
    },
    layer=(*all_head_norms(), router_bias("block_sparse_moe.e_score_correction_bias")),
    namings=(
        Naming(
            producers=("swift", "slime"), renames={"q_layernorm": "q_norm", "k_layernorm": "k_norm"}
        ),
    ),
    # Producers add the Q and K norms themselves, so `qk_layernorm` may be on or off.
    expects={"moe_router_score_function": "'sigmoid'", "qk_layernorm": "run"},
    from_run={
        "partial_rotary_factor": "rotary_percent",
        "rotary_dim": "int(kv_channels * rotary_percent)",
        # Inference servers read these fields, though transformers does not.
        "scoring_func": "'sigmoid'",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "'per_layer'",
    },
)

_M3_TEXT = BIASED_MOE.derive(
    "minimax_m3_vl_text",
    without=("mlp.router", "hidden_act"),
    defaults={
        **dict.fromkeys(("mlp_layer_types", "moe_layer_freq", "partial_rotary_factor")),
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rotary_dim": 64,
        "rope_theta": 5e6,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "dense_intermediate_size": 12288,
        "shared_intermediate_size": 3072,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "use_gemma_norm": True,
    },
    values={
        "dense": layer_is(
            "dense", "moe_layer_freq and not moe_layer_freq[layer]", "mlp_layer_types"
        ),
        "qk_norm": True,
        "rotary_dim": "int(head_dim * (partial_rotary_factor or 0)) or rotary_dim",
        "rotary_share": "rotary_dim / head_dim",
    },
    zero_centered=True,
    layer=(
        *gated_mlp("mlp", "mlp", "dense_intermediate_size", when="dense"),
        fp32_router("block_sparse_moe.gate"),
        router_bias("block_sparse_moe.e_score_correction_bias"),
        numbered_experts("block_sparse_moe.experts", "intermediate_size"),
        *shared_expert("block_sparse_moe.shared_experts", "shared_intermediate_size"),
    ),
    stacked=False,
    expects={
        "activation": "'quick_gelu'",
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": "swiglu_limit",
    },
    from_run={
        "dense_intermediate_size": "ffn_hidden_size",
        "intermediate_size": "moe_ffn_hidden_size",
    },
    needs={
        "swiglu_alpha == 1.702": "Megatron's quick GELU has that constant",
        "use_gemma_norm": "transformers always adds one to the scales of this model's norms",
        "partial_rotary_factor or rotary_dim == head_dim": (
            "Bridge rotates `rotary_dim` channels, but transformers reads only the factor"
        ),
    },
)
_INDEXER_SHAPES = {
    "q_proj": ("index_n_heads * index_head_dim", "hidden_size"),
    "k_proj": ("index_head_dim", "hidden_size"),
    "q_norm": ("index_head_dim",),
    "k_norm": ("index_head_dim",),
}
# Bridge keeps the indexers of the sparse layers beside its language model.
_INDEXERS = Spec(
    name="minimax_m3_indexers",
    classes="",
    defaults={
        **dict.fromkeys(("layer_types", "sparse_attention_config")),
        "index_n_heads": 4,
        "index_head_dim": 128,
    },
    values={
        "index_n_heads": "sparse_attention_config.sparse_num_index_heads or index_n_heads",
        "index_head_dim": "sparse_attention_config.sparse_index_dim or index_head_dim",
        "by_list": "sparse_attention_config.sparse_attention_freq[layer]",
        "indexes": "layer_types[layer] != 'full_attention' if layer_types else by_list",
    },
    model=(
        Stack(
            megatron="lightning_indexers",
            hf="language_model.model.layers",
            count="num_hidden_layers",
            stacked=False,
            rules=tuple(
                replicated(
                    f"{name}.weight", *shape, hf=f"self_attn.index_{name}.weight", when="indexes"
                )
                for name, shape in _INDEXER_SHAPES.items()
            ),
        ),
    ),
)
MINIMAX_M3 = multimodal(
    "minimax_m3_vl",
    "MiniMaxM3Sparse",
    language_model(_M3_TEXT, hf="language_model"),
    Part(name="indexers", spec=_INDEXERS, config="text_config"),
    Part(
        name="vision tower",
        megatron="vision_tower",
        hf="vision_tower",
        depth={"layers": "vision_config.num_hidden_layers or 32"},
        keep_dtype=("patch_embedding.weight",),
    ),
    module("projector", "multi_modal_projector"),
    module("patch merger", "patch_merge_mlp"),
)

FAMILIES = MINIMAX_M2, MINIMAX_M3
