"""An output folder: which files it has, and how one process or a group of them writes it."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

from unshard.arch import UnshardError
from unshard.converters.group import Group, shared_out
from unshard.converters.hf_model import BESIDE, HfModel
from unshard.converters.reading.checksums import Checksums
from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.workers import Progress, finish_checksums
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import SideFile
from unshard.converters.storage.paths import forget, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import partly_used_blobs
from unshard.converters.writers.executor import keep_finished, write_files
from unshard.converters.writers.new_files import copy_file, created, size_of, writing
from unshard.converters.writers.output_files import OutputFile, model_files, one_file
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.publish.publishing import staged
from unshard.converters.writers.publish.resume import PlanDigest
from unshard.converters.writers.publish.stage import Stage, Staged
from unshard.converters.writers.record import config_digest


@dataclass
class Folder:
    """The files of an output, by their names inside it."""

    shards: list[OutputFile] = field(default_factory=list)
    """The files that hold tensors."""
    texts: dict[str, Mapping[str, Any] | str] = field(default_factory=dict)
    """The contents of JSON files and of plain text files."""
    copies: dict[str, SideFile] = field(default_factory=dict)
    """The files that are copied from elsewhere."""

    def owners(self, members: int) -> list[int]:
        """Return the member of a group that writes each file of tensors."""
        return shared_out([shard.size for shard in self.shards], members)

    @property
    def fingerprint(self) -> int:
        """A number that is equal on all members of a group if they plan the same files."""
        return zlib.crc32(b"".join(shard.header for shard in self.shards))


def hf_folder(model: HfModel, record: Mapping[str, Any], max_shard_size: int) -> Folder:
    """Lay a model out as a Hugging Face folder, or an adapter as a PEFT folder."""
    record = {**record, "options": {**record["options"], "max_shard_size": max_shard_size}}
    record["side_files"] = sorted(model.side_files)
    folder = Folder(texts={hf_files.RECORD: record}, copies=dict(model.side_files))
    if model.is_adapter:
        _add_adapter(folder, model, "")
        return folder
    record["config_sha256"] = config_digest(model.config)
    folder.shards += model_files(list(model.tensors.items()), max_shard_size)
    folder.texts[hf_files.CONFIG] = model.config
    # Without an index, vLLM reads every safetensors file, and would stumble over a value head.
    if len(folder.shards) > 1 or model.value_head:
        folder.texts[hf_files.INDEX] = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in model.tensors.values())},
            "weight_map": {name: file.name for file in folder.shards for name, _ in file.tensors},
        }
    if model.value_head:
        folder.shards.append(one_file(hf_files.VALUE_HEAD, list(model.value_head.items())))
    if model.adapter:
        _add_adapter(folder, model.adapter, BESIDE)
    return folder


def _add_adapter(folder: Folder, adapter: HfModel, inside: str) -> None:
    weights = one_file(f"{inside}adapter_model.safetensors", list(adapter.tensors.items()))
    folder.shards.append(weights)
    folder.texts[inside + hf_files.ADAPTER_CONFIG] = adapter.config


def write_folder(
    model: HfModel,
    folder: Folder,
    destination: Destination,
    group: Group,
    workers: int | None,
    progress: Progress | None,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Write the folder that was laid out for a checkpoint's model, and publish it once it is whole.

    Every member of the group must call this. Each writes its own share of the files. `check` may
    read weights and refuse; it runs once the destination is known to be usable.
    """
    if len(set(group.gather((folder.fingerprint, destination.name)))) > 1:
        raise UnshardError(
            "the ranks see different checkpoints, options or destinations. Give all the same."
        )
    destination = replace(destination, inputs=model.origin.inputs)
    owners = folder.owners(group.size)
    own = [shard for shard, owner in zip(folder.shards, owners) if owner == group.rank]
    checksums = Checksums()
    with staging(folder, destination, group) as stage, closing(OpenFiles(checksums)) as sources:
        with group.sync_errors_slow(), _from_one_save(model):
            check_shared(stage.folder)
            check()
            digests = PlanDigest(versions(model.files_read(), strict=True))
            kept = keep_finished(stage, own, digests) if destination.resume else []
            # The earlier run could judge only the checksums that lay wholly within one file.
            for shard in kept:
                checksums.expect(partly_used_blobs(tensor for _, tensor in shard.tensors))
            missing = [shard for shard in own if not any(shard is other for other in kept)]
            # A run that is to be resumed may well be stopped by a power cut.
            fsync = destination.fsync or destination.resume
            write_files(
                stage, missing, digests, sources, workers=workers, fsync=fsync, progress=progress
            )
        # A checksum may span the files of several members, so the first judges all that are left.
        _, *others = group.gather(checksums.unfinished)
        with group.sync_errors_slow(), _from_one_save(model):
            if group.rank == 0:
                for unfinished in others:
                    checksums.merge(unfinished)
                finish_checksums(sources, workers)
                checksums.refuse()
        rounding = model.findings.rounding
        rounding.pool(group.gather(dict(rounding.sums)))
        if count := sum(group.gather(len(kept))):
            note = f"{count} of {len(folder.shards)} files were kept from an earlier run."
            if model.config.get("quantization_config"):
                note += " Their error of quantising is not measured again."
            model.findings.notes.append(note)


@contextmanager
def _from_one_save(model: HfModel) -> Iterator[None]:
    """Refuse if a source file changes during the block. That also explains any error in it."""
    try:
        yield
    except UnshardError:
        model.require_unchanged()
        raise
    model.require_unchanged()


@contextmanager
def staging(folder: Folder, destination: Destination, group: Group) -> Iterator[Staged]:
    """Give a group a stage to write the weights into, and publish the stage after the block.

    The first member writes all other files.
    """
    destination = replace(
        destination, copies=tuple(step for name in folder.copies for step in name.split("/"))
    )
    names = [shard.name for shard in folder.shards]
    with ExitStack() as stack:
        stage = None
        with group.sync_errors_slow():
            if group.rank == 0:
                copied = sum(map(size_of, folder.copies.values()))
                size = copied + sum(shard.size for shard in folder.shards)
                stage = stack.enter_context(staged(destination, size, names))
                _write_small_files(folder, stage, destination)
        yield cast(Staged, group.first(stage and Staged(stage.folder, stage.receipts)))
        with group.sync_errors_slow():
            if stage:
                with writing(destination.path):
                    stage.commit()
                stack.close()
    forget(destination.path)


@contextmanager
def publishing(folder: Folder, destination: Destination, group: Group) -> Iterator[StoragePath]:
    """Do as `staging` does, for a writer that cannot resume."""
    with staging(folder, replace(destination, resume=False), group) as stage:
        yield stage.folder


def check_shared(stage: StoragePath) -> None:
    """Refuse if this rank cannot see the stage that the first rank made."""
    if not stage.is_dir():
        raise UnshardError(
            f"{stage.parent.parent} is not on a file system that all ranks share. "
            "Use one, or write from rank 0 alone."
        )


def _write_small_files(folder: Folder, stage: Stage, destination: Destination) -> None:
    staying = set(destination.entries()) - set(destination.to_replace())
    for name, source in folder.copies.items():
        # A file that is there already is compared and kept aside, but a folder is left as it is.
        if "/" not in name or name.partition("/")[0] not in staying:
            copy_file(source, stage.folder / name, destination.fsync)
    for name, value in folder.texts.items():
        text = (
            value if isinstance(value, str) else json.dumps(value, indent=2, sort_keys=True) + "\n"
        )
        with created(stage.folder / name, destination.fsync) as to, writing(stage.folder / name):
            to.write(text.encode(), 0)
