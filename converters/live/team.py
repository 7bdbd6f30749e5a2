"""The ranks of torch.distributed's default group, as a team."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from unshard.arch import UnshardError
from unshard.converters.team import Team

T = TypeVar("T")


class TorchTeam(Team):
    def __init__(self) -> None:
        if not dist.is_initialized():
            raise UnshardError("torch.distributed is not initialised. Call this inside the job.")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        backend = str(dist.get_backend())
        cuda = "nccl" in backend or (backend == "undefined" and torch.cuda.is_available())
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        )
        """Where the backend wants the tensors that it sends."""

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def bounds(self, number: int) -> tuple[int, int]:
        """The least and the greatest of the ranks' numbers, in one small message."""
        both = torch.tensor([-number, number], dtype=torch.int64, device=self.device)
        dist.all_reduce(both, dist.ReduceOp.MAX)
        least, greatest = both.tolist()
        return -least, greatest

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known = isinstance(error, UnshardError)
            self.report(str(error) if known else f"{type(error).__name__}: {error}")
            raise
        if failures := self.report(None):
            raise UnshardError(*failures)

    def report(self, failure: str | None) -> list[str]:
        """Tells the other ranks how this one fared, and returns each distinct failure."""
        if not self.bounds(failure is not None)[1]:
            return []
        firsts: dict[str, int] = {}
        for rank, text in enumerate(self.gather(failure)):
            if text is not None:
                firsts.setdefault(text, rank)
        return [f"on rank {rank}: {text}" for text, rank in firsts.items()]


@contextmanager
def launched_team() -> Iterator[TorchTeam]:
    """The job's own group, or one made from the variables that torchrun sets."""
    if dist.is_initialized():
        yield TorchTeam()
        return
    needed = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    if absent := [name for name in needed if name not in os.environ]:
        raise UnshardError(
            f"--distributed needs {', '.join(absent)} in the environment. Start it with torchrun."
        )
    try:
        # Ranks wait for the slowest one's files, which can take hours.
        dist.init_process_group("gloo", timeout=timedelta(days=1))
        yield TorchTeam()
    except RuntimeError as error:
        raise UnshardError(f"the ranks lost contact, so nothing was written: {error}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
