"""Leaving a tied head out, and writing one that has come apart from its embedding."""

from collections.abc import Set

from unshard.converters.catalogue import Replica
from unshard.converters.plan.assembly import Assembly
from unshard.converters.plan.config import is_tied, set_tied
from unshard.converters.plan.heads import generates
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.request import Request
from unshard.converters.sources.settings import TIED


def settle_tying(model: Assembly, adapted: Set[str], request: Request, plan: Plan) -> None:
    """Changes the model's tensors and the request's config. `adapted` are merged into."""
    tensors, config = model.tensors, request.config
    embedding, head = model.names.get("embedding", ""), model.names.get("lm_head")
    if head is None or embedding not in tensors:
        return
    tied = is_tied(config, request.spec)
    if tied is False:
        if model.own.settings.get(TIED):
            tensors.setdefault(head, tensors[embedding])
        return
    if head not in tensors and not (request.spec or _borrows_head(model, request)):
        return
    if tied is None and tensors.get(head, tensors[embedding]).shape != tensors[embedding].shape:
        return

    changed = adapted & {embedding, head}
    if request.lora_settings.fields.get("ensure_weight_tying"):
        changed = changed if head in changed else set()
    elif model.from_base and embedding in model.from_own and _trained_apart(model, embedding):
        tensors.setdefault(head, model.from_base.get(embedding, tensors[embedding]))

    if request.untie or changed:
        tensors.setdefault(head, tensors[embedding])
        set_tied(config, False)
        if tied:
            plan.notes.append(
                "The config ties the head to the embedding, but they have drifted apart: both are "
                "written, and tie_word_embeddings is now false."
            )
    elif copy := tensors.pop(head, None):
        set_tied(config, True)
        if copy != tensors[embedding]:
            plan.tied_copy = Replica(head, tensors[embedding], copy)
    elif tied:
        set_tied(config, True)


def _borrows_head(model: Assembly, request: Request) -> bool:
    """Whether a model that no spec describes, and that stores no head, uses its embedding."""
    shape = model.tensors[model.names["embedding"]].shape
    alike = sum(tensor.shape == shape for tensor in model.tensors.values())
    return generates(request.config) and (alike == 1 or bool(is_tied(request.config, None)))


def _trained_apart(model: Assembly, embedding: str) -> bool:
    """PEFT's `modules_to_save` trains a copy of the embedding, so the head keeps the base's."""
    module = model.in_memory(embedding).removesuffix(".weight")
    return not model.own.megatron and module not in model.own.factors
