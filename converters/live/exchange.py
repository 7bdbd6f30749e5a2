"""The live executor: running buckets with the calls that NCCL, HCCL and gloo all have."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from unshard.converters.live.modules import torch_dtype
from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.schedule import ALIGNMENT, EVERYONE, Bucket, Message, Move
from unshard.converters.live.torch_group import TorchGroup
from unshard.converters.live.torch_math import TorchMath
from unshard.converters.tensors.computed import Computed, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor, Piece

_EXCHANGING = 1
"""The step at which ranks meet around a bucket."""
Items = dict[int, torch.Tensor]


class Tensors(Protocol):
    def __getitem__(self, number: int, /) -> torch.Tensor: ...


class Sink(Protocol):
    """Where received blocks go."""

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        """Memory in which the block may be assembled, if the sink has any."""

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None: ...


class _Flight(NamedTuple):
    """A bucket on its way."""

    bucket: Bucket
    items: Items
    data: list[torch.Tensor]
    """Each message's bytes."""
    arrivals: list[tuple[torch.Tensor, torch.Tensor]]
    """What to copy out of them once they are here."""


def view(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return tensor.as_strided(
        piece.shape, piece.strides, int(tensor.storage_offset()) + piece.offset
    )


@dataclass
class Exchange:
    group: TorchGroup
    replica_groups: ReplicaGroups
    tensors: Tensors
    """What this rank sends from."""
    device: torch.device
    """Where blocks are assembled."""
    _scratch: torch.Tensor | None = None

    def run(self, buckets: Sequence[Bucket], sink: Sink) -> None:
        for _ in self.rounds(buckets, sink):
            pass

    def rounds(self, buckets: Sequence[Bucket], sink: Sink) -> Generator[bool, None, None]:
        """Pauses when the sink has a bucket, while the next travels. Yields whether there is one.

        All that can fail is done between the messages, where the ranks agree on it. That
        agreement also satisfies NCCL, whose first call on a group needs every rank.
        """
        flight = None
        for bucket in (*buckets, None):
            with self.group.sync_errors(_EXCHANGING):
                if flight:
                    self._deliver(flight, sink)
                flight = None  # Its memory is free before the next one's is taken.
                flight = bucket and self._pack(bucket, sink)
            requests = self._send(flight) if flight else []
            try:
                yield flight is not None
            finally:
                while requests and dist.is_initialized():
                    requests.pop(0).wait()

    def _deliver(self, flight: _Flight, sink: Sink) -> None:
        bucket, items, data, arrivals = flight
        for move in bucket.own:
            _part(items, move).copy_(self._local(move.piece, move.dtype))
        while arrivals:
            torch.Tensor.copy_(*arrivals.pop())
        data.clear()  # It would keep every item alive.
        for step in bucket.steps:
            sink.take(step.delivery, step.box, self._finished(step.item, bucket, items))

    def _allocate(self, bucket: Bucket, sink: Sink) -> Items:
        places = {step.item: sink.place(step.delivery, step.box) for step in bucket.steps}
        return {
            number: place
            if (place := places.get(number)) is not None and place.device == self.device
            else self._empty(item.tensor)
            for number, item in enumerate(bucket.items)
        }

    def _empty(self, tensor: LazyTensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device=self.device)

    def _pack(self, bucket: Bucket, sink: Sink) -> _Flight:
        messages, items = bucket.messages.values(), self._allocate(bucket, sink)
        direct = [self._direct(message, items) for message in messages]
        sizes = [0 if own is not None else _room(m) for m, own in zip(messages, direct)]
        data, arrivals = [], []
        for message, own, room in zip(messages, direct, self._rooms(sizes)):
            data.append(room[: message.nbytes] if own is None else own)
            sending = message.sender == self.group.rank
            for move, start in message.moves if own is None or sending else ():
                packed = data[-1][start : start + move.nbytes]
                packed = packed.view(torch_dtype(move.dtype)).view(move.piece.shape)
                if sending and own is None:
                    packed.copy_(self._local(move.piece, move.dtype))
                if move.item is not None and message.receiver in (EVERYONE, self.group.rank):
                    arrivals.append((_part(items, move), packed))
        return _Flight(bucket, items, data, arrivals)

    def _direct(self, message: Message, items: Items) -> torch.Tensor | None:
        """The bytes of a tensor that the backend can use as the message."""
        (move, _), *others = message.moves
        if others or isinstance(move.piece.store, Computed):
            return None
        if message.sender != self.group.rank:
            own = None if move.item is None else _part(items, move)
        else:
            own = self._local(move.piece, move.dtype)
        if own is None or not own.is_contiguous() or own.device != self.group.device:
            return None
        return own.as_strided((own.numel(),), (1,)).view(torch.uint8)

    def _rooms(self, sizes: list[int]) -> Sequence[torch.Tensor]:
        """Stretches of the one buffer that serves every bucket."""
        if self._scratch is None or len(self._scratch) < sum(sizes):
            self._scratch = None  # Freed first, so that the two never coexist.
            self._scratch = torch.empty(sum(sizes), dtype=torch.uint8, device=self.group.device)
        return self._scratch[: sum(sizes)].split_with_sizes(sizes)

    def _send(self, flight: _Flight) -> list[Any]:
        requests, by_way = [], defaultdict(list)
        for message, own in zip(flight.bucket.messages.values(), flight.data):
            sender, receiver = message.sender, message.receiver
            if receiver == EVERYONE:
                requests.append(dist.broadcast(own, sender, async_op=True))
            elif sender == self.group.rank:
                by_way[sender, receiver].append(dist.P2POp(dist.isend, own, receiver))
            else:
                by_way[sender, receiver].append(dist.P2POp(dist.irecv, own, sender))
        # HCCL takes one message to and one from each peer in a batch.
        for batch in zip_longest(*by_way.values()):
            requests += dist.batch_isend_irecv(list(filter(None, batch)))
        return requests

    def _local(self, piece: Piece, dtype: DType) -> torch.Tensor:
        """A piece that this rank holds, or holds all the inputs of."""
        if piece.store is None:
            return torch.zeros((), dtype=torch_dtype(dtype), device=self.device)
        if not isinstance(piece.store, Computed):
            return view(self.tensors[self.replica_groups.on(self.group.rank, piece)[0]], piece)
        blocks = []
        for tensor in piece.store.inputs(window(piece)[0]):
            blocks.append(self._empty(tensor))
            for part in tensor.pieces:
                blocks[-1][part.slices].copy_(self._local(part, tensor.dtype))
        return _computed(piece, blocks, dtype)

    def _finished(self, number: int, bucket: Bucket, items: Items) -> torch.Tensor:
        block, (tensor, sums) = items.pop(number), bucket.items[number]
        for piece, inputs in sums:
            blocks = [self._finished(each, bucket, items) for each in inputs]
            block[piece.slices].copy_(_computed(piece, blocks, tensor.dtype))
        return block


def _computed(piece: Piece, blocks: list[torch.Tensor], dtype: DType) -> torch.Tensor:
    assert isinstance(piece.store, Computed)
    box, within = window(piece)
    with torch.autocast(blocks[0].device.type, enabled=False):
        return view(piece.store.compute(TorchMath(), blocks, box, dtype).contiguous(), within)


def _part(items: Items, move: Move) -> torch.Tensor:
    assert move.item is not None
    return items[move.item][move.piece.slices]


def _room(message: Message) -> int:
    return message.nbytes + -message.nbytes % ALIGNMENT
