"""Leaving a tied head out, and writing one that has come apart from its embedding."""

from collections.abc import Set
from dataclasses import replace

from unshard.arch.megatron.settings import TIED
from unshard.arch.names import transformers
from unshard.converters.configs.hf_config import class_of, generates, is_tied, with_tying
from unshard.converters.findings import Findings
from unshard.converters.hf_model import Model
from unshard.converters.lora import LoraSettings
from unshard.converters.request import Equal


def tied(
    model: Model, adapted: Set[str], lora: LoraSettings, equal: Equal, findings: Findings
) -> Model:
    """`adapted` are the tensors that adapters will be merged into."""
    tensors, run = dict(model.tensors), model.own.settings.get(TIED)
    embedding, head = model.roles.get("embedding", ""), model.roles.get("lm_head")
    if model.head != "lm" or head is None or embedding not in tensors:
        return model
    stated = is_tied(model.config, model.spec)
    if stated is None and (facts := transformers.facts(class_of(model.config), None)):
        stated = facts.tied
    if stated is False:
        return replace(model, tensors={head: tensors[embedding]} | tensors) if run else model
    if head not in tensors and not (model.spec or _borrows_head(model, stated)):
        return model
    if stated is None and tensors.get(head, tensors[embedding]).shape != tensors[embedding].shape:
        return model

    changed = adapted & {embedding, head}
    if lora.fields.get("ensure_weight_tying"):
        changed = changed if head in changed else set()
    elif model.from_base and embedding in model.from_own and _trained_apart(model, embedding):
        tensors.setdefault(head, model.from_base.get(embedding, tensors[embedding]))
    copy = tensors.setdefault(head, tensors[embedding])
    same = not changed and (copy == tensors[embedding] or equal(tensors[embedding], copy))
    # Where the values are not read, the run's word stands for them.
    if same or (same is None and run is not False):
        del tensors[head]
        if not stated and head not in model.tensors:
            return model
        return replace(model, tensors=tensors, config=with_tying(model.config, model.spec, True))
    if stated:
        findings.notes.append(
            "The config ties the head to the embedding, but they have drifted apart: both are "
            "written, and tie_word_embeddings is now false."
        )
    return replace(model, tensors=tensors, config=with_tying(model.config, model.spec, False))


def _borrows_head(model: Model, stated: bool | None) -> bool:
    """Whether a model that no spec describes, and that stores no head, uses its embedding."""
    shape = model.tensors[model.roles["embedding"]].shape
    alike = sum(tensor.shape == shape for tensor in model.tensors.values())
    return generates(model.config) and (alike == 1 or bool(stated))


def _trained_apart(model: Model, embedding: str) -> bool:
    """PEFT's `modules_to_save` trains a copy of the embedding, so the head keeps the base's."""
    module = model.in_memory(embedding).removesuffix(".weight")
    return model.own.adapter_only and not model.own.layout and module not in model.own.factors
