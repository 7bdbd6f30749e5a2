"""NVIDIA's models, whose MLPs have no gate."""

from unshard.arch import Direct, Embedding, Experts, Linear, Norm, Stack
from unshard.arch.families.blocks import (
    FINAL_LAYER_NORM,
    LAYER_NORMS,
    attention,
    mamba,
    plain_mlp,
    prediction,
)
from unshard.arch.families.llama import LLAMA
from unshard.arch.families.moe import SIGMOID_MOE, router

NEMOTRON = LLAMA.derive(
    "nemotron",
    classes="Nemotron",
    without=("rms_norm_eps",),
    defaults={"hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    values={"rotary_share": "partial_rotary_factor"},
    zero_centered=True,
    model=(FINAL_LAYER_NORM,),
    layer=(
        *LAYER_NORMS,
        *plain_mlp("mlp", "mlp.up_proj", "mlp.down_proj", "intermediate_size", "mlp_bias"),
    ),
    settings={"norm_eps": "layernorm_epsilon"},
    expects={"normalization": "'LayerNorm'", "gated_linear_unit": False},
    from_run={"partial_rotary_factor": "rotary_percent"},
)

_LATENT = "sparse and moe_latent_size"
_BLOCK = (
    Norm(megatron="norm", hf="norm", when="block == 'M'"),
    *mamba("mixer", "mixer", "block == 'M'"),
    Norm(megatron="input_layernorm", hf="norm", when="block == '*'"),
    *attention("mixer", "block == '*'"),
    Norm(megatron="pre_mlp_layernorm", hf="norm", when="block in ['-', 'E']"),
    *plain_mlp(
        "mlp", "mixer.up_proj", "mixer.down_proj", "intermediate_size", "mlp_bias", "block == '-'"
    ),
    router("mixer.gate"),
    Direct(
        megatron="mlp.router.expert_bias",
        hf="mixer.gate.e_score_correction_bias",
        shape=("num_experts",),
        keep_dtype=True,
        when="sparse",
    ),
    Experts(
        megatron="mlp.experts",
        hf="mixer.experts",
        loaded_as="mixer.experts",
        gate="",
        width="moe_intermediate_size",
        hidden="moe_latent_size or hidden_size",
        when="sparse",
    ),
    *plain_mlp(
        "mlp.shared_experts",
        "mixer.shared_experts.up_proj",
        "mixer.shared_experts.down_proj",
        "moe_shared_expert_intermediate_size",
        "mlp_bias",
        "sparse",
    ),
    Linear(
        megatron="mlp.fc1_latent_proj",
        hf="mixer.fc1_latent_proj",
        shape=("moe_latent_size", "hidden_size"),
        bias="mlp_bias",
        cut="replicated",
        when=_LATENT,
    ),
    Linear(
        megatron="mlp.fc2_latent_proj",
        hf="mixer.fc2_latent_proj",
        shape=("hidden_size", "moe_latent_size"),
        bias="mlp_bias",
        cut="replicated",
        when=_LATENT,
    ),
)
_LETTERS = (
    "{'mamba': 'M', 'linear_attention': 'M', 'attention': '*', 'full_attention': '*', 'mlp': '-', "
    "'moe': 'E'}"
)
_FIRST, _LAST = "{depth * len(mtp_blocks)}", "{(depth + 1) * len(mtp_blocks) - 1}"

# Each layer is one block: Mamba-2, attention with no rotary, an MLP, or experts.
NEMOTRON_H = SIGMOID_MOE.derive(
    "nemotron_h",
    classes="NemotronH",
    without=(
        *("hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling", "rotary_percent"),
        *("first_k_dense_replace", "n_shared_experts", "num_hidden_layers", "n_routed_experts"),
        *SIGMOID_MOE.mtp_copies,
    ),
    defaults={
        **dict.fromkeys(("layers_block_type", "layer_types", "hybrid_override_pattern")),
        **dict.fromkeys(("mtp_layers_block_type", "moe_latent_size", "depth")),
        **dict.fromkeys(("mlp_bias", "use_bias"), False),
        "mtp_hybrid_override_pattern": "*E",
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mlp_hidden_act": "relu2",
        "layer_norm_epsilon": 1e-5,
        "use_conv_bias": True,
        "conv_kernel": 4,
        "n_groups": 8,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    synonyms={
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
    },
    values={
        "blocks": "layers_block_type or layer_types or hybrid_override_pattern",
        "mtp_blocks": "mtp_layers_block_type or mtp_hybrid_override_pattern",
        "written": "(blocks if depth is None else mtp_blocks)[layer]",
        "block": f"{_LETTERS}[written] or written",
        "num_hidden_layers": "len(blocks)",
        "sparse": "block == 'E'",
        "dense": "not sparse",
        "has_experts": "'E' in blocks or 'moe' in blocks",
        "rotary_dim": 0,
        "mlp_bias": "mlp_bias",
        "ssm_heads": "mamba_num_heads",
        "ssm_width": "mamba_num_heads * mamba_head_dim",
        "ssm_state": "n_groups * ssm_state_size",
        "ssm_kernel": "conv_kernel",
        "ssm_conv_bias": "use_conv_bias",
        "ssm_in_bias": "use_bias",
        "ssm_out_bias": "use_bias",
    },
    model=(
        Embedding(megatron="embedding.word_embeddings", hf="backbone.embeddings"),
        Norm(megatron="decoder.final_layernorm", hf="backbone.norm_f"),
    ),
    renames={"decoder.final_layernorm": "decoder.final_norm"},
    layer_prefix="backbone.layers",
    layer=_BLOCK,
    stacked=False,
    mtp=(
        *prediction(
            f"{_FIRST}.enorm", f"{_FIRST}.hnorm", f"{_FIRST}.eh_proj", f"{_LAST}.final_layernorm"
        ),
        Stack(
            megatron="transformer_layer.layers",
            hf="{depth * len(mtp_blocks) + layer}",
            count="len(mtp_blocks)",
            rules=_BLOCK,
        ),
    ),
    mtp_prefix="mtp.layers",
    mtp_layer_prefix="",
    dist_keys={"transformer_layer": "mtp_model_layer"},
    settings={
        "mlp_hidden_act": "activation",
        "layer_norm_epsilon": "layernorm_epsilon",
        "mamba_head_dim": "mamba_head_dim",
        "mamba_num_heads": "mamba_num_heads",
        "ssm_state_size": "mamba_state_dim",
        "n_groups": "mamba_num_groups",
    },
    expects={
        "position_embedding_type": "'none'",
        "gated_linear_unit": False,
        "num_moe_experts": "n_routed_experts if has_experts else run",
        "moe_latent_size": "moe_latent_size",
        "moe_router_score_function": "'sigmoid' if has_experts else run",
    },
    from_run={
        "hybrid_override_pattern": "layer_pattern",
        "num_hidden_layers": "len(layer_pattern)",
        "mtp_hybrid_override_pattern": "mtp_pattern or '*E'",
        "n_routed_experts": "num_moe_experts or 8",
        "moe_latent_size": "moe_latent_size",
        "moe_shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        "norm_topk_prob": True,
    },
)

_IS_MATRIX = "block.attention.replace_with_linear or block.ffn.replace_with_linear"

# Llama-Nemotron: each layer has sizes of its own, and may lack its attention or its MLP.
NEMOTRON_NAS = LLAMA.derive(
    "nemotron_nas",
    model_type="nemotron-nas",
    classes="DeciLM",
    without=("num_key_value_heads", "intermediate_size"),
    derivable=False,
    values={
        "block": "block_configs[layer]",
        "attends": "not block.attention.no_op",
        "dense": "not block.ffn.no_op",
        "num_key_value_heads": "num_attention_heads // block.attention.n_heads_in_group",
        "unrounded": "int(2 * block.ffn.ffn_mult * hidden_size / 3)",
        "intermediate_size": "(unrounded + 255) // 256 * 256",
        "matrices": f"[layer for layer in range(num_hidden_layers) if {_IS_MATRIX}]",
    },
    layer=(
        Norm(megatron="input_layernorm", hf="input_layernorm", when="attends"),
        *attention("self_attn", "attends"),
        Norm(megatron="pre_mlp_layernorm", hf="post_attention_layernorm", when="dense"),
    ),
    stacked=False,
    expects={"heterogeneous_block_specs": True},
    needs={"not matrices": "no producer imports a block that is replaced with one matrix"},
)

FAMILIES = NEMOTRON, NEMOTRON_H, NEMOTRON_NAS
