"""Fill a running model from a checkpoint's files, or from a state dict on the first rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from unshard.arch import UnshardError
from unshard.converters.build_model import build_model, gather_sources
from unshard.converters.checks import copies
from unshard.converters.configs.hf_config import Config, with_head
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel
from unshard.converters.live.exchange import Exchange
from unshard.converters.live.fills import Fill, find_fills
from unshard.converters.live.live_model import LiveModel, warn
from unshard.converters.live.read_parameters import read_parameters
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.live.torch_tensors import check_usable, dtype_of, torch_dtype, view
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Piece, Tensors, slices, unread


def keeping_heads(a: LazyTensor, b: LazyTensor) -> bool:
    """Be the `Equal` of a source that is to be loaded, which reads only to compare with zeros.

    The source keeps every head that it stores, and `find_fills` compares those that matter.
    """
    return a == b if any(piece.store for piece in b.pieces) else copies.equal(a, b)


def source_config(model: LiveModel) -> Config:
    """Return the config for a source that has none. Its class leaves the source any head."""
    request = model.plan.request
    return with_head(request.config, request.spec, "lm", 0)


def from_files(model: LiveModel, source: HfModel) -> None:
    """Fill the model from a source's files. Every rank must call this, and reads its own share."""
    group, findings = model.group, _findings(model)

    def fills() -> list[Fill]:
        return find_fills(model.plan, source, unread if group.rank else copies.equal, findings)

    found = group.run_slow(fills)
    group.require_same([(name, values.dtype, len(values.pieces)) for name, values, _ in found])
    read_parameters(model, found)
    group.run_slow(source.require_unchanged)
    with group.sync_errors():
        warn(group, [*source.origin.dequantised, *findings.remarks])


def from_first_rank(
    model: LiveModel, state: Mapping[str, torch.Tensor] | None, bucket_size: int
) -> None:
    """Fill the model from the first rank's state dict, by sending each rank its own pieces."""
    group, findings = model.group, _findings(model)
    views, tensors = {}, []
    with group.sync_errors():
        if group.rank == 0:
            if not state:
                raise UnshardError("the state dict is empty on rank 0, which must hold all of it.")
            views, tensors = _views(state), [tensor.detach() for tensor in state.values()]
    stored = Catalogue(naming="hf", tensors=group.first(views), exported=True)

    def values(tensor: LazyTensor) -> torch.Tensor:
        whole = torch.zeros(tensor.shape, dtype=torch_dtype(tensor.dtype))
        for piece in tensor.pieces:
            if isinstance(piece.store, Held):
                whole[piece.slices].copy_(view(tensors[piece.store.number], piece))
        return whole

    def equal(a: LazyTensor, b: LazyTensor) -> bool | None:
        return None if group.rank else torch.equal(values(a), values(b))

    with group.sync_errors():
        config, of_source = source_config(model), _findings(model)
        request = replace(model.plan.request, config=config, any_head=False, lora="merge")
        contents = gather_sources(stored, None, request, of_source)
        source = build_model(contents, request, LazyTensor.__eq__, of_source)
        of_source.refuse()
        fills = find_fills(model.plan, source, equal, findings)
    parts = [(f.values, piece) for f in fills for piece in f.target.pieces if piece.store]
    holders = model.plan.replica_groups.holders
    deliveries = [Delivery(t.crop(piece.box), holders(piece)) for t, piece in parts]
    first_rank = ReplicaGroups([[0]])
    exchange = Exchange(group, first_rank, tensors, model.device)
    sink = _Parameters(model, [piece for _, piece in parts])
    exchange.run(schedule(deliveries, first_rank, group.rank, bucket_size), sink)
    with group.sync_errors():
        warn(group, findings.remarks)


def _findings(model: LiveModel) -> Findings:
    """Return empty findings that let pass what the user allowed."""
    allowed = model.hf.findings
    return Findings(allow_mismatch=allowed.allow_mismatch, allow_lossy=allowed.allow_lossy)


def _views(state: Mapping[str, torch.Tensor]) -> Tensors:
    views = {}
    for number, (name, tensor) in enumerate(state.items()):
        check_usable(name, tensor, writing=True)
        shape, dtype = tuple(tensor.shape), dtype_of(tensor)
        views[name] = LazyTensor.view(Held(0, number), shape, dtype, 0, tensor.stride())
    return views


class _Parameters:
    """A sink that copies each delivery into the places where this rank holds a piece."""

    def __init__(self, model: LiveModel, pieces: Sequence[Piece]) -> None:
        self._model, self._pieces = model, pieces

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        for target in self._model.views(self._pieces[delivery]):
            target[slices(box)].copy_(block)
