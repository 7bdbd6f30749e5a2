"""Find the trained weights that a trainer keeps in files of their own, beside a checkpoint."""

from contextlib import suppress

from unshard.arch import UnshardError
from unshard.arch.names.adapters import (
    BESIDE_ADAPTER,
    TRAINED_FILES,
    VALUE_HEAD_FILES,
    VALUE_HEADS,
    factor_of,
)
from unshard.converters.runs.folder_names import INNER
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import read_tensors
from unshard.converters.sources.trainer_state import other_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath

_HEADS = tuple(f"{module}." for module in VALUE_HEADS)


def add_weights_beside(
    catalogue: Catalogue, checkpoint: Checkpoint, homes: list[StoragePath]
) -> None:
    """Add a value head's file to a catalogue, and list the other files beside an adapter.

    `homes` has the checkpoint's folder, and then the folders around it that belong to the save.
    Whether the other files are applied depends on the base: see `passes.weights_beside`.
    """
    if checkpoint.adapter and not catalogue.tensors:
        raise UnshardError(
            f"the adapter in {checkpoint.path} is empty: its file holds no tensors. Trainers save "
            "such a file when they filter the state dict twice, or do not gather it from the "
            "ranks. Convert the run's FSDP or DeepSpeed shards instead, or use another save."
        )
    around = homes[1:2] if INNER.fullmatch(homes[0].name) else []
    _add_value_head(catalogue, checkpoint, around)
    if not any(factor_of(name, megatron=False) for name in catalogue.tensors):
        return
    for folder in checkpoint.path, *around:
        for path in (folder / name for name in other_files(names_in(folder))):
            if path.name.rpartition(".")[0] in TRAINED_FILES:
                catalogue.beside[path.name] = read_tensors(path)
            elif checkpoint.adapter and path.name not in VALUE_HEAD_FILES:
                with suppress(UnshardError):  # Such a file need not be a state dict.
                    catalogue.beside[path.name] = read_tensors(path)


def _add_value_head(
    catalogue: Catalogue, checkpoint: Checkpoint, around: list[StoragePath]
) -> None:
    """Read a value head from its own file, where the save's format leaves the head out."""
    held = any(f".{head}" in f".{name}" for name in catalogue.tensors for head in _HEADS)
    folder = checkpoint.path
    folders = [folder] if held else [folder, *around]
    paths = [each / name for each in folders for name in names_in(each) if name in VALUE_HEAD_FILES]
    if checkpoint.adapter:
        for path in (folder / name for name in names_in(folder) if name in BESIDE_ADAPTER):
            keys: list[str] = []
            with suppress(UnshardError):  # Older trainers leave an empty or broken file.
                keys += read_tensors(path)
            if keys and all(key.startswith(_HEADS) for key in keys):
                paths.append(path)
            elif any(key.startswith(_HEADS) for key in keys) and not held:
                catalogue.others.append(path.name)
    for path in paths:
        for key, tensor in read_tensors(path).items():
            catalogue.add(key, tensor)
