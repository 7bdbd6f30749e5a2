"""The live executor: running one bucket with point-to-point messages, which NCCL and gloo share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from unshard.converters.files.casting import overflow
from unshard.converters.live.modules import torch_dtype
from unshard.converters.live.schedule import Bucket, Delivery, Move, Step
from unshard.converters.live.team import TorchTeam
from unshard.converters.plan.plan import Output
from unshard.converters.tensors import Box, Piece

_SMALL = 256 << 10
"""Pieces under this size share a message."""


class Sink(Protocol):
    """Where received blocks go."""

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        """Memory in which the block may be assembled, if the sink has any."""

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None: ...


def view(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return tensor.as_strided(
        piece.shape, piece.strides, int(tensor.storage_offset()) + piece.offset
    )


class Exchange:
    def __init__(
        self,
        team: TorchTeam,
        deliveries: Sequence[Delivery],
        tensors: Sequence[torch.Tensor],
        device: torch.device,
    ) -> None:
        self._team, self._deliveries, self._tensors, self._device = (
            team,
            deliveries,
            tensors,
            device,
        )
        self._inbox = torch.empty(0, dtype=torch.uint8, device=team.device)

    def run(self, bucket: Bucket, sink: Sink) -> None:
        """All that can fail is done before or after the messages, where the ranks agree on it."""
        with self._team.together():
            items = self._allocate(bucket, sink)
            posts, unpack = self._receives(bucket, items)
            posts += self._sends(bucket)
        for request in dist.batch_isend_irecv(posts) if posts else ():
            request.wait()
        with self._team.together():
            for move in bucket.own:
                target = items[move.item][move.piece.slices]
                if move.piece.store is None:
                    target.zero_()
                else:
                    target.copy_(view(self._tensors[move.number], move.piece))
            for target, received in unpack:
                target.copy_(received.view(target.dtype).view(target.shape))
            del posts, unpack
            for step in bucket.steps:
                sink.take(step.delivery, step.box, self._finished(step, bucket, items))

    def _allocate(self, bucket: Bucket, sink: Sink) -> dict[int, torch.Tensor]:
        items = {}
        for step in bucket.steps:
            output = self._deliveries[step.delivery].output
            if not output.computed and output.dtype == output.tensor.dtype:
                place = sink.place(step.delivery, step.box)
                if place is not None and place.device == self._device:
                    items[step.items[0]] = place
        for number, item in enumerate(bucket.items):
            if number not in items:
                dtype = torch_dtype(item.dtype)
                items[number] = torch.empty(item.shape, dtype=dtype, device=self._device)
        return items

    def _receives(
        self, bucket: Bucket, items: dict[int, torch.Tensor]
    ) -> tuple[list[dist.P2POp], list[tuple[torch.Tensor, torch.Tensor]]]:
        """The messages to post, and the pieces to copy out of the inbox afterwards."""
        posts: list[tuple[int, torch.Tensor | slice]] = []
        staged, used = [], 0
        for peer, moves in bucket.receives.items():
            for message in _messages(moves):
                targets = [items[move.item][move.piece.slices] for move in message]
                first = targets[0]
                if (
                    len(targets) == 1
                    and first.is_contiguous()
                    and first.device == self._team.device
                ):
                    posts.append((peer, _bytes(first)))
                    continue
                start = used
                for move, target in zip(message, targets):
                    staged.append((target, slice(used, used + move.nbytes)))
                    used += move.nbytes
                posts.append((peer, slice(start, used)))
                used += -used % 16
        if len(self._inbox) < used:
            self._inbox = self._inbox.new_empty(0)  # Freed first, so that the two never coexist.
            self._inbox = self._inbox.new_empty(used)
        return [
            dist.P2POp(dist.irecv, self._inbox[to] if isinstance(to, slice) else to, peer)
            for peer, to in posts
        ], [(target, self._inbox[part]) for target, part in staged]

    def _sends(self, bucket: Bucket) -> list[dist.P2POp]:
        posts = []
        packed: dict[tuple[Move, ...], torch.Tensor] = {}  # Most go to several ranks.
        for peer, moves in bucket.sends.items():
            for message in map(tuple, _messages(moves)):
                if message not in packed:
                    views = (view(self._tensors[move.number], move.piece) for move in message)
                    parts = [_bytes(part.contiguous()).to(self._team.device) for part in views]
                    packed[message] = parts[0] if len(parts) == 1 else torch.cat(parts)
                posts.append(dist.P2POp(dist.isend, packed[message], peer))
        return posts

    def _finished(self, step: Step, bucket: Bucket, items: dict[int, torch.Tensor]) -> torch.Tensor:
        output, block = self._deliveries[step.delivery].output, items.pop(step.items[0])
        if output.computed:
            operands = {bucket.items[number]: items.pop(number) for number in step.items[1:]}
            block = block.float()
            with torch.autocast(block.device.type, enabled=False):
                output.adjust(block, step.box, lambda operand: operands[operand].float())
        return _cast(block, output)


def _messages(moves: list[Move]) -> Iterator[list[Move]]:
    """Large pieces go alone. Small ones go together, the widest elements first to stay aligned."""
    yield from ([move] for move in moves if move.nbytes >= _SMALL)
    if small := [move for move in moves if move.nbytes < _SMALL]:
        yield sorted(small, key=lambda move: -min(move.nbytes & -move.nbytes, 8))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _cast(block: torch.Tensor, output: Output) -> torch.Tensor:
    cast = block.to(torch_dtype(output.dtype))
    narrowed = cast is not block and cast.element_size() <= block.element_size() and cast.numel()
    suspect = narrowed and not torch.stack(torch.aminmax(cast)).isfinite().all()
    if suspect and (cast.isinf() & block.isfinite()).any():
        raise overflow(output.name, output.dtype)
    return cast
