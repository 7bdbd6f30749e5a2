"""What is built on the registry: the command line and the checkpoint manager."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unshard.tools.manager.manager import CheckpointManager

__all__ = ["CheckpointManager"]


def __getattr__(name: str) -> Any:
    # The command line passes through this package, and must not wait for torch and Megatron.
    if name != "CheckpointManager":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from unshard.tools.manager.manager import CheckpointManager

    return CheckpointManager
