"""Raise one rank's error on all ranks, and warn on only one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint.api import CheckpointException

from unshard.arch import UnshardError
from unshard.converters.group import Group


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


def warn(group: Group, text: str) -> None:
    """Warn on rank 0 only."""
    if group.rank == 0:
        warnings.warn(text, stacklevel=3)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
