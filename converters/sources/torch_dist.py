"""megatron-core's `torch_dist`: whole tensors, mostly stacked over layers and experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import canonical, is_bookkeeping
from unshard.converters.configs import run_args
from unshard.converters.files.dcp import Dcp, is_dcp
from unshard.converters.files.torch_file import open_torch
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.trainer_state import (
    is_trainers,
    other_weights,
    other_weights_in_dcp,
)
from unshard.converters.storage.inputs import read_json
from unshard.converters.storage.protocol import StoragePath

MARKER = "metadata.json"
COMMON = "common.pt"


def require_torch_dist(folder: StoragePath) -> None:
    """Refuse a `dist_checkpointing` folder that is unfinished, or that has another backend."""
    if not (folder / MARKER).exists():
        raise UnshardError(
            f"{folder} has no {MARKER}, which Megatron writes last: the save never finished. "
            "Use an earlier one."
        )
    backend = read_json(folder / MARKER).get("sharded_backend")
    if type(backend) is not str:
        raise UnshardError(f"{folder / MARKER} names no sharded_backend. Copy it again.")
    if backend != "torch_dist":
        raise UnshardError(
            f"{folder} is in Megatron's {backend} format, which unshard does not read. "
            "Save it again with `--ckpt-format torch_dist`."
        )


class TorchDist(Checkpoint):
    """A distributed checkpoint that Megatron wrote."""

    format = "torch_dist"

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        if COMMON in names or MARKER not in names:
            return COMMON in names
        try:
            # Other trainers give this name to their own notes.
            return "sharded_backend" in read_json(folder / MARKER)
        except UnshardError:
            return is_dcp(names)

    @cached_property
    def _dcp(self) -> Dcp:
        require_torch_dist(self.path)
        return Dcp(self.path)

    def _keys(self) -> list[str]:
        """Return the keys of the model's tensors."""
        keys = self._dcp.tensor_keys
        return [key for key in keys if not (is_trainers(key) or is_bookkeeping(key))]

    def holds_weights(self) -> bool:
        return bool(self._keys() or other_weights_in_dcp(self._dcp, ()))

    @cached_property
    def _common(self) -> Any:
        """The state that is not sharded: a file of its own, or one entry in newer releases."""
        if (self.path / COMMON).exists():
            with open_torch(self.path / COMMON) as file:
                return file.root
        saved = self._dcp.saved_object("common_state/shard_0_1")
        return saved[0] if type(saved) is list and saved else None

    def settings(self) -> Mapping[str, Any]:
        return run_args.from_args(self._common.get("args")) if type(self._common) is dict else {}

    def files(self) -> list[StoragePath]:
        own = (self.path / name for name in (MARKER, COMMON, "integrity.json"))
        return [*self._dcp.files(), *(path for path in own if path.exists())]

    def read(self, hints: Hints) -> Catalogue:
        catalogue = Catalogue(naming="megatron", keyed=True)
        names = {key: canonical(key) for key in self._keys()}
        catalogue.add_from_dcp(self._dcp, names)
        catalogue.others = other_weights_in_dcp(self._dcp, names)
        if (self.path / COMMON).exists():
            catalogue.others += other_weights(self._common)
        return catalogue
