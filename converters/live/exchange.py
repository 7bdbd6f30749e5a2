"""Run a schedule's buckets, using only the calls that NCCL, HCCL and gloo all have."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from unshard.converters.live.replica_groups import ReplicaGroups
from unshard.converters.live.schedule import ALIGNMENT, EVERYONE, Bucket, Message, Move
from unshard.converters.live.torch_group import Meeting, TorchGroup
from unshard.converters.live.torch_math import TorchMath
from unshard.converters.live.torch_tensors import as_bytes, from_bytes, torch_dtype, view
from unshard.converters.tensors.computed import Cast, Computed, window
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, Held, LazyTensor, Piece

Items = dict[int, torch.Tensor]


class Numbered(Protocol):
    """A rank's tensors, by the numbers that `Held` stores give them."""

    def __getitem__(self, number: int, /) -> torch.Tensor: ...


class Sink(Protocol):
    """Where received blocks go."""

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        """Return memory in which a block may be assembled, if the sink has any."""

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None:
        """Accept a finished block, whose memory the sink may keep."""


class _Flight(NamedTuple):
    """A bucket on its way."""

    bucket: Bucket
    items: Items
    data: list[torch.Tensor]
    """Each message's bytes."""
    arrivals: list[tuple[torch.Tensor, torch.Tensor]]
    """The parts of items to fill once the messages are here, each with its source."""


