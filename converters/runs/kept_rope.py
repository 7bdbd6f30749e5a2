"""Check that a config which the user gives has the RoPE scaling of the run's own config."""

from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import Config, language_config, read_config
from unshard.converters.configs.rope import scaling_of
from unshard.converters.findings import Findings
from unshard.converters.storage.protocol import StoragePath


class _Scaling(NamedTuple):
    kind: str
    factor: float | None

    def __str__(self) -> str:
        if self.kind == "default":
            return "no RoPE scaling"
        return f"{self.kind} RoPE scaling" + (f" by {self.factor:g}" if self.factor else "")


def check_rope_is_kept(own_folder: StoragePath, given: Config, findings: Findings) -> None:
    """Record a mismatch if the given config lacks a scaling that the run's own config has."""
    try:
        own = _scaling_in(read_config(own_folder)[1])
    except UnshardError:
        return  # A broken config is a good reason to give another.
    new = _scaling_in(given)
    if own.kind == "default" or new == own:
        return
    text = f"run's own config has {own}, but that of --hf-config has {new}"
    # Adding YaRN, or more of it, is how users give a trained model a longer context.
    if new.kind == "yarn" and (own.kind != "yarn" or (new.factor or 0) > (own.factor or 0)):
        findings.notes.append(f"The {text}, which the output gets.")
    else:
        findings.mismatch(f"the {text} (--base gives a tokenizer, and keeps the run's config)")


def _scaling_in(config: Config) -> _Scaling:
    language = language_config(config)
    by_layer_type = (language.get("rope_parameters") or {}).get("full_attention")
    scaling = scaling_of(language.get("rope_scaling") or by_layer_type)
    factor = scaling.get("factor")
    return _Scaling(str(scaling["rope_type"]), factor if isinstance(factor, int | float) else None)
