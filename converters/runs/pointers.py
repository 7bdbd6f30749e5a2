"""The files and links by which a run names its latest save."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from unshard.converters.runs.folder_names import POINTERS, SAVE, TRACKER, in_step_order
from unshard.converters.runs.offers import ChoiceError
from unshard.converters.storage.paths import on_disk
from unshard.converters.storage.protocol import StoragePath


def latest_save(folder: StoragePath, names: Sequence[str]) -> StoragePath | None:
    """Return the save that a run's pointer names, or `None` if there is no pointer or no save."""
    pointer = next((folder / name for name in POINTERS if name in names), None)
    if pointer is None:
        return None
    from unshard.converters.files.yaml_files import read_word

    saves = list(filter(None, map(SAVE.fullmatch, names)))
    if pointer.name == TRACKER:
        word = read_word(pointer)
        by_step = {_number(save[1] or save[0]): save[0] for save in saves}
        name, said = by_step.get(_number(word)), f"iteration {word!r}"
    elif pointer.is_dir() and not pointer.is_symlink():
        return None  # This is a save of its own, which happens to have a pointer's name.
    else:
        # A run that was moved may still name its save by the old path.
        linked = pointer.is_symlink() and not pointer.is_file()
        word = PurePosixPath(on_disk(pointer).readlink() if linked else read_word(pointer)).name
        name, said = word if word in names and word != pointer.name else None, repr(word)
    if name is None and saves:
        paths = in_step_order(folder / save[0] for save in saves)
        reason = f"{pointer} names {said}, which is not there."
        raise ChoiceError.among(reason, paths, is_series=False)
    return folder / name if name else None


def _number(step: str) -> str:
    return step.lstrip("0") or "0"
