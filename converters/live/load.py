"""Filling a running model: its export plan, read from right to left."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from unshard.arch import UnshardError
from unshard.converters.catalogue import Catalogue
from unshard.converters.live import modules
from unshard.converters.live.exchange import Exchange, view
from unshard.converters.live.fills import Fill, find_fills
from unshard.converters.live.model import LiveModel, say
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.live.survey import Holders
from unshard.converters.plan.plan import Plan
from unshard.converters.plan.planner import make_plan
from unshard.converters.plan.request import Weights
from unshard.converters.tensors import Box, Held, LazyTensor, Piece, slices
from unshard.converters.values import Values, boxes


def from_files(model: LiveModel, source: Plan) -> None:
    """Collective. Each rank reads the pieces that it holds, and no others."""
    with model.team.together():
        fills, notes = find_fills(model.planned, source)
    sink = _Parameters(model, fills)
    with model.team.together(), Values() as values:
        for number, (output, piece) in enumerate(fills):
            for box in boxes(output) if sink.views(piece) else ():
                block = torch.from_numpy(values.bits(output, box).view(np.uint8))
                sink.take(number, box, block.view(modules.torch_dtype(output.dtype)))
    say(model.team, notes)


def from_rank_zero(
    model: LiveModel, state: Mapping[str, torch.Tensor] | None, bucket_size: int
) -> None:
    """Collective. Rank 0 sends each rank the pieces that it holds."""
    team, source, tensors = model.team, None, []
    with team.together():
        if team.rank == 0:
            if not state:
                raise UnshardError("the state dict is empty on rank 0, which must hold all of it.")
            source, tensors = _plan_of(model, state), [t.detach() for t in state.values()]
    source = team.first(source)
    with team.together():
        assert source is not None
        fills, notes = find_fills(model.planned, source)
    holders = model.planned.survey.holders
    deliveries = [Delivery(output, tuple(sorted(holders(piece)))) for output, piece in fills]
    exchange = Exchange(team, deliveries, tensors, model.device)
    for bucket in schedule(deliveries, Holders([[0]]), team.rank, bucket_size):
        exchange.run(bucket, _Parameters(model, fills))
    say(team, notes)


def _plan_of(model: LiveModel, state: Mapping[str, torch.Tensor]) -> Plan:
    catalogue = Catalogue(naming="hf")
    for number, (name, tensor) in enumerate(state.items()):
        modules.check_usable(name, tensor)
        shape, dtype = tuple(tensor.shape), modules.dtype_of(tensor)
        catalogue.add(name, LazyTensor.view(Held(0, number), shape, dtype, 0, tensor.stride()))
    # The config describes the model, whose head may not be the state dict's.
    config = model.planned.request.config | {"architectures": None}
    request = replace(model.planned.request, config=config, head=None, lora="merge", untie=False)
    plan = make_plan(Weights(catalogue), None, request)
    if twin := plan.tied_copy:
        by_view = dict(zip(catalogue.tensors.values(), state.values()))
        if not torch.equal(by_view[twin.kept], by_view[twin.copy]):
            return make_plan(Weights(catalogue), None, replace(request, untie=True))
    return plan


class _Parameters:
    def __init__(self, model: LiveModel, fills: Sequence[Fill]) -> None:
        self._model, self._fills = model, fills

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        for target in self.views(self._fills[delivery].piece):
            target[slices(box)].copy_(block)

    def views(self, piece: Piece) -> list[torch.Tensor]:
        """Wherever this rank holds the piece."""
        numbers = self._model.planned.survey.holders.on(self._model.team.rank, piece)
        return [view(self._model.local.tensors[number], piece) for number in numbers]
