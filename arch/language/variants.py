"""Work out the form in which each producer builds a family."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from unshard.arch.language.parts import Naming
from unshard.arch.language.spec import Spec

PRODUCERS = "bridge", "megatron-lm", "mbridge", "swift", "slime"
"""The producers that every spec knows. A spec adds another by using its name."""
_IDENTITY = "model_type", "shares_classes", "overrides"


class Variant(NamedTuple):
    """One form of a family, and the producers that build this form."""

    producers: tuple[str, ...]
    spec: Spec
    """The family's spec with the naming of these producers applied, and no other namings left."""


@lru_cache(maxsize=256)
def variants(spec: Spec) -> list[Variant]:
    """Return every form of the family. If a producer builds the spec's own rules, that is first."""
    known = _known_producers(spec)
    outer = _own_variants(spec, known)
    if spec.language is spec:
        return outer
    # One producer builds both the wrapper and the language model inside the wrapper.
    inner = _own_variants(spec.language, known)
    return [
        Variant(both, with_language(wrapper.spec, language.spec))
        for wrapper in outer
        for language in inner
        if (both := tuple(name for name in wrapper.producers if name in language.producers))
    ]


def own_form(spec: Spec) -> Spec | None:
    """Return the form that the spec's own rules give, if any producer builds that form.

    None does if the wrapper's producers all have another naming for the language model.
    """
    first = variants(spec)[0]
    outer = _own_variants(spec, _known_producers(spec))[0]
    inner = _own_variants(spec.language, _known_producers(spec))[0]
    return first.spec if {*outer.producers} & {*inner.producers} else None


def without_release(producer: str) -> str:
    """Return a producer's name without its release: `bridge` for `bridge-0.6`."""
    return re.sub(r"-\d[\d.]*$", "", producer)


def named(spec: Spec, naming: Naming) -> Spec:
    """Return the spec with the naming's changes applied."""
    changes: dict[str, Any] = {name: value for name, value in naming if value or value is False}
    changes.pop("producers", None)
    changed = spec.derive(spec.name, **changes)
    return changed.model_copy(update={field: getattr(spec, field) for field in _IDENTITY})


def with_language(spec: Spec, language: Spec) -> Spec:
    """Return the spec with another language model in place of its own."""
    if not (spec.text and spec.text.spec):
        return language
    text = spec.text.model_copy(update={"spec": with_language(spec.text.spec, language)})
    return spec.model_copy(update={"text": text})


def _known_producers(spec: Spec) -> tuple[str, ...]:
    declared = *_declared_producers(spec), *_declared_producers(spec.language)
    return tuple(dict.fromkeys((*PRODUCERS, *declared)))


def _declared_producers(spec: Spec) -> Iterator[str]:
    yield from spec.producers
    for naming in spec.namings:
        yield from naming.producers


def _own_variants(spec: Spec, known: tuple[str, ...]) -> list[Variant]:
    """Apply each of the spec's namings, and leave its language model as it is."""
    declared = set(_declared_producers(spec))
    silent = [name for name in known if name not in declared]

    def with_releases(producers: tuple[str, ...]) -> tuple[str, ...]:
        """Add the older releases that this spec does not tell apart from the current ones."""
        return *producers, *(name for name in silent if without_release(name) in producers)

    unclaimed = tuple(name for name in silent if without_release(name) not in declared)
    plain = spec.model_copy(update={"namings": ()})
    return [
        Variant(with_releases(spec.producers) or unclaimed, plain),
        *(Variant(with_releases(n.producers) or known, named(plain, n)) for n in spec.namings),
    ]
