"""`average`: writing the weighted average of several checkpoints as one Hugging Face model."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.build_model import in_output_form
from unshard.converters.checks.copies import equal
from unshard.converters.findings import Findings, about
from unshard.converters.hf_model import HfModel
from unshard.converters.options import HeadChoice, ReadOptions, WriteOptions, split_options, takes
from unshard.converters.passes.average import averaged
from unshard.converters.reading.workers import Progress
from unshard.converters.runs.choose_saves import chosen_saves, why_unfinished
from unshard.converters.runs.folder_names import in_step_order
from unshard.converters.runs.list_saves import saves_of
from unshard.converters.runs.save import Save
from unshard.converters.storage import hf_files
from unshard.converters.storage.inputs import names_in
from unshard.converters.storage.paths import Location, place, versions
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.writers.record import record
from unshard.converters.writers.report import Report
from unshard.registry.api.convert import check_writing, group_for, write
from unshard.registry.api.open import (
    as_list,
    check_lora_mode,
    check_lora_options,
    findings_for,
    open_model,
    open_save,
)
from unshard.registry.api.resolve import resolve
from unshard.registry.plugins import registry
from unshard.registry.record import read_record

log = logging.getLogger(__name__)


@takes(ReadOptions, WriteOptions)
def average(
    srcs: Location | Sequence[Location],
    dst: Location,
    *,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    last: int | None = None,
    steps: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the average of several checkpoints of one model, and return a report.

    The checkpoints may be in different formats and layouts. Adapters are merged first. Each value
    is summed in float32 and rounded once.

    Args:
        srcs: The checkpoints, oldest first; or one run's folder, with `last` or `steps`.
        dst: A new or empty folder, on a disk or at a URL.
        weights: A weight for each checkpoint. They are normalised, and are equal by default.
        ema: The decay of an exponential moving average, in place of `weights`.
        last: How many of the run's last saves to use.
        steps: Which of the run's saves to use, as `FROM:TO:EVERY` in training steps.
        progress: A function that worker threads call with the bytes written and the total.

    Example:
        average("run", "model", last=5)
        average(["run/checkpoint-500", "run/checkpoint-1000"], "model", weights=[1, 3])
    """
    reading, writing = split_options(options)
    check_lora_mode(reading, whole_model=True)
    path = place(dst)
    check_writing(path, writing)
    with group_for(writing) as group:
        with group.sync_errors():
            saves = _saves(as_list(srcs), last, steps, path, reading)
            if ema is not None:
                _require_oldest_first(saves)
            _refuse_a_source_as_output(path)
            model = open_average(saves, _weights(len(saves), weights, ema), reading)
        return write(model, record(model, reading), path, writing, group, reading.workers, progress)


def open_average(
    saves: Sequence[Save],
    weights: Sequence[float],
    options: ReadOptions,
    fallback_config: StoragePath | None = None,
    for_servers: bool | None = None,
) -> HfModel:
    """Return the lazy average of some saves, cast and quantised as the options ask."""
    # A save that has no config takes that of another, which it is compared with anyway.
    folders = (save.config_folder for save in reversed(saves))
    fallback = next(filter(None, folders), fallback_config)
    plain, models = replace(options, dtype="keep", quantize="none", lora=None), []
    for save, weight in zip(saves, weights):
        log.debug("%s has the weight %g.", save.checkpoint.path, weight / sum(weights))
        with about(save.checkpoint.path):
            model = open_model(save, plain, fallback_config=fallback, is_one_of_several=True)
        models.append(replace(model, replicas=()))
    mean = averaged(models, weights, partial(equal, workers=options.workers), findings_for(options))
    check_lora_options(mean, plain)
    request = resolve(saves[-1], options, Findings(), fallback_config=fallback)
    model = in_output_form(mean, replace(request, for_servers=for_servers))
    model.findings.refuse()
    # With `--quantize config`, the scales of the release are read too.
    more = [path for path in model.files_read() if path not in mean.origin.versions]
    inputs, listed = (*mean.origin.inputs, *more), {**mean.origin.versions, **versions(more)}
    return replace(model, origin=replace(model.origin, inputs=inputs, versions=listed))


