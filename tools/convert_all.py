"""`convert --all`: converting each save of a run to a folder of its own, unless that is done."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from unshard.arch import UnshardError
from unshard.converters.checks import folders
from unshard.converters.checks.copies import distances
from unshard.converters.group import Group
from unshard.converters.hf_model import HfModel
from unshard.converters.options import ReadOptions, WriteOptions
from unshard.converters.reading.workers import Progress
from unshard.converters.runs.choose_saves import chosen_saves, why_unfinished
from unshard.converters.runs.list_saves import outputs_of, saves_of
from unshard.converters.runs.locate import choices
from unshard.converters.sources.catalogue import Replica
from unshard.converters.storage import hf_files
from unshard.converters.storage.hf_files import contents_of
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, as_url, on_disk, path_of, place, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Tensors
from unshard.converters.tensors.packed_pieces import files_of
from unshard.converters.writers.output_files import OutputFile
from unshard.converters.writers.publish.resume import PlanDigest
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report
from unshard.registry.api.convert import check_writing, write
from unshard.registry.api.open import check_values, open_save, plan_model
from unshard.registry.plugins import registry
from unshard.registry.record import holds_more_than, read_record


class Step(NamedTuple):
    """One model of one save."""

    source: StoragePath
    output: StoragePath
    unfinished: str | None
    """What shows that the trainer is still writing the save, which is then left for later."""
    run: Callable[[Progress | None], Report | str]
    """Converts the model and returns the report, or says why there is nothing to do."""


def series(
    src: Location,
    dst: Location,
    reading: ReadOptions,
    writing: WriteOptions,
    last: int | None,
    steps: str | None,
) -> Iterator[Step]:
    """Yield a step for each model of the saves that `last` and `steps` choose."""
    for flag in ("push", "public", "distributed"):
        if getattr(writing, flag):
            raise UnshardError(f"--{flag} is for one model. Leave it out, or leave out --all.")
    run, root = place(src), place(dst)
    if root.resolve() == run.resolve():
        raise UnshardError(f"{root} is the run itself. Give a new folder, which may be inside it.")
    check_writing(root, writing)
    saves = saves_of(run, registry().formats, but=root)
    waiting = {save: why for save in saves if (why := why_unfinished(save, saves))}
    chosen = chosen_saves([save for save in saves if save not in waiting], last, steps)
    for save, outputs in outputs_of(saves, registry().formats).items():
        if save in chosen or save in waiting:
            for name, source in outputs.items():
                convert = partial(_convert, run, source, root / name, reading, writing)
                yield Step(source, root / name, waiting.get(save), convert)


def _convert(
    run: StoragePath,
    source: StoragePath,
    output: StoragePath,
    reading: ReadOptions,
    writing: WriteOptions,
    progress: Progress | None,
) -> Report | str:
    exists = hf_files.RECORD in names_in(output)
    if exists and not choices(source, registry().formats):
        return "its shards are gone"
    save = open_save(source)
    if exists and holds_more_than(output, save):
        return "its shards are gone, and the save's other weights are not what it was made from"
    if reading.hf_config is None and not save.config_folder:
        reading = replace(reading, hf_config=replace(save, given=run).config_folder)
    # An output's config serves the save only if the user put it there, and not with an option.
    its_own = not exists or read_record(output).options.get("config") == "found"
    model = plan_model(save, reading, fallback_config=output if its_own else None)
    digest = _digest(model)
    if exists:
        difference = _difference(model, digest, output, reading.workers)
        if difference is None:
            return "done already"
        if not writing.overwrite:
            raise UnshardError(
                f"{output} is not what this save and these options give: {difference}. Replace "
                "it with --overwrite, or choose another folder."
            )
    check_values(model, reading.workers)
    # Files that were not synced may be lost in a power cut, so no digest may vouch for them.
    made = record(model, reading) | ({"plan_sha256": digest} if digest and writing.fsync else {})
    report = write(model, made, output, writing, Group(), reading.workers, progress)
    if not as_url(output):
        os.utime(on_disk(output / hf_files.RECORD))  # Any file that is newer has been edited.
    return report


def _digest(model: HfModel) -> str | None:
    """Digest all that decides a model's files. Return `None` if a source has no version."""
    everything = OutputFile("", list(model.all_tensors.items()))
    tensors = PlanDigest(versions(model.files_read(), strict=True)).of(everything)
    digest = sha256(json.dumps([tensors, model.config], sort_keys=True).encode())
    for name, path in sorted(model.side_files.items()):
        digest.update(name.encode() + sha256(contents_of(path)).digest())
    return digest.hexdigest() if tensors else None


def _difference(
    model: HfModel, digest: str | None, output: StoragePath, workers: int | None
) -> str | None:
    """Describe the first way in which an output differs from the model, if it does."""
    planned = model.all_tensors
    try:
        stored = folders.stored_tensors(output)
        if stored.keys() != planned.keys():
            return f"only one of them has {min(stored.keys() ^ planned.keys())}"
        if text := next(folders.config_differences(output, model, ours=True), None):
            return text
    except UnshardError as error:
        return error.problems[0].rstrip(".")
    if absent := [name for name in model.side_files if not (output / name).exists()]:
        return f"it lacks {absent[0]}"
    stale = set(hf_files.recorded_side_files(output)) - model.side_files.keys()
    if surplus := sorted(name for name in stale if (output / name).exists()):
        return f"it has {surplus[0]}, which the save no longer has"
    for name, path in model.side_files.items():
        if contents_of(output / name) != contents_of(path):
            return f"its {name} differs"
    if digest and digest == read_record(output).plan_sha256 and _is_untouched(output, stored):
        return None
    unequal = distances((Replica(name, planned[name], stored[name]) for name in planned), workers)
    return f"{min(unequal)} differs" if unequal else None


def _is_untouched(output: StoragePath, stored: Tensors) -> bool:
    """Tell whether the weights on a disk are no newer than their record."""
    if as_url(output):
        return True  # An object cannot be changed in part, and its header was read above.
    # A program can restore a file's mtime, but not its ctime.
    published = (output / hf_files.RECORD).stat().st_mtime_ns
    return all(path_of(path).stat().st_ctime_ns <= published for path in files_of(stored.values()))
