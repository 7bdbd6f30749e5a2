"""Decide which producer built a Megatron model.

A producer is the code that builds the model, such as Megatron-Bridge or ms-swift. Producers give
one family's tensors different names, and some store different rows under the same name.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unshard.arch import Spec, UnshardError
from unshard.arch.errors import listing
from unshard.arch.language.variants import (
    PRODUCERS,
    named,
    variants,
    with_language,
    without_release,
)
from unshard.arch.megatron.modules import DECODER
from unshard.arch.names.adapters import factor_of, producer_of
from unshard.arch.names.megatron import (
    DEFAULT_PRODUCER,
    HYBRID,
    MODEL_CLASSES,
    OLDER_RELEASES,
    SPELLINGS,
    ModelClass,
)
from unshard.converters.gather.producer_spec import ProducerSpec, kind_of
from unshard.converters.sources.catalogue import Catalogue

log = logging.getLogger(__name__)
_BUILT_IN = *PRODUCERS, *OLDER_RELEASES, HYBRID.name


def producer_named(name: str | None) -> str | None:
    """Return the usual spelling of a built-in producer's name, and any other name unchanged.

    Another name is checked later, against the producers that the model's spec declares.
    """

    def squashed(text: str) -> str:
        return re.sub(r"[-_ ]", "", text).lower()

    spellings = {usual: usual for usual in _BUILT_IN} | SPELLINGS
    matches = (
        usual for other, usual in spellings.items() if squashed(other) == squashed(str(name))
    )
    return next(matches, name)


def producer_spec_for(spec: Spec, config: Mapping[str, Any], producer: str | None) -> ProducerSpec:
    """Return the form in which `producer` builds the family. This is what `to-megatron` writes.

    With no producer, the form is Megatron-Bridge's, or else that of the spec's own rules.
    """
    forms = [ProducerSpec(form.spec, config, form.producers) for form in variants(spec)]
    if producer == HYBRID.name:
        own = forms[0]
        hybrid = own.spec if _is_of_class(own, HYBRID) else _in_class(own.spec, HYBRID)
        return ProducerSpec(hybrid, config, (producer,))
    _check_known(producer, spec)
    wanted = producer or DEFAULT_PRODUCER
    for name in (wanted, without_release(wanted)):
        for form in forms:
            if name in form.producers:
                return form
    if producer is None:
        return forms[0]
    raise UnshardError(
        f"unshard does not know how {producer} builds {spec.name}. Choose from "
        f"{', '.join(_producers_of(spec))}."
    )


def detect(
    catalogue: Catalogue,
    spec: Spec,
    config: Mapping[str, Any],
    recorded: str | None,
    asked: str | None,
) -> ProducerSpec:
    """Return the form of the family that a checkpoint or a running model has.

    The tensors' names decide. If several forms fit the names, the producer that the user `asked`
    for decides, or else the one that the run `recorded`. With neither, the forms that fit must
    agree on the meaning of every row.
    """
    _check_known(asked, spec)
    kinds = {kind_of(name) for name in catalogue.names}
    candidates = list(_candidates(spec, config, kinds))
    if len(candidates) == 1:
        return candidates[0]
    # An adapter has one key even where its weight has one for each section.
    keyed = catalogue.keyed and not any(factor_of(name, megatron=True) for name in catalogue.names)
    recorded = recorded or producer_of(catalogue.names)
    misfits = [candidate.misfit(kinds, keyed) for candidate in candidates]
    for candidate, misfit in zip(candidates, misfits):
        log.debug("%s as %s builds it: %s", spec.name, "/".join(candidate.producers), misfit)
    best = min(misfits)
    fitting = [candidate for candidate, misfit in zip(candidates, misfits) if misfit == best]
    if chosen := _built_by(asked or recorded, fitting):
        return chosen
    named_form = _built_by(asked or recorded, candidates)
    if best.unknown:
        # No form fits. The caller will list the tensors that have no place in this one.
        return named_form or fitting[0]
    rivals = [*fitting[1:], named_form] if named_form else fitting[1:]
    if all(fitting[0].agrees_with(rival, kinds) for rival in rivals):
        return fitting[0]
    names = listing(dict.fromkeys(candidate.producers[0] for candidate in fitting))
    if asked:
        raise UnshardError(
            f"the producer is given as {asked}, but the tensors have the names of {names}. "
            "Correct --producer, or leave it out."
        )
    evidence = f"the run seems to be {recorded}'s" if recorded else "the run names no producer"
    raise UnshardError(
        f"producers order the rows of {spec.name} differently. These tensors have the names of "
        f"{names}, and {evidence}. Name the one that built the model with --producer (in Python, "
        "producer=)."
    )


def _producers_of(spec: Spec) -> list[str]:
    return list(dict.fromkeys(name for form in variants(spec) for name in form.producers))


def _check_known(producer: str | None, spec: Spec) -> None:
    choices = dict.fromkeys((*_BUILT_IN, *_producers_of(spec)))
    if producer is not None and producer not in choices:
        raise UnshardError(
            f"no producer of {spec.name} is called {producer!r}. Choose from {', '.join(choices)}."
        )


def _built_by(producer: str | None, forms: Sequence[ProducerSpec]) -> ProducerSpec | None:
    """Return the form that `producer` builds, or else the form of another of its releases.

    A run records its producer but not the release, so `bridge` also stands for `bridge-0.6` here.
    """
    if producer is None:
        return None
    exact = [form for form in forms if producer in form.producers]
    base = without_release(producer)
    related = [form for form in forms if base in map(without_release, form.producers)]
    return next(iter(exact + related), None)


def _candidates(
    spec: Spec, config: Mapping[str, Any], kinds: Collection[str]
) -> Iterator[ProducerSpec]:
    """Yield each producer's form, as it is and inside each model class that the names point to."""
    classes = [found for found in MODEL_CLASSES if any(_has_marker(kind, found) for kind in kinds)]
    for producers, variant in variants(spec):
        form = ProducerSpec(_without_absent_wrapper(variant, kinds), config, producers)
        yield form
        for model_class in classes:
            if _is_of_class(form, model_class):
                continue
            # A family may lack the values that the class's rules need.
            with suppress(UnshardError):
                inside = _in_class(form.spec, model_class)
                hosted = ProducerSpec(inside, config, (model_class.name, *producers))
                if hosted.sample:
                    yield hosted


def _without_absent_wrapper(spec: Spec, kinds: Collection[str]) -> Spec:
    """Allow for a run on text, which builds a multimodal family's language model with no prefix."""
    if not spec.text or not any(kind.startswith(f"{DECODER}.") for kind in kinds):
        return spec
    return spec.model_copy(update={"text": spec.text.model_copy(update={"megatron": ""})})


def _in_class(spec: Spec, model_class: ModelClass) -> Spec:
    return with_language(spec, named(spec.language, model_class.naming))


def _is_of_class(form: ProducerSpec, model_class: ModelClass) -> bool:
    """Return whether the form has the class's names, or splits its blocks as the class does."""
    if form.spec.language.sublayers and model_class.naming.sublayers:
        return True
    return any(_has_marker(name, model_class) for name in form.links)


def _has_marker(name: str, model_class: ModelClass) -> bool:
    return f".{model_class.marker}." in f".{name}"
