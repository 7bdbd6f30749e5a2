"""Which producer's naming a Megatron model has. Some differ only in the order of their rows."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.variants import PRODUCERS, Variant, named, variants, with_language
from unshard.arch.megatron.modules import DECODER
from unshard.arch.names.adapters import factor_of, producer_of
from unshard.arch.names.megatron import HYBRID, MODEL_CLASSES, SPELLINGS, ModelClass
from unshard.converters.gather.producer_spec import ProducerSpec, kind_of
from unshard.converters.sources.catalogue import Catalogue

CHOICES = *PRODUCERS, HYBRID.name


def producer_named(name: str | None) -> str | None:
    key = re.sub(r"[-_ ]", "", str(name)).lower()
    if name is not None and (name := SPELLINGS.get(key, key)) not in CHOICES:
        raise UnshardError(f"no producer is called {key!r}. Choose from {', '.join(CHOICES)}.")
    return name


def producer_spec_for(spec: Spec, config: Mapping[str, Any], producer: str | None) -> ProducerSpec:
    """What that producer builds; with none, the spec's own form."""
    if producer == HYBRID.name:
        first = variants(spec)[0].spec
        hybrid = _has(ProducerSpec(first, config), HYBRID)
        return ProducerSpec(first if hybrid else _hosted(first, HYBRID), config, (producer,))
    for variant in variants(spec):
        if producer is None or producer in variant.producers:
            return ProducerSpec(variant.spec, config, variant.producers)
    raise UnshardError(
        f"unshard does not know how {producer} builds {spec.name}. Choose from "
        f"{listing(dict.fromkeys(p for variant in variants(spec) for p in variant.producers))}."
    )


def detect(
    catalogue: Catalogue,
    spec: Spec,
    config: Mapping[str, Any],
    recorded: str | None,
    asked: str | None,
) -> ProducerSpec:
    """The names decide first, and then what the run `recorded` of its producer."""
    kinds = {kind_of(name) for name in catalogue.names}
    candidates = list(_candidates(spec, config, kinds))
    if len(candidates) == 1:
        return candidates[0]
    # An adapter has one key even where its weight has one for each section.
    keyed = catalogue.keyed and not any(factor_of(name, megatron=True) for name in catalogue.names)
    recorded = recorded or producer_of(catalogue.names)
    misfits = [layout.misfit(kinds, keyed) for layout in candidates]
    fitting = [layout for layout, misfit in zip(candidates, misfits) if misfit == min(misfits)]
    producer = asked or recorded
    theirs = [layout for layout in candidates if producer in layout.producers]
    if chosen := [layout for layout in fitting if producer in layout.producers]:
        return chosen[0]
    if min(misfits)[0] and theirs:
        return theirs[0]  # Nothing fits, and the planner will say what does not.
    rivals = [*fitting, *theirs[:1]]
    if all(rivals[0].agrees_with(other, kinds) for other in rivals[1:]) or min(misfits)[0]:
        return rivals[0]
    names = listing(dict.fromkeys(layout.producers[0] for layout in fitting))
    if asked:
        raise UnshardError(
            f"the producer is given as {asked}, but the tensors have the names of {names}. "
            "Correct --producer, or leave it out."
        )
    said = f"the run seems to be {recorded}'s" if recorded else "nothing says which made it"
    raise UnshardError(
        f"producers order the rows of {spec.name} differently. These tensors have the names of "
        f"{names}, and {said}. Name the one that built the model with --producer (in Python, "
        "producer=)."
    )


def _candidates(spec: Spec, config: Mapping[str, Any], kinds: set[str]) -> Iterator[ProducerSpec]:
    for producers, whole in variants(spec):
        variant = _as_held(whole, kinds)
        layout = ProducerSpec(variant, config, producers)
        yield layout
        for host in MODEL_CLASSES:
            if any(_bears(kind, host) for kind in kinds) and not _has(layout, host):
                # A family may lack the values that a host's rules need.
                with suppress(UnshardError):
                    hosted = Variant((host.name, *producers), _hosted(variant, host))
                    layout = ProducerSpec(hosted.spec, config, hosted.producers)
                    if layout.sample:
                        yield layout


def _as_held(spec: Spec, kinds: set[str]) -> Spec:
    """A run on text may build a multimodal model's language model alone, with nothing around it."""
    if not spec.text or not any(kind.startswith(f"{DECODER}.") for kind in kinds):
        return spec
    return spec.model_copy(update={"text": spec.text.model_copy(update={"megatron": ""})})


def _hosted(spec: Spec, host: ModelClass) -> Spec:
    return with_language(spec, named(spec.language, host.naming))


def _has(layout: ProducerSpec, host: ModelClass) -> bool:
    return any(_bears(name, host) for name in layout.links)


def _bears(name: str, host: ModelClass) -> bool:
    return f".{host.marker}." in f".{name}"
