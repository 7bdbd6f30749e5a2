"""A checkpoint with what trainers keep around it: config, settings, LoRA metadata, optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unshard.arch.megatron.settings import GLU_INTERLEAVING, UNDOES_INTERLEAVING
from unshard.arch.names.adapters import (
    ASKED_RSLORA,
    factor_of,
)
from unshard.converters.configs import run_args
from unshard.converters.runs import folder_names
from unshard.converters.runs.folder_names import INNER, SAVE
from unshard.converters.runs.state_files import state_files
from unshard.converters.runs.weights_beside import add_weights_beside
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.sources.checkpoint import Checkpoint
from unshard.converters.sources.hf_folder import HfFolder
from unshard.converters.sources.trainer_state import holds_weights, other_files
from unshard.converters.storage.hf_files import ADAPTER_CONFIG
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import absolute, path_of
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of

_BASE_MODEL = "hf_model_id", "hf_checkpoint", "model", "model_dir"
_SWIFT_LORA = {"r": "lora_rank", "lora_alpha": "lora_alpha", ASKED_RSLORA: "use_rslora"}
"""Megatron-SWIFT records its adapters' settings only among the run's arguments."""


@dataclass(frozen=True)
class Save:
    checkpoint: Checkpoint
    given: StoragePath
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
        steps = map(folder_names.step_of, reversed(self.homes[0].parts[-4:]))
        return next((step for step in steps if step is not None), None)

    @property
    def is_critic(self) -> bool:
        """Whether the run saved this model as its critic, as verl's folders show."""
        return any(home.name in ("critic", "_critic") for home in self.homes)

    @property
    def config_folder(self) -> StoragePath | None:
        configs = self._existing(
            *(f"{folder}/config.json" for folder in folder_names.CONFIG_FOLDERS)
        )
        return next((config.parent for config in configs), None)

    @property
    def tokenizer_folders(self) -> list[StoragePath]:
        """Where the run may have saved its tokenizer, the nearest first."""
        folders = list(dict.fromkeys(self._existing(*folder_names.TOKENIZER_FOLDERS)))
        if self.checkpoint.adapter and not any(map(_has_tokenizer, folders)):
            # PEFT puts an adapter that has a name in a folder of that name.
            folders += filter(_has_tokenizer, [self.homes[-1].parent])
        return folders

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
        said = [fields.get("base_model_name_or_path") for _, fields in self.lora_records]
        said += (self._recorded.get(name) for name in _BASE_MODEL)
        return next((name for name in said if isinstance(name, str) and name), None)

    def revision_of(self, base: str) -> str | None:
        """The revision of this Hub model that the adapters were trained on, if PEFT recorded it."""
        for _, fields in self.lora_records:
            if fields.get("base_model_name_or_path") == base and fields.get("revision"):
                return str(fields["revision"])
        return None

    @cached_property
    def lora_records(self) -> list[tuple[StoragePath, dict[str, Any]]]:
        """Each file that describes the run's adapters, with its fields under PEFT's names."""
        names = [f"{folder}/adapter_config.json" for folder in folder_names.PEFT_FOLDERS]
        paths = list(self._existing(*names, "lora_train_meta.json"))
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
        catalogue = self.checkpoint.read(hints)
        catalogue.settings, catalogue.producer = self.settings, self.producer
        catalogue.exported = self.checkpoint.exported
        # verl 0.7.1 stores the adapters in both places; they count once.
        if self.adapters and not any(factor_of(name, megatron=True) for name in catalogue.names):
            catalogue.adapters = self.adapters.read(hints)
        names = names_in(self.checkpoint.path)
        if catalogue.naming == "hf":
            add_weights_beside(catalogue, self.checkpoint, self.homes)
        if not self.checkpoint.last_resort and (others := other_files(names)):
            catalogue.others += self._unread(others, catalogue)
        catalogue.notes += self._passed_over()
        for name in GLU_INTERLEAVING:
            if self._recorded.get(name) and name not in self.settings:
                catalogue.notes.append(
                    f"The run had {name}. Megatron-Bridge from 0.5 and Megatron-LM from 0.21 undo "
                    "that on saving, so the rows are taken as they are."
                )
        return catalogue

    def _unread(self, names: list[str], catalogue: Catalogue) -> Iterator[str]:
        read = (path_of(blob.path) for blob in blobs_of(catalogue.tensors.values()))
        used = {path.name for path in (*read, *self.checkpoint.files())}
        plain = self.checkpoint.exported
        for name in names:
            if name not in used and (plain or holds_weights(self.checkpoint.path / name)):
                yield name

    def _passed_over(self) -> Iterator[str]:
        """HF's Trainer leaves its final model in the folder that holds its saves."""
        run = absolute(self.given)
        saves = [home for home in self.homes if home.parent == run and "checkpoint-" in home.name]
        if saves and (final := [n for n in names_in(run) if HfFolder.detect(run, [n])]):
            yield (
                f"{self.given} also holds a model, which may be later than {saves[0].name}. To "
                f"convert that one, name {self.given / final[0]}."
            )

    def files(self) -> list[StoragePath]:
        """This save's shard, optimizer and RNG files."""
        files = self.checkpoint.files() + (self.adapters.files() if self.adapters else [])
        # `homes` may be misled by a `..` after a link.
        if self.homes[0].resolve() == self.checkpoint.path.resolve():
            files += state_files(self.checkpoint, self.homes)
        by_place = {file.parent.resolve() / file.name: file.absolute() for file in files}
        return list(by_place.values())


def _has_tokenizer(folder: StoragePath) -> bool:
    return (folder / "tokenizer_config.json").is_file()
