"""`convert`: a checkpoint on disk to a Hugging Face folder."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from unshard.arch import Spec, UnshardError
from unshard.converters import hub
from unshard.converters.files.disk import names_in
from unshard.converters.job import Job, write
from unshard.converters.plan.config import class_of
from unshard.converters.plan.plan import Plan
from unshard.converters.sources import HfFolder
from unshard.converters.team import Team
from unshard.converters.workers import Progress, worker_count
from unshard.converters.writers import hf_files
from unshard.converters.writers.destination import Destination
from unshard.converters.writers.folder import Folder, hf_folder, record
from unshard.converters.writers.shards import parse_size
from unshard.registry.opening import (
    HeadChoice,
    Location,
    Opened,
    Options,
    one_of,
    open_job,
    open_source,
)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a conversion wrote."""

    source: Path | None
    """The checkpoint folder that was picked; `None` for a live model."""
    format: str
    output: Path
    architecture: str | None
    """The HF class of the output; `None` for an adapter alone."""
    tensors: int
    size: int
    """Of the tensors, in bytes."""
    dtypes: tuple[str, ...]
    files: tuple[str, ...]
    notes: tuple[str, ...]
    """What the user should know: corrections to the config, things left out."""
    url: str | None = None


def convert(
    src: Location,
    dst: Location,
    *,
    arch: str | Spec | None = None,
    hf_config: Location | None = None,
    dtype: object = "keep",
    head: HeadChoice = "auto",
    max_shard_size: int | str = "2GB",
    overwrite: bool = False,
    fsync: bool = False,
    base: Location | None = None,
    lora: Literal["merge", "adapter"] | None = None,
    lora_alpha: float | None = None,
    allow_mismatch: bool = False,
    push: str | None = None,
    public: bool = False,
    workers: int | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Converts the checkpoint in or under `src`. The keywords are `unshard convert`'s flags.

    `progress` is called, from worker threads, with the bytes written and the total.
    """
    one_of("lora", lora or "merge", ("merge", "adapter"))
    options = Options(
        arch=arch,
        hf_config=hf_config,
        dtype=dtype,
        head=head,
        base=base,
        lora=lora,
        lora_alpha=lora_alpha,
        allow_mismatch=allow_mismatch,
        # A model that is about to be replaced may be any model, so its config says nothing.
        spare_config=None if any(map(hf_files.is_weights, names_in(Path(dst)))) else Path(dst),
    )
    if push:
        hub.check_can_push(push)
    elif public:
        raise UnshardError("--public is about an upload. Give --push REPO too, or leave it out.")
    destination = Destination(path=Path(dst), overwrite=overwrite, fsync=fsync)
    with _team(distributed) as team:
        with team.together():
            most, workers = parse_size(max_shard_size), worker_count(workers)
            opened = open_checkpoint(src, options)
        report = run(opened, options, destination, most, workers, progress, team)
        with team.together():
            url = upload(report, push, public) if push and team.rank == 0 else None
        return replace(report, url=team.first(url))


def open_checkpoint(src: Location, options: Options) -> Opened:
    source = open_source(src)
    if type(source.checkpoint) is not HfFolder:
        return open_job(source, options)
    model = source.checkpoint.path
    # What `merge` leaves after a LoRA run: the base weights, with the adapter among them.
    if (adapter := model / hf_files.ADAPTER_FOLDER).is_dir():
        return open_job(open_source(adapter), replace(options, base=options.base or model))
    raise UnshardError(
        f"{src} holds no shards to convert: the weights are in {model}, "
        "which is a Hugging Face folder already. Use that folder as it is."
    )


def run(
    opened: Opened,
    options: Options,
    destination: Destination,
    max_shard_size: int,
    workers: int | None,
    progress: Progress | None,
    team: Team,
) -> Report:
    job, source = opened.job, opened.job.source
    with team.together():
        plan = job.check_data(workers)
        folder = hf_folder(plan, opened.copies, _record(job, options, plan), max_shard_size)
        destination = replace(destination, inputs=job.inputs(), config_folder=opened.config_folder)
    write(folder, destination, team, workers, progress)
    return report_of(
        plan, folder, destination, source.checkpoint.path, source.checkpoint.format, job.notes
    )


def report_of(
    plan: Plan,
    folder: Folder,
    destination: Destination,
    source: Path | None,
    format: str,
    notes: list[str],
) -> Report:
    written = (*(shard.name for shard in folder.shards), *folder.texts)
    files = sorted({*written, *folder.copies, *hf_files.side_files(destination.path)})
    notes = [*notes, *plan.notes]
    if plan.model and not any(map(hf_files.is_tokenizer, files)):
        notes.append(
            "There is no tokenizer: copy the base model's tokenizer files into the output."
        )
    return Report(
        source=source,
        format=format,
        output=destination.path,
        architecture=(plan.model and class_of(plan.model.config)) or None,
        tensors=len(plan.outputs),
        size=sum(output.nbytes for output in plan.outputs),
        dtypes=tuple(sorted({output.dtype.name for output in plan.outputs})),
        files=tuple(files),
        notes=tuple(notes),
    )


def upload(report: Report, repo: str, public: bool) -> str:
    return hub.push(report.output, list(report.files), repo, public)


def _record(job: Job, options: Options, plan: Plan) -> dict[str, Any]:
    chosen = {
        "config": "derived" if job.derived else "given" if options.hf_config else "found",
        "lora_alpha": options.lora_alpha,
        "allow_mismatch": options.allow_mismatch,
    }
    origin = {"source_format": job.source.checkpoint.format, "iteration": job.source.iteration}
    return record(plan, job.request, chosen, **origin)


def _team(distributed: bool) -> AbstractContextManager[Team]:
    if not distributed:
        return nullcontext(Team())
    try:
        from unshard.converters.live.team import launched_team
    except ImportError:
        raise UnshardError(
            "--distributed needs torch. Install it, or leave the flag out."
        ) from None
    return launched_team()
