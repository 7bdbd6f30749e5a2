"""A plain `torch.distributed.checkpoint` of an HF model, under whatever keys the script chose."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property

from unshard.converters.files.dcp import Dcp, is_dcp
from unshard.converters.findings import about
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.find_model import choose_dict, without_prefix
from unshard.converters.sources.megatron_fsdp import MegatronFsdp
from unshard.converters.sources.trainer_state import (
    is_trainers,
    other_weights_in_dcp,
)
from unshard.converters.storage.protocol import StoragePath

log = logging.getLogger(__name__)

_STATE = re.compile(r"(train_?)?state", re.I)
_COUNTER = re.compile(r"(global_)?steps?|epoch|iteration|(best_)?loss|lr", re.I)


class PlainDcp(Checkpoint):
    """A distributed checkpoint that Megatron did not write."""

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
        """The saved dicts that may be a model. Each maps its tensors' names to their whole keys."""
        found: dict[str, dict[str, str]] = {}
        for key in self._dcp.tensor_keys:
            *outer, name = self._dcp.path_of(key)
            if not _is_trainers(outer, name):
                found.setdefault(".".join(outer), {})[name] = key
        return found

    def holds_weights(self) -> bool:
        return bool(self._dicts or other_weights_in_dcp(self._dcp, ()))

    def files(self) -> list[StoragePath]:
        return self._dcp.files()

    def reader(self) -> Checkpoint:
        """Hand over to Megatron-FSDP's reader, if the keys are those of a Megatron model."""
        return MegatronFsdp(self.path, self._dcp) if MegatronFsdp.holds(self._dcp) else self

    def read(self, hints: Hints) -> Catalogue:
        with about(self.path):
            outer = choose_dict(self._dicts)
            keys = self._dicts[outer]
            own, _ = without_prefix(keys, hints)
        log.debug("%s: the model is the dict under %r", self.path, outer)
        names = {keys[stored]: name for stored, name in own.items()}
        catalogue = Catalogue(naming="hf", parallel_sizes={"files": self._dcp.shard_count})
        catalogue.add_from_dcp(self._dcp, names)
        catalogue.others = other_weights_in_dcp(self._dcp, names)
        return catalogue


def _is_trainers(outer: list[str], name: str) -> bool:
    """Return whether the entry `name` of the dict at the path `outer` is no part of a model."""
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
