"""An output folder: its files, and their writing by one process or by a team."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from unshard.arch import UnshardError
from unshard.converters.group import Group, shared_out
from unshard.converters.plan import Plan
from unshard.converters.request import Request
from unshard.converters.storage import hf_files
from unshard.converters.storage.paths import forget
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.new_files import copy_file, created, size_of, write_at, writing
from unshard.converters.writers.output_files import OutputFile, model_files, one_file
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged
from unshard.converters.writers.publish.stage import Stage, Staged

RECORD_VERSION = 2
FREE_FIELDS = (
    *("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"),
    *("base_model_name_or_path", "inference_mode", "lora_dropout"),
)
"""Fields of a config that leave the model what it is."""


@dataclass
class Folder:
    shards: list[OutputFile] = field(default_factory=list)
    texts: dict[str, Mapping[str, Any] | str] = field(default_factory=dict)
    """JSON files, and plain ones."""
    copies: dict[str, StoragePath] = field(default_factory=dict)

    def owners(self, members: int) -> list[int]:
        """Who writes each shard."""
        return shared_out([shard.size for shard in self.shards], members)

    @property
    def fingerprint(self) -> int:
        """Equal on all members of a team that plan the same files."""
        return zlib.crc32(b"".join(shard.header for shard in self.shards))


def record(
    plan: Plan, request: Request, options: Mapping[str, Any] = {}, **facts: Any
) -> dict[str, Any]:
    """How an output was made. It names no path and no time, so equal runs give equal folders."""
    return {
        "format_version": RECORD_VERSION,
        "unshard": version("unshard"),
        "architecture": request.spec.name if request.spec else None,
        **facts,
        "options": {
            "dtype": request.dtype.name if request.dtype else "keep",
            "head": plan.source.head,
            "producer": request.producer,
            "lora": request.lora if plan.adapters else None,
            **options,
        },
    }


def config_digest(config: Mapping[str, Any]) -> str:
    """Lets `verify` notice an edit to a config that the checkpoint has no copy of."""
    fields = json.loads(json.dumps({k: v for k, v in config.items() if k not in FREE_FIELDS}))
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def hf_folder(
    plan: Plan, copies: Mapping[str, StoragePath], made: Mapping[str, Any], max_shard_size: int
) -> Folder:
    made = {**made, "options": {**made["options"], "max_shard_size": max_shard_size}}
    folder = Folder(texts={hf_files.RECORD: made}, copies=dict(copies))
    if plan.model:
        made["config_sha256"] = config_digest(plan.model.config)
        folder.shards += model_files(list(plan.model.tensors.items()), max_shard_size)
        folder.texts[hf_files.CONFIG] = plan.model.config
        if len(folder.shards) > 1:
            folder.texts[hf_files.INDEX] = {
                "metadata": {"total_size": sum(t.nbytes for t in plan.model.tensors.values())},
                "weight_map": {
                    name: shard.name for shard in folder.shards for name, _ in shard.tensors
                },
            }
    if plan.adapter:
        inside = f"{hf_files.ADAPTER_FOLDER}/" if plan.model else ""
        folder.shards.append(
            one_file(f"{inside}adapter_model.safetensors", list(plan.adapter.tensors.items()))
        )
        folder.texts[inside + hf_files.ADAPTER_CONFIG] = plan.adapter.config
    return folder


@contextmanager
def staging(
    folder: Folder, destination: Destination, group: Group, extra: int = 0
) -> Iterator[Staged]:
    """A stage for the team to write the weights into. The first member does all else.

    `extra` is the size of any weights that are not among the folder's shards.
    """
    destination = replace(destination, copies=tuple(Path(name).name for name in folder.copies))
    names = [] if extra else [shard.name for shard in folder.shards]
    with ExitStack() as stack:
        stage = None
        with group.sync_errors_slow():
            if group.rank == 0:
                copied = sum(map(size_of, folder.copies.values()))
                size = extra + copied + sum(shard.size for shard in folder.shards)
                stage = stack.enter_context(staged(destination, size, names))
                _write_small_files(folder, stage, destination)
        yield cast(Staged, group.first(stage and Staged(stage.weights, stage.receipts)))
        with group.sync_errors_slow():
            if stage:
                with writing(destination.path):
                    stage.commit()
                stack.close()
    forget(destination.path)


@contextmanager
def publishing(
    folder: Folder, destination: Destination, group: Group, extra: int = 0
) -> Iterator[StoragePath]:
    """`staging`, for a writer that cannot resume."""
    with staging(folder, replace(destination, resume=False), group, extra) as stage:
        yield stage.folder


def check_shared(stage: StoragePath) -> None:
    if not stage.is_dir():
        raise UnshardError(
            f"{stage.parent.parent} is not on a file system that all ranks share. "
            "Use one, or write from rank 0 alone."
        )


def _write_small_files(folder: Folder, stage: Stage, destination: Destination) -> None:
    staying = set()
    if stage.weights == stage.folder:
        staying = set(destination.entries()) - set(destination.to_replace())
    for name, source in folder.copies.items():
        if name.partition("/")[0] not in staying:
            copy_file(source, stage.folder / name, destination.fsync)
    for name, value in folder.texts.items():
        text = (
            value if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True) + "\n"
        )
        with created(stage.folder / name, destination.fsync) as to, writing(stage.folder / name):
            write_at(to, text.encode(), 0)
