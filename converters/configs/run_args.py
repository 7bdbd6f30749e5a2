"""Read a run's settings from the places where trainers record them, under megatron-core's names."""

from collections.abc import Iterable, Mapping
from typing import Any

from unshard.arch.megatron.settings import (
    ARGUMENT_NAMES,
    NEUTRAL,
    TIED,
    YARN_DEFAULTS,
    YARN_LENGTH,
)
from unshard.arch.names.megatron import ARGUMENTS, PACKAGES, SETTINGS_IN_CODE
from unshard.converters.configs.rope import scaling_of
from unshard.converters.configs.run_defaults import (
    UNSCALED,
    Doubtful,
    Settings,
    as_list,
    normalised,
)
from unshard.converters.files.pickles import Record

PRODUCER = "(producer)"
"""The key under which the returned settings name the producer, if they show one."""

_RENAMED = {
    **{argument: setting for setting, argument in ARGUMENT_NAMES.items()},
    "hybrid_override_pattern": "hybrid_layer_pattern",
    "moe_router_topk_limited_devices": "moe_router_group_topk",
}
_LONGEST_LIST = 4096


def from_args(args: Any) -> Settings:
    """Return the settings in the pickled `args` of Megatron-LM, or of a trainer like it."""
    fields = args.fields if type(args) is Record else args
    if type(fields) is not dict or not (run := plain(fields)):
        return {}
    _translate_arguments(run)
    spec_modules = map(str, as_list(run.get("spec")))
    by_spec = producer_of(name for name in spec_modules if "megatron.core" not in name)
    by_argument = (producer for argument, producer in ARGUMENTS.items() if argument in fields)
    if producer := by_spec or next(by_argument, None):
        run[PRODUCER] = producer
    if producer == "megatron-lm":
        _fill_in_yarn(run)
    hf_scaling = _hf_scaling(run.pop("rope_scaling", None))
    if "use_rope_scaling" in run:
        run["rope_scaling"] = bool(run["use_rope_scaling"])
    settings = normalised(run)
    return settings | (hf_scaling or _doubts_on_scaling(settings))


def from_fields(fields: Mapping[Any, Any], code: Iterable[str] = ()) -> Settings:
    """Return the settings in the fields of a `TransformerConfig` or a Megatron-Bridge provider.

    For a running model, `code` lists the Python modules that the model's classes come from.
    """
    run = plain(fields)
    activation = _callable_name(fields.get("activation_func"))
    if activation.replace(".", "_").isidentifier():
        run["activation"] = activation.rpartition(".")[2]
    if run.get("max_position_embeddings") is None and "seq_length" in run:
        run["max_position_embeddings"] = run["seq_length"]
    if producer := run.get("producer") or producer_of([str(run.get("_target_"))]):
        run[PRODUCER] = producer
    used = {*code, _callable_name(fields.get("transformer_layer_spec")).rpartition(".")[0]}
    for module in used.intersection(SETTINGS_IN_CODE):
        run |= SETTINGS_IN_CODE[module]
    if isinstance(run.get("rope_scaling"), dict):
        hf_scaling = _hf_scaling(run.pop("rope_scaling"))
        return normalised(run) | hf_scaling
    return normalised(run)


def producer_of(modules: Iterable[str]) -> str | None:
    """Return the producer of a model whose classes come from these Python modules."""
    names = set(modules)
    for package, producer in PACKAGES.items():
        if any(f"{name}.".startswith(f"{package}.") for name in names):
            return producer
    return None


def plain(fields: Mapping[Any, Any]) -> Settings:
    """Return the fields that are scalars or flat lists, and ms-swift's `rope_scaling`.

    No setting needs more, and an arbitrary object from a pickle is not safe to walk.
    """
    kept = {}
    for name, value in fields.items():
        if type(name) is not str:
            continue
        if _is_scalar(value):
            kept[name] = value
        elif _is_flat_list(value):
            kept[name] = list(value)
        elif name == "rope_scaling" and type(value) is dict:
            kept[name] = plain({key: item for key, item in value.items() if key != name})
        elif name in NEUTRAL:
            kept[name] = True  # A feature that an object switches on is on, whatever the object is.
    return kept


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _is_flat_list(value: Any) -> bool:
    is_list = type(value) in (list, tuple) and len(value) <= _LONGEST_LIST
    return is_list and all(map(_is_scalar, value))


def _callable_name(value: Any) -> str:
    """Return the name of a function that is given as itself, as text, or in Bridge's YAML form."""
    if isinstance(value, Mapping):
        value = value.get("_target_")
    elif callable(value):
        value = getattr(value, "__name__", None)
    return value if isinstance(value, str) else ""


def _translate_arguments(run: Settings) -> None:
    """Add the settings that Megatron-LM's scripts work out from their arguments."""
    for argument, setting in _RENAMED.items():
        if run.get(argument) is not None or (argument in run and setting not in run):
            run[setting] = run[argument]
    if "swiglu" in run:
        run["activation"] = _activation(run)
        gates = "swiglu", "quick_geglu", "gated_linear_unit"
        run["gated_linear_unit"] = any(run.get(name) for name in gates)
    if "untie_embeddings_and_output_weights" in run:
        run[TIED] = not run["untie_embeddings_and_output_weights"]
    if run.get("group_query_attention") is False:
        run["num_query_groups"] = run.get("num_attention_heads")
    if run.get("use_rotary_position_embeddings"):
        run["position_embedding_type"] = "rope"
    if run.get("multi_latent_attention") and run.get("rope_type") is None:
        run["rope_type"] = "yarn"  # This is the default of latent attention.


def _activation(args: Settings) -> Any:
    """Return the activation that Megatron-LM's flags choose, or `None` if they do not show it."""
    if args["swiglu"]:
        return "silu"
    if args.get("quick_geglu"):
        return "quick_gelu"
    if args.get("activation"):
        return args["activation"]
    if args.get("squared_relu"):
        return "squared_relu"
    # Megatron-LM has no flag for a gated GELU, so another trainer chose the gate's function.
    return None if args.get("gated_linear_unit") and "quick_geglu" not in args else "gelu"


def _fill_in_yarn(args: Settings) -> None:
    """Complete YaRN's settings: Megatron-LM has no prefix on some, and constants for the others."""
    prefix = "" if args.get("multi_latent_attention") else "yarn_"
    values = {
        **{name: args.get(name) for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")},
        **{name: YARN_DEFAULTS[name] for name in ("beta_fast", "beta_slow")},
        "original_max_position_embeddings": YARN_LENGTH,
    }
    for name, value in values.items():
        if args.get(prefix + name) is None and value is not None:
            args[prefix + name] = value


def _hf_scaling(recorded: Any) -> Settings:
    """Return the setting for a `rope_scaling` that is in HF's own form, as ms-swift keeps it."""
    if isinstance(recorded, dict) and (recorded.get("rope_type") or recorded.get("type")):
        return {"rope_scaling": scaling_of(recorded)}
    return {}


def _doubts_on_scaling(settings: Settings) -> Settings:
    """Mark RoPE scaling as doubtful where Megatron-LM's script may not have used the flags."""
    scaling = settings.get("rope_scaling") or {}
    factor = scaling.get("factor")
    if not scaling and "rotary_base" in settings:
        why = "The run's arguments have no use_rope_scaling, so the config has no RoPE scaling."
        return {"rope_scaling": Doubtful((UNSCALED,), why, or_any=True)}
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
