"""A spec as each producer builds it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from unshard.arch.language.parts import Naming, Producer
from unshard.arch.language.spec import Spec

PRODUCERS: tuple[Producer, ...] = get_args(Producer)
_IDENTITY = "model_type", "shares_classes", "overrides", "exhaustive"


class Variant(NamedTuple):
    producers: tuple[str, ...]
    spec: Spec
    """With the namings of these producers applied, and no others left."""


@lru_cache(maxsize=64)
def variants(spec: Spec) -> list[Variant]:
    """The spec's own form first."""
    claimed = {producer for naming in spec.namings for producer in naming.producers}
    plain = spec.producers or tuple(p for p in PRODUCERS if p not in claimed)
    own = [Variant(plain, spec.model_copy(update={"namings": ()}))]
    own += (Variant(n.producers or PRODUCERS, named(own[0].spec, n)) for n in spec.namings)
    return [variant for each in own for variant in _with_text(each)]


def named(spec: Spec, naming: Naming) -> Spec:
    changes: dict[str, Any] = {name: value for name, value in naming if value or value is False}
    changes.pop("producers", None)
    changed = spec.derive(spec.name, **changes)
    return changed.model_copy(update={field: getattr(spec, field) for field in _IDENTITY})


def with_language(spec: Spec, language: Spec) -> Spec:
    if not (spec.text and spec.text.spec):
        return language
    text = spec.text.model_copy(update={"spec": with_language(spec.text.spec, language)})
    return spec.model_copy(update={"text": text})


def _with_text(outer: Variant) -> Iterator[Variant]:
    """One producer builds both the wrapper and the language model in it."""
    if outer.spec.language is outer.spec:
        yield outer
        return
    for inner in variants(outer.spec.language):
        if both := tuple(p for p in outer.producers if p in inner.producers):
            yield Variant(both, with_language(outer.spec, inner.spec))
