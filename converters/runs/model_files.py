"""Find the files in one folder that a model needs, and no others.

A config often lies among scripts, data and credentials, and an output may be uploaded. So a file
is taken only if a loader looks for it by name, or if a file that was taken names it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from unshard.converters.runs.file_set import FileSet
from unshard.converters.runs.folder_names import CONFIG_FOLDERS
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import matches
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import as_url, is_folder, is_there, real
from unshard.converters.storage.protocol import StoragePath

_DEEPEST_SUBMODEL = 3
log = logging.getLogger(__name__)


@dataclass
class ModelFolder:
    """A folder that may hold some of a model's side files."""

    path: StoragePath
    root: StoragePath
    """The real path of the checkpoint or model that the folder belongs to."""
    others: Sequence[StoragePath]
    """The real paths of the other folders that side files are taken from."""
    files: FileSet = field(default_factory=FileSet)
    links_out: set[str] = field(default_factory=set)
    """The needed files that were not taken, since they are links to somewhere else."""

    def list_files(self) -> "ModelFolder":
        """Fill `files` with what loaders look for by name, and with what those files name."""
        self._list("")
        return self

    def take(self, name: str) -> bool:
        """Add a file that another file names, and return whether the folder has that file."""
        if name in self.files:
            return True
        path = self.path / name if _is_plain(name) else None
        if path is None or not is_there(path) or is_folder(path):
            return False
        if not self.may_read(path):
            self.links_out.add(name)
            return False
        self.files.add(name, self.path)
        return True

    def take_data(self, name: str) -> None:
        """Add a file that some text happens to name, unless it is code, a config or the weights."""
        is_own = "/" not in name and (hf_files.goes_with_weights(name) or name == hf_files.CONFIG)
        if "." in name and not (is_own or matches(name, "*.py", "*.md")):
            self.take(name)

    def may_read(self, path: StoragePath) -> bool:
        """Return whether a path's links lead only to files that are the model's anyway."""
        if as_url(path):
            return True
        target = real(path)
        if target.is_relative_to(self.root) or _is_in_hub_cache(target):
            return True
        # A folder may be made of links to the files of another model's folder, weights and all.
        weights = (self.path / name for name in names_in(self.path) if hf_files.is_weights(name))
        linked = (real(file).parent for file in weights if file.is_symlink() and file.is_file())
        return target.name == path.name and target.parent in (*self.others, *linked)

    def _list(self, prefix: str) -> None:
        """Take the files of the model, or of a model inside it, whose names start with `prefix`."""
        names = [name for name in names_in(self.path / prefix) if not name.startswith(".")]
        wanted = [*hf_files.VOCABULARIES, *hf_files.TEMPLATES, *hf_files.SETTINGS]
        if any(matches(name, *hf_files.VOCABULARIES) for name in names):
            wanted += hf_files.VOCABULARY_PARTS
        elif hf_files.TOKENIZER_CONFIG in names:
            wanted += hf_files.OTHER_VOCABULARY, *hf_files.VOCABULARY_PARTS
        if prefix:
            wanted += hf_files.CONFIG, "model*.safetensors*", "pytorch_model*.bin*"
        for name in names:
            if matches(name, *wanted, *hf_files.LICENCES):
                self.take(prefix + name)
        if hf_files.NAMED_TEMPLATES in names:
            for name in names_in(self.path / prefix / hf_files.NAMED_TEMPLATES):
                if name.endswith(".jinja"):
                    self.take(f"{prefix}{hf_files.NAMED_TEMPLATES}/{name}")
        for name in self._named_files(prefix):
            self.take_data(prefix + name)
        if prefix.count("/") < _DEEPEST_SUBMODEL:
            is_model = any(
                matches(name, hf_files.CONFIG, "*processor_config.json") for name in names
            )
            tokenizers = [n for n in names if is_model and n.endswith("_tokenizer")]
            for name in dict.fromkeys([*tokenizers, *self._named_folders(prefix)]):
                is_own = _is_plain(name) and name not in CONFIG_FOLDERS
                if is_own and is_folder(self.path / prefix / name):
                    self._list(f"{prefix}{name}/")

    def _named_files(self, prefix: str) -> Iterator[str]:
        """Yield the names that the settings of a tokenizer or processor give for further files."""
        settings = (hf_files.TOKENIZER_CONFIG, "*processor_config.json")
        for name in self.files.matching(*(prefix + pattern for pattern in settings)):
            for key, value in self.files.fields(name).items():
                if key.endswith(("_file", "_files", "_path")):
                    yield from strings_in(value)
        yield from strings_in(self.files.fields(f"{prefix}speaker_embeddings_path.json"))

    def _named_folders(self, prefix: str) -> Iterator[str]:
        """Yield the folders of sentence-transformers' modules, such as `1_Pooling`."""
        if prefix + hf_files.MODULES in self.files:
            for module in self.files.value(prefix + hf_files.MODULES):
                if isinstance(module, dict) and isinstance(module.get("path"), str):
                    yield module["path"]
        routes = self.files.fields(f"{prefix}router_config.json").get("types")
        if isinstance(routes, dict):
            yield from routes


def files_in(folder: StoragePath) -> FileSet:
    """Return a folder's side files as they are, for reading. Links may lead anywhere."""
    return ModelFolder(folder, real(folder / hf_files.CONFIG).parents[-1], ()).list_files().files


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings among some JSON data's values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _is_plain(name: str) -> bool:
    """Return whether a name stays inside its folder, and leads through nothing that is hidden."""
    steps = name.split("/")
    is_usable = name.isprintable() and len(name.encode()) < 256
    return is_usable and all(step and not step.startswith(".") for step in steps)


def _is_in_hub_cache(path: StoragePath) -> bool:
    """Return whether a real path is that of a downloaded file. Snapshots link to such files."""
    if path.parent.name == "blobs" and path.parent.parent.name.startswith("models--"):
        return True
    return any(p.name == "blobs" and _holds_repositories(p.parent) for p in path.parents[:3])


def _holds_repositories(folder: StoragePath) -> bool:
    return any(name.startswith("models--") for name in names_in(folder))
