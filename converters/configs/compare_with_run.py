"""Compare an HF config with the settings that a Megatron run recorded."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isclose
from typing import Any

from unshard.arch import Scope, Spec, UnshardError
from unshard.arch.language.variants import variants
from unshard.arch.megatron import settings as known
from unshard.converters.configs import rotary_table
from unshard.converters.configs.hf_config import Config, is_tied, language_config, with_language
from unshard.converters.configs.rope import scaling_of
from unshard.converters.configs.run_defaults import UNSCALED, Doubtful, in_blocks
from unshard.converters.findings import Findings, Mismatch

log = logging.getLogger(__name__)
Run = Mapping[str, Any]
"""A run's settings, as `run_args` returns them."""
_GROUPS, _CHOSEN_GROUPS = "moe_router_num_groups", "moe_router_group_topk"


def compare_with_run(
    spec: Spec, config: Config, run: Run, findings: Findings, but: str = ""
) -> None:
    """Record each disagreement between the config and the run, except on the setting `but`."""
    findings.mismatches += (
        each for each in disagreements(spec, config, run) if each.setting != but
    )


def disagreements(spec: Spec, config: Config, run: Run) -> Iterator[Mismatch]:
    """Yield each setting with which the run computed something else than the config describes.

    A setting that the run does not record is unknown, and so agrees with anything.
    """
    scope = spec.scope(config)
    run = _counted_like_hf(run, spec, scope)
    fields = {setting: field for field, setting in spec.language.settings.items()}
    wanted = _wanted_values(spec, config, scope, run)
    if _limits_no_groups(run) and _limits_no_groups(wanted):
        wanted = {name: v for name, v in wanted.items() if name not in (_GROUPS, _CHOSEN_GROUPS)}
    for setting, value in wanted.items():
        if _agree(setting, run[setting], value):
            continue
        if setting in fields:
            text = (
                f"the config's {fields[setting]} is {value!r}, but the run's {_shown(setting, run)}"
            )
        else:
            text = f"the run's {_shown(setting, run)}, but this {spec.name} model has {value!r}"
        yield Mismatch(text, setting)
    if rotary_table.FREQUENCIES in run and "rope_scaling" not in run:
        yield from _table_disagreements(spec, config, scope, run)
    trained, kept = run.get("vocab_size"), language_config(config, spec).get("vocab_size")
    if type(trained) is int and type(kept) is int and trained > kept:
        yield Mismatch(
            f"the config's vocab_size is {kept}, but the run's is {trained}", "vocab_size"
        )


def following_the_run(spec: Spec, config: Config, run: Run, findings: Findings) -> Config:
    """Return the config with the run's routing and window, where HF's model has fields for them.

    Trainers often set these slightly unlike the config that they were given, and the weights were
    trained with the trainer's values. Whatever no field can express stays a disagreement. A config
    that leaves the norms' epsilon to its class's default gets the run's too.
    """
    corrected = config
    with suppress(UnshardError):  # Comparing the config with the run will report a faulty config.
        for found in list(disagreements(spec, config, run)):
            if (
                found.setting in known.ROUTING
                or _is_window_off_by_one(found, spec, config, run)
                or _is_unstated_epsilon(found, spec, config)
            ):
                corrected = _with_setting(spec, corrected, run, found.setting)
    before, after = language_config(config, spec), language_config(corrected, spec)
    if changed := [f"{name} is now {v!r}" for name, v in after.items() if before.get(name) != v]:
        findings.notes.append(
            "Some of the run's settings were not the config's. The config now has the values that "
            f"the model was trained with: {', '.join(changed)}."
        )
    return corrected


def hf_activation(name: Any) -> Any:
    """Return HF's name for an activation function."""
    return next((hf for hf, others in known.ACTIVATIONS.items() if name in (hf, *others)), name)


def _counted_like_hf(run: Run, spec: Spec, scope: Scope) -> Run:
    """Halve the layers of a `HybridModel` whose settings do not record its pattern.

    The tensors themselves prove the number of layers later.
    """
    if "layer_pattern" in run or type(run.get("num_layers")) is not int:
        return run
    may_split = run.get("is_hybrid_model") or any(v.spec.language.sublayers for v in variants(spec))
    if may_split and run["num_layers"] == 2 * scope.size("num_hidden_layers"):
        log.debug("The run has two layers for each of the config's.")
        return in_blocks(run)
    return run


