"""Finding the checkpoint in the folder that the user named."""

import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import abspath, isdir, realpath
from pathlib import Path

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.files.disk import names_in, read_word, reason
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.sources.layouts import (
    EXPORTS,
    NO_WEIGHTS,
    SAVE,
    SIGNPOSTS,
    TRACKER,
    WEIGHT_PARTS,
    in_step_order,
)
from unshard.converters.sources.rank_files import AdapterFiles
from unshard.converters.sources.source import Source

Formats = Sequence[type[Checkpoint]]
_DEPTH = 4
_MOST_FOLDERS = 5000


def locate(given: Path, formats: Formats) -> Source:
    root = _folder_of(given, formats)
    search = _Search(formats)
    search.visit(root, _DEPTH)
    found = search.candidates()
    if found and len(paths := {*(c.path for c in found), *search.refused, *search.rivals()}) > 1:
        names = listing(in_step_order(paths), 20)
        raise UnshardError(f"{given} holds several checkpoints. Name one: {names}")
    if search.refused:
        raise UnshardError(*(text for error in search.refused.values() for text in error.problems))
    if not found:
        raise UnshardError(_nothing(given, search.empty))
    (main,) = found
    around = Path(abspath(main.path)).parent
    if isinstance(main, AdapterFiles):
        # Named on their own, adapters may still have their base beside them.
        beside = _Search(formats)
        beside.visit(around / "dist_ckpt", 0)
        return Source(beside.found[0], root, main) if beside.found else Source(main, root)
    sibling = around / "adapter_checkpoint"
    adapted = not main.exported and AdapterFiles.detect(sibling, names_in(sibling))
    return Source(main, root, AdapterFiles(sibling) if adapted else None)


def _folder_of(given: Path, formats: Formats) -> Path:
    """Where the search starts. One file or rank folder stands for the checkpoint it is part of."""
    try:
        is_file = not stat.S_ISDIR(given.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        raise UnshardError(f"{given} does not exist. Give the folder of a checkpoint.") from None
    except (OSError, ValueError) as error:
        raise UnshardError(f"{given} cannot be opened ({reason(error)}).") from None
    folder = given.parent if is_file else given
    for path in (Path(abspath(folder)), folder.resolve()):
        if re.fullmatch(r"mp_rank_[\d_]+", path.name):
            return path.parent
    if is_file and given.name not in SIGNPOSTS and not _format_of(folder, formats):
        raise UnshardError(
            f"{given} is a file, and no part of a checkpoint. Give a checkpoint's folder; "
            "unpack an archive first."
        )
    return folder


def _format_of(folder: Path, formats: Formats) -> type[Checkpoint] | None:
    names = names_in(folder)
    return next((kind for kind in formats if kind.detect(folder, names)), None)


def _save_of(path: Path) -> Path:
    """The folder of the save, such as `actor`, that `path` is a part of."""
    path = Path(abspath(path))
    return next(folder for folder in (path, *path.parents) if folder.name not in WEIGHT_PARTS)


@dataclass
class _Search:
    formats: Formats
    found: list[Checkpoint] = field(default_factory=list)
    empty: list[Path] = field(default_factory=list)
    refused: dict[Path, UnshardError] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)

    def visit(self, folder: Path, depth: int) -> None:
        if (real := realpath(folder)) in self.seen:
            return
        self.seen.add(real)
        if len(self.seen) > _MOST_FOLDERS:
            raise UnshardError(
                f"there are over {_MOST_FOLDERS:,} folders to search. Name the checkpoint's own."
            )
        try:
            kind = _format_of(folder, self.formats)
            if kind and self._note(kind(folder)):
                return
            names = names_in(folder)
            latest = _latest(folder, names) if TRACKER in names else None
        except UnshardError as error:
            self.refused[folder] = error
            return
        if latest:
            self.visit(latest, _DEPTH)
            return
        for name in names:
            wanted = name in WEIGHT_PARTS or (
                depth > 0 and name[0] != "." and not NO_WEIGHTS.fullmatch(name)
            )
            if wanted and isdir(folder / name):
                self.visit(folder / name, depth - 1)

    def _note(self, checkpoint: Checkpoint) -> bool:
        """Whether the search ends in this folder."""
        # Once the user has to choose, reading each further save's metadata only makes them wait.
        several = len(self._shards()) > 1
        if not several and not checkpoint.holds_weights():
            self.empty.append(checkpoint.path)
            return False
        self.found.append(checkpoint)
        return not checkpoint.exported

    def _shards(self) -> list[Checkpoint]:
        return [c for c in self.found if not c.exported and not isinstance(c, AdapterFiles)]

    def candidates(self) -> list[Checkpoint]:
        """Shards before what was exported from them; adapters go with the base beside them."""
        shards = self._shards()
        homes = {path.parent for path in (*(c.path for c in shards), *self.refused)}
        shards += (
            c for c in self.found if isinstance(c, AdapterFiles) and c.path.parent not in homes
        )
        if shards or self.refused:
            return shards
        models = [c for c in self.found if not isinstance(c, PeftFolder)]
        adapters = [c for c in self.found if c not in models]
        return models if models and self.found[0] is models[0] else adapters or models

    def rivals(self) -> set[Path]:
        """Saves without shards. An actor that was only exported must not yield to its critic."""
        chosen = [Path(abspath(checkpoint.path)) for checkpoint in self.candidates()]
        others = (*self.empty, *(c.path for c in self.found if c.exported))
        saves = {_save_of(path) for path in others if path.name in WEIGHT_PARTS}
        return {save for save in saves if not any(path.is_relative_to(save) for path in chosen)}


def _latest(folder: Path, names: Sequence[str]) -> Path | None:
    """The save that the run's tracker file points to."""
    step = read_word(folder / TRACKER)
    saves = {
        (save[1] or save[0]).lstrip("0") or "0": folder / save[0]
        for save in filter(None, map(SAVE.fullmatch, names))
    }
    if saves and (step.lstrip("0") or "0") not in saves:
        raise UnshardError(
            f"{folder / TRACKER} names iteration {step!r}, which is not there. "
            f"Name one of: {listing(saves.values(), 20)}"
        )
    return saves.get(step.lstrip("0") or "0")


def _nothing(given: Path, empty: list[Path]) -> str:
    if not empty:
        return (
            f"{given} holds no checkpoint. unshard reads torch_dist and other distributed "
            "checkpoints, mp_rank_* folders, model_world_size_*_rank_*.pt shards and PEFT folders."
        )
    for home in Path(abspath(empty[0])).parents[:2]:
        for other in EXPORTS:
            for folder in (home / other, home / other / "adapter"):
                names = names_in(folder)
                exported = HfFolder.detect(folder, names) or PeftFolder.detect(folder, names)
                shards = "huggingface" not in other and names and str(folder) != abspath(empty[0])
                if exported or shards:
                    return f"{empty[0]} holds no model weights. They are in {folder}."
    return (
        f"{empty[0]} holds no model weights, only the trainer's state. The run saved them "
        "elsewhere (verl: in huggingface/), or its save contents left out `model`."
    )
