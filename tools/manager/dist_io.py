"""Writing and reading one `dist_checkpointing` folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

# Megatron imports these when it first saves; `saving_jointly` needs them before that.
import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from unshard.converters.group import Group
from unshard.converters.tensors.lazy import Shape
from unshard.tools.manager.failures import jointly, saving_jointly

State = dict[str, Any]


def write(group: Group, folder: Path, state: Callable[[], State], doing: str) -> None:
    with jointly(group, doing):
        folder.mkdir(parents=True, exist_ok=True)
        sharded = state()
    with saving_jointly(group, doing):
        dist_checkpointing.save(sharded, str(folder))


def entries(folder: Path) -> State:
    """What it holds, tensors and objects, by key."""
    return FileSystemReader(folder).read_metadata().state_dict_metadata


def shapes(folder: Path) -> dict[str, Shape]:
    stored = entries(folder).items()
    return {key: tuple(e.size) for key, e in stored if isinstance(e, TensorStorageMetadata)}


def read(group: Group, folder: Path, state: Callable[[], State]) -> State:
    doing = f"{folder} could not be loaded"
    with jointly(group, doing):
        sharded = state()
        dist_checkpointing.load_common_state_dict(str(folder))  # `load` would fail alone on this.
    with jointly(group, doing):
        # Only rank 0 would validate, and fail alone. The same sharding passed when it was saved.
        loaded: State = dist_checkpointing.load(
            sharded, str(folder), validate_access_integrity=False
        )
    return loaded


def read_common(group: Group, folder: Path) -> State:
    """The part that is the same on every rank."""
    with jointly(group, f"{folder} could not be loaded"):
        common: State = dist_checkpointing.load_common_state_dict(str(folder))
    return common
