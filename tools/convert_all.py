"""`convert --all`: each save of a run to a folder of its own, unless that is done already."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.checks import folders
from unshard.converters.checks.copies import distances, equal
from unshard.converters.job import Job
from unshard.converters.runs.list_saves import saves_of
from unshard.converters.runs.locate import choices
from unshard.converters.sources.catalogue import Replica
from unshard.converters.sources.deepspeed import DeepSpeedZero
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, path_of, place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.computed import blobs_of
from unshard.converters.writers.report import Report
from unshard.registry.api.convert import convert
from unshard.registry.api.open import Options, open_job, open_save, strictness
from unshard.registry.plugins import registry


class Step(NamedTuple):
    source: StoragePath
    output: StoragePath
    run: Callable[..., Report | str]
    """Converts it and returns the report, or says why there is nothing to do. Takes `progress`."""


def series(src: Location, dst: Location, **keywords: Any) -> Iterator[Step]:
    """The keywords are those of `convert`."""
    for flag in ("push", "public", "distributed"):
        if keywords.get(flag):
            raise UnshardError(f"--{flag} is for one model. Leave it out, or leave out --all.")
    run, root = place(src), place(dst)
    if root.resolve() == run.resolve():
        raise UnshardError(f"{root} is the run itself. Give a new folder, which may be inside it.")
    for name, save in saves_of(run, registry().formats, but=root).items():
        yield Step(save, root / name, partial(_convert, run, save, root / name, **keywords))


def _convert(
    run: StoragePath, save: StoragePath, output: StoragePath, **keywords: Any
) -> Report | str:
    made = hf_files.RECORD in names_in(output)
    if made and _was_pruned(save, output):
        return "its shards are gone"
    source = open_save(save)
    if keywords.get("hf_config") is None and not source.config_folder:
        keywords["hf_config"] = replace(source, given=run).config_folder
    if made:
        given = {f.name: keywords[f.name] for f in fields(Options) if f.name in keywords}
        allowing = strictness(bool(keywords.get("allow_mismatch")))
        options = Options(**given, strictness=allowing, fallback_config=output)
        workers = keywords.get("workers")
        job = open_job(source, options, partial(equal, workers=workers))
        if (difference := _difference(job, output, workers)) is None:
            return "done already"
        if not keywords.get("overwrite"):
            raise UnshardError(
                f"{output} is not what this save and these options give: {difference}. Replace "
                "it with --overwrite, or choose another folder."
            )
    return convert(save, output, **keywords)


def _was_pruned(save: StoragePath, output: StoragePath) -> bool:
    """Then the output may be the only copy, and what is left in the save must not replace it."""
    if not choices(save, registry().formats):
        return True
    left = open_save(save).checkpoint
    if isinstance(left, DeepSpeedZero):
        return left.lost_masters
    return left.exported and read_json(output / hf_files.RECORD).get("source_format") != left.format


def _difference(job: Job, output: StoragePath, workers: int | None) -> str | None:
    plan = job.checked()
    try:
        stored, planned = folders.stored_tensors(output), folders.planned_tensors(plan)
        if stored.keys() != planned.keys():
            return f"only one of them has {min(stored.keys() ^ planned.keys())}"
        if text := next(folders.config_differences(output, plan, ours=True), None):
            return text
    except UnshardError as error:
        return error.problems[0].rstrip(".")
    if absent := [name for name in job.side_files if not (output / name).exists()]:
        return f"it lacks {absent[0]}"
    pairs = (Replica(name, planned[name], stored[name]) for name in planned)
    weights = {path_of(blob.path) for blob in blobs_of(stored.values())}
    unequal = distances(pairs, workers, sample=_untouched(job, output, weights))
    return f"{min(unequal)} differs" if unequal else None


def _untouched(job: Job, output: StoragePath, weights: set[StoragePath]) -> bool:
    """Whether no file changed since the conversion. If one may have, every byte is compared."""

    def changed(path: StoragePath) -> int:
        # A copy can keep its original's mtime, but not its ctime. An object has only the first.
        status = path.stat()
        return max(status.st_mtime_ns, getattr(status, "st_ctime_ns", 0))

    recorded = (output / hf_files.RECORD).stat().st_mtime_ns
    published = max(recorded, changed(output))
    sources = map(path_of, {blob.path for blob in job.blobs()})
    return all(changed(path) < recorded for path in sources) and all(
        path.stat().st_mtime_ns <= published for path in weights
    )
