"""Trained weights that a trainer keeps in files of their own, beside a checkpoint."""

from contextlib import suppress

from unshard.arch import UnshardError
from unshard.arch.names.adapters import BESIDE_ADAPTER, VALUE_HEAD_FILES, VALUE_HEADS
from unshard.converters.runs.folder_names import INNER
from unshard.converters.sources.catalogue import Catalogue
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import read_tensors
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath


def add_weights_beside(
    catalogue: Catalogue, checkpoint: Checkpoint, homes: list[StoragePath]
) -> None:
    """From the file that a trainer keeps it in, where the save's own format leaves it out."""
    heads = tuple(f"{module}." for module in VALUE_HEADS)
    folders = [checkpoint.path]
    held = any(f".{head}" in f".{name}" for name in catalogue.tensors for head in heads)
    if not held and INNER.fullmatch(homes[0].name):
        folders += homes[1:2]
    paths = [f / name for f in folders for name in names_in(f) if name in VALUE_HEAD_FILES]
    if checkpoint.adapter:
        for path in (folders[0] / n for n in names_in(folders[0]) if n in BESIDE_ADAPTER):
            keys: list[str] = []
            with suppress(UnshardError):  # Older trainers leave an empty or broken one.
                keys += read_tensors(path)
            if keys and all(key.startswith(heads) for key in keys):
                paths.append(path)
            elif any(key.startswith(heads) for key in keys) and not held:
                catalogue.others.append(path.name)
    for path in paths:
        for key, tensor in read_tensors(path).items():
            catalogue.add(key, tensor)
