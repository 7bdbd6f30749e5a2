"""`convert`: writing a checkpoint as a Hugging Face folder."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.checks.folders import stored_tensors
from unshard.converters.group import Group
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, WriteOptions, split_options, takes
from unshard.converters.reading.workers import Progress
from unshard.converters.runs.save import Save
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, as_url, place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.push import Repository, check_login
from unshard.converters.tensors.dtypes import DTYPES, DType, target_dtype
from unshard.converters.tensors.lazy import main_dtype
from unshard.converters.writers.folder import hf_folder, write_folder
from unshard.converters.writers.output_files import parse_size
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report, report_of
from unshard.registry.api.open import check_lora_mode, open_model, open_save
from unshard.registry.record import holds_more_than


@takes(ReadOptions, WriteOptions)
def convert(
    src: Location, dst: Location, *, progress: Progress | None = None, **options: Any
) -> Report:
    """Write a checkpoint as a Hugging Face model, and return a report of what was written.

    Args:
        src: A run's folder, one save, or the folder with the shards, on a disk or at a URL.
        dst: A new or empty folder, on a disk or at a URL.
        progress: A function that worker threads call with the bytes written and the total.

    Example:
        report = convert("run/iter_0001000", "model", dtype="bfloat16")
    """
    reading, writing = split_options(options)
    check_lora_mode(reading)
    path = place(dst)
    check_writing(path, writing)
    # A model that is about to be replaced may be any model, so its config says nothing.
    replacing = any(map(hf_files.is_weights, names_in(path)))
    with group_for(writing) as group:
        with group.sync_errors():
            save = open_save(src)
            model = open_model(save, reading, fallback_config=None if replacing else path)
            if replacing and writing.overwrite and reading.quantize in (None, "keep", "none"):
                _keep_only_copy(path, save, model, target_dtype(reading.dtype))
        return write(model, record(model, reading), path, writing, group, reading.workers, progress)


def _keep_only_copy(path: StoragePath, save: Save, model: HfModel, asked: DType | None) -> None:
    """Refuse to replace a pruned save's fp32 model with the 16-bit weights that are left."""
    if not holds_more_than(path, save):
        return
    old, new = main_dtype(stored_tensors(path)), DTYPES.get(next(iter(model.origin.dtypes), ""))
    if old and new and (asked or old).size >= old.size > new.size:
        model.findings.drop(
            f"{path} holds this step's weights in {old}, and only {new} weights are left in "
            "the save, so replacing the model would lose precision for good."
        )
    model.findings.refuse()


def check_writing(path: StoragePath, options: WriteOptions) -> None:
    """Refuse options that cannot work, before any time is spent on the checkpoint."""
    parse_size(options.max_shard_size)
    if options.push and as_url(path):
        raise UnshardError("--push uploads a local folder. Write to one, or leave out --push.")
    if options.push:
        check_login(options.push)
    elif options.public:
        raise UnshardError("--public is about an upload. Give --push REPO too, or leave it out.")


def write(
    model: HfModel,
    made: dict[str, Any],
    path: StoragePath,
    options: WriteOptions,
    group: Group,
    workers: int | None,
    progress: Progress | None,
) -> Report:
    """Write a model with its record `made`, and upload the folder if the options ask for that."""
    repository = None
    with group.sync_errors():
        folder = hf_folder(model, made, parse_size(options.max_shard_size))
        destination = Destination(
            path=path,
            overwrite=options.overwrite,
            fsync=options.fsync,
            resume=options.resume,
            config_folder=model.origin.config_folder,
        )
        if options.push and group.rank == 0:
            repository = Repository.claim(options.push, options.public, options.overwrite)
    write_folder(model, folder, destination, group, workers, progress)
    report, url = report_of(model, folder, destination), None
    with group.sync_errors_slow():
        if repository:
            url = repository.push(report.output, report.files)
    return replace(report, url=group.first(url))


def group_for(options: WriteOptions) -> AbstractContextManager[Group]:
    """Return the processes that share the writing: torchrun's ranks, or this one alone."""
    if not options.distributed:
        return nullcontext(Group())
    try:
        from unshard.converters.live.torch_group import launched_group
    except ImportError:
        raise UnshardError(
            "--distributed needs torch. Install it, or leave the flag out."
        ) from None
    return launched_group()
