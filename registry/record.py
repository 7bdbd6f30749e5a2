"""Reading `unshard.json`, which says how an output was made."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.hf_model import Share
from unshard.converters.runs.save import Save
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import read_json
from unshard.converters.storage.paths import absolute
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.record import RECORD_VERSION


@dataclass(frozen=True)
class Record:
    """What an output's `unshard.json` says. For another tool's output, it is empty."""

    version: int | None = None
    architecture: str | None = None
    source_format: str | None = None
    iteration: int | None = None
    config_sha256: str | None = None
    plan_sha256: str | None = None
    """A digest of the plan and of its sources' versions. Only `convert --all` records one."""
    sources: tuple[Share, ...] = ()
    """The checkpoints that the output is the average of, if it is one."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        """Whether unshard wrote the output."""
        return "dtype" in self.options


def read_record(folder: StoragePath) -> Record:
    """Read the record in an output's folder, if it has one."""
    path = folder / hf_files.RECORD
    fields = read_json(path) if path.exists() else {}
    options, version = fields.get("options"), fields.get("format_version")
    if type(version) is int and version > RECORD_VERSION:
        raise UnshardError(
            f"{path} has format_version {version}, and this unshard reads up to "
            f"{RECORD_VERSION}. Upgrade unshard."
        )
    return Record(
        version=version if type(version) is int else None,
        architecture=fields.get("architecture"),
        source_format=fields.get("source_format"),
        iteration=fields.get("iteration"),
        plan_sha256=fields.get("plan_sha256"),
        config_sha256=fields.get("config_sha256"),
        sources=_shares(fields.get("sources") or [], path),
        options=options if isinstance(options, dict) else {},
    )


def _shares(sources: Any, path: StoragePath) -> tuple[Share, ...]:
    try:
        return tuple(Share(s["format"], s["iteration"], float(s["weight"])) for s in sources)
    except (KeyError, TypeError, ValueError):
        raise UnshardError(f"the `sources` in {path} are damaged. Restore the file.") from None


def holds_more_than(folder: StoragePath, save: Save) -> bool:
    """Tell whether an output was made from shards of this save that have been deleted since.

    The output may then be the only copy of the weights, and what is left in the save, such as a
    16-bit export, must not replace it.
    """
    record, left = read_record(folder), save.checkpoint
    if record.source_format is None or record.iteration != save.iteration:
        return False
    if record.source_format == left.format:
        return left.is_pruned()
    return (left.exported or left.last_resort) and save.iteration is not None


def is_merge_of(folder: StoragePath, save: Save) -> bool:
    """Tell whether a folder seems to be an earlier output of merging this save's adapters.

    A second run may well start from the merged model of a first, but then it names that folder.
    """
    named = {PurePath(name).name for name in save.base_names}
    if not (save.lora_records and named) or absolute(folder).name in named:
        return False
    record = read_record(folder)
    made_from = record.source_format, record.iteration, record.options.get("lora")
    return made_from == (save.checkpoint.format, save.iteration, "merge")
