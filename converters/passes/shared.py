"""Leaving out what a tied model shares besides its head, as transformers does on saving."""

from dataclasses import replace

from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import class_of, is_tied
from unshard.converters.hf_model import Model
from unshard.converters.request import Equal


def without_copies(model: Model, equal: Equal) -> Model:
    facts = transformers.facts(class_of(model.config), None)
    if model.spec or not facts or not facts.copies or not model.own.hub.known:
        return model
    stated = is_tied(model.config, None)
    # An adapter may be on one of a pair, which then comes apart.
    if model.own.factors or not (facts.tied if stated is None else stated):
        return model
    tensors = dict(model.tensors)
    for pair in facts.copies.items():
        copy, original = map(model.on_hub, pair)
        held = copy in tensors and original in tensors
        if held and equal(tensors[copy], tensors[original]) is not False:
            del tensors[copy]
    return replace(model, tensors=tensors)
