"""Find the largest values of whole matrices, which NVFP4 needs before it can encode any block."""

import torch

from unshard.converters.live.exchange import Exchange
from unshard.converters.live.live_model import LiveModel
from unshard.converters.live.replica_groups import Ranks
from unshard.converters.live.schedule import Delivery, schedule
from unshard.converters.quant.side_inputs import maxima_in
from unshard.converters.tensors.lazy import Box


def refresh_maxima(model: LiveModel, bucket_size: int) -> None:
    """Give each of the plan's maxima its present value. Every rank must call this."""
    schedules = model.plan.schedules
    if not (maxima := maxima_in(model.hf.all_tensors.values())):
        return
    owners = [number for number, maximum in enumerate(maxima) for _ in maximum.parts]
    if (key := ("maxima", bucket_size, model.copies_differ)) not in schedules:
        everyone = Ranks(range(model.group.size))
        deliveries = (Delivery(part, everyone) for maximum in maxima for part in maximum.parts)
        schedules[key] = schedule(deliveries, model.sources, model.group.rank, bucket_size // 2)
    sink = _Largest(owners, torch.zeros(len(maxima), dtype=torch.float32, device=model.device))
    Exchange(model.group, model.sources, model.local, model.device).run(schedules[key], sink)
    for maximum, value in zip(maxima, sink.values.tolist()):
        maximum.remember(value)


class _Largest:
    """A sink that keeps the largest number among the deliveries of each maximum."""

    def __init__(self, owners: list[int], values: torch.Tensor) -> None:
        self._owners, self.values = owners, values

    def place(self, delivery: int, box: Box) -> None:
        return None

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        self.values[self._owners[delivery]].clamp_(min=block.max())
