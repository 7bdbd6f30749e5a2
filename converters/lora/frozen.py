"""Compare the weights that a LoRA run froze with the base's.

An adapter merges into any base of the right shapes. Where the save also holds some frozen weights,
they show whether the base is the run's. A few rows of each are enough for that.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.gather.gatherer import Contents
from unshard.converters.hf_model import HfModel
from unshard.converters.lora.adapter import Adapter
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.targets import is_trained_apart
from unshard.converters.options import LoraMode
from unshard.converters.reading.reader import Reader
from unshard.converters.tensors.computed import cast, operations
from unshard.converters.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from unshard.converters.tensors.lazy import LazyTensor, Tensors
from unshard.converters.tensors.numpy_math import Array

log = logging.getLogger(__name__)
_MOST_COMPARED = 8
_SAMPLE = 1 << 14
_UNRELATED = 0.5
"""Training moves an embedding by less than this share of its size. Unrelated ones are 1.4 apart."""


def check_base(
    adapters: Sequence[Adapter],
    model: HfModel,
    checkpoint: Contents,
    settings: LoraSettings,
    mode: LoraMode,
) -> None:
    """Record a mismatch if the result depends on a base whose weights are not the run's."""
    base = checkpoint.base
    if not base or not (adapters or checkpoint.tokens) or settings.changed_base:
        return
    supplies = any(model.tensors.get(name) is own for name, own in base.hf_tensors.items())
    if not supplies and mode != "adapter":
        return
    theirs = _base_tensors(model, base)
    frozen = {model.names.on_hub(name): tensor for name, tensor in checkpoint.frozen.items()}
    if checkpoint.producer_spec:
        frozen = {x.name: own for x in adapters if (own := checkpoint.hf_tensors.get(x.name))}
    frozen.pop(model.roles.get("score", ""), None)  # A value head starts from random values.
    pairs = {
        name: (tensor, theirs[name])
        for name, tensor in frozen.items()
        if name in theirs and _are_comparable(tensor, theirs[name])
    }
    names = sorted(pairs)
    names = names[:: max(len(names) // _MOST_COMPARED, 1)]
    # Trainers give new values to the rows of some tokens, so one equal sample is enough.
    differing = [name for name in names if not any(map(_are_alike, *_samples(*pairs[name])))]
    differing += _unrelated_embedding(model, checkpoint, theirs, settings)
    log.debug("Compared with the base: %s. Of those, %s differ.", names, differing)
    if differing:
        model.findings.mismatch(
            f"the run froze {listing(dict.fromkeys(differing), 2)} and saved its values, and the "
            "base has other values there, so --base is not the model that the run started from"
        )


def is_unchanged(saved: LazyTensor, original: LazyTensor) -> bool:
    """Tell, by samples, whether a run saved a tensor as it loaded it, in whichever dtype."""
    if saved.shape != original.shape:
        return False
    return all(map(_is_rounded_from, *_samples(saved, original)))


def are_copies(first: LazyTensor, second: LazyTensor) -> bool:
    """Tell, by samples, whether two tensors differ in no more than their dtype."""
    return is_unchanged(first, second) or is_unchanged(second, first)


def values_of(tensor: LazyTensor) -> Array:
    """Read a small tensor. Floating-point values are returned as fp32."""
    dtype = FLOAT32 if tensor.dtype.castable else tensor.dtype
    with Reader() as reader:
        bits = reader.read(cast("", tensor, dtype))
    return bits.view(np.float32) if tensor.dtype.castable else bits


def _base_tensors(model: HfModel, base: Contents) -> Tensors:
    """Return the base's tensors, with the embedding and head that a resize made the model drop."""
    tensors = base.hf_tensors | base.left_out
    if head := base.heads.tensors.get("lm_head") or tensors.get(model.roles.get("embedding", "")):
        tensors[model.roles.get("lm_head", "")] = head
    return tensors


def _are_comparable(saved: LazyTensor, original: LazyTensor) -> bool:
    is_decoded = any(any(operations(tensor)) for tensor in (saved, original))
    have_values = bool(saved.pieces and original.pieces and saved.shape and original.shape)
    return have_values and saved.shape[1:] == original.shape[1:] and not is_decoded


def _samples(first: LazyTensor, second: LazyTensor) -> tuple[list[LazyTensor], list[LazyTensor]]:
    """Return the same three stretches of rows of two tensors."""
    if not first.shape or not first.pieces:
        return [first], [second]
    length = min(first.shape[0], second.shape[0])
    size = max(min(_SAMPLE // prod(first.shape[1:]), -(-length // 3)), 1)
    starts = dict.fromkeys(length * third // 3 for third in range(3))
    spans = [range(start, min(start + size, length)) for start in starts]
    return [first.take(0, span) for span in spans], [second.take(0, span) for span in spans]


def _are_alike(first: LazyTensor, second: LazyTensor) -> bool:
    return _is_rounded_from(first, second) or _is_rounded_from(second, first)


def _is_rounded_from(saved: LazyTensor, original: LazyTensor) -> bool:
    if not saved.pieces:
        return True
    wanted = values_of(saved)
    return any(np.array_equal(wanted, each, equal_nan=True) for each in _as_loaded(original))


def _as_loaded(original: LazyTensor) -> Iterator[Array]:
    """Yield the values that a tensor has in each dtype that a run may load it in."""
    yield values_of(original)
    if original.dtype.castable:
        for dtype in BFLOAT16, FLOAT16:
            with suppress(UnshardError):  # The values overflow, so no run used this dtype.
                yield values_of(cast("", original, dtype))


def _unrelated_embedding(
    model: HfModel, checkpoint: Contents, theirs: Tensors, settings: LoraSettings
) -> list[str]:
    """Return the name of an embedding that PEFT saved for its new size, if it is far from the base.

    The save does not show whether such an embedding was frozen, so it may have moved a little.
    """
    name = model.roles.get("embedding", "")
    saved, original = checkpoint.hf_tensors.get(name), theirs.get(name)
    if not (saved and original and checkpoint.adapter_only) or checkpoint.producer_spec:
        return []
    is_trained = is_trained_apart(model, checkpoint, settings)
    # Only PEFT's own save, with its list of what was trained, suggests that the rest was frozen.
    is_pefts = checkpoint.catalogue.exported and "modules_to_save" in settings.fields
    may_be_trained = checkpoint.catalogue.beside or not is_pefts
    if is_trained or may_be_trained or saved.shape == original.shape:
        return []
    if not _are_comparable(saved, original):
        return []
    ours, others = (values_of(samples[0]) for samples in _samples(saved, original))
    return [name] if np.linalg.norm(ours - others) > _UNRELATED * np.linalg.norm(ours) else []
