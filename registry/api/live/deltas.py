"""`WeightDeltas`: the elements of a running model that changed since they were last sent."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from unshard.arch import Spec, UnshardError
from unshard.converters.options import HeadChoice, Quantize
from unshard.converters.storage.paths import Location, place, text_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.output_files import parse_size
from unshard.registry.api.live.opening import BUCKET_SIZE, LiveLora, LiveOptions, open_live

if TYPE_CHECKING:
    from unshard.converters.live.deltas import Change
    from unshard.converters.live.live_model import LiveModel


class WeightDeltas:
    """Remember a running model's weights, to give later only the elements that have changed.

    The weights are remembered as `iter_hf_weights` would give them, and the arguments are that
    function's. The ranks' hosts hold one copy of the exported model between them. Every rank must
    make the object and call each of its methods.

    Example:
        deltas = WeightDeltas(model, model.config, dtype="bfloat16", ranks=[0])
        optimizer.step()
        send(deltas.changes())
        deltas.commit()
    """

    def __init__(
        self,
        models: Any,
        config: Any,
        *,
        arch: str | Spec | None = None,
        producer: str | None = None,
        dtype: Any = None,
        quantize: Quantize | None = None,
        head: HeadChoice = "auto",
        lora: LiveLora = "merge",
        ranks: int | Sequence[int] | None = None,
        bucket_size: int | str = BUCKET_SIZE,
        group: Any = None,
        optimizer: Any = None,
        allow_mismatch: bool = False,
        allow_lossy: bool = False,
    ) -> None:
        from unshard.converters.live.baseline import Baseline
        from unshard.converters.live.live_model import Use
        from unshard.converters.live.stream import receivers

        options = LiveOptions(
            arch=arch,
            producer=producer,
            dtype=dtype,
            quantize=quantize,
            head=head,
            lora=lora,
            allow_mismatch=allow_mismatch,
            allow_lossy=allow_lossy,
        )
        self._open = partial(open_live, models, config, options, Use.STREAM, group, optimizer)
        model = self._open()
        self._group = model.group
        with self._group.sync_errors():
            self._to, self._bucket_size = receivers(ranks, self._group), parse_size(bucket_size)
        self._group.require_same((self._to, self._bucket_size))
        self._baseline = Baseline(model, self._bucket_size)
        self._unfinished = False
        """Whether the last changes were left before their end. All ranks agree on this."""
        # The set is weak, so that the other ranks are told as soon as a reader drops its iterator.
        self._iterators: WeakSet[Generator[Change, None, None]] = WeakSet()

    def changes(self) -> "Iterator[Change]":
        """Yield `(name, shape, indices, values)` for each tensor that has changed since the commit.

        `indices` are rising positions in the flattened tensor, and `values` are the new elements
        there. Both are on the model's device. Every rank must iterate to the end.
        """
        from unshard.converters.live.deltas import Transfer
        from unshard.converters.live.stream import drain

        self._begin_send()
        model = self._reopen()
        transfer = Transfer(model, self._baseline, self._to, self._bucket_size, model.device)
        changes = drain(
            transfer.exchange, transfer.buckets, transfer.sink, transfer.arrived, self._finish
        )
        self._iterators.add(changes)
        return changes

    def write(self, folder: Location, version: int) -> StoragePath:
        """Write the changes as a patch for vLLM's `sparse_disk` backend, and return the file.

        The first rank writes it, to a disk or a bucket. Call `commit` afterwards, as after a send.
        """
        import torch

        from unshard.converters.live.deltas import Transfer
        from unshard.converters.live.sparse_disk import patch_path, write_patch

        self._begin_send()
        path = self._group.run_slow(lambda: patch_path(place(folder), version))
        self._group.require_same((text_of(folder), version))
        host = torch.device("cpu")
        write_patch(Transfer(self._reopen(), self._baseline, (0,), self._bucket_size, host), path)
        self._finish()
        return path

    def commit(self) -> None:
        """Take what `changes` or `write` last gave as received, and compare with that from now on.

        Until then, each call gives those elements again, so a send that failed loses nothing.
        """
        self._close_iterators()
        if self._unfinished:
            raise UnshardError(
                "the last changes were not read or written to their end, so committing would "
                "lose some. Call changes() or write() again."
            )
        if not self._all_ranks_agree(committing=True):
            raise UnshardError(
                "another rank is sending the changes again, so they are not committed. "
                "Call changes() or write() again."
            )
        self._baseline.commit()

    def _begin_send(self) -> None:
        """Wait until all ranks begin a send. Any that tries to commit is refused meanwhile.

        A send can fail after its last change was read, and only its own rank then knows of that.
        """
        self._close_iterators()
        while not self._all_ranks_agree(committing=False):
            pass

    def _all_ranks_agree(self, committing: bool) -> bool:
        from unshard.converters.live.torch_group import Meeting

        with self._group.sync_errors(Meeting.SEND_OR_COMMIT):
            pass
        return self._group.bounds(committing) == (committing, committing)

    def _close_iterators(self) -> None:
        """Release the ranks that wait for an iterator which a traceback, say, keeps alive."""
        for iterator in list(self._iterators):
            iterator.close()

    def _finish(self) -> None:
        self._unfinished = False

    def _reopen(self) -> "LiveModel":
        self._unfinished = True
        model = self._open()
        if model.plan.layout != self._baseline.layout:
            raise UnshardError(
                "the model's tensors have changed their names, types or layout since this "
                "WeightDeltas was made. Send the whole model, and make a new WeightDeltas."
            )
        return model
