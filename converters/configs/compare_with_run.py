"""A run's own settings beside an HF config."""

from collections.abc import Iterator, Mapping
from math import isclose
from typing import Any

from unshard.arch import Spec
from unshard.arch.megatron import settings as known
from unshard.converters.configs.hf_config import Config, is_tied
from unshard.converters.configs.rope import scaling_of
from unshard.converters.configs.run_defaults import Doubtful
from unshard.converters.findings import Findings, Mismatch


def compare_with_run(
    spec: Spec, config: Config, run: Mapping[str, Any], findings: Findings, but: str = ""
) -> None:
    """`but` is a setting that is allowed to differ."""
    for found in disagreements(spec, config, run):
        if found.setting in known.ROUTING:
            findings.notes.append(f"The run's router is set unlike the config's: {found.text}.")
        elif found.setting in known.NEUTRAL and not _is_judged(spec, found.setting):
            findings.assume(f"The spec does not say whether it has this feature: {found.text}.")
        elif found.setting != but:
            findings.mismatches.append(found)


def _is_judged(spec: Spec, setting: str) -> bool:
    return spec.exhaustive or setting in _named(spec.language)


def _named(spec: Spec) -> set[str]:
    return {*spec.expects, *spec.settings.values()}


def disagreements(spec: Spec, config: Config, run: Mapping[str, Any]) -> Iterator[Mismatch]:
    """A setting that the run does not record is unknown, and agrees with anything."""
    language, scope = spec.language, spec.scope(config)

    def mismatch(setting: str, text: str) -> Mismatch:
        return Mismatch(text, setting, setting in known.MOVES_ROWS)

    for field, setting in language.settings.items():
        if run.get(setting) is not None:
            stated = is_tied(config, spec) if setting == known.TIED else scope[field]
            if not _agree(setting, run[setting], stated):
                said = f"the config's {field} is {stated!r}, but the run's {_shown(setting, run)}"
                yield mismatch(setting, said)
    for setting in (*language.expects, *known.NEUTRAL.keys() - _named(language)):
        if run.get(setting) is not None:
            expr = language.expects.get(setting)
            wanted = (
                known.NEUTRAL[setting] if expr is None else scope.at(run=run[setting]).value(expr)
            )
            if not _agree(setting, run[setting], wanted):
                said = (
                    f"the run's {_shown(setting, run)}, but this {spec.name} model has {wanted!r}"
                )
                yield mismatch(setting, said)
    trained, kept = run.get("vocab_size"), spec.language_config(config).get("vocab_size")
    if type(trained) is int and type(kept) is int and trained > kept:
        yield mismatch(
            "vocab_size", f"the config's vocab_size is {kept}, but the run's is {trained}"
        )


def _shown(setting: str, run: Mapping[str, Any]) -> str:
    value, origin = run[setting], known.WORKED_OUT_FROM.get(setting)
    values = " or ".join(map(repr, value.values)) if isinstance(value, Doubtful) else repr(value)
    return f"{setting} (from {origin}) is {values}" if origin else f"{setting} is {values}"


def hf_activation(name: Any) -> Any:
    return next((hf for hf, others in known.ACTIVATIONS.items() if name in (hf, *others)), name)


def _agree(setting: str, run: Any, config: Any) -> bool:
    if isinstance(run, Doubtful):
        return run.or_any or any(_agree(setting, value, config) for value in run.values)
    if setting == "rope_scaling" and isinstance(run, Mapping):
        stated = {name: value for name, value in scaling_of(config).items() if value is not None}
        stated = known.YARN_DEFAULTS | stated if stated["rope_type"] == "yarn" else stated
        return all(_agree(name, run[name], stated[name]) for name in run if name in stated)
    if setting == "activation":
        return bool(hf_activation(run) == hf_activation(config))
    if setting == "window_size" and type(run) is type(config) is int:
        # Bridges differ on whether the window counts the current token.
        return abs(run - config) <= 1
    if isinstance(run, list) and isinstance(config, list) and len(run) == len(config):
        return all(_agree("", a, b) for a, b in zip(run, config))
    if isinstance(run, int | float) and isinstance(config, int | float):
        return run == config or (float in (type(run), type(config)) and _close(run, config))
    return bool(run == config) or not (run or config)


def _close(a: float, b: float) -> bool:
    return max(abs(a), abs(b)) < 1e300 and isclose(a, b, rel_tol=1e-6)
