"""The ranks of torch.distributed's default group, as a team."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.converters.group import Group

T = TypeVar("T")
_FAILED = -1
_PATIENCE = timedelta(days=1)
"""Ranks wait for the slowest one's files, which can take hours."""
_APART = (
    "the ranks are in different calls. Make every call on all ranks, and read "
    "iter_hf_weights to its end on each, whether it receives or not."
)


def _backend_device() -> torch.device:
    """Where the backend wants the tensors that it sends: NCCL and its kin on their accelerator."""
    for entry in str(dist.get_backend_config()).split(","):
        kind, _, backend = entry.partition(":")
        if kind != "cpu" and backend.endswith("ccl"):
            return torch.device(kind, getattr(torch, kind).current_device())
    return torch.device("cpu")


class TorchGroup(Group):
    rounds = 0
    """How often this process has told the others how it fared."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            raise UnshardError("torch.distributed is not initialised. Call this inside the job.")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = _backend_device()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def first(self, value: T, rank: int = 0) -> T:
        held = [value if self.rank == rank else None]
        dist.broadcast_object_list(held, rank)
        return cast(T, held[0])

    def table(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, in one small message."""
        own = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own)
        return torch.stack(rows).tolist()

    def bounds(self, number: int) -> tuple[int, int]:
        """The least and the greatest of the ranks' numbers, in one small message."""
        both = torch.tensor([-number, number], dtype=torch.int64, device=self.device)
        dist.all_reduce(both, dist.ReduceOp.MAX)
        least, greatest = both.tolist()
        return -least, greatest

    @contextmanager
    def sync_errors(self, step: int = 0) -> Iterator[None]:
        """Ranks that meet here with different `step`s have lost each other, and all raise."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, UnshardError)
            self.report(str(error) if known else f"{type(error).__name__}: {error}")
            raise
        if failures := self.report(None, step):
            raise UnshardError(*failures)

    @contextmanager
    def sync_errors_slow(self) -> Iterator[None]:
        """`together`, for a block that may take one rank longer than the group's timeout.

        NCCL's watchdog ends a process that waits in a collective, so these wait at the store.
        """
        store, own = dist.distributed_c10d._get_default_store(), TorchGroup.rounds
        try:
            store.add("unshard/probe", 1)
        except RuntimeError:  # A store in a file, on a full disk. Nobody may wait there for us.
            own = _FAILED
        least, greatest = self.bounds(own)
        TorchGroup.rounds = max(TorchGroup.rounds, greatest)
        key = f"unshard/{greatest}"
        with self.sync_errors():
            try:
                yield
            finally:
                if least != _FAILED:
                    if store.add(key, 1) == self.size:
                        store.set(f"{key}/all", "")
                    store.wait([f"{key}/all"], _PATIENCE)

    def report(self, failure: str | None, step: int = 0) -> list[str]:
        """Tells the other ranks how this one fared, and returns each distinct failure."""
        TorchGroup.rounds += 1
        least, greatest = self.bounds(step if failure is None else _FAILED)
        if least == greatest != _FAILED:
            return []
        firsts: dict[str, int] = {}
        for rank, text in enumerate(self.gather(failure)):
            if text is not None:
                firsts.setdefault(text, rank)
        return [f"on rank {rank}: {text}" for text, rank in firsts.items()] or [_APART]


class _OwnGroup(TorchGroup):
    def sync_errors_slow(self) -> Any:
        """Its group waits long enough, and notices at once if a rank dies."""
        return self.sync_errors()


@contextmanager
def launched_group() -> Iterator[TorchGroup]:
    """The job's own group, or one made from the variables that torchrun sets."""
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
