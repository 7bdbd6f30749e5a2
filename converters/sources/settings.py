"""A run's settings, from wherever it recorded them, under megatron-core's names."""

from collections.abc import Mapping
from typing import Any

from unshard.arch.rope import by_wavelength
from unshard.converters.files.pickles import Record

Settings = dict[str, Any]

TIED = "share_embeddings_and_output_weights"
SWITCHES_OFF: Settings = {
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
}
"""Optional features, as they are in a run that leaves them unset or predates them."""

_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "num_experts": "num_moe_experts",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
}
_YARN = "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"


def from_args(args: Any) -> Settings:
    """From Megatron-LM's pickled `args`."""
    fields = args.fields if type(args) is Record else args if type(args) is dict else {}
    if not (raw := plain(fields)):
        return {}
    for old, new in _RENAMED.items():
        if raw.get(old) is not None or (old in raw and new not in raw):
            raw[new] = raw[old]
    if "swiglu" in raw:
        gated = "silu" if raw["swiglu"] else "quick_gelu" if raw.get("quick_geglu") else None
        raw["gated_linear_unit"] = gated is not None or bool(raw.get("gated_linear_unit"))
        raw["activation"] = gated or ("squared_relu" if raw.get("squared_relu") else "gelu")
    if "untie_embeddings_and_output_weights" in raw:
        raw[TIED] = not raw["untie_embeddings_and_output_weights"]
    if raw.get("group_query_attention") is False:
        raw["num_query_groups"] = raw.get("num_attention_heads")
    if raw.get("use_rotary_position_embeddings"):
        raw["position_embedding_type"] = "rope"
    if raw.get("multi_latent_attention") and raw.get("rope_type") is None:
        raw["rope_type"] = "yarn"  # Latent attention's default.
    raw["rope_scaling"] = bool(raw.get("use_rope_scaling"))
    # ms-swift keeps HF's own form.
    own = plain(fields["rope_scaling"]) if type(fields.get("rope_scaling")) is dict else {}
    if kind := own.get("rope_type") or own.get("type"):
        return _settled(raw) | {"rope_scaling": own | {"rope_type": kind}}
    return _settled(raw)


def from_fields(fields: Mapping[Any, Any]) -> Settings:
    """From the fields of a `TransformerConfig` or of a Megatron-Bridge model provider."""
    raw = plain(fields)
    activation = fields.get("activation_func")
    if isinstance(activation, Mapping):
        activation = activation.get("_target_")
    elif callable(activation):
        activation = getattr(activation, "__name__", None)
    if isinstance(activation, str) and activation.replace(".", "_").isidentifier():
        raw["activation"] = activation.rpartition(".")[2]
    if raw.get("max_position_embeddings") is None and "seq_length" in raw:
        raw["max_position_embeddings"] = raw["seq_length"]
    return _settled(raw)


def plain(fields: Mapping[Any, Any]) -> Settings:
    """The scalars and flat lists. Nothing else is needed, and nothing else is safe to walk."""

    def scalar(value: Any) -> bool:
        return value is None or type(value) in (bool, int, float, str)

    def flat(value: Any) -> bool:
        return type(value) in (list, tuple) and len(value) <= 4096 and all(map(scalar, value))

    return {
        name: value if scalar(value) else list(value)
        for name, value in fields.items()
        if type(name) is str and (scalar(value) or flat(value))
    }


def _settled(raw: Settings) -> Settings:
    """Fills in what Megatron works out for itself, and gives each idea one form."""
    for name, off in {**SWITCHES_OFF, "num_moe_experts": 0}.items():
        if name in raw and raw[name] is None:
            raw[name] = off
    heads, hidden = raw.get("num_attention_heads"), raw.get("hidden_size")
    if type(heads) is int and type(hidden) is int and heads > 0:
        for name, value in ("kv_channels", hidden // heads), ("num_query_groups", heads):
            if name in raw and raw[name] is None:
                raw[name] = value
    if raw.get("moe_ffn_hidden_size") is None and "ffn_hidden_size" in raw:
        raw["moe_ffn_hidden_size"] = raw["ffn_hidden_size"]
    if raw.get("add_bias_linear"):
        raw["add_qkv_bias"] = True
    if isinstance(window := raw.get("window_size"), list):
        # Megatron counts the tokens before the current one; HF counts that one too.
        left = window[0] if window else None
        raw["window_size"] = left + 1 if type(left) is int and left >= 0 else None
    every, layers = raw.get("moe_layer_freq", 1), raw.get("num_layers")
    if isinstance(every, list):
        raw["dense_layers"] = [layer for layer, sparse in enumerate(every) if not sparse]
    elif type(every) is int and type(layers) is int and every > 0:
        raw["dense_layers"] = [layer for layer in range(min(layers, 4096)) if layer % every]
    scaling = _rope_scaling(raw)
    raw.pop("rope_scaling", None)
    if raw.get("position_embedding_type") == "yarn":
        raw["position_embedding_type"] = "rope"
    return {**raw, "rope_scaling": scaling} if scaling else raw


def _rope_scaling(raw: Settings) -> Settings | None:
    """In HF's form; `None` if the run does not say."""
    latent = raw.get("multi_latent_attention")
    if raw.get("position_embedding_type") == "yarn" or (latent and raw.get("rope_type") == "yarn"):
        prefix = "" if latent else "yarn_"
        factor = raw.get(f"{prefix}rotary_scaling_factor")
        if factor == 1:
            return {"rope_type": "default"}
        stated = {name: raw[prefix + name] for name in _YARN if raw.get(prefix + name) is not None}
        return {"rope_type": "yarn", "factor": factor, **stated} if factor else None
    if latent:
        return {"rope_type": "default"} if raw.get("rope_type") == "rope" else None
    if raw.get("rope_scaling") or raw.get("scale_factor"):
        return by_wavelength(
            raw.get("scale_factor") or raw.get("rope_scaling_factor") or 8.0,
            raw.get("low_freq_factor", 1.0),
            raw.get("high_freq_factor", 4.0),
            raw.get("old_context_len", 8192),
        )
    if raw.get("seq_len_interpolation_factor") not in (None, 1):
        return {"rope_type": "linear", "factor": raw["seq_len_interpolation_factor"]}
    return {"rope_type": "default"} if "rope_scaling" in raw else None
