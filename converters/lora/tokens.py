"""Merge PEFT's trainable tokens: rows of an embedding or a head that the run trained alone."""

import logging
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing, spans
from unshard.converters.findings import about
from unshard.converters.gather.gatherer import Contents
from unshard.converters.lora.run_model import with_root
from unshard.converters.lora.settings import LoraSettings
from unshard.converters.lora.targets import is_saved
from unshard.converters.tensors.computed import cast
from unshard.converters.tensors.lazy import LazyTensor, concat

log = logging.getLogger(__name__)


def merge_tokens(checkpoint: Contents, settings: LoraSettings, tied: bool) -> None:
    """Give the checkpoint each matrix that has trainable tokens, with the trained rows in place.

    This comes before the config is corrected, because new tokens may add rows to the matrix.
    `tied` says whether the config ties the head to the embedding.
    """
    indexes = token_indexes(checkpoint, settings)
    if not indexes or checkpoint.lacks_base:
        return
    names = {checkpoint.hf_names.on_hub(f"{module}.weight"): module for module in indexes}
    embedding, head = (checkpoint.heads.names.get(role, "") for role in ("embedding", "lm_head"))
    # A tied head follows the embedding, unless it has tokens of its own or was trained whole.
    trained_apart = head in checkpoint.saved or is_saved(head, settings)
    if tied and embedding in names and head not in names and not trained_apart:
        checkpoint.heads.tensors.pop("lm_head", None)
    matrices = {}
    for name, module in names.items():
        found = (
            source.heads.tensors.get("lm_head") or (source.body.get(embedding) if tied else None)
            if name == head
            else source.body.get(name)
            for source in checkpoint.with_base
        )
        with about(f"the trainable tokens of {module}"):
            matrix = next(filter(None, found), None)
            matrices[name] = _with_rows(name, matrix, checkpoint.tokens[module], indexes[module])
        log.debug("The rows %s of %s are trainable tokens.", spans(indexes[module]), name)
    if head in matrices:
        checkpoint.heads.tensors["lm_head"] = matrices.pop(head)
    checkpoint.body |= matrices


def token_indexes(checkpoint: Contents, settings: LoraSettings) -> dict[str, list[int]]:
    """Return the ids of the trainable tokens of each module that the config gives some.

    PEFT's list means the input embedding. A tied head shares its rows, and is not returned.
    """
    stated = settings.fields.get("trainable_token_indices") or settings.fields.get("token_indices")
    modules = list(checkpoint.tokens)
    if modules and not stated:
        raise UnshardError(
            f"the checkpoint holds trainable tokens for {listing(modules)}, and no file says which "
            "ids they have. Put the run's adapter_config.json, which has trainable_token_indices, "
            "beside the checkpoint."
        )
    if not stated or not (modules or checkpoint.factors):
        return {}
    head = checkpoint.heads.names.get("lm_head")
    inputs = [each for each in modules if checkpoint.hf_names.on_hub(f"{each}.weight") != head]
    indexes: dict[str, Any] = {}
    if isinstance(stated, dict):
        for target, ids in stated.items():
            own = [each for each in modules if with_root(each, checkpoint.moves).endswith(target)]
            # PEFT ties two layers that have the same ids, and saves the rows once.
            if not own and list(stated.values()).count(ids) == 1:
                raise _lacks(f"for {target}")
            indexes |= dict.fromkeys(own, ids)
    else:
        indexes = dict.fromkeys(inputs or modules, stated)
    if not indexes:
        raise _lacks("at all")
    if unknown := [each for each in inputs if each not in indexes]:
        raise UnshardError(
            f"the checkpoint holds trainable tokens for {listing(unknown)}, which the config's "
            "trainable_token_indices does not name. Give the run's adapter_config.json."
        )
    for ids in indexes.values():
        if not isinstance(ids, list) or not all(type(each) is int and each >= 0 for each in ids):
            raise UnshardError("trainable_token_indices must hold lists of token ids. Correct it.")
    return indexes


def _lacks(where: str) -> UnshardError:
    return UnshardError(
        f"the adapter's config has trainable_token_indices, but the adapter holds no trainable "
        f"tokens {where}. The save is incomplete; use another."
    )


def _with_rows(
    name: str, matrix: LazyTensor | None, rows: LazyTensor, indexes: list[int]
) -> LazyTensor:
    """Return the matrix with `rows` at `indexes`. They may continue past its last row."""
    if matrix is None or len(matrix.shape) != 2 or not matrix.dtype.castable:
        raise UnshardError(f"the base has no matrix {name}. Check that the base is the run's.")
    if rows.shape != (len(indexes), matrix.shape[1]) or not rows.dtype.castable:
        raise UnshardError(
            f"they are {list(rows.shape)}, but the config names {len(indexes)} tokens, and {name} "
            f"has {matrix.shape[1]} columns. Check the base and adapter_config.json."
        )
    rows, parts, done = cast(name, rows, matrix.dtype), [], 0
    for start, own in _runs(indexes):
        if start > max(done, matrix.shape[0]):
            raise UnshardError(
                f"the run resized {name}, and neither the adapter nor the base holds its rows "
                f"{max(done, matrix.shape[0])} to {start - 1}. Save the adapter with "
                "save_embedding_layers=True, or give the resized model as --base."
            )
        parts += [matrix.take(0, range(done, start)), rows.take(0, own)]
        done = start + len(own)
    parts.append(matrix.take(0, range(done, matrix.shape[0])))
    return concat([part for part in parts if part.shape[0]])


def _runs(indexes: list[int]) -> list[tuple[int, range]]:
    """Group ascending ids that are neighbours in the list too: the first id, and the positions."""
    runs: list[tuple[int, range]] = []
    for index, position in sorted({index: at for at, index in enumerate(indexes)}.items()):
        if runs and (index, position) == (runs[-1][0] + len(runs[-1][1]), runs[-1][1].stop):
            runs[-1] = runs[-1][0], range(runs[-1][1].start, position + 1)
        else:
            runs.append((index, range(position, position + 1)))
    return runs
