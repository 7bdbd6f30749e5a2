"""Finding the families that fit a Megatron run which saved no config."""

from contextlib import suppress
from typing import NamedTuple

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.families.llama import LLAMA
from unshard.arch.megatron.settings import ZERO_CENTERED
from unshard.arch.names import transformers
from unshard.converters.configs.derive import derive_config
from unshard.converters.findings import Findings
from unshard.converters.gather.gatherer import mtp_in, whole_tensors
from unshard.converters.gather.producer_spec import kind_of
from unshard.converters.gather.producers import detect
from unshard.converters.runs.local_paths import hub_id_of
from unshard.converters.runs.save import Save
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.registry.lookup import all_specs


class Guess(NamedTuple):
    """A family that fits a run which has no config."""

    spec: Spec
    peculiarities: tuple[int, int]
    """The plainest family that fits is the likeliest."""


def fitting_families(source: Save) -> list[Spec]:
    """Return the families whose derived config implies the save's tensors, the likeliest first."""
    if not (source.checkpoint.needs_spec and source.settings):
        return []
    stored = source.read(Hints(None, {}))
    guesses = []
    for spec in (provided.spec for provided in all_specs()):
        with suppress(UnshardError):
            guesses += _guesses(spec, stored)
    return [guess.spec for guess in sorted(guesses, key=lambda guess: guess.peculiarities)]


def _guesses(spec: Spec, stored: Catalogue) -> list[Guess]:
    config = derive_config(spec, stored.settings, Findings())
    config[spec.mtp_count] = mtp_in(stored)
    layout = detect(stored, spec, config, stored.producer, None)
    kinds = set(map(kind_of, stored.names))
    if any(layout.misfit(kinds, stored.keyed)) or spec.unmet_needs(config):
        return []
    findings = Findings()
    tensors = whole_tensors(stored, layout, findings).tensors
    links = (link for name, link in layout.links.items() if name in tensors and not link.role)
    if findings.problems or any(tensors[k.megatron].shape != k.megatron_shape for k in links):
        return []
    conventions = {ZERO_CENTERED: spec.zero_centered, "rotary_interleaved": spec.rotary_interleaved}
    unusual = spec.shares_classes or not transformers.has_class(spec.hf_class())
    unlike = unusual + sum(bool(stored.settings.get(n)) != v for n, v in conventions.items())
    return [Guess(spec, (unlike, _distance(spec)))]


def _distance(spec: Spec) -> int:
    """Count how much a family differs from Llama, which the others derive from."""
    tables = "defaults", "values", "expects", "from_run"
    pairs = ((getattr(spec, table), getattr(LLAMA, table)) for table in tables)
    entries = sum(item != plain.get(key, ()) for own, plain in pairs for key, item in own.items())
    return entries + 3 * sum(rule not in LLAMA.layer for rule in spec.layer)


def suggestion(source: Save) -> str:
    """Tell the user how to give a config for a save that has none."""
    base = source.base_model
    if source.lora_records and not source.settings:
        named = f"The run names '{base}' as its base, which is not on this disk. " if base else ""
        on_the_hub = hub_id_of(base) if "/" in (base or "") else None
        flag = f"--base {on_the_hub}" if on_the_hub else "--base, as a folder or a Hub id"
        return (
            f"It holds LoRA adapters. {named}Give the base model with {flag}. For `--lora "
            "adapter`, the base's config is enough: give it with --hf-config."
        )
    named = f" (the run names '{base}' as its base)" if base else ""
    text = f"Give the model's config with --hf-config{named}"
    if not source.settings:
        return f"{text}. For a LoRA adapter, --base also has it."
    with suppress(UnshardError):
        if specs := fitting_families(source):
            names = listing(spec.name for spec in specs)
            return f"{text}, or derive it from the run's arguments with --arch. These fit: {names}."
    return f"{text}. No family that --arch can derive a config for fits the run's arguments."
