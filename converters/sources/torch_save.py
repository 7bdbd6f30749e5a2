"""One `torch.save` file that holds a whole state dict: a script's own, or Lightning's `.ckpt`."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import open_torch, state_dict, unwrapped, well_formed
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.find_model import choose_dict, without_prefix
from unshard.converters.sources.trainer_state import (
    is_average,
    is_trainers,
    other_files,
    other_weights,
)
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.protocol import StoragePath

log = logging.getLogger(__name__)

_USUAL_NAME = re.compile(r".+\.ckpt|(pytorch_)?model\.pth?|model\.bin")
_DEEPEST = 3
_MOST_OPENED = 8


class TorchSave(Checkpoint):
    """A single file with a model's state dict in it."""

    format = "torch.save"
    needs_spec = False
    last_resort = True
    state_beside = "nothing"

    def __init__(self, path: StoragePath, named: str = "") -> None:
        """Open a folder. If it holds several files, `named` is the one to read."""
        super().__init__(path)
        self._named = named

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return any(map(_may_be_model, names))

    @classmethod
    def from_file(cls, file: StoragePath) -> Checkpoint | None:
        return cls(file.parent, file.name) if _may_be_model(file.name) else None

    @cached_property
    def _models(self) -> list[StoragePath]:
        if self._named:
            return [self.path / self._named]
        paths = [self.path / name for name in names_in(self.path) if _may_be_model(name)]
        # An average that is left in a folder is not the model, unless the user names its file.
        paths = [path for path in paths if path.is_file() and not is_average(path.name)]
        return paths if len(paths) > _MOST_OPENED else list(filter(_may_hold_model, paths))

    def holds_weights(self) -> bool:
        return bool(self._models)

    def files(self) -> list[StoragePath]:
        return self._models

    def read(self, hints: Hints) -> Catalogue:
        (file,) = self._models  # Among several, the user has had to name one.
        return read_torch_save(file, hints)


def read_torch_save(path: StoragePath, hints: Hints) -> Catalogue:
    """List the model in a file, under whichever key and prefix, and any other weights in it."""
    with open_torch(path) as file, well_formed("state dict"):
        if type(file.root) is Record and "_modules" in file.root.fields:
            raise UnshardError(
                f"it is a whole pickled {file.root.kind}, which only its own code can rebuild. "
                "Load it, and save its `state_dict()`."
            )
        dicts = dict(_state_dicts(file.root, "", _DEEPEST))
        key = choose_dict(dicts)
        log.debug("%s: the model is the dict under %r", path, key)
        saved = dicts[key]
        own, others = without_prefix(saved, hints)
        model = {stored: saved[stored] for stored in own}
        catalogue = Catalogue(naming="hf")
        for stored, tensor in state_dict(file, model).items():
            catalogue.add(own[stored], tensor)
        # A training module may also keep counters and metrics, which are not weights.
        strays = {name: value for name, value in saved.items() if name not in own}
        found = other_weights(strays, but=[model]) if others else []
        catalogue.others = found + other_weights(file.root, but=saved.values())
        return catalogue


def _may_be_model(name: str) -> bool:
    if name.endswith(".safetensors"):
        return False
    return bool(_USUAL_NAME.fullmatch(name) or other_files([name]))


def _may_hold_model(path: StoragePath) -> bool:
    """Return whether a file holds a model. A file named like a model counts even if damaged."""
    if _USUAL_NAME.fullmatch(path.name):
        return True
    with suppress(UnshardError), open_torch(path) as file:
        dicts = _state_dicts(file.root, "", _DEEPEST)
        return any(name.endswith(".weight") for _, tensors in dicts for name in tensors)
    return False


def _state_dicts(saved: Any, key: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted key and the tensors of each nested dict that is not the trainer's."""
    if type(saved) is not dict:
        return
    named = {name: value for name, value in saved.items() if type(name) is str}
    if tensors := {n: v for n, v in named.items() if unwrapped(v)[0].startswith("_rebuild")}:
        yield key, tensors
    if depth and len(named) - len(tensors) < 100:  # A wider dict is data, not a wrapper.
        for name, value in named.items():
            if not is_trainers(name):
                yield from _state_dicts(value, f"{key}.{name}" if key else name, depth - 1)
