"""Work out the HF config of a run that saved none, from the run's own settings."""

from collections.abc import Mapping
from math import log
from typing import Any

from unshard.arch import Scope, Spec, UnshardError
from unshard.arch.errors import MissingFieldError, listing
from unshard.arch.megatron.settings import ACTIVATIONS, SWITCHES_OFF
from unshard.converters.configs.compare_with_run import disagreements, hf_activation
from unshard.converters.configs.hf_config import Config, normalised
from unshard.converters.configs.rope import scaling_of
from unshard.converters.configs.run_defaults import Doubtful
from unshard.converters.findings import Findings

_WAY_OUT = "Pass the model's config with --hf-config."


def derive_config(spec: Spec, recorded: Mapping[str, Any], findings: Findings) -> Config:
    """Return the config that the spec's tables give for a run with the settings `recorded`.

    This refuses if the run does not record a setting that the config needs, or has a feature that
    the config cannot express.
    """
    if not recorded:
        raise UnshardError(
            f"the checkpoint has no config.json, nor its run's arguments. {_WAY_OUT}"
        )
    if not spec.derivable or spec.language is not spec:
        raise UnshardError(
            f"a {spec.name} config does not follow from a run's arguments. {_WAY_OUT}"
        )
    run = {**SWITCHES_OFF, **recorded}
    for setting, value in recorded.items():
        if isinstance(value, Doubtful):
            run[setting] = value.values[0]
            findings.assume(f"{value.why} If that is wrong, give the config with --hf-config.")
    config = {"model_type": spec.hf_model_type, **_token_ids(run), **_fields(spec, run, findings)}
    # Where the run has no vocab_size, a later step takes the tokenizer's or the embedding's.
    config["vocab_size"] = run.get("vocab_size") or run.get("padded_vocab_size") or 1
    config = normalised(_with_rope(config))
    if problems := [
        f"{found.text}, and a derived config cannot say otherwise. Check --arch, or give the "
        "model's config with --hf-config."
        for found in disagreements(spec, config, run)
    ]:
        raise UnshardError(*problems)
    return config


def _token_ids(run: Mapping[str, Any]) -> Config:
    """Return the special tokens that the run records. `None` overrides the class's own default."""
    ids = {name: run.get(name) for name in ("bos_token_id", "eos_token_id")}
    if run.get("tokenizer_type") == "NullTokenizer" and "null_tokenizer_eod_id" in run:
        # The releases that have this argument end documents with the last token by default.
        eod, size = run["null_tokenizer_eod_id"], run.get("vocab_size")
        ids["eos_token_id"] = size - 1 if eod is None and type(size) is int else eod
    return ids


def _fields(spec: Spec, run: Mapping[str, Any], findings: Findings) -> Config:
    """Return the fields of the spec's `settings` and `from_run`."""
    fields: Config = {}
    unrecorded: dict[str, str] = {}
    for field, setting in spec.settings.items():
        is_activation = setting == "activation"
        fields[field] = (
            _activation(spec, field, run, findings) if is_activation else run.get(setting)
        )
        if fields[field] is None:
            unrecorded[field] = setting
    scope = Scope(run, {}, "the run's arguments")
    for field, expr in spec.from_run.items():
        try:
            fields[field] = scope.value(expr)
        except MissingFieldError as error:
            unrecorded[field] = error.field
    if unrecorded:
        raise UnshardError(
            f"the run does not record {listing(dict.fromkeys(unrecorded.values()), 6)}, so the "
            f"config's {listing(unrecorded, 6)} cannot be derived. {_WAY_OUT}"
        )
    return fields


def _activation(spec: Spec, field: str, run: Mapping[str, Any], findings: Findings) -> Any:
    """Return HF's name for the run's activation, or the family's usual one if the run has none."""
    value = run.get("activation")
    if value is None and field in spec.defaults:
        value = spec.defaults[field]
        findings.assume(
            f"The run does not record its activation, so {field} is {spec.name}'s {value}."
        )
    if value and hf_activation(value) not in ACTIVATIONS:
        raise UnshardError(f"HF has no activation like the run's {value}. {_WAY_OUT}")
    return hf_activation(value)


def _with_rope(config: Config) -> Config:
    """Return the config with its RoPE fields in the types and forms that servers read."""
    config, scaling = dict(config), scaling_of(config.get("rope_scaling"))
    if type(config.get("rope_theta")) is int and config["rope_theta"] < 1 << 64:
        config["rope_theta"] = float(config["rope_theta"])
    if scaling["rope_type"] == "default":
        config.pop("rope_scaling", None)
    if type(scaling.get("factor")) is int and scaling["factor"] < 1 << 64:
        # vLLM takes a factor that is not a float for a list of factors.
        config["rope_scaling"] = scaling = scaling | {"factor": float(scaling["factor"])}
    if scaling["rope_type"] == "yarn":
        if "original_max_position_embeddings" not in scaling:
            raise UnshardError(
                f"the run does not record original_max_position_embeddings. {_WAY_OUT}"
            )
        mscale, factor = scaling.get("mscale", 1), scaling["factor"]
        if mscale != 1 and not scaling.get("mscale_all_dim") and factor > 1:
            # transformers reads mscale only beside mscale_all_dim.
            config["rope_scaling"] = scaling | {"attention_factor": 0.1 * mscale * log(factor) + 1}
    return config
