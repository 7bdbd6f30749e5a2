"""Find the checkpoint in the folder that the user named."""

import logging
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field

from unshard.arch import UnshardError
from unshard.converters.runs.folder_names import (
    EXPORTS,
    FROZEN_COPIES,
    NO_WEIGHTS,
    RELEASE,
    SAVE,
    SIGNPOSTS,
    TRACKER,
    UNFINISHED,
    WEIGHT_PARTS,
    in_step_order,
    unread_format,
)
from unshard.converters.runs.named_adapters import further_adapters
from unshard.converters.runs.offers import ChoiceError
from unshard.converters.runs.pointers import latest_save
from unshard.converters.runs.save import Save
from unshard.converters.runs.trainer_folder import final_model, is_outdated, steps_in
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import HfFolder, PeftFolder
from unshard.converters.sources.rank_files import AdapterFiles
from unshard.converters.sources.torch_save import TorchSave
from unshard.converters.storage.hf_files import CONFIG, RECORD
from unshard.converters.storage.inputs import names_in, reason
from unshard.converters.storage.paths import absolute, is_folder, real
from unshard.converters.storage.protocol import StoragePath

Formats = Sequence[type[Checkpoint]]
DEPTH = 4
MOST_FOLDERS = 5000
_MOST_OFFERS = 10
log = logging.getLogger(__name__)


def locate(given: StoragePath, formats: Formats) -> Save:
    """Return the one save that a run's folder, a save's folder or a file stands for."""
    root = _folder_of(given, formats)
    names_a_file = root != given and root == given.parent
    if names_a_file and (picked := _picked_by(given, formats)):
        return Save(picked, root)
    search = _searched(root, formats)
    found = search.candidates()
    paths = search.choices()
    # Two saves that are both broken are reported as faults, and not offered as a choice.
    if len(paths) > 2 or (len(paths) == 2 and len(search.refused) < 2):
        raise _choice(f"{given} holds several checkpoints.", paths, formats, given)
    for error in search.refused.values():
        if isinstance(error, ChoiceError):
            raise _choice(error.reason, error.paths, formats, given)
    if search.refused:
        raise UnshardError(*(text for error in search.refused.values() for text in error.problems))
    if not found:
        raise UnshardError(search.unread or _nothing(given, search.empty))
    if isinstance(found[0], TorchSave) and len(files := found[0].files()) > 1:
        raise _choice(f"{given} holds several checkpoints.", in_step_order(files), formats, given)
    log.debug("%s stands for the checkpoint in %s.", given, found[0].path)
    main = found[0].reader()
    around = absolute(main.path).parent
    if _is_sharded_adapter(main):
        # Named on their own, adapters may still have their base beside them.
        beside = _Search(formats)
        beside.visit(around / "dist_ckpt", 0)
        return Save(beside.found[0], root, main) if beside.found else Save(main, root)
    sibling = around / "adapter_checkpoint"
    adapted = not main.exported and AdapterFiles.detect(sibling, names_in(sibling))
    return Save(main, root, AdapterFiles(sibling) if adapted else None)


def choices(folder: StoragePath, formats: Formats) -> list[StoragePath]:
    """Return the checkpoints in a folder, sound or not, that a user would have to choose among."""
    return _searched(folder, formats).choices()


def _searched(folder: StoragePath, formats: Formats) -> "_Search":
    """Search a folder, and try the formats of last resort only if it holds nothing else."""
    search = _Search([kind for kind in formats if not kind.last_resort])
    search.visit(folder, DEPTH)
    if not (search.found or search.refused or search.empty or search.unread):
        search = _Search([kind for kind in formats if kind.last_resort])
        search.visit(folder, DEPTH)
        search.empty.clear()
    return search


def _picked_by(file: StoragePath, formats: Formats) -> Checkpoint | None:
    """Return the checkpoint that naming a file picks among all that its folder holds."""
    return next(filter(None, (kind.from_file(file) for kind in formats)), None)


def _is_sharded_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.adapter and not checkpoint.exported


def _choice(
    reason: str, paths: Sequence[StoragePath], formats: Formats, given: StoragePath
) -> UnshardError:
    """Return the refusal that offers the latest of these paths which do lead to a checkpoint."""
    offers: list[StoragePath] = []
    faults: list[str] = []
    for path in paths[-2 * _MOST_OFFERS :][::-1]:
        if len(offers) == _MOST_OFFERS:
            break
        try:
            offer = _file_that_picks(path, formats) if absolute(path) == absolute(given) else path
            locate(offer, formats)
            offers.insert(0, offer)
        except ChoiceError as error:
            offers[:0] = error.paths
        except UnshardError as error:
            faults += error.problems
    if not offers:
        return UnshardError(reason, *faults[:2])
    if len(paths) > len(offers) + len(faults):
        reason += f" These are the latest of {len(paths)}."
    steps = {next(filter(SAVE.fullmatch, reversed(path.parts)), None) for path in paths}
    choice = ChoiceError.among(" ".join([reason, *faults[:1]]), offers, len(steps - {None}) > 1)
    choice.given = given
    return choice


