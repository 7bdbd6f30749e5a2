"""Finding the checkpoint in the folder that the user named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.files.disk import names_in, read_text
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.sources.rank_files import AdapterFiles
from unshard.converters.sources.source import Source

Formats = Sequence[type[Checkpoint]]
TRACKER = "latest_checkpointed_iteration.txt"
_NO_WEIGHTS = "optimizer", "optim", "extra", "rng_states", "tokenizer"
_DEPTH = 4
_MOST_FOLDERS = 5000


def locate(given: Path, formats: Formats) -> Source:
    if not given.exists():
        raise UnshardError(f"{given} does not exist. Give the folder of a checkpoint.")
    root = given if given.is_dir() else given.parent
    if re.fullmatch(r"mp_rank_[\d_]+", root.resolve().name):
        root = root.resolve().parent
    search = _Search(formats)
    search.visit(root, _DEPTH)
    found = search.candidates()
    if len(found) + len(search.refused) > 1 and found:
        paths = sorted([*(checkpoint.path for checkpoint in found), *search.refused])
        raise UnshardError(f"{given} holds several checkpoints. Name one: {listing(paths, 20)}")
    if search.refused:
        raise UnshardError(*(text for error in search.refused.values() for text in error.problems))
    if not found:
        raise UnshardError(_nothing(given, search.empty))
    (main,) = found
    if isinstance(main, AdapterFiles):
        # Named on their own, adapters may still have their base beside them.
        beside = _Search(formats)
        beside.visit(main.path.parent / "dist_ckpt", 0)
        return Source(beside.found[0], root, main) if beside.found else Source(main, root)
    sibling = main.path.absolute().parent / "adapter_checkpoint"
    adapted = not main.exported and AdapterFiles.detect(sibling, names_in(sibling))
    return Source(main, root, AdapterFiles(sibling) if adapted else None)


@dataclass
class _Search:
    formats: Formats
    found: list[Checkpoint] = field(default_factory=list)
    empty: list[Path] = field(default_factory=list)
    refused: dict[Path, UnshardError] = field(default_factory=dict)
    seen: set[Path] = field(default_factory=set)

    def visit(self, folder: Path, depth: int) -> None:
        if folder.resolve() in self.seen:
            return
        self.seen.add(folder.resolve())
        if len(self.seen) > _MOST_FOLDERS:
            raise UnshardError("there are too many folders to search. Name the checkpoint's own.")
        names = names_in(folder)
        kind = next((kind for kind in self.formats if kind.detect(folder, names)), None)
        if kind and self._note(kind(folder)):
            return
        if TRACKER in names and (latest := _latest(folder, names)):
            self.visit(latest, depth)
            return
        for name in names if depth else ():
            if not name.startswith(".") and name not in _NO_WEIGHTS and (folder / name).is_dir():
                self.visit(folder / name, depth - 1)

    def _note(self, checkpoint: Checkpoint) -> bool:
        """Whether the search ends in this folder."""
        try:
            if not checkpoint.holds_weights():
                self.empty.append(checkpoint.path)
                return False
        except UnshardError as error:
            self.refused[checkpoint.path] = error
            return True
        self.found.append(checkpoint)
        return not checkpoint.exported

    def candidates(self) -> list[Checkpoint]:
        """Shards before what was exported from them; adapters go with the base beside them."""
        shards = [checkpoint for checkpoint in self.found if not checkpoint.exported]
        homes = {c.path.parent for c in shards if not isinstance(c, AdapterFiles)}
        shards = [c for c in shards if not (isinstance(c, AdapterFiles) and c.path.parent in homes)]
        if shards or self.refused:
            return shards
        models = [c for c in self.found if not isinstance(c, PeftFolder)]
        adapters = [c for c in self.found if c not in models]
        return models if models and self.found[0] is models[0] else adapters or models


def _latest(folder: Path, names: Sequence[str]) -> Path | None:
    """The save that the run's tracker file points to."""
    step = read_text(folder / TRACKER, most=1024).strip()
    saves = {
        save[1] or save[0]: folder / save[0]
        for save in (re.fullmatch(r"(?:iter|global_step)_0*(\d+)|release", n) for n in names)
        if save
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
    for home in list(empty[0].absolute().parents)[:2]:
        for other in ("huggingface", "model/huggingface", "model/dist_ckpt", "adapter_checkpoint"):
            for folder in (home / other, home / other / "adapter"):
                names = names_in(folder)
                exported = HfFolder.detect(folder, names) or PeftFolder.detect(folder, names)
                shards = "huggingface" not in other and names and folder != empty[0].absolute()
                if exported or shards:
                    return f"{empty[0]} holds no model weights. They are in {folder}."
    return (
        f"{empty[0]} holds no model weights, only the trainer's state. The run saved them "
        "elsewhere (verl: in huggingface/), or its save contents left out `model`."
    )
