"""A checkpoint's manifest. Users keep these folders, so a new meaning needs a new version."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.findings import about
from unshard.converters.storage.inputs import inside, parse_json, read_bytes
from unshard.converters.storage.protocol import StoragePath

FORMAT_VERSION = 1
MANIFEST = "unshard_checkpoint.json"
"""Written last and deleted first, so a folder that has a manifest is whole."""
MARKER = ".unshard_checkpoint"
"""Written first and deleted last, so an unfinished folder cannot pass for one of verl's."""
SETTINGS = "transformer_config.json"
FOLDERS = {
    "model": "dist_ckpt",
    "optimizer": "optimizer/dist_ckpt",
    "extra": "extra/dist_ckpt",
    "hf_model": "huggingface",
}

Layout = dict[str, int | str]


class Manifest(BaseModel, frozen=True):
    """What a checkpoint holds, and the layout of the job that saved it."""

    format_version: int = FORMAT_VERSION
    id: str
    """A random id, which tells a copy of this save from another save of the same step."""
    role: str
    value_head: bool
    global_step: int
    contents: list[str]
    layout: Layout
    optimizer_sharding: str | None = None
    versions: dict[str, str] = {}
    files: dict[str, int] = {}
    """Sizes in bytes, by relative path."""

    def text(self) -> str:
        """Return the manifest as JSON."""
        return json.dumps(self.model_dump(), indent=2) + "\n"

    def files_of(self, parts: Iterable[str]) -> list[str]:
        """Return the relative paths of the files of these parts."""
        folders = tuple(f"{FOLDERS[part]}/" for part in parts)
        return [name for name in self.files if name.startswith(folders)]

    def damaged(self, folder: Path, names: Sequence[str]) -> list[str]:
        """Return the names of the files that are missing or have another size."""

        def intact(name: str) -> bool:
            path = folder / name
            # People edit a config or a chat template, and that damages nothing.
            editable = name.startswith(FOLDERS["hf_model"]) and path.suffix != ".safetensors"
            return path.is_file() and (editable or path.stat().st_size == self.files[name])

        return [name for name in names if not intact(name)]

    def require(self, folder: Path, names: Sequence[str]) -> None:
        """Refuse the folder if any of the named files is missing or has another size."""
        if damaged := self.damaged(folder, names):
            raise UnshardError(
                f"{folder} is not whole. Missing or of another size: {listing(damaged)}. "
                "Copy it again, or resume from another step."
            )

    def require_role(self, replaced: "Manifest | None", where: object) -> None:
        """Refuse to replace the checkpoint of another role."""
        if replaced and replaced.role != self.role:
            raise UnshardError(
                f"{where} holds the {replaced.role}'s checkpoint, and this is the {self.role}. "
                "Give each role its own folder."
            )


def parse(text: str | bytes, where: object) -> Manifest:
    """Parse and validate a manifest. `where` names the file in any error."""
    with about(str(where)):
        fields = parse_json(text)
        version = fields.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise UnshardError(
                f"it has format_version {version}, and this unshard reads up to "
                f"{FORMAT_VERSION}. Upgrade unshard."
            )
        try:
            manifest = Manifest.model_validate({**fields, "format_version": version})
        except ValidationError as error:
            wrong = listing(dict.fromkeys(problem["loc"][0] for problem in error.errors()))
            raise UnshardError(f"it has no valid {wrong}. Copy the checkpoint again.") from None
        for name in manifest.files:
            inside(Path(), name)
    return manifest


def read(folder: StoragePath) -> Manifest | None:
    """Return the folder's manifest, or `None` if it has none."""
    path = folder / MANIFEST
    return parse(read_bytes(path), path) if path.exists() else None


def unfinished(where: object) -> UnshardError:
    """Return the error for a folder whose save never finished."""
    return UnshardError(
        f"{where} is an unfinished checkpoint: it has no {MANIFEST}, which is written last. "
        "Resume from another step."
    )


def delete(folder: Path, manifest: Manifest) -> None:
    """Delete the files that the manifest lists, and the folders that are then empty."""
    if any((folder / place).is_symlink() for place in _folders(manifest)):
        raise UnshardError(f"{folder} holds a link to another folder, so it is not deleted.")
    names = set(manifest.files)
    hf = folder / FOLDERS["hf_model"]
    if any(str(path.relative_to(folder)) not in names for path in hf.glob("*.safetensors")):
        # Someone converted the checkpoint in place, and that model needs its config.
        names -= set(manifest.files_of(["hf_model"]))
    for name in (MANIFEST, *sorted(names), MARKER):
        (folder / name).unlink(missing_ok=True)
    for place in sorted(_folders(manifest), key=lambda path: -len(path.parts)):
        with suppress(OSError):
            (folder / place).rmdir()


def _folders(manifest: Manifest) -> set[PurePosixPath]:
    return {parent for name in manifest.files for parent in PurePosixPath(name).parents}
