"""Whether a folder may be written to, and what of it may be replaced."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.runs.folder_names import TRACKER
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import absolute, as_url, on_disk, real
from unshard.converters.storage.protocol import FileStatus, StoragePath

STAGE = ".unshard"
_TORCH_DIST = ".metadata", "metadata.json", "common.pt", "transformer_config.json", TRACKER


@dataclass(frozen=True, kw_only=True)
class Destination:
    path: StoragePath
    overwrite: bool = False
    fsync: bool = False
    resume: bool = False
    """Keep the files that an earlier run finished, and those that this one does if it stops."""
    inputs: tuple[StoragePath, ...] = ()
    """Files and folders that are read, and so must not be inside it."""
    config_folder: StoragePath | None = None
    copies: tuple[str, ...] = ()
    """The names of the side files that the new model brings."""

    switches: ClassVar[tuple[str, ...]] = (
        *(hf_files.INDEX, "model.safetensors", "adapter_model.safetensors"),
        *("metadata.json", TRACKER),
    )
    """A loader sees a model only once one of these is there, so they come last and go first."""
    stage_suffix: ClassVar[str] = STAGE
    needs_lock: ClassVar[bool] = True
    """On a file system without locks, a stage that is left behind stops the next run."""

    def publish_order(self, name: str) -> int:
        """Files arrive in this order, and leave in the reverse."""
        return 2 if name in self.switches else int(name == hf_files.CONFIG)

    def rescue(self, replaced: Path) -> None:
        """A last look at the local folder of what has made way, before it is deleted."""

    @property
    def own_files(self) -> bool:
        """Its config and tokenizer are the ones in use, so they stay even with `overwrite`."""
        return self.config_folder is not None and self.config_folder.resolve() == self.real

    @property
    def real(self) -> StoragePath:
        return real(self.path)

    @property
    def name(self) -> str:
        """What all ranks that write it must call it."""
        return str(absolute(self.path))

    def entries(self) -> list[str]:
        return [
            name for name in names_in(self.real) if name != STAGE and not hf_files.is_litter(name)
        ]

    def check_inputs(self) -> None:
        folder = self.real
        try:
            # One look decides: no lock is held yet, and another run's switch moves the folder.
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
        """The entries that make way for the new model."""
        names = self.entries()
        ours = [name for name in names if self._is_ours(name)]
        weightless = not ours and not any(map(hf_files.is_weights, names))
        if not names or (weightless and self._is_hf_folder(names)):
            return []
        leaving = list(filter(hf_files.goes_with_weights, names)) if self.own_files else names
        foreign = [
            name
            for name in leaving
            if name not in ours and not hf_files.belongs_to_model(self.real / name, self.copies)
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
        """A file of a Megatron checkpoint that unshard wrote. A trainer's is never replaced."""
        shard = name in _TORCH_DIST or name.endswith(".distcp") or name == "release"
        return shard and (self.real / hf_files.RECORD).exists()

    def _is_hf_folder(self, names: list[str]) -> bool:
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
    """The first of `paths` that is `folder` or lies in it, through links and mounts too."""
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
