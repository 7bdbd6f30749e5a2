"""The forms in which different producers build one family."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from unshard.arch.language.parts import Naming, Producer
from unshard.arch.language.spec import Spec

PRODUCERS: tuple[Producer, ...] = get_args(Producer)
_IDENTITY = "model_type", "shares_classes", "overrides", "exhaustive"


class Variant(NamedTuple):
    """One form of a family, and the producers that build it."""

    producers: tuple[str, ...]
    spec: Spec
    """The spec with these producers' naming applied, and with no other namings left."""


@lru_cache(maxsize=64)
def variants(spec: Spec) -> list[Variant]:
    """Return every form of a family, starting with the spec's own form."""
    claimed = {producer for naming in spec.namings for producer in naming.producers}
    plain = spec.producers or tuple(p for p in PRODUCERS if p not in claimed)
    own = [Variant(plain, spec.model_copy(update={"namings": ()}))]
    own += (Variant(n.producers or PRODUCERS, named(own[0].spec, n)) for n in spec.namings)
    return [variant for each in own for variant in _with_text(each)]


def named(spec: Spec, naming: Naming) -> Spec:
    """Return the spec with one naming applied."""
    changes: dict[str, Any] = {name: value for name, value in naming if value or value is False}
    changes.pop("producers", None)
    changed = spec.derive(spec.name, **changes)
    return changed.model_copy(update={field: getattr(spec, field) for field in _IDENTITY})


def with_language(spec: Spec, language: Spec) -> Spec:
    """Return the spec with its language model replaced."""
    if not (spec.text and spec.text.spec):
        return language
    text = spec.text.model_copy(update={"spec": with_language(spec.text.spec, language)})
    return spec.model_copy(update={"text": text})


def _with_text(outer: Variant) -> Iterator[Variant]:
    """Pair a wrapper's form with each form of its language model that the same producer builds."""
    if outer.spec.language is outer.spec:
        yield outer
        return
    for inner in variants(outer.spec.language):
        if both := tuple(p for p in outer.producers if p in inner.producers):
            yield Variant(both, with_language(outer.spec, inner.spec))
