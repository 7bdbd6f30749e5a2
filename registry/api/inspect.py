"""`inspect`: what a checkpoint holds and would become, from its metadata alone."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from unshard.arch import Spec
from unshard.arch.megatron.settings import PARALLEL_SIZES, SIZES
from unshard.converters.configs.hf_config import class_of
from unshard.converters.findings import Problems
from unshard.converters.job import Job
from unshard.converters.request import Quantize, unread
from unshard.converters.runs.save import Save
from unshard.converters.sources.catalogue import Catalogue, Hints
from unshard.converters.storage.inputs import opened
from unshard.converters.storage.paths import Location, text_of
from unshard.converters.tensors.computed import Computed, window
from unshard.converters.tensors.lazy import Blob, LazyTensor
from unshard.registry.api.open import HeadChoice, Options, open_job, open_save, strictness
from unshard.registry.detect_family import fitting_families

_UNKNOWN = (
    *("format", "iteration", "producer", "base_model", "architecture", "class", "head"),
    *("adapters", "tensors", "size", "command"),
)


def inspect(
    src: Location,
    *,
    arch: str | Spec | None = None,
    hf_config: Location | None = None,
    producer: str | None = None,
    dtype: object = "keep",
    quantize: Quantize | None = None,
    head: HeadChoice = "auto",
    base: Location | None = None,
    lora: Literal["merge", "adapter"] | None = None,
    lora_alpha: float | None = None,
    allow_mismatch: bool = False,
    pieces: str | None = None,
) -> dict[str, Any]:
    """What `unshard inspect --json` prints. Faults are among its `problems`, and are not raised.

    `pieces` is a glob of the output tensors whose sources are to be listed.
    """
    options = Options(
        arch=arch,
        hf_config=hf_config,
        producer=producer,
        dtype=dtype,
        quantize=quantize,
        head=head,
        base=base,
        lora=lora,
        lora_alpha=lora_alpha,
        strictness=strictness(allow_mismatch),
    )
    facts: dict[str, Any] = {"path": text_of(src), **dict.fromkeys(_UNKNOWN)}
    facts |= {"layout": {}, "sizes": {}, "dtypes": {}, "families": [], "notes": [], "losses": []}
    problems = Problems()
    with problems.noted():
        source = open_save(src)
        facts |= {"path": str(source.checkpoint.path), "format": source.checkpoint.format}
        facts |= _of_run(source)
        job = None
        with problems.noted():
            job = _job(source, options, facts)
        if job:
            problems += job.findings.problems
            facts |= _of_job(job, pieces)
            for side_file in job.side_files.values():
                with problems.noted(), opened(side_file):
                    pass
        if catalogue := _catalogue(source, job, problems):
            facts |= _of_catalogue(catalogue, facts["layout"])
        if job and not problems:
            facts["command"] = _command(src, options, job)
    return facts | {"problems": list(dict.fromkeys(problems))}


def _job(source: Save, options: Options, facts: dict[str, Any]) -> Job:
    """A run with no config is shown as the family that fits it best."""
    if not (options.arch or options.hf_config or options.base or source.config_folder):
        fitting = fitting_families(source)
        facts["families"] = [spec.name for spec in fitting]
        options = replace(options, arch=next(iter(fitting), None))
    return open_job(source, options, unread)


def _of_run(source: Save) -> dict[str, Any]:
    run = source.settings
    sizes = {axis: run[name] for axis, name in PARALLEL_SIZES.items() if type(run.get(name)) is int}
    return {
        "iteration": source.iteration,
        "producer": source.producer,
        "base_model": source.base_model,
        "layout": sizes,
        "sizes": {name: run[name] for name in SIZES if type(run.get(name)) is int and run[name]},
    }


def _catalogue(source: Save, job: Job | None, problems: Problems) -> Catalogue | None:
    """With its tensors whole if planning got that far, and else as they are stored."""
    if job and job.plan:
        return job.plan.source.own.catalogue
    if job:
        return job.stored[0].catalogue if job.stored else None
    with problems.noted():
        catalogue = source.read(Hints(None, {}))
        problems += catalogue.problems
        return catalogue
    return None


def _of_catalogue(catalogue: Catalogue, recorded: dict[str, int]) -> dict[str, Any]:
    held = (catalogue.tensors, *(chunk.tensors for chunk in catalogue.chunks))
    counts = Counter(tensor.dtype.name for tensors in held for tensor in tensors.values())
    return {"layout": recorded | catalogue.layout, "dtypes": dict(counts.most_common())}


def _of_job(job: Job, pieces: str | None) -> dict[str, Any]:
    spec, plan = job.request.spec, job.plan
    facts: dict[str, Any] = {
        "architecture": spec.name if spec else job.request.config.get("model_type"),
        "notes": job.findings.remarks,
        "losses": job.findings.lost,
    }
    if plan:
        facts |= {
            "class": (plan.model and class_of(plan.model.config)) or None,
            "producer": _producer(job, plan.producers),
            "head": plan.source.head,
            "adapters": plan.adapters,
            "tensors": len(plan.tensors),
            "size": plan.size,
        }
    if plan and pieces:
        chosen = ((name, tensor) for name, tensor in plan.tensors if fnmatchcase(name, pieces))
        facts["pieces"] = {name: list(_sources("values", tensor)) for name, tensor in chosen}
    return facts


def _producer(job: Job, fitting: tuple[str, ...]) -> str | None:
    """Where the names fit several, the run's files may still say which."""
    if (named := job.request.producer or job.source.producer) in fitting:
        return named
    return " or ".join(fitting) if 0 < len(fitting) < 4 else None


def _command(src: Location, options: Options, job: Job) -> str:
    spec, named = job.request.spec, job.derived or isinstance(options.arch, str)
    flags = {
        "--arch": spec.name if spec and named else None,
        "--hf-config": options.hf_config,
        "--producer": options.producer,
        "--base": options.base,
        "--lora": options.lora,
        "--lora-alpha": options.lora_alpha,
        "--dtype": None if options.dtype == "keep" else options.dtype,
        "--quantize": options.quantize,
        "--head": None if options.head == "auto" else options.head,
    }
    if isinstance(options.arch, Spec):
        flags |= {"--arch": None, "--spec": "FILE"}
    words = [
        str(word) for flag, value in flags.items() if value is not None for word in (flag, value)
    ]
    words += ["--allow-mismatch"] * (options.strictness == "allowing")
    return shlex.join(["unshard", "convert", text_of(src), "DST", *words])


def _sources(role: str, tensor: LazyTensor) -> Iterator[dict[str, Any]]:
    for piece in tensor.pieces:
        box, store, offset, strides = piece
        if isinstance(store, Computed):
            for inner, each in zip((role, *store.roles), store.inputs(window(piece)[0])):
                yield from _sources(inner, each)
            continue
        yield {
            "role": role,
            "box": [[side.start, side.stop, side.step] for side in box],
            "file": store.path if isinstance(store, Blob) else None,
            "byte": store.start + offset * tensor.dtype.size if isinstance(store, Blob) else None,
            "strides": list(strides) if store else None,
        }
