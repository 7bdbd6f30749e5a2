"""What each of Megatron's settings means for a conversion."""

import re
from collections.abc import Mapping
from typing import Any

TIED = "share_embeddings_and_output_weights"
ZERO_CENTERED = "layernorm_zero_centered_gamma"
GLU_INTERLEAVING = "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"
UNDOES_INTERLEAVING = "mtp_ce_loss_weight"
"""An argument that came with the first Megatron-LM to save gate and up rows in the plain order."""
INTERLEAVED_IN_TRAINING = "interleaved_in_training"
"""Holds the `GLU_INTERLEAVING` settings of a run, even if its weights were saved in plain order."""
INTERLEAVES_DENSE = "USE_ACT_FUSION_FOR_DENSE"
"""With this environment variable, Megatron-Bridge interleaves dense MLPs like routed experts."""


def glu_block(name: str, run: Mapping[str, Any]) -> Any:
    """Return the size of the blocks in which the MLP tensor `name` alternates gate and up rows.

    The result is `None` if the tensor has all its gate rows and then all its up rows.
    """
    routed, shared = map(run.get, GLU_INTERLEAVING)
    if ".shared_experts." in name:
        return shared if run.get("use_grouped_gemm_for_shared_expert") else None
    if ".experts." in name:
        return routed if run.get("moe_grouped_gemm", True) else None
    return routed if run.get(INTERLEAVES_DENSE) else None


def is_cut_by_expert_rank(name: str, run: Mapping[str, Any]) -> bool:
    """Return whether the expert ranks, and not the TP ranks, share the rows of the tensor `name`.

    Megatron-Bridge can hold Qwen4's table of n-gram embeddings in this way.
    """
    return name.endswith(".ngram_embedding.weight") and run.get("ple_embedding_sharding") == "ep"


NEUTRAL: dict[str, Any] = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "attention_latent_norm_epsilon": None,
    "experimental_attention_variant": None,
    "mrope_section": None,
    "moe_latent_size": None,
    "moe_use_norm_before_up_proj": False,
    "moe_shortcut_connection": False,
    "moe_num_hash_layers": 0,
    "moe_router_force_load_balancing": False,
    "moe_router_force_biased": None,
    "enable_mhc_connections": False,
    "wide_residual": None,
    "heterogeneous_block_specs": False,
    "gdp_g_clamp_value": None,
    "dsa_fwd_use_dense_attn": False,
    "dsa_indexer_mode": "standard",
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_kpool": 1,
    "full_attention_layers": None,
    "softmax_scale_factor": 1.0,
    "further_rope_interpolation": 1.0,
}
"""Features that change the logits, each with its value in a family whose spec does not name it."""

SWITCHES_OFF: dict[str, Any] = {
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "rotary_percent": 1.0,
    "window_size": None,
    "mtp_num_layers": 0,
    "q_lora_rank": None,
    "moe_router_pre_softmax": False,
    "moe_router_topk_scaling_factor": 1.0,
    "moe_router_num_groups": 1,
    "moe_router_group_topk": 1,
    "moe_shared_expert_intermediate_size": 0,
    "moe_latent_size": None,
    "full_attention_layers": [],
}
"""Optional features, each with its value in a run that leaves it unset or is older than it."""

WORKED_OUT_FROM = {
    "full_attention_layers": "window_attn_skip_freq",
    "further_rope_interpolation": "seq_len_interpolation_factor and rope_scaling",
    "softmax_scale_factor": "rotary_scaling_factor and mscale_all_dim",
}
"""Settings that unshard works out, each with the recorded settings that messages should name."""
ROUTING = (
    *("moe_router_pre_softmax", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk"),
)
"""Trainers often set these slightly unlike the config, so the written config follows the run."""
EPSILON = "layernorm_epsilon"
CONTEXT_LENGTH = "rope_scaling", "softmax_scale_factor"
"""The settings that a run changes in order to train a model on a longer context."""

TWO_LAYER_BLOCKS = re.compile(r"([^-EM][-E])+")
"""A `hybrid_layer_pattern` in which an MLP (`-`) or experts (`E`) follow each attention layer."""
LINEAR_ATTENTION_LETTERS = "GK"
PER_LAYER_LISTS = (
    *("no_rope_freq", "window_attn_skip_freq", "linear_attention_freq", "csa_compress_ratios"),
)
"""Settings of attention that may have an entry for each of Megatron's layers."""

ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu",),
    "relu": ("relu",),
    "relu2": ("squared_relu",),
    "quick_gelu": ("quick_gelu",),
    "gelu_pytorch_tanh": ("fast_gelu", "openai_gelu", "gelu_new", "gelu_fast"),
}
"""Maps HF's name for an activation to its other names, of which the first is Megatron's."""
YARN_DEFAULTS: dict[str, Any] = {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "truncate": True,
}
"""What both Megatron and transformers use for a field that is not set."""
YARN_LENGTH = 4096
"""Megatron's `original_max_position_embeddings`, for which older releases have no argument."""
BY_WAVELENGTH = "llama3"
"""HF's name for what Megatron's `use_rope_scaling` does in any family."""


def by_wavelength(factor: float, low: float, high: float, length: int) -> dict[str, object]:
    """Return HF's `rope_scaling` for Megatron's `use_rope_scaling` with these constants."""
    return {
        "rope_type": BY_WAVELENGTH,
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


PARALLEL_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "dp": "data_parallel_size",
}
SIZES = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("num_moe_experts", "moe_router_topk", "vocab_size", "padded_vocab_size", "seq_length"),
)
"""The settings that `inspect` shows."""
ARGUMENT_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "num_moe_experts": "num_experts",
    ZERO_CENTERED: "apply_layernorm_1p",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
}
"""Settings that Megatron-LM's `args` have under another name."""
RESTORED = """
    num_layers hidden_size ffn_hidden_size seq_length num_attention_heads num_query_groups
    group_query_attention kv_channels max_position_embeddings position_embedding_type
    add_position_embedding rotary_base rotary_percent rotary_interleaved add_bias_linear
    add_qkv_bias squared_relu swiglu untie_embeddings_and_output_weights apply_layernorm_1p
    normalization mtp_num_layers num_experts moe_layer_freq moe_ffn_hidden_size moe_router_topk
    moe_router_pre_softmax moe_shared_expert_intermediate_size moe_router_score_function
    moe_router_enable_expert_bias moe_router_topk_scaling_factor mamba_state_dim mamba_head_dim
    mamba_num_groups mamba_num_heads hybrid_layer_pattern moe_latent_size ckpt_format vocab_size
    tensor_model_parallel_size pipeline_model_parallel_size
""".split()  # noqa: SIM905
"""The arguments that `--use-checkpoint-args` takes from a checkpoint, or that the job decides."""
