"""What a conversion wrote."""

from dataclasses import dataclass

from unshard.converters.configs.hf_config import class_of
from unshard.converters.findings import Findings
from unshard.converters.plan import Plan
from unshard.converters.runs.remote_code import missing_code
from unshard.converters.sources import Checkpoint
from unshard.converters.storage import hf_files
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.folder import Folder
from unshard.converters.writers.publish.destination import Destination


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a conversion wrote."""

    source: StoragePath | None
    """The checkpoint folder that was picked; `None` for a live model."""
    format: str
    """As `inspect` names it; `live` for a live model."""
    output: StoragePath
    """The folder. For a bucket, `str()` gives its URL."""
    architecture: str | None
    """The HF class of the output; `None` for an adapter alone."""
    tensors: int
    """How many were written."""
    size: int
    """Of the tensors, in bytes."""
    dtypes: tuple[str, ...]
    files: tuple[str, ...]
    """The model's files in `output`."""
    notes: tuple[str, ...]
    """What the user should know: corrections to the config, things left out."""
    losses: tuple[str, ...] = ()
    """Every way in which the output holds less than the source, asked for or not."""
    url: str | None = None
    """The Hub repository, after `push`."""


def report_of(
    plan: Plan,
    findings: Findings,
    folder: Folder,
    destination: Destination,
    source: Checkpoint | None,
) -> Report:
    written = (*(shard.name for shard in folder.shards), *folder.texts)
    beside = hf_files.side_files(destination.path)
    files = sorted({*written, *folder.copies, *beside})
    notes = findings.remarks
    if plan.model and not any(map(hf_files.is_tokenizer, files)):
        notes.append(
            "There is no tokenizer: copy the base model's tokenizer files into the output."
        )
    if plan.model and (absent := missing_code(plan.model.config, folder.copies | beside)):
        notes.append(
            f"The config's auto_map needs {', '.join(absent)}, which was not beside it: copy the "
            "base model's remote code into the output."
        )
    if worst := plan.errors.worst():
        notes.append(f"The worst relative error of quantising is {worst[0]:.2%}, in {worst[1]}.")
    return Report(
        source=source.path if source else None,
        format=source.format if source else "live",
        output=destination.path,
        architecture=(plan.model and class_of(plan.model.config)) or None,
        tensors=len(plan.tensors),
        size=plan.size,
        dtypes=tuple(sorted({tensor.dtype.name for _, tensor in plan.tensors})),
        files=tuple(files),
        notes=tuple(notes),
        losses=tuple(findings.lost),
    )
