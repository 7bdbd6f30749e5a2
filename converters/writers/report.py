"""What a conversion wrote."""

from dataclasses import dataclass

from unshard.converters.hf_model import HfModel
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
    """The checkpoint's format, as `inspect` names it; `live` for a running model."""
    output: StoragePath
    """The folder. For a bucket, `str()` gives its URL."""
    architecture: str | None
    """The HF class of the output; `None` for an adapter alone."""
    tensors: int
    """How many tensors were written."""
    size: int
    """The size of the tensors, in bytes."""
    dtypes: tuple[str, ...]
    files: tuple[str, ...]
    """The model's files in `output`."""
    notes: tuple[str, ...]
    """What the user should know, such as corrections to the config."""
    losses: tuple[str, ...] = ()
    """Every way in which the output holds less than the source, such as a cast or a merge."""
    url: str | None = None
    """The Hub repository, after `push`."""


def report_of(model: HfModel, folder: Folder, destination: Destination) -> Report:
    """Describe a model that has been written, and what it still needs to be loaded."""
    written = (*(shard.name for shard in folder.shards), *folder.texts)
    files = sorted({*written, *folder.copies})
    notes, tensors = model.findings.remarks, model.all_tensors
    if not (model.is_adapter or any(map(hf_files.is_tokenizer, files))):
        notes.append(
            "There is no tokenizer: copy the base model's tokenizer.json and tokenizer_config.json "
            "into the output, or convert with that model as --base."
        )
    if worst := model.findings.rounding.worst():
        notes.append(f"The worst relative error of quantising is {worst[0]:.2%}, in {worst[1]}.")
    return Report(
        source=model.origin.path,
        format=model.origin.format,
        output=destination.path,
        architecture=model.hf_class,
        tensors=len(tensors),
        size=model.size,
        dtypes=tuple(sorted({tensor.dtype.name for tensor in tensors.values()})),
        files=tuple(files),
        notes=tuple(notes),
        losses=tuple(model.findings.losses),
    )
