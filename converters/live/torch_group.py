"""The ranks of a torch.distributed process group, which share their errors."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from unshard.arch import UnshardError
from unshard.converters.group import Group

T = TypeVar("T")
_FAILED, _BUSY = -1, 1 << 30
"""What a rank reports in place of the number of its step."""
_HEARTBEAT_SECONDS = 0.25
_PATIENCE = timedelta(days=1)
"""How long the ranks wait for the slowest one's files, which can take hours."""
_APART = (
    "the ranks are in different calls. Make every call on all ranks, and read "
    "iter_hf_weights to its end on each, whether the rank receives or not."
)


class Meeting(IntEnum):
    """The steps at which ranks must notice that others are elsewhere. Any other step is 0."""

    BUCKET = 1
    END_OF_STREAM = 2
    SEND_OR_COMMIT = 3


def _backend_device(process_group: Any) -> torch.device:
    """Return the device on which a group's backend wants the tensors that it sends."""
    for entry in str(dist.get_backend_config(process_group)).split(","):
        kind, _, backend = entry.partition(":")
        if kind != "cpu" and backend.endswith("ccl"):
            return torch.device(kind, getattr(torch, kind).current_device())
    return torch.device("cpu")


class TorchGroup(Group):
    """A process group, by default the whole job. Its methods count ranks within the group."""

    reports = 0
    """How often this process has told other ranks how it fared."""

    def __init__(self, process_group: Any = None) -> None:
        if not dist.is_initialized():
            raise UnshardError("torch.distributed is not initialised. Call this inside the job.")
        self.process_group = process_group
        known = process_group is None or isinstance(process_group, dist.ProcessGroup)
        if not known or dist.get_rank(process_group) < 0:
            raise UnshardError(
                "group must be a torch.distributed process group that this rank belongs to."
            )
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.global_ranks: list[int] = dist.get_process_group_ranks(
            dist.group.WORLD if process_group is None else process_group
        )
        self.device = _backend_device(process_group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return values

    def first(self, value: T, rank: int = 0) -> T:
        held = [value if self.rank == rank else None]
        dist.broadcast_object_list(held, self.global_ranks[rank], self.process_group)
        return cast(T, held[0])

    def table(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's numbers. All ranks must give equally many."""
        own = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, self.process_group)
        return torch.stack(rows).tolist()

    def maxima(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return, for each place in an array, the greatest of the ranks' numbers."""
        shared = torch.from_numpy(numbers).to(self.device, copy=True)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.process_group)
        return shared.cpu().numpy()

    def bounds(self, number: int) -> tuple[int, int]:
        """Return the least and the greatest of the ranks' numbers."""
        negated, greatest = self.maxima(np.array([-number, number], np.int64)).tolist()
        return -negated, greatest

    def require_same(self, choices: object) -> None:
        """Refuse if the ranks' choices differ, since each would wait for the wrong messages."""
        least, greatest = self.bounds(zlib.crc32(repr(choices).encode()))
        if least != greatest:
            raise UnshardError(
                "the ranks were given different arguments, paths or configs. Give all the same."
            )

    @contextmanager
    def sync_errors(self, step: int = 0) -> Iterator[None]:
        """Raise any rank's error on all. Ranks that meet here with different steps raise too."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, UnshardError)
            self.report(str(error) if known else f"{type(error).__name__}: {error}")
            raise
        if failures := self.report(None, step):
            raise UnshardError(*failures)

    def run_slow(self, work: Callable[[], T], step: int = 0) -> T:
        """Return the result of `work`, which may be slow, and raise any rank's error on all.

        NCCL's watchdog ends a process that waits long in a collective. So the work runs in a
        thread, and a busy rank keeps answering the others. The work must not use the accelerator.
        """
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(work)
            while not wait([result], _HEARTBEAT_SECONDS).done:
                self.bounds(_BUSY)
        with self.sync_errors(step):
            return result.result()

    @contextmanager
    def sync_errors_slow(self) -> Iterator[None]:
        """Do as `run_slow` does, for a block in this thread. The ranks wait at the job's store."""
        store, own = dist.distributed_c10d._get_default_store(), TorchGroup.reports
        try:
            store.add("unshard/probe", 1)
        except RuntimeError:  # The store is a file on a full disk, so nobody may wait there.
            own = _FAILED
        least, greatest = self.bounds(own)
        TorchGroup.reports = max(TorchGroup.reports, greatest)
        key = f"unshard/{zlib.crc32(repr(self.global_ranks).encode())}/{greatest}"
        with self.sync_errors():
            try:
                yield
            finally:
                if least != _FAILED:
                    if store.add(key, 1) == self.size:
                        store.set(f"{key}/all", "")
                    store.wait([f"{key}/all"], _PATIENCE)

    def report(self, failure: str | None, step: int = 0) -> list[str]:
        """Tell the other ranks how this one fared, and return each distinct failure."""
        TorchGroup.reports += 1
        greatest = _BUSY
        while greatest == _BUSY:
            least, greatest = self.bounds(step if failure is None else _FAILED)
        if least == greatest != _FAILED:
            return []
        firsts: dict[str, int] = {}
        for rank, text in zip(self.global_ranks, self.gather(failure)):
            if text is not None:
                firsts.setdefault(text, rank)
        return [f"on rank {rank}: {text}" for text, rank in firsts.items()] or [_APART]


class Alone(TorchGroup):
    """The only process of a program that has not initialised torch.distributed."""

    def __init__(self) -> None:
        self.process_group, self.global_ranks, self.device = None, [0], torch.device("cpu")

    def gather(self, value: T) -> list[T]:
        return [value]

    def first(self, value: T, rank: int = 0) -> T:
        return value

    def table(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def maxima(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return numbers

    def sync_errors_slow(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.sync_errors()


def job_group(process_group: Any) -> TorchGroup:
    """Return the given group, or else the whole job, which may be one process with no group."""
    alone = process_group is None and not (dist.is_available() and dist.is_initialized())
    return Alone() if alone else TorchGroup(process_group)


class _OwnGroup(TorchGroup):
    """A group that unshard made. Its timeout is long, and it notices at once if a rank dies."""

    def sync_errors_slow(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.sync_errors()


@contextmanager
def launched_group() -> Iterator[TorchGroup]:
    """Yield the job's own group, or one that is made from the variables that torchrun sets."""
    if dist.is_initialized():
        yield TorchGroup()
        return
    needed = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    if absent := [name for name in needed if name not in os.environ]:
        raise UnshardError(
            f"--distributed needs {', '.join(absent)} in the environment. Start it with torchrun."
        )
    try:
        dist.init_process_group("gloo", timeout=_PATIENCE)
        yield _OwnGroup()
    except RuntimeError as error:
        raise UnshardError(f"the ranks lost contact, so nothing was written: {error}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
