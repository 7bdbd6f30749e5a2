"""Cut and order a model's tensors so that all ranks take part in casting and quantising them."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby, zip_longest

from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.tensors.computed import Cast, Computed, stored_pieces
from unshard.converters.tensors.lazy import LazyTensor, Piece, Tensors

_EXPERT = re.compile(r"(.*\.\d+\..*?)\.\d+\.")
"""Matches the name of one expert's tensor. Its group is the same for all experts of a layer."""


def cast_by_shard(tensor: LazyTensor) -> LazyTensor:
    """Turn the cast of a whole tensor into a cast of each shard, which its holder can do alone."""
    store = tensor.pieces[0].store if tensor.pieces else None
    if not isinstance(store, Cast) or tensor != store.tensor(tensor.dtype):
        return tensor
    pieces = []
    for part in store.source.pieces:
        shard = replace(store, source=alone(part, store.source)).tensor(tensor.dtype)
        pieces.append(shard.pieces[0]._replace(box=part.box))
    return replace(tensor, pieces=tuple(pieces))


def alone(piece: Piece, tensor: LazyTensor) -> LazyTensor:
    """Return one of a tensor's pieces as a tensor of its own."""
    return LazyTensor.view(piece.store, piece.shape, tensor.dtype, piece.offset, piece.strides)


def experts_in_turns(tensors: Tensors, replica_groups: ReplicaGroups) -> Tensors:
    """Order each layer's computed experts so that their holders take turns.

    In the order of their numbers, many experts in a row are on the same rank, and the other ranks
    would wait while it computes. Layers stay together, and so do a weight and its scales.
    """
    order: list[str] = []
    for layer, run in groupby(tensors, key=_experts_of):
        names = list(run)
        pieces = (piece for name in names for piece in tensors[name].pieces)
        if layer is None or not any(isinstance(piece.store, Computed) for piece in pieces):
            order += names
            continue
        queues: dict[Hashable, list[list[str]]] = defaultdict(list)
        for _, module in groupby(names, key=lambda name: name.rpartition(".")[0]):
            own = list(module)
            first = next(stored_pieces(tensors[own[0]]), None)
            queues[first and replica_groups.holders(first)].append(own)
        for turn in zip_longest(*queues.values(), fillvalue=[]):
            order += (name for module in turn for name in module)
    return {name: tensors[name] for name in order}


def _experts_of(name: str) -> str | None:
    found = _EXPERT.match(name)
    return found[1] if found else None
