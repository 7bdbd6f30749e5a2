"""Leave out a head that equals its embedding, and write one that differs from it."""

from collections.abc import Set
from dataclasses import replace

from unshard.arch import Spec
from unshard.arch.megatron.settings import TIED
from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import Config, class_of, generates, is_tied, with_tying
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora import LoraSettings
from unshard.converters.lora.targets import is_trained_apart
from unshard.converters.tensors.lazy import Equal

COPIES_DIFFER = "tied copies"
"""What a `Mismatch` names in place of a setting if a tied weight's two copies differ."""


def ties_head(config: Config, spec: Spec | None) -> bool:
    """Tell whether the config, or else the default of its class, ties the head to the embedding."""
    return bool(_stated(config, spec))


def _stated(config: Config, spec: Spec | None) -> bool | None:
    stated = is_tied(config, spec)
    if stated is None and (facts := transformers.facts(class_of(config), None)):
        return facts.tied
    return stated


def settle_tying(
    model: HfModel, checkpoint: Contents, adapted: Set[str], lora: LoraSettings, equal: Equal
) -> HfModel:
    """Tie the head to the embedding if they are equal, and untie them if they are not.

    `adapted` names the tensors that adapters will be merged into.
    """
    tensors, run = dict(model.tensors), checkpoint.catalogue.settings.get(TIED)
    embedding, head = model.roles.get("embedding", ""), model.roles.get("lm_head")
    if model.head != "lm" or head is None or embedding not in tensors:
        return model
    stated = _stated(model.config, model.spec)
    if stated is False:
        return replace(model, tensors={head: tensors[embedding]} | tensors) if run else model
    if head not in tensors and not (model.spec or _borrows_head(model, stated)):
        return model
    if stated is None and tensors.get(head, tensors[embedding]).shape != tensors[embedding].shape:
        return model

    changed = adapted & {embedding, head}
    if lora.fields.get("ensure_weight_tying"):
        changed = changed if head in changed else set()
    elif checkpoint.base and is_trained_apart(model, checkpoint, lora):
        tensors.setdefault(head, checkpoint.base.hf_tensors.get(embedding, tensors[embedding]))
    copy = tensors.setdefault(head, tensors[embedding])
    same = not changed and (copy == tensors[embedding] or equal(tensors[embedding], copy))
    # Where values are not read, the run's own setting decides.
    if same or (same is None and run is not False):
        del tensors[head]
        if not stated and head not in model.tensors:
            return model
        return replace(model, tensors=tensors, config=with_tying(model.config, model.spec, True))
    if run and not changed and head in model.tensors:
        model.findings.mismatch(
            "the run ties the head to the embedding, but its two copies differ, so either the "
            "pipeline stages are from different saves or the copies drifted apart in training "
            "(going on writes both, and unties them)",
            COPIES_DIFFER,
        )
    elif stated:
        model.findings.notes.append(
            "The config ties the head to the embedding, but they drifted apart in training. Both "
            "are written and tie_word_embeddings is now false, which keeps the trained model."
        )
    return replace(model, tensors=tensors, config=with_tying(model.config, model.spec, False))


def without_copies(model: HfModel, checkpoint: Contents, equal: Equal) -> HfModel:
    """Leave out what a tied model shares besides its head, as transformers does when it saves."""
    facts = transformers.facts(class_of(model.config), None)
    if model.spec or not facts or not facts.copies or not model.names.known:
        return model
    # An adapter may be on one tensor of a pair, and the two then differ once it is merged.
    if checkpoint.factors or not ties_head(model.config, None):
        return model
    tensors = dict(model.tensors)
    for pair in facts.copies.items():
        copy, original = map(model.names.on_hub, pair)
        held = copy in tensors and original in tensors
        if held and equal(tensors[copy], tensors[original]) is not False:
            del tensors[copy]
    return replace(model, tensors=tensors)


def _borrows_head(model: HfModel, stated: bool | None) -> bool:
    """Tell whether a model that has no spec and stores no head uses its embedding as the head."""
    shape = model.tensors[model.roles["embedding"]].shape
    alike = sum(tensor.shape == shape for tensor in model.tensors.values())
    return generates(model.config) and (alike == 1 or bool(stated))
