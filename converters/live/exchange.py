"""The live executor: running one bucket with point-to-point messages, which NCCL and gloo share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from unshard.converters.files.casting import overflow
from unshard.converters.live.modules import torch_dtype
from unshard.converters.live.schedule import ALIGNMENT, Bucket, Delivery, Message, Move, Step
from unshard.converters.live.team import TorchTeam
from unshard.converters.plan.plan import Output
from unshard.converters.tensors import Box, Piece

_EXCHANGING = 1
"""The step at which ranks meet around a bucket."""


class Sink(Protocol):
    """Where received blocks go."""

    def place(self, delivery: int, box: Box) -> torch.Tensor | None:
        """Memory in which the block may be assembled, if the sink has any."""

    def take(self, delivery: int, box: Box, block: torch.Tensor) -> None: ...


def view(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    return tensor.as_strided(
        piece.shape, piece.strides, int(tensor.storage_offset()) + piece.offset
    )


@dataclass
class Exchange:
    team: TorchTeam
    deliveries: Sequence[Delivery]
    tensors: Sequence[torch.Tensor]
    """What this rank sends from."""
    device: torch.device
    """Where blocks are assembled."""
    _scratch: torch.Tensor | None = None

    def run(self, bucket: Bucket, sink: Sink) -> None:
        """All that can fail is done before or after the messages, where the ranks agree on it.

        That agreement also satisfies NCCL, whose first call on a group needs every rank.
        """
        with self.team.together(_EXCHANGING):
            items = self._allocate(bucket, sink)
            posts, arrivals = self._posts(bucket, items)
        for request in dist.batch_isend_irecv(posts) if posts else ():
            request.wait()
        with self.team.together(_EXCHANGING):
            self._assemble(bucket, items, arrivals)
            del posts, arrivals  # They would keep every item alive.
            for step in bucket.steps:
                sink.take(step.delivery, step.box, self._finished(step, bucket, items))

    def _allocate(self, bucket: Bucket, sink: Sink) -> dict[int, torch.Tensor]:
        items = {}
        for step in bucket.steps:
            output = self.deliveries[step.delivery].output
            if not output.computed and output.dtype == output.tensor.dtype:
                place = sink.place(step.delivery, step.box)
                if place is not None and place.device == self.device:
                    items[step.items[0]] = place
        for number, item in enumerate(bucket.items):
            if number not in items:
                dtype = torch_dtype(item.dtype)
                items[number] = torch.empty(item.shape, dtype=dtype, device=self.device)
        return items

    def _posts(
        self, bucket: Bucket, items: dict[int, torch.Tensor]
    ) -> tuple[list[dist.P2POp], list[tuple[torch.Tensor, torch.Tensor]]]:
        """The messages to post, and the pieces to copy out of them once they have arrived."""
        incoming = [
            (
                dist.irecv,
                message,
                [items[move.item][move.piece.slices] for move, _ in message.moves],
            )
            for message in bucket.receives.values()
        ]
        outgoing = [
            (dist.isend, message, [self._held(move) for move, _ in message.moves])
            for message in bucket.sends.values()
        ]
        messages = [*incoming, *outgoing]
        sizes = [0 if self._is_direct(parts) else _room(message) for _, message, parts in messages]
        posts: list[dist.P2POp] = []
        arrivals = []
        for (post, message, parts), data in zip(messages, self._rooms(sizes)):
            if self._is_direct(parts):
                data = parts[0].as_strided((parts[0].numel(),), (1,)).view(torch.uint8)
            else:
                data = data[: message.nbytes]
                for part, (move, start) in zip(parts, message.moves):
                    packed = data[start : start + move.nbytes].view(part.dtype).view(part.shape)
                    if post is dist.isend:
                        packed.copy_(part)
                    else:
                        arrivals.append((part, packed))
            posts += (dist.P2POp(post, data, peer) for peer in message.peers)
        return posts, arrivals

    def _held(self, move: Move) -> torch.Tensor:
        return view(self.tensors[move.number], move.piece)

    def _is_direct(self, parts: list[torch.Tensor]) -> bool:
        """Whether the backend can use the tensor's own memory."""
        return len(parts) == 1 and parts[0].is_contiguous() and parts[0].device == self.team.device

    def _rooms(self, sizes: list[int]) -> Sequence[torch.Tensor]:
        """Stretches of the one buffer that serves every bucket."""
        if self._scratch is None or len(self._scratch) < sum(sizes):
            self._scratch = None  # Freed first, so that the two never coexist.
            self._scratch = torch.empty(sum(sizes), dtype=torch.uint8, device=self.team.device)
        return self._scratch[: sum(sizes)].split_with_sizes(sizes)

    def _assemble(
        self,
        bucket: Bucket,
        items: dict[int, torch.Tensor],
        arrivals: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        for move in bucket.own:
            target = items[move.item][move.piece.slices]
            if move.piece.store is None:
                target.zero_()
            else:
                target.copy_(self._held(move))
        for target, packed in arrivals:
            target.copy_(packed)

    def _finished(self, step: Step, bucket: Bucket, items: dict[int, torch.Tensor]) -> torch.Tensor:
        output, block = self.deliveries[step.delivery].output, items.pop(step.items[0])
        if output.computed:
            operands = {bucket.items[number]: items.pop(number) for number in step.items[1:]}
            block = block.float()
            with torch.autocast(block.device.type, enabled=False):
                output.adjust(block, step.box, lambda operand: operands[operand].float())
        return _cast(block, output)


def _room(message: Message) -> int:
    return message.nbytes + -message.nbytes % ALIGNMENT


def _cast(block: torch.Tensor, output: Output) -> torch.Tensor:
    cast = block.to(torch_dtype(output.dtype))
    narrowed = cast is not block and cast.element_size() <= block.element_size() and cast.numel()
    suspect = narrowed and not torch.stack(torch.aminmax(cast)).isfinite().all()
    if suspect and (cast.isinf() & block.isfinite()).any():
        raise overflow(output.name, output.dtype)
    return cast
