"""A checkpoint with the files that a trainer keeps around it, such as its config and settings."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from unshard.arch.megatron.settings import GLU_INTERLEAVING, UNDOES_INTERLEAVING
from unshard.arch.names.adapters import (
    ASKED_RSLORA,
    factor_of,
)
from unshard.converters.configs import run_args
from unshard.converters.runs import folder_names, swift
from unshard.converters.runs.folder_names import INNER, SAVE
from unshard.converters.runs.named_adapters import is_of_a_run
from unshard.converters.runs.roles import Role, role_of
from unshard.converters.runs.state_files import state_files
from unshard.converters.runs.swift import SwiftRun
from unshard.converters.runs.weights_beside import add_weights_beside
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.trainer_state import (
    holds_weights,
    is_average,
    other_files,
    other_weights_in_state_files,
)
from unshard.converters.storage.hf_files import ADAPTER_CONFIG, CONFIG, is_weights
from unshard.converters.storage.inputs import names_in, read_bytes, read_json
from unshard.converters.storage.paths import absolute, path_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.packed_pieces import files_of

_BASE_MODEL = "hf_model_id", "hf_checkpoint", "model", "model_dir"
_SWIFT_LORA = {"r": "lora_rank", "lora_alpha": "lora_alpha", ASKED_RSLORA: "use_rslora"}
"""Megatron-SWIFT records its adapters' settings only among the run's arguments."""
_REGISTERED = "custom_checkpoint_"
"""Accelerate saves each object that a script has registered, such as an EMA, under this name."""
_AVERAGE_FOLDER = re.compile(r"(model_)?(ema|swa)(_model)?")


@dataclass(frozen=True)
class Save:
    """One model of one step of a run."""

    checkpoint: Checkpoint
    given: StoragePath
    """The folder in which the search for the checkpoint began."""
    adapters: Checkpoint | None = None
    """LoRA adapters that were saved beside the checkpoint."""

    @cached_property
    def homes(self) -> list[StoragePath]:
        """The checkpoint's folder, and those around it that belong to the same save."""
        homes, given = [absolute(self.checkpoint.path)], absolute(self.given)
        while (last := homes[-1]) != last.parent and (
            INNER.fullmatch(last.name)
            or SAVE.fullmatch(last.name)
            or SAVE.fullmatch(last.parent.name)
            or given in last.parents
            or (last.parent / "latest").is_file()  # DeepSpeed's saves may have any name.
        ):
            homes.append(last.parent)
        return homes

    def _existing(self, *relative: str) -> Iterator[StoragePath]:
        return (home / n for home in self.homes for n in relative if (home / n).exists())

    @property
    def iteration(self) -> int | None:
        """The step, as the name of the save's folder gives it."""
        steps = map(folder_names.step_of, reversed(self.homes[0].parts[-4:]))
        return next((step for step in steps if step is not None), None)

    @property
    def role(self) -> Role | None:
        """What the run trained the model to be, should the model have a value head."""
        return role_of(self.homes, self.checkpoint.adapter)

    @property
    def is_of_trainer(self) -> bool:
        """Whether transformers' Trainer, or a trainer built on it, seems to have made the save."""
        signs = self._existing(folder_names.TRAINER_STATE, folder_names.TRAINER_ARGUMENTS)
        return (self.checkpoint.adapter and self.checkpoint.exported) or any(signs)

    @property
    def config_folder(self) -> StoragePath | None:
        """The nearest folder of the save that has a `config.json`."""
        configs = self._existing(*(f"{folder}/{CONFIG}" for folder in folder_names.CONFIG_FOLDERS))
        return next((config.parent for config in configs), None)

    @cached_property
    def side_folders(self) -> dict[StoragePath, StoragePath]:
        """The folders that may hold the run's side files, the nearest first, each with its home."""
        folders: dict[StoragePath, StoragePath] = {}
        for home in self.homes:
            for name in folder_names.TOKENIZER_FOLDERS:
                if (home / name).exists():
                    folders.setdefault(home / name, home)
        outer = self.homes[-1].parent
        is_bare = self.checkpoint.adapter and not any(map(_has_tokenizer, folders))
        if is_bare and _has_tokenizer(outer) and is_of_a_run(outer):
            folders[outer] = outer  # PEFT puts an adapter that has a name in a folder of that name.
        return folders

    @cached_property
    def swift(self) -> SwiftRun:
        """The run's arguments, if ms-swift made the save."""
        for path in self._existing(swift.ARGUMENTS):
            if read_bytes(path).lstrip().startswith(b"{"):
                return SwiftRun.of(read_json(path))
        return SwiftRun()

    @cached_property
    def _run_config(self) -> dict[str, Any]:
        for path in self._existing("run_config.yaml"):
            from unshard.converters.files.yaml_files import read_yaml

            return read_yaml(path)
        return {}

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        if not self.checkpoint.needs_spec:
            return {}
        fields = next(map(read_json, self._existing("transformer_config.json")), {})
        model = self._run_config.get("model")
        if isinstance(model, dict) and isinstance(model.get("transformer"), dict):
            model = model | model["transformer"]  # Where newer Megatron-Bridge keeps most of them.
        return {
            **(run_args.from_fields(fields) if fields else {}),
            **(run_args.from_fields(model) if isinstance(model, dict) else {}),
            **self.checkpoint.settings(),
        }

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's own settings, as they apply to the saved tensors; empty if it recorded none."""
        undone = self._run_config or UNDOES_INTERLEAVING in self.checkpoint.settings()
        ignored = run_args.PRODUCER, *(GLU_INTERLEAVING if undone else ())
        return {name: value for name, value in self._recorded.items() if name not in ignored}

    @property
    def producer(self) -> str | None:
        """Who built the Megatron model, as far as the run's files say."""
        recorded: str | None = self._recorded.get(run_args.PRODUCER)
        return recorded or ("bridge" if self._run_config else None)

    @property
    def base_model(self) -> str | None:
        """The model that the run says it started from."""
        return next(iter(self.base_names), None)

    @property
    def base_names(self) -> list[str]:
        """The paths and Hub ids that the run records for the model that it started from."""
        said = [fields.get("base_model_name_or_path") for _, fields in self.lora_records]
        said += (self.swift.arguments.get(name) for name in ("model_dir", "model"))
        said += (self._recorded.get(name) for name in _BASE_MODEL)
        return _names_among(said)

    @property
    def frozen_weights_names(self) -> list[str]:
        """The paths and Hub ids that the run records for the weights that it did not train.

        A Megatron run may take only its config from the Hub's model, and load other weights.
        """
        saving = self._run_config.get("checkpoint")
        if isinstance(saving, dict):
            return _names_among([saving.get("pretrained_checkpoint")])
        arguments = {**self._recorded, **self.swift.arguments}
        loaded = (arguments.get(name) for name in ("mcore_model", "pretrained_checkpoint", "load"))
        return _names_among(loaded)[:1] or self.base_names

    @property
    def tokenizer_names(self) -> list[str]:
        """The paths and Hub ids that the run records for its tokenizer or its config."""
        said = [self._recorded.get("tokenizer_model")]
        if folder := self.config_folder:
            said.append(read_json(folder / CONFIG).get("_name_or_path"))
        return _names_among(said)

    def revision_of(self, base: str) -> str | None:
        """Return the revision of a Hub model that the run started from, if that is recorded."""
        for _, fields in self.lora_records:
            if fields.get("base_model_name_or_path") == base and fields.get("revision"):
                return str(fields["revision"])
        arguments = self.swift.arguments
        if arguments.get("model") == base and arguments.get("model_revision"):
            return str(arguments["model_revision"])
        return None

    @cached_property
    def lora_records(self) -> list[tuple[StoragePath, dict[str, Any]]]:
        """Each file that describes the run's adapters, with its fields under PEFT's names."""
        names = [f"{folder}/adapter_config.json" for folder in folder_names.PEFT_FOLDERS]
        paths = list(self._existing(*names, folder_names.LORA_SETTINGS))
        if self.checkpoint.adapter and paths[:1] == [self.homes[0] / ADAPTER_CONFIG]:
            # Those around it are other adapters'.
            paths[1:] = (path for path in paths if path.name != ADAPTER_CONFIG)
        records = [(path, read_json(path)) for path in paths]
        if isinstance(peft := self._run_config.get("peft"), dict):
            fields = {"r": peft.get("dim"), "lora_alpha": peft.get("alpha")}
            records.append((next(self._existing("run_config.yaml")), fields))
        if self._recorded.get("lora_rank"):
            fields = {name: self._recorded.get(own) for name, own in _SWIFT_LORA.items()}
            records.append((self.checkpoint.path, fields))
        return list(dict(records).items())

    def read(self, hints: Hints) -> Catalogue:
        """List the save's tensors, with what the files around them say about the run."""
        catalogue = self.checkpoint.read(hints)
        catalogue.settings, catalogue.producer = self.settings, self.producer
        catalogue.exported = self.checkpoint.exported
        # verl 0.7.1 stores the adapters in both places; they count once.
        if self.adapters and not any(factor_of(name, megatron=True) for name in catalogue.names):
            catalogue.adapters = self.adapters.read(hints)
        if catalogue.naming == "hf":
            add_weights_beside(catalogue, self.checkpoint, self.homes)
        if not self.checkpoint.last_resort:
            catalogue.others += self._unread_weights(catalogue)
        if self.checkpoint.state_beside != "nothing":
            for home in self._own_folders:
                catalogue.others += other_weights_in_state_files(home)
        for name in GLU_INTERLEAVING:
            if self._recorded.get(name) and name not in self.settings:
                catalogue.notes.append(
                    f"The run had {name}. Megatron-Bridge from 0.5 and Megatron-LM from 0.21 undo "
                    "that on saving, so the rows are taken as they are."
                )
        return catalogue

    @property
    def _own_folders(self) -> list[StoragePath]:
        """The checkpoint's folder, and each folder above that it is only a part of."""
        if self.checkpoint.state_beside == "above":
            return self.homes[:2]
        parts = takewhile(lambda home: INNER.fullmatch(home.name), self.homes)
        return self.homes[: len(list(parts)) + 1]

    def _unread_weights(self, catalogue: Catalogue) -> Iterator[str]:
        """Yield the save's files and folders of weights that the catalogue has nothing from."""
        own, *outer = self._own_folders
        paths = [own / name for name in other_files(names_in(own))]
        for folder in outer:
            # These folders also hold exports of the model itself, under any name.
            names = other_files(names_in(folder))
            paths += (folder / n for n in names if is_average(n) or n.startswith(_REGISTERED))
        if paths:
            read = map(path_of, files_of(catalogue.tensors.values()))
            used = {path.name for path in (*read, *self.checkpoint.files())}
            yield from (p.name for p in paths if p.name not in used and holds_weights(p))
        for folder in self._own_folders:
            for name in filter(_AVERAGE_FOLDER.fullmatch, names_in(folder)):
                if any(map(is_weights, names_in(folder / name))):
                    yield f"{name}/"

    def files(self) -> list[StoragePath]:
        """Return this save's shard, optimizer and RNG files."""
        files = self.checkpoint.files() + (self.adapters.files() if self.adapters else [])
        # `homes` may be misled by a `..` after a link.
        if self.homes[0].resolve() == self.checkpoint.path.resolve():
            files += state_files(self.checkpoint, self.homes)
        by_place = {file.parent.resolve() / file.name: file.absolute() for file in files}
        return list(by_place.values())


def _names_among(values: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(name for name in values if isinstance(name, str) and name))


def _has_tokenizer(folder: StoragePath) -> bool:
    return (folder / "tokenizer_config.json").is_file()
