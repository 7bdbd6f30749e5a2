"""The config of a run that saved none. Nothing that affects the logits is guessed in silence."""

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
from unshard.converters.findings import Findings, Problems

_WAY_OUT = "Pass the model's config with --hf-config."


def derive_config(spec: Spec, recorded: Mapping[str, Any], findings: Findings) -> Config:
    if not recorded:
        raise UnshardError(
            f"the checkpoint has no config.json, nor its run's arguments. {_WAY_OUT}"
        )
    if not spec.derivable or spec.language is not spec:
        raise UnshardError(
            f"a {spec.name} config does not follow from a run's arguments. {_WAY_OUT}"
        )
    run, problems = {**SWITCHES_OFF, **recorded}, Problems()
    for setting, value in recorded.items():
        if isinstance(value, Doubtful):
            run[setting] = value.values[0]
            findings.assume(f"{value.why} If that is wrong, give the config with --hf-config.")
    config: Config = {"model_type": spec.hf_model_type, "bos_token_id": None, "eos_token_id": None}
    unknown: dict[str, str] = {}
    for field, setting in spec.settings.items():
        config[field] = _setting(spec, field, setting, run, findings)
        if config[field] is None:
            unknown[field] = setting
    scope = Scope(run, {}, "the run's arguments")
    for field, expr in spec.from_run.items():
        try:
            config[field] = scope.value(expr)
        except MissingFieldError as error:
            unknown[field] = error.field
    if unknown:
        raise UnshardError(
            f"the run does not record {listing(dict.fromkeys(unknown.values()), 6)}, so the "
            f"config's {listing(unknown, 6)} cannot be derived. {_WAY_OUT}"
        )
    with problems.noted():
        config = _with_rope(config)
    problems.refuse()
    # Where the run has no vocab_size, the planner takes the tokenizer's or the embedding's.
    config["vocab_size"] = run.get("vocab_size") or run.get("padded_vocab_size") or 1
    config = normalised(config)
    for found in disagreements(spec, config, run):
        problems.append(
            f"{found.text}, and a derived config cannot say otherwise. Check --arch, or give the "
            "model's config with --hf-config."
        )
    problems.refuse()
    return config


def _setting(
    spec: Spec, field: str, setting: str, run: Mapping[str, Any], findings: Findings
) -> Any:
    value = run.get(setting)
    if setting == "activation" and value is None and field in spec.defaults:
        value = spec.defaults[field]
        findings.assume(
            f"The run does not record its activation, so {field} is {spec.name}'s {value}."
        )
    if setting == "activation" and value and (value := hf_activation(value)) not in ACTIVATIONS:
        raise UnshardError(f"the run's activation, {value}, is not one that HF has.")
    return value


def _with_rope(config: Config) -> Config:
    config, scaling = dict(config), scaling_of(config.get("rope_scaling"))
    if type(config.get("rope_theta")) is int and config["rope_theta"] < 1 << 64:
        config["rope_theta"] = float(config["rope_theta"])
    if scaling["rope_type"] == "default":
        config.pop("rope_scaling", None)
    if type(scaling.get("factor")) is int and scaling["factor"] < 1 << 64:
        # vLLM takes any other number for a list of factors.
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
