"""Decide whether a folder may be written to, and which of its files may be replaced."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.runs.folder_names import RELEASE, TRACKER
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import absolute, as_url, on_disk, real
from unshard.converters.storage.protocol import FileStatus, StoragePath

STAGE = ".unshard"
_TORCH_DIST = ".metadata", "metadata.json", "common.pt", "transformer_config.json", TRACKER


@dataclass(frozen=True, kw_only=True)
class Destination:
    """An output folder, and the options that say how to publish into it."""

    path: StoragePath
    overwrite: bool = False
    fsync: bool = True
    """Put the new files on the disk before they are published and the old ones are deleted."""
    resume: bool = False
    """Reuse the files that an earlier run finished, and keep this run's finished files too."""
    inputs: tuple[StoragePath, ...] = ()
    """The files and folders that the run reads, which must not be inside the destination."""
    config_folder: StoragePath | None = None
    """The folder that the model's config was read from."""
    copies: tuple[str, ...] = ()
    """The names of the side files that the new model brings."""

    switches: ClassVar[tuple[str, ...]] = (
        *(hf_files.INDEX, "model.safetensors", "adapter_model.safetensors"),
        *(TRACKER, "metadata.json"),
    )
    """The files that make a loader see a model. They arrive last and leave first."""
    stage_suffix: ClassVar[str] = STAGE
    needs_lock: ClassVar[bool] = True
    """Whether a stage that was left behind stops the next run, where there is no `flock`."""

    def publish_order(self, name: str) -> int:
        """Return a file's sort key. Files arrive in this order, and leave in the reverse."""
        if name in self.switches:
            return 2 + self.switches.index(name)
        return 1 if name == hf_files.CONFIG else 0

    def rescue(self, replaced: Path) -> None:
        """Let a subclass save files from the local folder `replaced`, before it is deleted."""

    @property
    def own_files(self) -> bool:
        """Whether the folder's own config and tokenizer are in use. They then always stay."""
        return self.config_folder is not None and self.config_folder.resolve() == self.real

    @property
    def real(self) -> StoragePath:
        """The folder, with its links followed."""
        return real(self.path)

    @property
    def name(self) -> str:
        """The absolute path, on which all ranks of a job must agree."""
        return str(absolute(self.path))

    def entries(self) -> list[str]:
        """Return the names in the folder, without the stage and without a system's litter."""
        return [
            name for name in names_in(self.real) if name != STAGE and not hf_files.is_litter(name)
        ]

    def check_inputs(self) -> None:
        """Refuse a destination that is a file, or that holds one of the run's inputs."""
        folder = self.real
        try:
            # No lock is held yet, so another run's switch may move the folder at any moment.
            status = folder.stat() if folder.exists() else None
        except FileNotFoundError:
            status = None
        if status is None:
            return
        if not stat.S_ISDIR(status.st_mode):
            raise UnshardError(f"{self.path} is a file. Give a folder, or a new name.")
        if held := _contained(self.inputs, folder, status):
            raise UnshardError(
                f"{self.path} is, or contains, the input {held}, so writing there could destroy "
                "it, even with --overwrite. Choose another folder."
            )

    def to_replace(self) -> list[str]:
        """Return the entries that the new model replaces, or refuse if they may not be replaced."""
        names = self.entries()
        ours = [name for name in names if self._is_ours(name)]
        weightless = not ours and not any(map(hf_files.is_weights, names))
        if not names or (weightless and self._is_hf_folder(names)):
            return []
        leaving = list(filter(hf_files.goes_with_weights, names)) if self.own_files else names
        written = hf_files.recorded_side_files(self.real)
        copies = {*self.copies, *(step for name in written for step in name.split("/"))}
        foreign = [
            name
            for name in leaving
            if name not in ours and not hf_files.belongs_to_model(self.real / name, copies)
        ]
        if foreign or not (ours or hf_files.is_model(names)):
            raise UnshardError(
                f"{self.path} holds {listing(foreign or names, 4)}, which is not part of a model; "
                "not even --overwrite replaces that. Choose a new or empty folder."
            )
        if not self.overwrite:
            raise UnshardError(
                f"{self.path} already holds a model. Choose another folder, or replace the model "
                "with --overwrite."
            )
        return leaving

    def _is_ours(self, name: str) -> bool:
        """Return whether `to-megatron` wrote the entry. A trainer's save is never replaced."""
        shard = name in _TORCH_DIST or name.endswith(".distcp") or name == RELEASE
        return shard and (self.real / hf_files.RECORD).exists()

    def _is_hf_folder(self, names: list[str]) -> bool:
        """Return whether the entries are a model's config or tokenizer, and not a checkpoint."""
        if any(n.endswith(".distcp") or n.startswith(("mp_rank_", "model_world_")) for n in names):
            return False
        if hf_files.CONFIG not in names:
            return any(map(hf_files.is_tokenizer, names)) or "generation_config.json" in names
        try:
            config = read_json(self.real / hf_files.CONFIG)
        except UnshardError:
            return False
        return "model_type" in config or "architectures" in config


def _contained(
    paths: Iterable[StoragePath], folder: StoragePath, status: FileStatus
) -> StoragePath | None:
    """Return the first of `paths` that is `folder` or lies in it, even by a link or a mount."""
    seen: set[StoragePath] = set()
    for path in paths:
        if as_url(path) or as_url(folder):
            if folder in (path, *path.parents):
                return path
            continue
        for start in (real(path), absolute(real(path.parent) / path.name)):
            for place in (start, *start.parents):
                if place not in seen and _is_same_file(place, status):
                    return path
                seen.add(place)
    return None


def _is_same_file(path: StoragePath, status: FileStatus) -> bool:
    assert isinstance(status, os.stat_result)
    return path.exists() and os.path.samestat(on_disk(path).stat(), status)