def saves_in(run: StoragePath, but: StoragePath | None = None) -> list[StoragePath]:
    """Return the saves that a run's trainer has finished, in step order."""
    saves = saves_of(run, registry().formats, but)
    return [save for save in saves if not why_unfinished(save, saves)]


def open_in_run(save: StoragePath, run: StoragePath, head: HeadChoice | None) -> Save:
    """Open one of a run's saves, so that the files in the run's own folder count as the save's.

    Of a save that has an actor and a critic, the head chooses one.
    """
    if {"actor", "critic"} <= set(names_in(save)):
        save /= "critic" if head in ("token", "sequence") else "actor"
    return replace(open_save(save), given=run)


def _saves(
    srcs: Sequence[Location],
    last: int | None,
    steps: str | None,
    output: StoragePath,
    options: ReadOptions,
) -> list[Save]:
    if last is None and steps is None:
        saves = [open_save(src) for src in srcs] if len(srcs) > 1 else []
    elif len(srcs) == 1:
        run = place(srcs[0])
        found = saves_in(run, but=output)
        chosen = chosen_saves(found, last, steps)
        if last and len(chosen) < last:
            raise UnshardError(
                f"--last is {last}, but {run} has only {len(chosen)} such saves that are finished. "
                "Give a smaller number."
            )
        if len(runs := dict.fromkeys(save.parent for save in found)) > 1:
            raise UnshardError(
                f"{run} holds the saves of several runs ({listing(runs, 4)}). Give the folder of "
                "one run, or name each save."
            )
        saves = [open_in_run(save, run, options.head) for save in chosen]
    else:
        raise UnshardError("--last and --steps choose among one run's saves. Give only its folder.")
    if len(saves) < 2:
        raise UnshardError(
            "an average needs at least two checkpoints. Name each of them. If you gave a run's "
            "folder, choose among its saves with --last N or --steps FROM:TO:EVERY."
        )
    return saves


def _require_oldest_first(saves: Sequence[Save]) -> None:
    """Refuse one run's saves in the order of a shell's `*`, which puts step 1000 before 500."""
    paths = [save.checkpoint.path for save in saves]
    is_one_run = len({re.sub(r"\d+", "", str(path)) for path in paths}) == 1
    if is_one_run and paths == sorted(paths, key=str) and paths != in_step_order(paths):
        raise UnshardError(
            "--ema needs the oldest save first, but these are in alphabetical order. Name them in "
            "the order of their steps, or give the run's folder with --last or --steps."
        )


def _refuse_a_source_as_output(dst: StoragePath) -> None:
    """Refuse to replace any model but an average. With DST forgotten, the last source is DST."""
    if dst.is_dir() and hf_files.is_model(names_in(dst)) and not read_record(dst).sources:
        raise UnshardError(
            f"the last argument is the output, but {dst} holds a model that is not an average. "
            "If it is one of the checkpoints, add an output folder after it. Otherwise choose "
            "another folder, or delete that model."
        )


def _weights(count: int, weights: Sequence[float] | None, ema: float | None) -> list[float]:
    """Return a weight for each of `count` saves, oldest first."""
    if weights is not None and ema is not None:
        raise UnshardError("give --weights or --ema, not both.")
    if ema is not None:
        if not 0 < ema < 1:
            raise UnshardError(f"--ema is {ema}. Give a decay between 0 and 1, such as 0.9.")
        # The average starts as the oldest save, and each later save then gets 1 - decay of it.
        ages = range(count - 2, -1, -1)
        return [ema ** (count - 1), *((1 - ema) * ema**age for age in ages)]
    found = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(found) != count:
        raise UnshardError(
            f"there are {count} checkpoints but {len(found)} weights. Give one weight for each."
        )
    if not all(isfinite(weight) and weight >= 0 for weight in found) or not any(found):
        raise UnshardError("the weights must be numbers from 0 up, and at least one above 0.")
    # Weights such as counts of tokens are scaled down, so that no product overflows in fp32.
    return found if 1e-6 < max(found) < 1e6 else [weight / max(found) for weight in found]
