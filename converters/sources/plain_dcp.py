"""A plain `torch.distributed.checkpoint` of an HF model, under whatever keys the script chose."""

import re
from collections.abc import Sequence
from functools import cached_property

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.files.dcp import Dcp, is_dcp
from unshard.converters.sources.catalogue import Catalogue, Hints, Replica
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.megatron_fsdp import MegatronFsdp
from unshard.converters.sources.trainer_state import flattened_prefix, is_trainers, other_objects
from unshard.converters.storage.protocol import StoragePath

_STATE = re.compile(r"(train_?)?state", re.I)
_MODEL = re.compile(r"((app|state)\.)?(model|module)(_state(_dict)?)?")
_COUNTER = re.compile(r"(global_)?steps?|epoch|iteration|(best_)?loss|lr", re.I)


class PlainDcp(Checkpoint):
    format = "dcp"
    needs_spec = False

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return is_dcp(names)

    @cached_property
    def _dcp(self) -> Dcp:
        return Dcp(self.path)

    @cached_property
    def _dicts(self) -> dict[str, dict[str, str]]:
        """The saved dicts that may be a model: key prefix -> name -> key."""
        found: dict[str, dict[str, str]] = {}
        for key in self._dcp.tensor_keys:
            *outer, name = self._dcp.path_of(key)
            if not _is_trainers(outer, name):
                found.setdefault(".".join(outer), {})[name] = key
        return found

    def holds_weights(self) -> bool:
        return bool(self._dicts)

    def files(self) -> list[StoragePath]:
        return self._dcp.files()

    def read(self, hints: Hints) -> Catalogue:
        models = {
            prefix: keys
            for prefix, keys in self._dicts.items()
            if any(name.endswith(".weight") for name in keys)
        }
        # Beside an average, a reference or a head, the model is the one that is called so.
        called = {prefix: keys for prefix, keys in models.items() if _MODEL.fullmatch(prefix)}
        if len(called) == 1:
            models = called
        if len(models) != 1:
            raise UnshardError(
                f"{self.path} holds {len(models)} models' weights "
                f"({listing(repr(prefix) for prefix in models or self._dicts)}). "
                "Save one model's state dict on its own."
            )
        (keys,) = models.values()
        catalogue = Catalogue(naming="hf", layout={"files": self._dcp.shard_count})
        stored, copies = self._dcp.tensors(keys.values(), catalogue.problems)
        prefix = flattened_prefix(list(keys))
        for name, key in keys.items():
            if key in stored:
                catalogue.add(name.removeprefix(prefix), stored[key])
        names = {key: name.removeprefix(prefix) for name, key in keys.items()}
        catalogue.replicas += (Replica(names[k], kept, copy, True) for k, kept, copy in copies)
        catalogue.others = [
            key for other in self._dicts.values() if other is not keys for key in other.values()
        ]
        catalogue.others += other_objects(self._dcp)
        return catalogue

    def reader(self) -> Checkpoint:
        """Megatron writes plain DCPs too."""
        return MegatronFsdp(self.path, self._dcp) if MegatronFsdp.holds(self._dcp) else self


def _is_trainers(outer: list[str], name: str) -> bool:
    """Whether the entry `name` of the dict at `outer` is optimizer state or the like."""
    # Without a recorded path, only the key's first words can tell.
    words = outer or name.split(".")[:2]
    # A module of a model may have a name like that of the trainer's state, but its tensors do not.
    if name.endswith((".weight", ".bias")) and not outer:
        return False
    if name.endswith("_extra_state") or _COUNTER.fullmatch(name):
        return True
    if any(is_trainers(word) and not _STATE.fullmatch(word) for word in words):
        return True
    # `state` is where optimizers keep their moments, and where some trainers keep everything.
    moment = "." not in name if outer else name.endswith((".step", ".exp_avg", ".exp_avg_sq"))
    return any(map(_STATE.fullmatch, words)) and moment
