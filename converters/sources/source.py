"""A checkpoint with what trainers keep around it: config, settings, LoRA metadata, optimizer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import abspath
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.catalogue import Catalogue, Hints
from unshard.converters.files.disk import names_in, read_json, read_yaml
from unshard.converters.sources import settings
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.torch_dist import TorchDist

_INNER = re.compile(r"dist_ckpt|model|weights|adapter_checkpoint|(lora_)?adapter|huggingface")
_SAVE = re.compile(r"(?:iter|global_step)_(\d+)|release")
_CONFIG_FOLDERS = "huggingface", "hf_config_and_tokenizer", "model/huggingface", "."
_PEFT_FOLDERS = ".", "lora_adapter", "huggingface/adapter", "model/huggingface/adapter"
_TRAINER_FILES = {
    "optim": re.compile(r"(distrib_)?optim.*\.pt"),
    "rng_states": re.compile(r"rng_states.*\.pt"),
}


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    given: Path
    adapters: Checkpoint | None = None
    """LoRA adapters that were saved beside the checkpoint."""

    @cached_property
    def homes(self) -> list[Path]:
        """The checkpoint's folder, and those around it that belong to the same save."""
        homes, given = [Path(abspath(self.checkpoint.path))], Path(abspath(self.given))
        while (last := homes[-1]) != last.parent and (
            _INNER.fullmatch(last.name) or _SAVE.fullmatch(last.name) or given in last.parents
        ):
            homes.append(last.parent)
        return homes

    def _existing(self, *relative: str) -> Iterator[Path]:
        return (home / n for home in self.homes for n in relative if (home / n).exists())

    @property
    def iteration(self) -> int | None:
        saves = filter(None, map(_SAVE.fullmatch, reversed(self.homes[0].parts[-4:])))
        return next((int(save[1]) for save in saves if save[1]), None)

    @property
    def config_folder(self) -> Path | None:
        configs = self._existing(*(f"{folder}/config.json" for folder in _CONFIG_FOLDERS))
        return next((config.parent for config in configs), None)

    @property
    def tokenizer_folder(self) -> Path | None:
        """Where a tokenizer was saved with no config beside it."""
        folders = self._existing(*_CONFIG_FOLDERS[:-1], "tokenizer")
        return next((folder for folder in folders if names_in(folder)), None)

    @cached_property
    def _run_config(self) -> dict[str, Any]:
        return next(map(read_yaml, self._existing("run_config.yaml")), {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's own settings; empty if it recorded none."""
        if not self.checkpoint.needs_spec:
            return {}
        fields = next(map(read_json, self._existing("transformer_config.json")), {})
        model = self._run_config.get("model")
        if isinstance(model, dict) and isinstance(model.get("transformer"), dict):
            model = model | model["transformer"]  # Where newer Megatron-Bridge keeps most of them.
        return {
            **(settings.from_fields(fields) if fields else {}),
            **(settings.from_fields(model) if isinstance(model, dict) else {}),
            **self.checkpoint.settings(),
        }

    @cached_property
    def lora_records(self) -> list[tuple[Path, dict[str, Any]]]:
        """Each file that describes the run's adapters, with its fields under PEFT's names."""
        names = [f"{folder}/adapter_config.json" for folder in _PEFT_FOLDERS]
        records = [(p, read_json(p)) for p in self._existing(*names, "lora_train_meta.json")]
        if isinstance(peft := self._run_config.get("peft"), dict):
            fields = {"r": peft.get("dim"), "lora_alpha": peft.get("alpha")}
            records.append((next(self._existing("run_config.yaml")), fields))
        return list(dict(records).items())

    def read(self, hints: Hints) -> Catalogue:
        catalogue = self.checkpoint.read(hints)
        # verl 0.7.1 stores the adapters in both places; they count once.
        if self.adapters and not any(".adapter." in name for name in catalogue.tensors):
            extra = self.adapters.read(hints)
            catalogue.tensors |= extra.tensors
            catalogue.replicas += extra.replicas
            catalogue.problems += extra.problems
        return catalogue

    def files(self) -> list[Path]:
        """This save's shard, optimizer and RNG files."""
        files = self.checkpoint.files() + (self.adapters.files() if self.adapters else [])
        # FSDP keeps all beside its shards. `homes` may be misled by a `..` after a link.
        apart = self.checkpoint.needs_spec or self.checkpoint.exported
        if apart and self.homes[0].resolve() == self.checkpoint.path.resolve():
            for home in self.homes:
                files += _trainer_files(home)
                if not _INNER.fullmatch(home.name):
                    break
        by_place = {file.parent.resolve() / file.name: file.absolute() for file in files}
        return list(by_place.values())


def _trainer_files(home: Path) -> Iterator[Path]:
    """Optimizer and RNG state in verl's folders. What a link leads to may be another save's."""

    def own(folder: str) -> list[str]:
        linked = (home / folder).resolve() != home.resolve() / folder
        return [] if linked else names_in(home / folder)

    for folder in "dist_ckpt", "optimizer/dist_ckpt", "extra/dist_ckpt":
        state = TorchDist(home / folder)
        with suppress(UnshardError):  # What cannot be read is not known to hold no weights.
            if state.detect(state.path, own(folder)) and not state.holds_weights():
                yield from state.files()
    for folder, pattern in _TRAINER_FILES.items():
        yield from (home / folder / name for name in own(folder) if pattern.fullmatch(name))
