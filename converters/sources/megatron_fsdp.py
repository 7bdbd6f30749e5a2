"""Megatron-FSDP's `fsdp_dtensor`: a plain DCP of the live modules, with gate and up rows apart."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import MARKER_NAME, canonical, is_bookkeeping
from unshard.arch.megatron.settings import PARALLEL_SIZES
from unshard.converters.configs import run_args
from unshard.converters.files.dcp import Dcp
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.trainer_state import is_trainers, other_weights_in_dcp
from unshard.converters.storage.protocol import StoragePath

_MODEL = "model."
_STAGE = re.compile(r"model\d+\.")
_SAVE_AGAIN = "Save it again with `--ckpt-format torch_dist`."


class MegatronFsdp(Checkpoint):
    """A DCP whose keys are a Megatron model's. `PlainDcp` detects the folder, and hands it over."""

    format = "fsdp_dtensor"

    def __init__(self, path: StoragePath, dcp: Dcp) -> None:
        super().__init__(path)
        self._dcp = dcp

    @classmethod
    def detect(cls, folder: StoragePath, names: Sequence[str]) -> bool:
        return False

    @staticmethod
    def holds(dcp: Dcp) -> bool:
        """Return whether a distributed checkpoint has the keys of a Megatron model."""
        return any(MARKER_NAME.search(key) and not is_trainers(key) for key in dcp.tensor_keys)

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        return run_args.from_args(self._dcp.saved_object("args"))

    def settings(self) -> Mapping[str, Any]:
        self._refuse_variants()
        return self._settings

    def files(self) -> list[StoragePath]:
        return self._dcp.files()

    def _refuse_variants(self) -> None:
        """Refuse, by name, the other plain DCPs that Megatron writes."""
        keys = [key for key in self._dcp.tensor_keys if MARKER_NAME.search(key)]
        stages = self._settings.get(PARALLEL_SIZES["pp"]) or 1
        if stages != 1 or any(map(_STAGE.match, keys)):
            raise UnshardError(
                f"{self.path} is in Megatron's fsdp_dtensor format with pipeline stages, which "
                f"unshard does not read. {_SAVE_AGAIN}"
            )
        written = self._settings.get("ckpt_format")
        if not any(key.startswith(_MODEL) for key in keys) and written is None:
            raise UnshardError(
                f"{self.path} holds a Megatron model, but has no metadata.json, which Megatron "
                "writes last: the save never finished. Use an earlier one."
            )
        wrapped = any(key.startswith(f"{_MODEL}module.") for key in keys)
        if written == "torch_dcp" or not (wrapped or written == self.format):
            raise UnshardError(
                f"{self.path} is in Megatron's torch_dcp format, which unshard does not read. "
                f"{_SAVE_AGAIN}"
            )

    def read(self, hints: Hints) -> Catalogue:
        self._refuse_variants()
        catalogue = Catalogue(naming="megatron", in_rank_order=True)
        keys = (k for k in self._dcp.tensor_keys if k.startswith(_MODEL) and not is_bookkeeping(k))
        names = {key: canonical(key.removeprefix(_MODEL)) for key in keys}
        catalogue.add_from_dcp(self._dcp, names)
        catalogue.others = other_weights_in_dcp(self._dcp, names)
        return catalogue
