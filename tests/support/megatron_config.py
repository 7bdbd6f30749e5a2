"""Megatron's settings for a Hugging Face config dict, in version 4 or 5 form."""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig


def transformer_config(hf, dtype, **overrides):
    """The `TransformerConfig` for the current parallel state."""
    settings = _layout() | _common(hf, dtype) | FAMILIES[hf["model_type"]](hf) | overrides
    if not {"num_layers_in_first_pipeline_stage", "pipeline_model_parallel_layout"} & set(settings):
        settings = _uneven_stages(settings) | settings
    if not settings.get("num_moe_experts"):  # so that one layout serves dense models too
        settings.update(expert_model_parallel_size=1, expert_tensor_parallel_size=None)
    mla = settings.get("multi_latent_attention")
    config = (MLATransformerConfig if mla else TransformerConfig)(**settings)
    if not mla and _rope(hf)["rope_type"] == "yarn":
        # GPTModel reads these from the config, which has no such fields.
        yarn = _yarn(_rope(hf))
        yarn["correction_range_round_to_int"] = _rope(hf).get("truncate", True)
        for name, value in yarn.items():
            setattr(config, f"yarn_{name}", value)
    return config


def position_settings(hf):
    """The rotary keywords of `GPTModel`."""
    rope = _rope(hf)
    settings = {
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope["partial_rotary_factor"],
    }
    if rope["rope_type"] == "llama3":
        fixed = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        assert [rope[name] for name in fixed] == [1, 4, 8192], "GPTModel hard-codes these"
        settings.update(rope_scaling=True, rope_scaling_factor=rope["factor"])
    elif rope["rope_type"] == "yarn":
        if "kv_lora_rank" not in hf:  # latent attention keeps its own rotary module
            settings.update(position_embedding_type="yarn")
    else:
        assert rope["rope_type"] == "default", rope
    return settings


def _rope(hf):
    rope = dict(hf.get("rope_parameters") or hf.get("rope_scaling") or {})
    fraction = 0.5 if hf["model_type"] == "glm4_moe" else 1.0
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", hf.get("rope_theta", 10000.0))
    rope.setdefault("partial_rotary_factor", hf.get("partial_rotary_factor", fraction))
    return rope


def _yarn(rope):
    return {
        "rotary_scaling_factor": rope["factor"],
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "beta_fast": rope.get("beta_fast", 32.0),
        "beta_slow": rope.get("beta_slow", 1.0),
        "mscale": rope.get("mscale", 1.0),
        "mscale_all_dim": rope.get("mscale_all_dim", 0.0),
    }


def _layout():
    vpp = mpu.get_virtual_pipeline_model_parallel_world_size()
    return {
        "tensor_model_parallel_size": mpu.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": mpu.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": vpp,
        "context_parallel_size": mpu.get_context_parallel_world_size(),
        "expert_model_parallel_size": mpu.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": mpu.get_expert_tensor_parallel_world_size(),
        "batch_p2p_comm": False,  # batches swap activations and gradients at PP=2 with VPP
    }


def _uneven_stages(settings):
    """Give the first stage the layers left over, unless the caller arranged them."""
    each, extra = divmod(settings["num_layers"], settings["pipeline_model_parallel_size"])
    arranged = any(name.startswith(("num_layers_in_", "account_for_")) for name in settings)
    return {"num_layers_in_first_pipeline_stage": each + extra} if extra and not arranged else {}


def _common(hf, dtype):
    heads = hf["num_attention_heads"]
    return {
        "num_layers": hf["num_hidden_layers"],
        "hidden_size": hf["hidden_size"],
        "ffn_hidden_size": hf["intermediate_size"],
        "num_attention_heads": heads,
        "num_query_groups": hf.get("num_key_value_heads") or heads,
        "kv_channels": hf.get("head_dim") or hf["hidden_size"] // heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.get("rms_norm_eps", 1e-6),
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": hf.get("attention_bias", False),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }


def _llama(hf):
    # One switch covers the output projection and the MLP, so `attention_bias` alone gives
    # only the QKV bias, and `mlp_bias` alone cannot be built.
    assert hf.get("attention_bias") or not hf.get("mlp_bias"), "mlp_bias needs attention_bias"
    return {"add_bias_linear": hf.get("mlp_bias", False)}


def _mistral(hf):
    window = hf.get("sliding_window")
    return {"window_size": (window - 1, 0)} if window else {}


def _experts(hf, sparse=lambda layer: True):
    pattern = [int(sparse(layer)) for layer in range(hf["num_hidden_layers"])]
    count = hf.get("n_routed_experts") or hf.get("num_experts") or hf["num_local_experts"]
    return {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": hf.get("moe_intermediate_size", hf["intermediate_size"]),
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",  # the others need CUDA streams
    }


def _qwen_experts(hf):
    dense, step = hf.get("mlp_only_layers") or [], hf.get("decoder_sparse_step", 1)
    settings = _experts(hf, lambda layer: layer not in dense and (layer + 1) % step == 0)
    return settings | {"moe_router_pre_softmax": not hf.get("norm_topk_prob", False)}


def _qwen2_moe(hf):
    return _qwen_experts(hf) | {
        "add_qkv_bias": hf.get("qkv_bias", True),
        "moe_shared_expert_intermediate_size": hf["shared_expert_intermediate_size"],
        "moe_shared_expert_gate": True,
    }


def _sigmoid_experts(hf):
    assert hf.get("norm_topk_prob", True), "Megatron always normalises sigmoid scores"
    shared = hf.get("n_shared_experts", 1) * hf["moe_intermediate_size"]
    settings = _experts(hf, lambda layer: layer >= hf["first_k_dense_replace"]) | {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        "moe_router_dtype": "fp32",
        "moe_shared_expert_intermediate_size": shared or None,
    }
    if hf.get("n_group", 1) > 1:
        settings.update(moe_router_num_groups=hf["n_group"], moe_router_group_topk=hf["topk_group"])
    return settings


def _deepseek(hf):
    rope = _rope(hf)
    plain = {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    return {
        **_sigmoid_experts(hf),
        **({"rope_type": "yarn", **_yarn(rope)} if rope["rope_type"] == "yarn" else plain),
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": hf["q_lora_rank"],
        "kv_lora_rank": hf["kv_lora_rank"],
        "qk_head_dim": hf["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
        "v_head_dim": hf["v_head_dim"],
        "kv_channels": hf["v_head_dim"],
        "rotary_base": rope["rope_theta"],
    }


def _gpt_oss(hf):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu  # The oldest release lacks it.

    kinds = hf.get("layer_types")
    return _experts(hf) | {
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "activation_func": quick_gelu,
        "activation_func_clamp_value": hf.get("swiglu_limit", 7.0),
        "glu_linear_offset": 1.0,
        "window_size": (hf["sliding_window"] - 1, 0),
        "window_attn_skip_freq": [int("sliding" in kind) for kind in kinds] if kinds else 2,
    }


FAMILIES = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": lambda hf: {"add_qkv_bias": True},
    "qwen3": lambda hf: {"qk_layernorm": True},
    "mixtral": lambda hf: _mistral(hf) | _experts(hf),
    "qwen2_moe": _qwen2_moe,
    "qwen3_moe": lambda hf: _qwen_experts(hf) | {"qk_layernorm": True},
    "deepseek_v3": _deepseek,
    "kimi_k2": _deepseek,
    "glm4_moe": lambda hf: _sigmoid_experts(hf) | {"qk_layernorm": hf.get("use_qk_norm", False)},
    "gpt_oss": _gpt_oss,
}
