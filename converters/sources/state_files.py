"""The optimizer and RNG state that trainers keep apart from a save's weights."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from unshard.arch import UnshardError
from unshard.converters.files.disk import names_in
from unshard.converters.sources import layouts
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.deepspeed import DeepSpeedZero
from unshard.converters.sources.fsdp import FsdpShards
from unshard.converters.sources.plain_dcp import PlainDcp
from unshard.converters.sources.torch_dist import TorchDist


def state_files(checkpoint: Checkpoint, homes: Sequence[Path]) -> Iterator[Path]:
    """`homes` are the checkpoint's folder and those around it. The first few are its save."""
    if isinstance(checkpoint, FsdpShards):
        return  # verl keeps all beside those shards.
    if isinstance(checkpoint, DeepSpeedZero):
        # The optimizer is in its own files. HF's Trainer puts the rest in the folder above.
        if homes[1:] and layouts.SAVE.fullmatch(homes[1].name):
            yield from _of_accelerate(homes[1])
        return
    for home in homes:
        if not any(map(layouts.FURTHER_MODEL.fullmatch, names_in(home))):
            yield from _in_folders(home)
            yield from _of_accelerate(home)
        if not layouts.INNER.fullmatch(home.name):
            break


def _of_accelerate(home: Path) -> Iterator[Path]:
    names = names_in(home)
    if any(map(layouts.ACCELERATE_SIGNS.fullmatch, names)):
        yield from (home / name for name in names if layouts.ACCELERATE_STATE.fullmatch(name))


def _in_folders(home: Path) -> Iterator[Path]:
    def own(folder: str) -> list[str]:
        """What a link leads to may be another save's."""
        linked = (home / folder).resolve() != home.resolve() / folder
        return [] if linked else names_in(home / folder)

    for folder in layouts.STATE_CHECKPOINTS:
        with suppress(UnshardError):  # What cannot be read is not known to hold no weights.
            kinds = (k for k in (TorchDist, PlainDcp) if k.detect(home / folder, own(folder)))
            state = next((kind(home / folder) for kind in kinds), None)
            if state and not state.holds_weights():
                yield from state.files()
    for folder, pattern in layouts.STATE_FILES.items():
        yield from (home / folder / name for name in own(folder) if pattern.fullmatch(name))
