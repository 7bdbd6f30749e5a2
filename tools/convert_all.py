"""`convert --all`: each save of a run to a folder of its own, unless that is done already."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from unshard.arch import UnshardError
from unshard.converters.checks import folders
from unshard.converters.checks.copies import distances
from unshard.converters.hf_model import HfModel
from unshard.converters.options import split_options
from unshard.converters.runs.list_saves import saves_of
from unshard.converters.runs.locate import choices
from unshard.converters.sources.catalogue import Replica
from unshard.converters.sources.deepspeed import DeepSpeedZero
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import Location, place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.report import Report
from unshard.registry.api.convert import convert
from unshard.registry.api.open import open_model, open_save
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
        options, _ = split_options({k: v for k, v in keywords.items() if k != "progress"})
        model = open_model(source, options, fallback_config=output)
        if (difference := _difference(model, output, options.workers)) is None:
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


def _difference(model: HfModel, output: StoragePath, workers: int | None) -> str | None:
    try:
        stored, planned = folders.stored_tensors(output), model.all_tensors
        if stored.keys() != planned.keys():
            return f"only one of them has {min(stored.keys() ^ planned.keys())}"
        if text := next(folders.config_differences(output, model, ours=True), None):
            return text
    except UnshardError as error:
        return error.problems[0].rstrip(".")
    if absent := [name for name in model.side_files if not (output / name).exists()]:
        return f"it lacks {absent[0]}"
    pairs = (Replica(name, planned[name], stored[name]) for name in planned)
    unequal = distances(pairs, workers)
    return f"{min(unequal)} differs" if unequal else None
