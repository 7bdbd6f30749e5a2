"""Raise one rank's error on all ranks, even from inside Megatron's saver."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from unshard.arch import UnshardError
from unshard.converters.group import Group

Step = Callable[..., Any]
_PACKAGE = "megatron.core.dist_checkpointing"
# Between its collectives, Megatron's saver has steps that can fail on one rank, most often rank 0
# on a full disk, and the others then wait for it. A step that a release lacks is skipped.
_ON_EVERY_RANK = (
    ("state_dict_utils", "validate_sharding_integrity"),
    ("strategies.common", "TorchCommonSaveStrategy.save_common"),
    ("serialization", "save_common"),
    ("strategies.torch", "save_state_dict_async_plan"),
    ("strategies.filesystem_async", "FileSystemWriterAsync.retrieve_write_results"),
)
_ON_RANK_0 = (
    ("strategies.filesystem_async", "FileSystemWriterAsync.finish"),
    ("serialization", "save_config"),
)


@contextmanager
def jointly(group: Group, doing: str, slow: bool = False) -> Iterator[None]:
    """Raise any rank's error in the block on all ranks, as an `UnshardError` that starts `doing`.

    A `slow` block has no collective in it, and may take one rank longer than the group's timeout.
    """
    with group.sync_errors_slow() if slow else group.sync_errors():
        try:
            yield
        except UnshardError:
            raise
        except CheckpointException as error:  # Not an `Exception`, and pages long.
            causes = dict.fromkeys(_described(cause) for cause, _ in error.failures.values())
            raise UnshardError(f"{doing}: {'; '.join(causes) or 'see rank 0'}") from error
        except Exception as error:
            raise UnshardError(f"{doing}: {_described(error)}") from error


@contextmanager
def saving_jointly(group: Group, doing: str) -> Iterator[None]:
    """Do as `jointly` does, for a block that calls `dist_checkpointing.save`."""
    held: list[Exception] = []

    def shared(step: Step) -> Step:
        def run(*args: Any, **kwargs: Any) -> Any:
            with jointly(group, doing):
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

    with jointly(group, doing), ExitStack() as undo:
        for steps, guard in (_ON_EVERY_RANK, shared), (_ON_RANK_0, postponed):
            for module, path in steps:
                kind, _, name = path.rpartition(".")
                owner: Any = sys.modules.get(f"{_PACKAGE}.{module}")
                owner = getattr(owner, kind, None) if kind else owner
                if step := getattr(owner, name, None):
                    setattr(owner, name, guard(step))
                    undo.callback(setattr, owner, name, step)
        yield
        if held:
            raise held[0]


def warn(group: Group, text: str) -> None:
    """Warn on rank 0 only."""
    if group.rank == 0:
        warnings.warn(text, stacklevel=3)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
