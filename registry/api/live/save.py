"""`save_hf`: write a running model as a Hugging Face folder."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from unshard.arch import Spec
from unshard.converters.findings import Problems
from unshard.converters.hf_model import HfModel
from unshard.converters.live.hf_objects import config_folder, save_tokenizer
from unshard.converters.options import HeadChoice, Quantize, ReadOptions, keywords_for
from unshard.converters.runs.describe import files_for_job
from unshard.converters.storage.paths import Location, place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.folder import hf_folder
from unshard.converters.writers.output_files import parse_size
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report, report_of
from unshard.registry.api.live.opening import BUCKET_SIZE, LiveLora, LiveOptions, open_live


def save_hf(
    models: Any,
    config: Any,
    path: Location,
    *,
    arch: str | Spec | None = None,
    producer: str | None = None,
    dtype: Any = None,
    quantize: Quantize | None = None,
    head: HeadChoice = "auto",
    lora: LiveLora = "merge",
    tokenizer: Any = None,
    max_shard_size: int | str = "2GB",
    overwrite: bool = False,
    fsync: bool = True,
    rank0_only: bool = False,
    bucket_size: int | str = BUCKET_SIZE,
    group: Any = None,
    optimizer: Any = None,
    allow_mismatch: bool = False,
    allow_lossy: bool = False,
) -> Report:
    """Write a running model as the folder that `convert` would make of its checkpoint.

    Every rank must call this. It returns on all of them once the folder is whole.

    Args:
        path: The folder to write, on a disk or in a bucket.
        tokenizer: A tokenizer or processor to save. By default the config's folder supplies one.
        max_shard_size: The largest size of one safetensors file.
        overwrite: Replace the model that is already at `path`.
        fsync: Put the files on the disk before publishing them.
        rank0_only: Let the first rank write every file, for ranks that share no file system.

    The other arguments are those of `iter_hf_weights`.

    Example:
        report = save_hf(model, model.config, "out/step-100", dtype="bfloat16")
    """
    from unshard.converters.live.live_model import Use
    from unshard.converters.live.save import save

    options = LiveOptions(
        arch=arch,
        producer=producer,
        dtype=dtype,
        quantize=quantize,
        head=head,
        lora=lora,
        allow_mismatch=allow_mismatch,
        allow_lossy=allow_lossy,
    )
    model = open_live(models, config, options, Use.SAVE, group, optimizer)
    ranks = model.group
    with ExitStack() as stack:
        with ranks.sync_errors_slow():
            origin, saved = config_folder(config), None
            if tokenizer is not None and ranks.rank == 0:
                saved = Path(stack.enter_context(TemporaryDirectory()))
                save_tokenizer(tokenizer, saved)
            hf = _with_side_files(model.hf, [saved, origin])
            made = record(hf, ReadOptions(**keywords_for(ReadOptions, vars(options))))
            folder = hf_folder(hf, made, parse_size(max_shard_size))
            destination = Destination(
                path=place(path), overwrite=overwrite, fsync=fsync, config_folder=origin
            )
            size = parse_size(bucket_size)
        save(model, folder, destination, 1 if rank0_only else ranks.size, size)
    report = ranks.run_slow(lambda: None if ranks.rank else report_of(hf, folder, destination))
    written = ranks.first(report)
    assert written is not None
    return written


def _with_side_files(model: HfModel, folders: list[StoragePath | None]) -> HfModel:
    """Return a copy of a plan's model that has these folders' side files. The plan is unchanged."""
    findings = replace(
        model.findings,
        problems=Problems(),
        mismatches=list(model.findings.mismatches),
        dropped=list(model.findings.dropped),
        notes=list(model.findings.notes),
    )
    config = deepcopy(model.config)
    files = files_for_job(folders, config, findings)
    findings.refuse()
    return replace(model, config=config, side_files=files, findings=findings)
