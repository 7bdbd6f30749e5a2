"""`inspect`: what a checkpoint holds and would become, from its metadata alone."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from unshard.converters.catalogue import Catalogue, Hints
from unshard.converters.files.disk import opened
from unshard.converters.job import Job
from unshard.converters.plan.config import class_of
from unshard.converters.plan.plan import Output
from unshard.converters.problems import Problems
from unshard.converters.sources.hf_folder import HfFolder
from unshard.converters.sources.source import Source
from unshard.converters.tensors import Blob, LazyTensor
from unshard.registry.converting import open_checkpoint
from unshard.registry.opening import Location, Options, open_job, open_source

_UNKNOWN = "format", "iteration", "architecture", "class", "head", "adapters", "tensors", "size"


def inspect(path: Location, options: Options, pieces: str | None) -> dict[str, Any]:
    """Plain data. `pieces` is a glob of the output tensors whose sources are to be listed."""
    facts: dict[str, Any] = {
        "path": str(path),
        **dict.fromkeys(_UNKNOWN),
        "layout": {},
        "dtypes": {},
    }
    problems, notes = Problems(), []
    with problems.noted():
        source = open_source(path)
        checkpoint = source.checkpoint
        facts |= {
            "path": str(checkpoint.path),
            "format": checkpoint.format,
            "iteration": source.iteration,
        }
        job = None
        if type(checkpoint) is HfFolder:
            with problems.noted():
                open_checkpoint(path, options)  # For its word on a folder that needs no converting.
        with problems.noted():
            planned = open_job(source, options)
            job = planned.job
            problems += job.problems
            notes = [*job.notes, *(job.plan.notes if job.plan else [])]
            facts |= _of_job(job, pieces)
            for side_file in planned.copies.values():
                with problems.noted(), opened(side_file):
                    pass
        read = job.weights[0].catalogue if job and job.weights else None
        if catalogue := read if job else _without_config(source, problems):
            counts = Counter(tensor.dtype.name for tensor in catalogue.tensors.values())
            facts |= {"layout": catalogue.layout, "dtypes": dict(counts.most_common())}
    return facts | {"notes": notes, "problems": list(dict.fromkeys(problems))}


def _without_config(source: Source, problems: Problems) -> Catalogue | None:
    """Damage shows without a config too, in the formats that store whole tensors."""
    with (Problems() if source.checkpoint.format.startswith("mp_rank") else problems).noted():
        catalogue = source.read(Hints(None, {}))
        problems += catalogue.problems
        return catalogue
    return None


def _of_job(job: Job, pieces: str | None) -> dict[str, Any]:
    spec, plan = job.request.spec, job.plan
    facts: dict[str, Any] = {
        "architecture": spec.name if spec else job.request.config.get("model_type")
    }
    if plan:
        facts |= {
            "class": (plan.model and class_of(plan.model.config)) or None,
            "head": plan.head,
            "adapters": plan.adapters,
            "tensors": len(plan.outputs),
            "size": sum(output.nbytes for output in plan.outputs),
        }
    if plan and pieces:
        chosen = (output for output in plan.outputs if fnmatchcase(output.name, pieces))
        facts["pieces"] = {output.name: list(_pieces(output)) for output in chosen}
    return facts


def _pieces(output: Output) -> Iterator[dict[str, Any]]:
    yield from _sources("values", output.tensor)
    for update in output.updates:
        for role, operand in zip(("lora_left", "lora_right", "dora_magnitude"), update.operands):
            yield from _sources(role, operand)


def _sources(role: str, tensor: LazyTensor) -> Iterator[dict[str, Any]]:
    for box, store, offset, strides in tensor.pieces:
        stored = isinstance(store, Blob)
        yield {
            "role": role,
            "box": [[side.start, side.stop, side.step] for side in box],
            "file": store.path if isinstance(store, Blob) else None,
            "byte": store.start + offset * tensor.dtype.size if isinstance(store, Blob) else None,
            "strides": list(strides) if stored else None,
        }
