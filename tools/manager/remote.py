"""A checkpoint's copy at an fsspec URL."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.disk import inside
from unshard.converters.writers.team import Team
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.manifest import MANIFEST, MARKER, Manifest
from unshard.tools.manager.staging import Stage


class Remote:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        try:
            from fsspec.core import url_to_fs
        except ImportError:
            raise UnshardError("hdfs_path needs fsspec. Run `pip install fsspec`.") from None
        self._fs: Any
        self._fs, root = url_to_fs(self.url)
        self._root: str = root.rstrip("/")

    def is_at(self, local: Path) -> bool:
        """Whether the URL leads back to the local folder, and so is no second copy."""
        return "file" in self._fs.protocol and local.resolve() == Path(self._root).resolve()

    def manifest(self) -> Manifest | None:
        self._fs.invalidate_cache()
        path = f"{self._root}/{MANIFEST}"
        return manifests.parse(self._fs.cat_file(path), self.url) if self._fs.exists(path) else None

    def holds(self, manifest: Manifest) -> bool:
        """Whether this very save is there, whole."""
        return self.manifest() == manifest and manifest.files.items() <= self._sizes().items()

    def upload(self, folder: Path, manifest: Manifest, team: Team) -> None:
        doing = f"{folder} is saved, but its upload to {self.url} failed"
        old, root = None, self._root
        with jointly(team, doing):
            if team.rank == 0:
                if old := self.manifest():  # It stays until the new one has arrived.
                    manifest.require_role(old, self.url)
                    parent, _, name = root.rpartition("/")
                    root = f"{parent}/.{name}.saving"
                self._put(folder / MARKER, f"{root}/{MARKER}")
        root = team.first(root)
        mine = self._share(team, f"{root}/{MARKER}", list(manifest.files), doing)
        with jointly(team, doing):
            for name in mine:
                self._put(folder / name, f"{root}/{name}")
        with jointly(team, doing):
            if team.rank == 0:
                self._fs.invalidate_cache()
                if old:
                    self._replace(old, root, manifest)
                draft = f"{self._root}/.{uuid.uuid4().hex}"
                self._put(folder / MANIFEST, draft)
                self._fs.mv(draft, f"{self._root}/{MANIFEST}")

    def download(self, stage: Stage, team: Team) -> None:
        doing = f"{self.url} could not be downloaded"
        manifest, names = None, []
        with jointly(team, doing):
            if team.rank == 0:
                manifest = self.manifest()
                names = list(manifest.files if manifest else self._foreign_files(stage.target))
                stage.open()
        manifest, names = team.first((manifest, names))
        try:
            mine = self._share(team, f"{self._root}/{names[0]}", names, doing)
            with jointly(team, doing):
                for name in mine:
                    path = inside(stage.folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._fs.get_file(f"{self._root}/{name}", str(path))
            with jointly(team, doing):
                if team.rank == 0 and manifest:
                    manifest.require(stage.folder, names)
                    stage.seal(manifest)
                    stage.finish()
                elif team.rank == 0:
                    (stage.folder / MARKER).unlink()
                    stage.folder.rename(stage.target)
        finally:
            if team.rank == 0:
                stage.discard()

    def _foreign_files(self, target: Path) -> list[str]:
        names = list(self._sizes())
        if MARKER in names:
            raise manifests.unfinished(self.url)
        if not names:
            raise UnshardError(f"neither {target} nor {self.url} holds a checkpoint.")
        return names

    def _share(self, team: Team, probe: str, names: Sequence[str], doing: str) -> Sequence[str]:
        """This rank's files. A store may be rank 0's alone, such as its own disk or memory."""
        with jointly(team, doing):
            self._fs.invalidate_cache()
            able = team.rank == 0 or self._fs.exists(probe)
        ranks = [rank for rank, sees in enumerate(team.gather(able)) if sees]
        return names[ranks.index(team.rank) :: len(ranks)] if able else []

    def _replace(self, old: Manifest, staged: str, new: Manifest) -> None:
        present = self._sizes()
        for name in (MANIFEST, *(name for name in old.files if name in present)):
            self._fs.rm_file(f"{self._root}/{name}")
        for name in new.files:
            self._fs.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)
            self._fs.mv(f"{staged}/{name}", f"{self._root}/{name}")
        self._fs.rm(staged, recursive=True)

    def _put(self, path: Path, to: str) -> None:
        self._fs.makedirs(to.rpartition("/")[0], exist_ok=True)
        self._fs.put_file(str(path), to)

    def _sizes(self) -> dict[str, int]:
        found = self._fs.find(self._root, detail=True)
        return {path.removeprefix(f"{self._root}/"): info["size"] for path, info in found.items()}
