"""Filling a running model, from files or from a state dict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from unshard.arch import UnshardError
from unshard.converters.build_model import build_model, gather_sources
from unshard.converters.checks.copies import check_copies, equal
from unshard.converters.findings import Findings
from unshard.converters.hf_model import HfModel
from unshard.converters.live import modules
from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel, refuse_moved_rows, say
from unshard.converters.live.load_plan import apart, find_fills, head_of_its_own, tied_pair
from unshard.converters.live.read_parameters import read_parameters
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Piece, slices


def from_files(model: LiveModel, source: HfModel) -> None:
    """Collective. Each rank reads its share."""
    group, live, findings = model.group, model.hf, Findings(allow_lossy=True)
    with group.sync_errors_slow():
        _check_writable(model)
        # Comparing the source's copies reads whole tensors, so one rank does it for all.
        if group.rank == 0:
            check_copies(source.replicas, None, source.findings)
            refuse_moved_rows(source.findings)
            if (pair := tied_pair(live, model.prepared.parameters, source)) and not equal(*pair):
                raise head_of_its_own()
        fills = find_fills(live, model.prepared.parameters, source, findings)
    model.agree_on([(name, values.dtype, len(values.pieces)) for name, values, _ in fills])
    with group.sync_errors_slow():
        read_parameters(model, fills)
        source.require_unchanged()
    say(group, [*source.origin.dequantised, *findings.remarks])


def from_rank_zero(
    model: LiveModel, state: Mapping[str, torch.Tensor] | None, bucket_size: int
) -> None:
    """Collective. Rank 0 sends each rank the pieces that it holds."""
    group, live, findings = model.group, model.hf, Findings(allow_lossy=True)
    views, tensors = {}, []
    with group.sync_errors():
        _check_writable(model)
        if group.rank == 0:
            if not state:
                raise UnshardError("the state dict is empty on rank 0, which must hold all of it.")
            views, tensors = _views(state), [tensor.detach() for tensor in state.values()]
    stored = Catalogue(naming="hf", tensors=group.first(views), exported=True)
    with group.sync_errors():
        request = replace(model.prepared.request, head=None, any_head=True, lora="merge")
        found = Findings()
        source = build_model(gather_sources(stored, None, request, found), request, apart, found)
        if group.rank == 0 and (pair := tied_pair(live, model.prepared.parameters, source)):
            by_view = dict(zip(views.values(), tensors))
            if not torch.equal(by_view[pair[0]], by_view[pair[1]]):
                raise head_of_its_own()
        fills = find_fills(live, model.prepared.parameters, source, findings)
    parts = [(f.values, piece) for f in fills for piece in f.target.pieces if piece.store]
    deliveries = [
        Delivery(values.crop(p.box), model.prepared.replica_groups(p)) for values, p in parts
    ]
    replica_groups = ReplicaGroups([[0]])
    exchange = Exchange(group, replica_groups, tensors, model.device)
    sink = _Parameters(model, [piece for _, piece in parts])
    exchange.run(schedule(deliveries, replica_groups, group.rank, bucket_size), sink)
    say(group, findings.remarks)


def _check_writable(model: LiveModel) -> None:
    for name, tensor in zip(model.local.names, model.local.tensors):
        modules.check_usable(name, tensor, writing=True)


def _views(state: Mapping[str, torch.Tensor]) -> dict[str, LazyTensor]:
    views = {}
    for number, (name, tensor) in enumerate(state.items()):
        modules.check_usable(name, tensor, writing=True)
        shape, dtype = tuple(tensor.shape), modules.dtype_of(tensor)
        views[name] = LazyTensor.view(Held(0, number), shape, dtype, 0, tensor.stride())
    return views


class _Parameters:
    def __init__(self, model: LiveModel, pieces: Sequence[Piece]) -> None:
        self._model, self._pieces = model, pieces

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        for target in self._model.views(self._pieces[delivery]):
            target[slices(box)].copy_(block)
