"""The optimizer and RNG state that trainers keep apart from a save's weights."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from unshard.arch import UnshardError
from unshard.converters.runs import folder_names
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.plain_dcp import PlainDcp
from unshard.converters.sources.torch_dist import TorchDist
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath


def state_files(checkpoint: Checkpoint, homes: Sequence[StoragePath]) -> Iterator[StoragePath]:
    """Yield a save's state files. `homes` are the checkpoint's folder and the folders around it."""
    if checkpoint.state_beside == "nothing":
        return
    if checkpoint.state_beside == "above":
        if homes[1:] and folder_names.SAVE.fullmatch(homes[1].name):
            yield from _of_accelerate(homes[1])
        return
    for home in homes:
        if not any(map(folder_names.FURTHER_MODEL.fullmatch, names_in(home))):
            yield from _in_folders(home)
            yield from _of_accelerate(home)
        if not folder_names.INNER.fullmatch(home.name):
            break


def _of_accelerate(home: StoragePath) -> Iterator[StoragePath]:
    names = names_in(home)
    if any(map(folder_names.ACCELERATE_SIGNS.fullmatch, names)):
        yield from (home / name for name in names if folder_names.ACCELERATE_STATE.fullmatch(name))


def _in_folders(home: StoragePath) -> Iterator[StoragePath]:
    def own(folder: str) -> list[str]:
        """List a folder, unless it is a link, which may lead to another save's files."""
        linked = (home / folder).resolve() != home.resolve() / folder
        return [] if linked else names_in(home / folder)

    for folder in folder_names.STATE_CHECKPOINTS:
        with suppress(UnshardError):  # A checkpoint that cannot be read might hold weights.
            kinds = (k for k in (TorchDist, PlainDcp) if k.detect(home / folder, own(folder)))
            state = next((kind(home / folder) for kind in kinds), None)
            if state and not state.holds_weights():
                yield from state.files()
    for folder, pattern in folder_names.STATE_FILES.items():
        yield from (home / folder / name for name in own(folder) if pattern.fullmatch(name))
