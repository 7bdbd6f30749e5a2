"""A run's settings, from wherever it recorded them, under megatron-core's names."""

from collections.abc import Iterable, Mapping
from typing import Any

from unshard.arch.megatron.settings import (
    ARGUMENT_NAMES,
    NEUTRAL,
    TIED,
    YARN_DEFAULTS,
    YARN_LENGTH,
)
from unshard.arch.names.megatron import ARGUMENTS, PACKAGES
from unshard.converters.configs.run_defaults import (
    UNSCALED,
    Doubtful,
    Settings,
    as_list,
    normalised,
)
from unshard.converters.files.pickles import Record

__all__ = ["PRODUCER", "Doubtful", "from_args", "from_fields", "plain", "producer_of"]

PRODUCER = "(producer)"
"""The key of what the settings show of who built the model."""

_RENAMED = {
    **{argument: setting for setting, argument in ARGUMENT_NAMES.items()},
    "hybrid_override_pattern": "hybrid_layer_pattern",
    "moe_router_topk_limited_devices": "moe_router_group_topk",
}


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
        # Megatron-LM has no flag for a gated GELU, so another trainer chose that gate.
        usual = None if raw["gated_linear_unit"] and "quick_geglu" not in raw else "gelu"
        ungated = "squared_relu" if raw.get("squared_relu") else usual
        raw["activation"] = gated or raw.get("activation") or ungated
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
        name for name in map(str, as_list(raw.get("spec"))) if "megatron.core" not in name
    )
    if producer := by_spec or next(by_flag, None):
        raw[PRODUCER] = producer
    if producer == "megatron-lm":
        _fill_in_yarn(raw)
    raw.pop("rope_scaling", None)
    if "use_rope_scaling" in raw:
        raw["rope_scaling"] = bool(raw["use_rope_scaling"])
    settings = normalised(raw)
    # ms-swift keeps HF's own form.
    own = plain(fields["rope_scaling"]) if type(fields.get("rope_scaling")) is dict else {}
    if kind := own.get("rope_type") or own.get("type"):
        return settings | {"rope_scaling": own | {"rope_type": kind}}
    if "rope_scaling" not in settings and "rotary_base" in settings:
        why = "The run's arguments have no use_rope_scaling, so the config has no RoPE scaling."
        return settings | {"rope_scaling": Doubtful((UNSCALED,), why, or_any=True)}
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
        return {"rope_scaling": Doubtful((scaling, UNSCALED), why)}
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
    return normalised(raw)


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