def _file_that_picks(folder: StoragePath, formats: Formats) -> StoragePath:
    """Return the file to name for a folder's own model, where the folder also holds saves."""
    files = (folder / name for name in names_in(folder))
    if file := next((file for file in files if _picked_by(file, formats)), None):
        return file
    raise UnshardError(f"{folder} has no file that stands for its own model.")


def _folder_of(given: StoragePath, formats: Formats) -> StoragePath:
    """Return the folder to search. A file or a rank's folder stands for its whole checkpoint."""
    try:
        is_file = not stat.S_ISDIR(given.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        raise UnshardError(f"{given} does not exist. Give the folder of a checkpoint.") from None
    except (OSError, ValueError) as error:
        raise UnshardError(f"{given} cannot be opened ({reason(error)}).") from None
    folder = given.parent if is_file else given
    for path in (absolute(folder), folder.resolve()):
        if re.fullmatch(r"mp_rank_[\d_]+", path.name):
            return path.parent
    if is_file and unread_format(given.name):
        raise UnshardError(_unread(given))
    if is_file and given.name not in SIGNPOSTS and not format_of(folder, formats):
        raise UnshardError(
            f"{given} is a file, and no part of a checkpoint. Give a checkpoint's folder; "
            "unpack an archive first."
        )
    return folder


def format_of(folder: StoragePath, formats: Formats) -> type[Checkpoint] | None:
    """Return the first of the formats that a folder is in."""
    names = names_in(folder)
    if {TRACKER, RELEASE, ".metadata"} <= set(names):
        return None  # `to-megatron` wrote it, and the tracker may name a later step by now.
    return next((kind for kind in formats if kind.detect(folder, names)), None)


def is_stub(save: StoragePath) -> bool:
    """Return whether a save has only arguments, since Megatron-SWIFT exported its weights."""
    if names_in(save) != ["common.pt"]:
        return False
    return format_of(save.parent, (HfFolder, PeftFolder)) is not None


def _save_of(path: StoragePath) -> StoragePath:
    """Return the folder of the save, such as `actor`, that a path is a part of."""
    path = absolute(path)
    return next(folder for folder in (path, *path.parents) if folder.name not in WEIGHT_PARTS)


@dataclass
class _Search:
    """A walk through a run's folders, and the checkpoints that it has met."""

    formats: Formats
    found: list[Checkpoint] = field(default_factory=list)
    empty: list[StoragePath] = field(default_factory=list)
    refused: dict[StoragePath, UnshardError] = field(default_factory=dict)
    seen: set[StoragePath] = field(default_factory=set)
    unread: str = ""
    """The refusal for the first file that is in a format with no reader."""

    def visit(self, folder: StoragePath, depth: int) -> None:
        """Look for checkpoints in a folder, and up to `depth` levels below."""
        if real(folder) in self.seen:
            return
        self.seen.add(real(folder))
        if len(self.seen) > MOST_FOLDERS:
            raise UnshardError(
                f"there are over {MOST_FOLDERS:,} folders to search. Name the checkpoint's own."
            )
        try:
            names = names_in(folder)
            if UNFINISHED in names:
                raise UnshardError(
                    f"{folder} is marked {UNFINISHED}: the save never finished. Use an earlier one."
                )
            kind = format_of(folder, self.formats)
            if kind and kind.adapter and folder.name in FROZEN_COPIES and len(self.seen) > 1:
                return
            if kind and self._note(kind(folder)):
                return
            latest, steps = latest_save(folder, names), steps_in(folder, names)
            has_export = kind is not None and kind.exported
            if not (latest or has_export):
                latest = final_model(folder, steps)
        except UnshardError as error:
            self.refused[folder] = error
            return
        if latest:
            if not is_stub(latest):
                self.visit(latest, DEPTH)
            return
        if has_export:
            self._visit_beside_export(folder, names, steps, depth)
            return
        if not self.unread and (odd := next(filter(unread_format, names), None)):
            self.unread = _unread(folder / odd)
        self._visit_inside(folder, names, depth)

    def _visit_beside_export(
        self, folder: StoragePath, names: list[str], steps: list[StoragePath], depth: int
    ) -> None:
        """Look for the shards that a folder's own model was exported from.

        The model wins over the earlier saves of its run, and over every other export inside, except
        for an adapter that was saved together with it.
        """
        if steps and is_outdated(folder, steps):
            reason = f"the model in {folder} is older than the save {steps[-1].name}."
            self.refused[folder] = ChoiceError.among(reason, [*steps, folder], is_series=True)
            return
        count = len(self.found)
        earlier = {step.name for step in steps}
        self._visit_inside(folder, [name for name in names if name not in earlier], depth)
        self.found[count:] = [each for each in self.found[count:] if not each.exported]
        is_only_adapter = len(self.found) == count and format_of(folder, self.formats) is PeftFolder
        if is_only_adapter and (others := further_adapters(folder)):
            reason = f"{folder} holds several adapters, and does not record which one was trained."
            paths = [_file_that_picks(folder, [PeftFolder]), *others]
            self.refused[folder] = ChoiceError.among(reason, paths, is_series=False)

    def _visit_inside(self, folder: StoragePath, names: list[str], depth: int) -> None:
        for name in names:
            wanted = name in WEIGHT_PARTS or (
                depth > 0 and name[0] != "." and not NO_WEIGHTS.fullmatch(name)
            )
            if wanted and is_folder(folder / name):
                self.visit(folder / name, depth - 1)

    def _note(self, checkpoint: Checkpoint) -> bool:
        """Record a checkpoint, and return whether the search ends in its folder."""
        # Once the user has to choose, reading each further save's metadata only makes them wait.
        several = len(self._shards()) > 1
        if not several and not checkpoint.holds_weights():
            self.empty.append(checkpoint.path)
            return False
        self.found.append(checkpoint)
        return not checkpoint.exported

    def _shards(self) -> list[Checkpoint]:
        return [c for c in self.found if not c.exported and not c.adapter]

    def candidates(self) -> list[Checkpoint]:
        """Return the checkpoints to choose among. Shards win over what was exported from them."""
        shards = self._shards()
        homes = {path.parent for path in (*(c.path for c in shards), *self.refused)}
        shards += (c for c in self.found if _is_sharded_adapter(c) and c.path.parent not in homes)
        if shards or self.refused:
            return shards
        models = [c for c in self.found if not c.adapter]
        adapters = [c for c in self.found if c not in models]
        return models if models and self.found[0] is models[0] else adapters or models

    def choices(self) -> list[StoragePath]:
        """Return the paths of the candidates, of the refused saves and of their rivals."""
        paths = {*(c.path for c in self.candidates()), *self.refused}
        known = set(map(absolute, paths))
        rivals = (path for path in self._rivals() if path not in known)
        return in_step_order({*paths, *rivals} if paths else ())

    def _rivals(self) -> set[StoragePath]:
        """Return the saves without shards, so that no other role or step takes their place."""
        chosen = [absolute(p) for p in (*(c.path for c in self.candidates()), *self.refused)]
        others = (*self.empty, *(c.path for c in self.found if c.exported))
        saves = {_save_of(path) for path in others if path.name in WEIGHT_PARTS}
        # An earlier output may be named for its step too.
        exports = (c.path for c in self.found if c.exported and not (c.path / RECORD).exists())
        saves |= {absolute(path) for path in exports if SAVE.fullmatch(path.name)}
        return {save for save in saves if not any(path.is_relative_to(save) for path in chosen)}


def _unread(path: StoragePath) -> str:
    return (
        f"{path} belongs to {unread_format(path.name)}, which unshard does not read. Export it in "
        "Hugging Face's format with the tool that wrote it."
    )


def _nothing(given: StoragePath, empty: list[StoragePath]) -> str:
    """Say that a folder has no weights, and where a save without weights may have put them."""
    if not empty and (given / CONFIG).exists():
        return (
            f"{given} holds no checkpoint: it has a config, but no weights. If it is a part of a "
            "save, name the save's folder. If it is a download, fetch its weights too."
        )
    if not empty:
        return (
            f"{given} holds no checkpoint. unshard reads torch_dist and other distributed "
            "checkpoints, mp_rank_* folders, model_world_size_*_rank_*.pt shards, DeepSpeed ZeRO, "
            "sharded safetensors, Accelerate's .bin files, Lightning's .ckpt files, state dicts "
            "saved with torch.save, and Hugging Face and PEFT folders."
        )
    for home in absolute(empty[0]).parents[:2]:
        for other in EXPORTS:
            for folder in (home / other, home / other / "adapter"):
                names = names_in(folder)
                exported = HfFolder.detect(folder, names) or PeftFolder.detect(folder, names)
                shards = "huggingface" not in other and names and folder != absolute(empty[0])
                if exported or shards:
                    return f"{empty[0]} holds no model weights. They are in {folder}."
    return (
        f"{empty[0]} holds no model weights, only the trainer's state. The run saved them "
        "elsewhere (verl: in huggingface/), or its save contents left out `model`."
    )
