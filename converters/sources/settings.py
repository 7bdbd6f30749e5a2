"""A run's settings, from wherever it recorded them, under megatron-core's names."""

import re
from collections.abc import Iterable, Mapping
from math import log
from typing import Any, NamedTuple

from unshard.arch.megatron.settings import (
    ARGUMENT_NAMES,
    NEUTRAL,
    SWITCHES_OFF,
    TIED,
    YARN_DEFAULTS,
    YARN_LENGTH,
    by_wavelength,
)
from unshard.arch.namings.megatron import ARGUMENTS, PACKAGES
from unshard.converters.files.pickles import Record

Settings = dict[str, Any]
PRODUCER = "(producer)"
"""The key of what the settings show of who built the model."""

_RENAMED = {
    **{argument: setting for setting, argument in ARGUMENT_NAMES.items()},
    "hybrid_override_pattern": "hybrid_layer_pattern",
    "moe_router_topk_limited_devices": "moe_router_group_topk",
}
_YARN = {
    "original_max_position_embeddings": "original_max_position_embeddings",
    "correction_range_round_to_int": "truncate",
    **{name: name for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}
_UNSCALED = {"rope_type": "default"}


class Doubtful(NamedTuple):
    """A flag that may never have reached the model."""

    values: tuple[Any, ...]
    """What the model may have had, the likeliest first."""
    why: str
    or_any: bool = False


def from_args(args: Any) -> Settings:
    """From the pickled `args` of Megatron-LM, or of a trainer that imitates them."""
    fields = args.fields if type(args) is Record else args if type(args) is dict else {}
    if not (raw := plain(fields)):
        return {}
    for old, new in _RENAMED.items():
        if raw.get(old) is not None or (old in raw and new not in raw):
            raw[new] = raw[old]
    if "swiglu" in raw:
        gated = "silu" if raw["swiglu"] else "quick_gelu" if raw.get("quick_geglu") else None
        raw["gated_linear_unit"] = gated is not None or bool(raw.get("gated_linear_unit"))
        raw["activation"] = (
            gated
            or raw.get("activation")
            or ("squared_relu" if raw.get("squared_relu") else "gelu")
        )
    if "untie_embeddings_and_output_weights" in raw:
        raw[TIED] = not raw["untie_embeddings_and_output_weights"]
    if raw.get("group_query_attention") is False:
        raw["num_query_groups"] = raw.get("num_attention_heads")
    if raw.get("use_rotary_position_embeddings"):
        raw["position_embedding_type"] = "rope"
    if raw.get("multi_latent_attention") and raw.get("rope_type") is None:
        raw["rope_type"] = "yarn"  # Latent attention's default.
    by_flag = (producer for flag, producer in ARGUMENTS.items() if flag in fields)
    by_spec = producer_of(
        name for name in map(str, _listed(raw.get("spec"))) if "megatron.core" not in name
    )
    if producer := by_spec or next(by_flag, None):
        raw[PRODUCER] = producer
    if producer == "megatron-lm":
        _fill_in_yarn(raw)
    raw.pop("rope_scaling", None)
    if "use_rope_scaling" in raw:
        raw["rope_scaling"] = bool(raw["use_rope_scaling"])
    settings = _settled(raw)
    # ms-swift keeps HF's own form.
    own = plain(fields["rope_scaling"]) if type(fields.get("rope_scaling")) is dict else {}
    if kind := own.get("rope_type") or own.get("type"):
        return settings | {"rope_scaling": own | {"rope_type": kind}}
    if "rope_scaling" not in settings and "rotary_base" in settings:
        why = "The run's arguments have no use_rope_scaling, so the config has no RoPE scaling."
        return settings | {"rope_scaling": Doubtful((_UNSCALED,), why, or_any=True)}
    return settings | _doubts(settings.get("rope_scaling") or {})


def producer_of(modules: Iterable[str]) -> str | None:
    """Who built a model, by the Python modules that its classes come from."""
    names = set(modules)
    used = (
        p
        for package, p in PACKAGES.items()
        if any(f"{n}.".startswith(f"{package}.") for n in names)
    )
    return next(used, None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _fill_in_yarn(raw: Settings) -> None:
    """Megatron-LM gives some of YaRN's fields no prefix, and has constants for those it lacks."""
    prefix = "" if raw.get("multi_latent_attention") else "yarn_"
    unprefixed = {
        name: raw.get(name) for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")
    }
    constants = {name: YARN_DEFAULTS[name] for name in ("beta_fast", "beta_slow")}
    for name, value in (
        unprefixed | constants | {"original_max_position_embeddings": YARN_LENGTH}
    ).items():
        if raw.get(prefix + name) is None and value is not None:
            raw[prefix + name] = value


def _doubts(scaling: Settings) -> Settings:
    """`args` record flags, and Megatron-LM's script has not always handed these to the model."""
    factor = scaling.get("factor")
    if "low_freq_factor" in scaling and factor != 8:
        why = (
            f"The run's rope_scaling_factor is {factor}, but Megatron-LM's own script never hands "
            "it to the model, which then uses a factor of 8. So the config has 8."
        )
        return {"rope_scaling": Doubtful((scaling | {"factor": 8.0}, scaling), why)}
    if scaling.get("rope_type") == "linear":
        why = (
            f"The config has the run's rotary_seq_len_interpolation_factor, {factor}, but "
            "Megatron-LM before 0.19 ignored that flag."
        )
        return {"rope_scaling": Doubtful((scaling, _UNSCALED), why)}
    return {}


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
    if producer := raw.get("producer") or producer_of([str(raw.get("_target_"))]):
        raw[PRODUCER] = producer
    return _settled(raw)


def plain(fields: Mapping[Any, Any]) -> Settings:
    """The scalars and flat lists. Nothing else is needed, and nothing else is safe to walk."""

    def scalar(value: Any) -> bool:
        return value is None or type(value) in (bool, int, float, str)

    def flat(value: Any) -> bool:
        return type(value) in (list, tuple) and len(value) <= 4096 and all(map(scalar, value))

    return {
        name: value if scalar(value) else list(value) if flat(value) else True
        for name, value in fields.items()
        # A feature that is switched on by an object is on, whatever the object says.
        if type(name) is str and (scalar(value) or flat(value) or name in NEUTRAL)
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
    if raw.get("activation") == "gelu" and raw.get("bias_activation_fusion"):
        why = (
            "The run's GELU was Megatron's fused one, which is the tanh form, so the config has "
            "that."
        )
        raw["activation"] = Doubtful(("fast_gelu", "gelu"), why)
    if "sinkhorn" in (_listed(kind := raw.get("moe_router_load_balancing_type")) or [kind]):
        raw["moe_router_pre_softmax"] = True  # It never renormalises the top k.
        if raw.get("moe_router_topk") == 1:
            raw["moe_router_score_function"] = "sigmoid"
    # transformers' latent norms have 1e-6 in any model.
    if raw.get("attention_latent_norm_epsilon") in (1e-6, raw.get("layernorm_epsilon")):
        raw.pop("attention_latent_norm_epsilon", None)
    _settle_layers(raw)
    return _settle_positions(raw)


def _settle_layers(raw: Settings) -> None:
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
    if type(step := raw.get("no_rope_freq")) is int and step > 0:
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


def _settle_positions(raw: Settings) -> Settings:
    scaling, kind = _rope_scaling(raw), raw.get("position_embedding_type")
    raw.pop("rope_scaling", None)
    if kind != "mrope":
        raw.pop("mrope_section", None)
    if kind in ("yarn", "mrope"):
        raw["position_embedding_type"] = "rope"
    factor, share = raw.get("rotary_scaling_factor"), raw.get("mscale_all_dim")
    numbers = isinstance(factor, int | float) and isinstance(share, int | float) and factor > 1
    if raw.get("multi_latent_attention") and raw.get("rope_type") == "rope" and numbers:
        # Latent attention applies YaRN's factor to its scores even without YaRN.
        raw["softmax_scale_factor"] = (0.1 * share * log(factor) + 1) ** 2  # type: ignore[operator,arg-type]
    return {**raw, "rope_scaling": scaling} if scaling else raw


def _rope_scaling(raw: Settings) -> Settings | None:
    """In HF's form; `None` if the run does not say."""
    latent = raw.get("multi_latent_attention")
    if raw.get("position_embedding_type") == "yarn" or (latent and raw.get("rope_type") == "yarn"):
        prefix = "" if latent else "yarn_"
        factor = raw.get(f"{prefix}rotary_scaling_factor") or raw.get("rotary_scaling_factor")
        if factor == 1:
            return _UNSCALED
        stated = {
            hf: raw[prefix + own] for own, hf in _YARN.items() if raw.get(prefix + own) is not None
        }
        return {"rope_type": "yarn", "factor": factor, **stated} if factor else None
    if latent:
        return _UNSCALED if raw.get("rope_type") == "rope" else None
    if raw.get("rope_scaling") or raw.get("scale_factor"):
        return by_wavelength(
            raw.get("scale_factor") or raw.get("rope_scaling_factor") or 8.0,
            raw.get("low_freq_factor", 1.0),
            raw.get("high_freq_factor", 4.0),
            raw.get("old_context_len", 8192),
        )
    if raw.get("seq_len_interpolation_factor") not in (None, 1):
        return {"rope_type": "linear", "factor": raw["seq_len_interpolation_factor"]}
    return _UNSCALED if "rope_scaling" in raw else None
