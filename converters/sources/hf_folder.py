"""The folders that transformers and PEFT write."""

import re
from collections.abc import Sequence

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.files.safetensors import read_header
from unshard.converters.files.torch_file import open_torch, state_dict, well_formed
from unshard.converters.findings import about
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.torch_save import read_torch_save
from unshard.converters.storage.inputs import inside, names_in, read_json
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import LazyTensor


class HfFolder(Checkpoint):
    """A model that transformers' `save_pretrained` wrote, in one file or several."""

    format = "hf"
    needs_spec = False
    exported = True
    _whole: tuple[str, ...] = "model.safetensors", "pytorch_model.bin"
    _shard = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        indexed = any(f"{whole}.index.json" in names for whole in cls._whole)
        return any(
            name in cls._whole
            or cls._shard.fullmatch(name)
            or (indexed and name.endswith((".safetensors", ".bin")))
            for name in names
        )

    @classmethod
    def from_file(cls, file: StoragePath) -> Checkpoint | None:
        """Pick the export over any shards that lie in the same folder."""
        return cls(file.parent) if cls.detect(file.parent, [file.name]) else None

    def read(self, hints: Hints) -> Catalogue:
        names = names_in(self.path)
        # In transformers' own order of preference.
        for whole in self._whole:
            if whole in names and whole.endswith(".bin") and not self.adapter:
                # Scripts give this name to their own saves, with wrappers and all.
                return read_torch_save(self.path / whole, hints)
            if whole in names:
                return Catalogue(naming="hf", tensors=read_tensors(self.path / whole))
            if f"{whole}.index.json" in names:
                return self._indexed(self.path / f"{whole}.index.json")
        raise UnshardError(
            f"{self.path} has weight files but no model.safetensors.index.json. Copy it too."
        )

    def _indexed(self, index: StoragePath) -> Catalogue:
        """Read the files that an index lists, and require the two to agree."""
        catalogue, listed = Catalogue(naming="hf"), read_json(index).get("weight_map")
        with about(index):
            if not isinstance(listed, dict) or not all(type(n) is str for n in listed.values()):
                raise UnshardError("it has no usable weight_map. Copy it again.")
            paths = {name: inside(self.path, name) for name in sorted(set(listed.values()))}
        for name, path in paths.items():
            with catalogue.problems.collecting():
                tensors = read_tensors(path)
                if stray := [key for key in tensors if listed.get(key) != name]:
                    raise UnshardError(f"{index} does not list {listing(stray)} under {name}.")
                catalogue.tensors |= tensors
        catalogue.problems.refuse()
        if absent := [key for key in listed if key not in catalogue.tensors]:
            raise UnshardError(f"{index} lists {listing(absent)}, which no file holds.")
        return catalogue


class PeftFolder(HfFolder):
    """An adapter that PEFT's `save_pretrained` wrote."""

    format = "peft"
    adapter = True
    _whole = "adapter_model.safetensors", "adapter_model.bin"
    _shard = re.compile(r"adapter_model-\d+-of-\d+\.safetensors")


def read_tensors(path: StoragePath) -> dict[str, LazyTensor]:
    """Return the tensors of a safetensors file, or of a `torch.save` of a bare state dict."""
    if path.suffix == ".safetensors":
        return read_header(path)
    with open_torch(path) as file, well_formed("state dict"):
        return state_dict(file, file.root)
