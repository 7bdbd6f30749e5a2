"""What Megatron works out from a run's settings, with each idea in one form."""

import re
from math import log
from typing import Any, NamedTuple

from unshard.arch.megatron.settings import SWITCHES_OFF, by_wavelength

Settings = dict[str, Any]
Real = int | float
_YARN = {
    "original_max_position_embeddings": "original_max_position_embeddings",
    "correction_range_round_to_int": "truncate",
    **{name: name for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}
UNSCALED = {"rope_type": "default"}


class Doubtful(NamedTuple):
    """A flag that may never have reached the model."""

    values: tuple[Any, ...]
    """What the model may have had, the likeliest first."""
    why: str
    or_any: bool = False


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def normalised(raw: Settings) -> Settings:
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
    if raw.get("experimental_attention_variant") == "gdn":  # Its name from megatron-core 0.21.
        raw["experimental_attention_variant"] = "gated_delta_net"
    if raw.get("add_bias_linear"):
        raw["add_qkv_bias"] = True
    if raw.get("activation") == "gelu" and raw.get("bias_activation_fusion"):
        why = (
            "The run's GELU was Megatron's fused one, which is the tanh form, so the config has "
            "that."
        )
        raw["activation"] = Doubtful(("fast_gelu", "gelu"), why)
    if "sinkhorn" in (as_list(kind := raw.get("moe_router_load_balancing_type")) or [kind]):
        raw["moe_router_pre_softmax"] = True  # It never renormalises the top k.
        if raw.get("moe_router_topk") == 1:
            raw["moe_router_score_function"] = "sigmoid"
    # transformers' latent norms have 1e-6 in any model.
    if raw.get("attention_latent_norm_epsilon") in (1e-6, raw.get("layernorm_epsilon")):
        raw.pop("attention_latent_norm_epsilon", None)
    _list_layers(raw)
    return _with_positions(raw)


def _list_layers(raw: Settings) -> None:
    """Megatron's frequencies and patterns, as lists of layers."""
    count = raw.get("num_layers")
    layers = range(min(count, 4096) if type(count) is int else 0)

    def every(name: str, first: int) -> list[int] | None:
        """The layers that a list marks with 0, or that are one in so many."""
        value = raw.get(name)
        if isinstance(value, list):
            return [layer for layer, marked in enumerate(value) if not marked]
        if type(value) is int and value > 0:
            return [layer for layer in layers if (layer + 1 - first) % value == 0]
        return None

    if isinstance(window := raw.get("window_size"), list):
        # Megatron counts the tokens before the current one; HF counts that one too.
        left = window[0] if window else None
        raw["window_size"] = left + 1 if type(left) is int and left >= 0 else None
    if raw.get("window_size") and "window_attn_skip_freq" in raw:
        raw["full_attention_layers"] = every("window_attn_skip_freq", 0) or []
    if layers and type(step := raw.get("no_rope_freq")) is int and step > 0:
        raw["no_rope_freq"] = [int((layer + 1) % step == 0) for layer in layers]
    if (softmax := every("linear_attention_freq", 0)) is not None:
        raw["softmax_attention_layers"] = softmax
    if isinstance(raw.setdefault("moe_layer_freq", 1), list):
        raw["dense_layers"] = every("moe_layer_freq", 0)
    elif layers and (sparse := every("moe_layer_freq", 1)) is not None:
        raw["dense_layers"] = [layer for layer in layers if layer not in sparse]
    if isinstance(pattern := raw.get("hybrid_layer_pattern"), str):
        own, *predictions = pattern.replace("|", "").split("/")
        raw["layer_pattern"], raw["mtp_pattern"] = own, next(iter(predictions), None)
        if re.fullmatch(r"(\*[-E])+", own):
            # A plain transformer, with each block as two layers.
            raw["num_layers"] = len(own) // 2
            raw["dense_layers"] = [layer for layer, kind in enumerate(own[1::2]) if kind == "-"]


def _with_positions(raw: Settings) -> Settings:
    scaling, kind = _rope_scaling(raw), raw.get("position_embedding_type")
    raw.pop("rope_scaling", None)
    if kind != "mrope":
        raw.pop("mrope_section", None)
    if kind in ("yarn", "mrope"):
        raw["position_embedding_type"] = "rope"
    factor, share = raw.get("rotary_scaling_factor"), raw.get("mscale_all_dim")
    plain_latent = raw.get("multi_latent_attention") and raw.get("rope_type") == "rope"
    if plain_latent and isinstance(factor, Real) and isinstance(share, Real) and factor > 1:
        # Latent attention applies YaRN's factor to its scores even without YaRN.
        raw["softmax_scale_factor"] = (0.1 * share * log(factor) + 1) ** 2
    return {**raw, "rope_scaling": scaling} if scaling else raw


def _rope_scaling(raw: Settings) -> Settings | None:
    """In HF's form; `None` if the run does not say."""
    latent = raw.get("multi_latent_attention")
    if raw.get("position_embedding_type") == "yarn" or (latent and raw.get("rope_type") == "yarn"):
        prefix = "" if latent else "yarn_"
        factor = raw.get(f"{prefix}rotary_scaling_factor") or raw.get("rotary_scaling_factor")
        if factor == 1:
            return UNSCALED
        stated = {
            hf: raw[prefix + own] for own, hf in _YARN.items() if raw.get(prefix + own) is not None
        }
        return {"rope_type": "yarn", "factor": factor, **stated} if factor else None
    if latent:
        return UNSCALED if raw.get("rope_type") == "rope" else None
    if raw.get("rope_scaling") or raw.get("scale_factor"):
        return by_wavelength(
            raw.get("scale_factor") or raw.get("rope_scaling_factor") or 8.0,
            raw.get("low_freq_factor", 1.0),
            raw.get("high_freq_factor", 4.0),
            raw.get("old_context_len", 8192),
        )
    if raw.get("seq_len_interpolation_factor") not in (None, 1):
        return {"rope_type": "linear", "factor": raw["seq_len_interpolation_factor"]}
    return UNSCALED if "rope_scaling" in raw else None