def _wanted_values(spec: Spec, config: Config, scope: Scope, run: Run) -> dict[str, Any]:
    """Return the value that the config stands for, for each setting that the run records."""
    language = spec.language
    recorded = {setting for setting, value in run.items() if value is not None}
    wanted = {name: off for name, off in known.NEUTRAL.items() if name in recorded}
    for setting, expr in language.expects.items():
        if setting in recorded:
            wanted[setting] = scope.at(run=run[setting]).value(expr)
    for field, setting in language.settings.items():
        if setting in recorded:
            wanted[setting] = is_tied(config, spec) if setting == known.TIED else scope[field]
    return wanted


def _table_disagreements(spec: Spec, config: Config, scope: Scope, run: Run) -> Iterator[Mismatch]:
    """Compare the RoPE scaling of a run that has no setting for it, in a family that has one."""
    wanted = _wanted_values(spec, config, scope, {"rope_scaling": UNSCALED})
    for setting, stated in wanted.items():
        if found := rotary_table.contradiction(run, stated):
            text = f"the config's {setting} is {stated!r}, but the model's RoPE is {found}"
            yield Mismatch(text, setting)


def _limits_no_groups(settings: Run) -> bool:
    """Return whether the router may choose among all groups of experts, however many there are."""
    return (settings.get(_GROUPS) or 1) in (1, settings.get(_CHOSEN_GROUPS))


def _is_window_off_by_one(found: Mismatch, spec: Spec, config: Config, run: Run) -> bool:
    """Return whether a bridge forgot that HF's window counts the current token."""
    if found.setting != "window_size":
        return False
    trained, stated = run["window_size"], _wanted_values(spec, config, spec.scope(config), run)
    return type(trained) is int and stated["window_size"] in (trained - 1, trained + 1)


def _is_unstated_epsilon(found: Mismatch, spec: Spec, config: Config) -> bool:
    fields = (field for field, own in spec.language.settings.items() if own == known.EPSILON)
    return found.setting == known.EPSILON and not any(
        map(language_config(config, spec).get, fields)
    )


def _with_setting(spec: Spec, config: Config, run: Run, setting: str) -> Config:
    """Return the config with the fields that follow from a setting, if they express its value."""
    language = spec.language
    sources = {**language.from_run, **language.settings}
    scope = Scope({**known.SWITCHES_OFF, **run}, {}, "the run's arguments")
    fields = {}
    for field, expr in sources.items():
        # A list has an entry for each layer, and says where a setting applies, not what it is.
        if setting in re.findall(r"\w+", str(expr)) and not str(expr).startswith("["):
            fields[field] = scope.value(expr)
    corrected = with_language(config, spec, **fields)
    resolved = all(found.setting != setting for found in disagreements(spec, corrected, run))
    return corrected if resolved else config


def _shown(setting: str, run: Run) -> str:
    value, origin = run[setting], known.WORKED_OUT_FROM.get(setting)
    values = " or ".join(map(repr, value.values)) if isinstance(value, Doubtful) else repr(value)
    return f"{setting} (from {origin}) is {values}" if origin else f"{setting} is {values}"


def _agree(setting: str, run: Any, config: Any) -> bool:
    """Return whether the run's value of a setting means the same as the config's."""
    if isinstance(run, Doubtful):
        return run.or_any or any(_agree(setting, value, config) for value in run.values)
    if setting == "rope_scaling" and isinstance(run, Mapping):
        stated = {name: value for name, value in scaling_of(config).items() if value is not None}
        if stated["rope_type"] == "yarn":
            stated = known.YARN_DEFAULTS | stated
        return all(_agree(name, run[name], stated[name]) for name in run if name in stated)
    if setting == "activation":
        return bool(hf_activation(run) == hf_activation(config))
    if isinstance(run, list) and isinstance(config, list) and len(run) == len(config):
        return all(_agree("", a, b) for a, b in zip(run, config))
    if isinstance(run, int | float) and isinstance(config, int | float):
        return run == config or (float in (type(run), type(config)) and _close(run, config))
    # `None`, 0, false and an empty list all mean that a feature is off.
    return bool(run == config) or not (run or config)


def _close(a: float, b: float) -> bool:
    """Compare two numbers, one of which may be an integer that is too large for a float."""
    return max(abs(a), abs(b)) < 1e300 and isclose(a, b, rel_tol=1e-6)
