"""`convert`: a checkpoint on disk to a Hugging Face folder."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from unshard.arch import Spec, UnshardError
from unshard.converters.checks.copies import equal
from unshard.converters.group import Group
from unshard.converters.job import Job
from unshard.converters.reading.workers import Progress
from unshard.converters.request import Quantize
from unshard.converters.storage import hf_files, hub
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, as_url, place
from unshard.converters.writers.folder import hf_folder, record
from unshard.converters.writers.output_files import parse_size
from unshard.converters.writers.publish.destination import Destination
from unshard.converters.writers.report import Report, report_of
from unshard.registry.api.open import HeadChoice, Options, one_of, open_job, open_save, strictness


def convert(
    src: Location,
    dst: Location,
    *,
    arch: str | Spec | None = None,
    hf_config: Location | None = None,
    producer: str | None = None,
    dtype: object = "keep",
    quantize: Quantize | None = None,
    head: HeadChoice = "auto",
    max_shard_size: int | str = "2GB",
    overwrite: bool = False,
    fsync: bool = False,
    resume: bool = False,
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
    """Converts the checkpoint in or under `src`.

    `progress` is called, from worker threads, with the bytes written and the total.
    """
    destination = Destination(path=place(dst), overwrite=overwrite, fsync=fsync, resume=resume)
    # A model that is about to be replaced may be any model, so its config says nothing.
    replacing = any(map(hf_files.is_weights, names_in(destination.path)))
    options = Options(
        arch=arch,
        hf_config=hf_config,
        producer=producer,
        dtype=dtype,
        quantize=quantize,
        head=head,
        base=base,
        lora=one_of("lora", lora, (None, "merge", "adapter")),
        lora_alpha=lora_alpha,
        strictness=strictness(allow_mismatch),
        fallback_config=None if replacing else destination.path,
    )
    if push and as_url(destination.path):
        raise UnshardError("--push uploads a local folder. Write to one, or leave out --push.")
    if push:
        hub.check_can_push(push)
    elif public:
        raise UnshardError("--public is about an upload. Give --push REPO too, or leave it out.")
    with _group(distributed) as group:
        with group.sync_errors():
            most = parse_size(max_shard_size)
            job = open_job(open_save(src), options, partial(equal, workers=workers))
        report = run(job, options, destination, most, workers, progress, group)
        with group.sync_errors():
            url = upload(report, push, public) if push and group.rank == 0 else None
        return replace(report, url=group.first(url))


def run(
    job: Job,
    options: Options,
    destination: Destination,
    max_shard_size: int,
    workers: int | None,
    progress: Progress | None,
    group: Group,
) -> Report:
    with group.sync_errors():
        plan = job.check_copies(workers)
        folder = hf_folder(plan, job.side_files, _record(job, options), max_shard_size)
        destination = replace(destination, inputs=job.inputs(), config_folder=job.config_folder)
    job.write(folder, destination, group, workers, progress)
    plan.errors.pool(group.gather(dict(plan.errors.sums)))
    return report_of(plan, job.findings, folder, destination, job.source.checkpoint)


def upload(report: Report, repo: str, public: bool) -> str:
    return hub.push(report.output, list(report.files), repo, public)


def _record(job: Job, options: Options) -> dict[str, Any]:
    chosen = {
        "config": "derived" if job.derived else "given" if options.hf_config else "found",
        "quantize": job.request.quantize,
        "lora_alpha": options.lora_alpha,
        "allow_mismatch": options.strictness == "allowing",
    }
    origin = {"source_format": job.source.checkpoint.format, "iteration": job.source.iteration}
    return record(job.checked(), job.request, chosen, **origin)


def _group(distributed: bool) -> AbstractContextManager[Group]:
    if not distributed:
        return nullcontext(Group())
    try:
        from unshard.converters.live.torch_group import launched_group
    except ImportError:
        raise UnshardError(
            "--distributed needs torch. Install it, or leave the flag out."
        ) from None
    return launched_group()