@dataclass
class Exchange:
    """One rank's part in moving tensors."""

    group: TorchGroup
    replica_groups: ReplicaGroups
    tensors: Numbered
    """What this rank sends from."""
    device: torch.device
    """Where blocks are assembled."""
    math: TorchMath = field(default_factory=TorchMath)
    _scratch: torch.Tensor | None = None
    _ahead: dict[int, torch.Tensor] = field(default_factory=dict)
    """The pieces that were computed before their bucket, by the `id` of their move."""

    def run(self, buckets: Sequence[Bucket], sink: Sink) -> None:
        """Move all the buckets. Every rank must call this."""
        for _ in self.rounds(buckets, sink):
            pass

    def rounds(self, buckets: Sequence[Bucket], sink: Sink) -> Generator[bool, None, None]:
        """Pause whenever the sink has a bucket, and yield whether another one is on its way.

        All that can fail is done between the messages, where the ranks agree on the outcome. That
        agreement also satisfies NCCL, whose first call on a group needs every rank.
        """
        flight = None
        for bucket in (*buckets, None):
            with self.group.sync_errors(Meeting.BUCKET):
                if flight:
                    self._deliver(flight, sink)
                flight = None  # Its memory is free before the next bucket's is taken.
                flight = bucket and self._pack(bucket, sink)
                self.math.catch_up()
            requests = self._send(flight) if flight else []
            try:
                yield flight is not None
            finally:
                while requests and dist.is_initialized():
                    requests.pop(0).wait()

    def values(self, piece: Piece, dtype: DType) -> torch.Tensor:
        """Return a piece that this rank holds, or compute it from inputs that this rank holds."""
        store = piece.store
        if store is None:
            return torch.zeros((), dtype=torch_dtype(dtype), device=self.device)
        if not isinstance(store, Computed):
            number = self.replica_groups.numbers_on(self.group.rank, piece)[0]
            return view(self.tensors[number], piece)
        blocks = []
        for tensor in store.inputs(window(piece)[0]):
            stores = [part.store for part in tensor.pieces]
            # Other arithmetic may overwrite its input, so it gets a copy.
            if isinstance(store, Cast) and len(stores) == 1 and isinstance(stores[0], Held):
                blocks.append(self.values(tensor.pieces[0], tensor.dtype))
                continue
            blocks.append(self._empty(tensor))
            for part in tensor.pieces:
                blocks[-1][part.slices].copy_(self.values(part, tensor.dtype))
        return self._computed(piece, blocks, dtype)

    def _computed(self, piece: Piece, blocks: list[torch.Tensor], dtype: DType) -> torch.Tensor:
        assert isinstance(piece.store, Computed)
        box, within = window(piece)
        with torch.autocast(blocks[0].device.type, enabled=False):
            return view(piece.store.compute(self.math, blocks, box, dtype).contiguous(), within)

    def _deliver(self, flight: _Flight, sink: Sink) -> None:
        bucket, items, data, arrivals = flight
        for move in bucket.own:
            _part(items, move).copy_(self.values(move.piece, move.dtype))
        while arrivals:
            torch.Tensor.copy_(*arrivals.pop())
        data.clear()  # The messages would keep every item alive.
        for step in bucket.steps:
            sink.take(step.delivery, step.box, self._finished(step.item, bucket, items))

    def _finished(self, number: int, bucket: Bucket, items: Items) -> torch.Tensor:
        """Compute an item's joint pieces, now that their inputs are here, and return the item."""
        block, (tensor, joint) = items.pop(number), bucket.items[number]
        for piece, inputs in joint:
            blocks = [self._finished(each, bucket, items) for each in inputs]
            block[piece.slices].copy_(self._computed(piece, blocks, tensor.dtype))
        return block

    def _pack(self, bucket: Bucket, sink: Sink) -> _Flight:
        for move in bucket.ahead:
            self._ahead[id(move)] = self.values(move.piece, move.dtype).contiguous()
        messages, items = bucket.messages.values(), self._allocate(bucket, sink)
        direct = [self._direct(message, items) for message in messages]
        sizes = [0 if own is not None else _room(m) for m, own in zip(messages, direct)]
        data, arrivals = [], []
        for message, own, room in zip(messages, direct, self._rooms(sizes)):
            data.append(room[: message.nbytes] if own is None else own)
            sending = message.sender == self.group.rank
            if own is not None and not sending:
                continue
            for move, start in message.moves:
                packed = from_bytes(data[-1][start:], move.dtype, move.piece.shape)
                if sending and own is None:
                    packed.copy_(self._to_send(move))
                if move.item is not None and message.receiver in (EVERYONE, self.group.rank):
                    arrivals.append((_part(items, move), packed))
        return _Flight(bucket, items, data, arrivals)

    def _to_send(self, move: Move) -> torch.Tensor:
        ready = self._ahead.pop(id(move), None)
        return self.values(move.piece, move.dtype) if ready is None else ready

    def _allocate(self, bucket: Bucket, sink: Sink) -> Items:
        places = {step.item: sink.place(step.delivery, step.box) for step in bucket.steps}
        items = {}
        for number, item in enumerate(bucket.items):
            place = places.get(number)
            usable = place is not None and place.device == self.device
            items[number] = place if place is not None and usable else self._empty(item.tensor)
        return items

    def _empty(self, tensor: LazyTensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device=self.device)

    def _direct(self, message: Message, items: Items) -> torch.Tensor | None:
        """Return the bytes of a tensor that the backend can use as the message, if there is one."""
        (move, _), *others = message.moves
        sending = message.sender == self.group.rank
        if others or (sending and isinstance(move.piece.store, Computed)):
            return None
        if sending:
            own = self.values(move.piece, move.dtype)
        elif move.item is not None:
            own = _part(items, move)
        else:
            return None
        return as_bytes(own) if own.is_contiguous() and own.device == self.group.device else None

    def _rooms(self, sizes: list[int]) -> Sequence[torch.Tensor]:
        """Return stretches of the one buffer that serves every bucket."""
        if self._scratch is None or len(self._scratch) < sum(sizes):
            self._scratch = None  # The old buffer is freed first, so that the two never coexist.
            self._scratch = torch.empty(sum(sizes), dtype=torch.uint8, device=self.group.device)
        return self._scratch[: sum(sizes)].split_with_sizes(sizes)

    def _send(self, flight: _Flight) -> list[Any]:
        """Start a bucket's messages, and return the requests to wait for."""
        ranks, group = self.group.global_ranks, self.group.process_group
        requests, by_way = [], defaultdict(list)
        for message, own in zip(flight.bucket.messages.values(), flight.data):
            sender, receiver = message.sender, message.receiver
            if receiver == EVERYONE:
                requests.append(dist.broadcast(own, ranks[sender], group=group, async_op=True))
            elif sender == self.group.rank:
                by_way[sender, receiver].append(dist.P2POp(dist.isend, own, ranks[receiver], group))
            else:
                by_way[sender, receiver].append(dist.P2POp(dist.irecv, own, ranks[sender], group))
        # HCCL takes one message to and one from each peer in a batch.
        for batch in zip_longest(*by_way.values()):
            requests += dist.batch_isend_irecv(list(filter(None, batch)))
        return requests


def _part(items: Items, move: Move) -> torch.Tensor:
    assert move.item is not None
    return items[move.item][move.piece.slices]


def _room(message: Message) -> int:
    return message.nbytes + -message.nbytes % ALIGNMENT
