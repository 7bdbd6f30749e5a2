"""Guards that are put around steps of Megatron's saver and loader while the manager calls them.

Megatron has no hooks there. Without the guards, a rank that fails or is slow leaves the others
waiting in a collective, until NCCL's watchdog ends the job.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

# Megatron imports its writer only when it first saves, which is too late for `_guarded`.
import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401

from unshard.converters.group import Group
from unshard.tools.manager.failures import jointly

Step = Callable[..., Any]
Place = tuple[str, str]
"""A module, and the name of a function or method in it."""

_MEGATRON, _TORCH = "megatron.core.dist_checkpointing", "torch.distributed.checkpoint"
_FAIL_ON_ANY_RANK = (
    (f"{_MEGATRON}.state_dict_utils", "validate_sharding_integrity"),
    (f"{_MEGATRON}.strategies.common", "TorchCommonSaveStrategy.save_common"),
    (f"{_MEGATRON}.serialization", "save_common"),
    (f"{_MEGATRON}.strategies.torch", "save_state_dict_async_plan"),
    (f"{_MEGATRON}.strategies.filesystem_async", "FileSystemWriterAsync.retrieve_write_results"),
)
_RUN_ONLY_ON_RANK_0 = (
    (f"{_MEGATRON}.strategies.filesystem_async", "FileSystemWriterAsync.finish"),
    (f"{_MEGATRON}.serialization", "save_config"),
)
# megatron-core writes shards with torch's writer from 0.21, and with its own before.
_TORCHS_WRITER = _TORCH, "FileSystemWriter.write_data"
_MEGATRONS_WRITER = f"{_MEGATRON}.strategies.async_utils", "AsyncRequest.execute_sync"
# Newer releases of megatron-core call `load` with `no_dist` themselves.
_OLDER_LOADER = _TORCH, "load_state_dict"


@contextmanager
def saving_jointly(group: Group, doing: str) -> Iterator[None]:
    """Do as `jointly` does, for a block that calls `dist_checkpointing.save`."""
    held: list[Exception] = []

    def shared(step: Step, slow: bool = False) -> Step:
        def run(*args: Any, **kwargs: Any) -> Any:
            with jointly(group, doing, slow):
                result = step(*args, **kwargs)
                if isinstance(result, tuple) and isinstance(result[0], BaseException):
                    raise result[0]  # This is how the writer reports a failure.
            return result

        return run

    def postponed(step: Step) -> Step:
        def run(*args: Any, **kwargs: Any) -> None:
            try:
                step(*args, **kwargs)
            except Exception as error:
                held.append(error)

        return run

    def with_slow_write(execute: Step) -> Step:
        def run(request: Any) -> None:
            # A rank that has nothing to write must still wait for the others.
            write = request.async_fn or (lambda *args, **kwargs: None)
            execute(request._replace(async_fn=shared(write, slow=True)))

        return run

    with (
        jointly(group, doing),
        _guarded(_FAIL_ON_ANY_RANK, shared),
        _guarded(_RUN_ONLY_ON_RANK_0, postponed),
        _guarded([_TORCHS_WRITER], partial(shared, slow=True)),
        _guarded([_MEGATRONS_WRITER], with_slow_write),
    ):
        yield
        if held:
            raise held[0]


@contextmanager
def loading_jointly(group: Group, doing: str) -> Iterator[None]:
    """Do as `jointly` does, for a block that calls `dist_checkpointing.load`.

    Each rank reads its shards by itself, so the block has no collective, and may be slow.
    """
    with (
        jointly(group, doing, slow=True),
        _guarded([_OLDER_LOADER], lambda load: partial(load, no_dist=True)),
    ):
        yield


@contextmanager
def _guarded(places: Sequence[Place], guard: Callable[[Step], Step]) -> Iterator[None]:
    """Replace each step by `guard(step)` inside the block. Skip those that a release lacks."""
    with ExitStack() as undo:
        for module, path in places:
            kind, _, name = path.rpartition(".")
            owner: Any = sys.modules.get(module)
            owner = getattr(owner, kind, None) if kind else owner
            if step := getattr(owner, name, None):
                setattr(owner, name, guard(step))
                undo.callback(setattr, owner, name, step)
        yield
