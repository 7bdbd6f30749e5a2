"""Write and read one `dist_checkpointing` folder, with every error raised on all ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from unshard.converters.group import Group
from unshard.converters.tensors.lazy import Shape
from unshard.tools.manager import screening
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.patches import loading_jointly, saving_jointly

State = dict[str, Any]


def write(group: Group, folder: Path, state: Callable[[], State], doing: str) -> None:
    """Save the sharded state that `state` returns. `doing` starts the message of any error."""
    with jointly(group, doing):
        folder.mkdir(parents=True, exist_ok=True)
        sharded = state()
    with saving_jointly(group, doing):
        dist_checkpointing.save(sharded, str(folder))


def entries(folder: Path) -> State:
    """Return torch's record of each tensor and object in the folder, by key."""
    return screening.read_metadata(folder).state_dict_metadata


def shapes(folder: Path) -> dict[str, Shape]:
    """Return the whole shape of each tensor in the folder, by key."""
    stored = entries(folder).items()
    return {key: tuple(e.size) for key, e in stored if isinstance(e, TensorStorageMetadata)}


def read(group: Group, folder: Path, state: Callable[[], State]) -> State:
    """Load the sharded state that `state` returns, and the folder's common state with it."""
    doing = f"{folder} could not be loaded"
    read_common(group, folder)  # This screens the folder, and `load` would fail on one rank alone.
    with jointly(group, doing):
        sharded = state()
    with loading_jointly(group, doing):
        # Only rank 0 would validate, and fail alone. The same sharding passed when it was saved.
        loaded: State = dist_checkpointing.load(
            sharded, str(folder), validate_access_integrity=False
        )
    return loaded


def read_common(group: Group, folder: Path) -> State:
    """Screen the folder's pickles, and return the state that is the same on every rank."""
    doing = f"{folder} could not be loaded"
    with jointly(group, doing, slow=True):
        screening.screen(folder, group.rank, group.size)
    with jointly(group, doing):
        common: State = dist_checkpointing.load_common_state_dict(str(folder))
    return common
