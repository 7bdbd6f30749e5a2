"""The folders of a PEFT save that has several adapters.

PEFT puts the adapter `default` and a model card in the save's folder, and every other adapter in a
folder of its name. It does not record which of them was trained.
"""

from unshard.arch.names.adapters import VALUE_HEAD_FILES
from unshard.converters.runs.folder_names import (
    FROZEN_COPIES,
    SAVE,
    TRAINER_ARGUMENTS,
    TRAINER_STATE,
)
from unshard.converters.sources.hf_folder import PeftFolder
from unshard.converters.storage.hf_files import ADAPTER_CONFIG, ADAPTER_FOLDER, RECORD
from unshard.converters.storage.inputs import names_in, read_bytes
from unshard.converters.storage.paths import is_folder
from unshard.converters.storage.protocol import StoragePath

_CARD = "README.md"
_OF_WHOLE_SAVE = {_CARD, TRAINER_ARGUMENTS, TRAINER_STATE, RECORD}
"""A folder with any of these files was saved on its own, and is no part of the save around it."""


def further_adapters(save: StoragePath) -> list[StoragePath]:
    """Return the adapters in a save that may have been trained in place of its `default`."""
    names = names_in(save)
    ignored = {*FROZEN_COPIES, ADAPTER_FOLDER}
    if any(name in VALUE_HEAD_FILES for name in names):
        ignored.add("reward")  # LLaMA-Factory's PPO keeps its frozen reward model there.
    wanted = (n for n in names if not (n in ignored or n.startswith(".") or SAVE.fullmatch(n)))
    return [save / name for name in wanted if _is_named_adapter(save / name)]


def _is_named_adapter(folder: StoragePath) -> bool:
    names = names_in(folder) if is_folder(folder) else []
    return PeftFolder.detect(folder, names) and _OF_WHOLE_SAVE.isdisjoint(names)


def is_of_a_run(folder: StoragePath) -> bool:
    """Return whether PEFT or a trainer wrote the folder around an adapter."""
    names = names_in(folder)
    signs = ADAPTER_CONFIG, TRAINER_ARGUMENTS, TRAINER_STATE
    if any(name in signs or SAVE.fullmatch(name) for name in names):
        return True
    return (folder / _CARD).is_file() and b"library_name: peft" in read_bytes(folder / _CARD)
