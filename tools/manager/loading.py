"""One load: refuse what cannot work before anything changes, then restore part by part."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.group import Group
from unshard.converters.storage.inputs import names_in
from unshard.registry import load_hf
from unshard.tools.manager import dist_io, hf_side, layout, optimizer, rng, weights
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.draft import Draft
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.formats import BY_BUCKET
from unshard.tools.manager.manifest import FOLDERS, LORA_SETTINGS, MANIFEST, MARKER, Manifest
from unshard.tools.manager.remote import Remote

WEIGHTS = "model", "hf_model"
_WITHOUT_OPTIMIZER = 'checkpoint_contents={"load_contents": ["model", "extra"]}'


def find(group: Group, path: Path, remote: Remote | None) -> Manifest | None:
    """Makes sure that `path` holds a checkpoint. One that another tool wrote has no manifest."""
    stage, doing, absent = Draft(path), f"{path} could not be loaded", False
    with jointly(group, doing):
        if group.rank == 0:
            stage.finish()
            names = names_in(path)
            absent = not names or (MARKER in names and MANIFEST not in names)
    if group.first(absent) and remote:
        remote.download(stage, group)
    with jointly(group, doing):
        names = names_in(path)
        if not names:
            raise UnshardError(
                f"{path} holds no checkpoint. Give the folder that save_checkpoint was given, "
                "on a file system that all ranks share."
            )
        if MARKER in names and MANIFEST not in names:
            raise manifests.unfinished(path)
        manifest = manifests.read(path)
    return group.first(manifest)


def load(
    group: Group,
    job: ManagerConfig,
    chunks: Sequence[Any],
    path: Path,
    saved: Manifest,
    now: Manifest,
) -> None:
    doing = f"{path} could not be loaded"
    with jointly(group, doing):
        parts = _parts(group, job, path, saved, now)
        saved.require(path, saved.files_of(parts)[group.rank :: group.size])
        hf_side.require_same_vocabulary(path / FOLDERS["hf_model"], job)
    if "optimizer" in parts:
        _require_fit(group, job, chunks, path, saved, now)
    if "model" in parts:
        weights.load(group, path / FOLDERS["model"], chunks)
    elif "hf_model" in parts:
        load_hf(job.models, job.hf_config, path / FOLDERS["hf_model"], arch=job.arch)
    state: State = {}
    if "optimizer" in parts:
        folder, kind = path / FOLDERS["optimizer"], saved.optimizer_sharding
        state |= optimizer.load(group, folder, job.optimizer, chunks, kind)
    elif set(WEIGHTS) & set(parts):
        follow_weights(group, job)
    if "extra" in parts:
        folder = path / FOLDERS["extra"]
        if changed := layout.changes(saved.layout, now.layout, layout.RNG):
            warn(group, f"RNG state is not restored from {path}: it is per rank, and {changed}.")
            state |= dist_io.read_common(group, folder)
        else:
            state |= dist_io.read(group, folder, lambda: rng.sharded(None))
    with jointly(group, doing):
        restore_scheduler(group, job, path, state)
        if "rng_state" in state:
            rng.restore(state["rng_state"])


def restore_scheduler(group: Group, job: ManagerConfig, path: Path, state: State) -> None:
    if job.scheduler is not None and job.restore_scheduler:
        if "lr_scheduler" in state:
            optimizer.load_scheduler(job.scheduler, state["lr_scheduler"])
        elif state:
            warn(group, f"{path} was saved without a scheduler, so the schedule starts anew.")


def _parts(
    group: Group, job: ManagerConfig, path: Path, saved: Manifest, now: Manifest
) -> list[str]:
    """The parts to read."""
    if saved.value_head != now.value_head:
        has, lacks = ("it", "this model") if saved.value_head else ("this model", "it")
        raise UnshardError(
            f"{path} is the {saved.role}'s checkpoint: {has} has a value head, and {lacks} has "
            f"none. Give the {now.role}'s folder."
        )
    parts = [part for part in job.load_contents if part not in WEIGHTS]
    if len(parts) < len(job.load_contents):
        held = [part for part in WEIGHTS if part in saved.contents]
        if not held:
            raise UnshardError(
                f"{path} was saved without model weights. Leave `model` out of load_contents."
            )
        # `unshard prune` deletes the shards, and leaves a model that was exported beside them.
        parts.append(next((p for p in held if names_in(path / FOLDERS[p])), held[0]))
    if {"hf_model", "optimizer"} <= {*parts} & {*saved.contents} and LORA_SETTINGS in saved.files:
        raise UnshardError(
            f"{path} has its adapters folded into `hf_model`, and its optimizer would add them "
            f"again. Go on with new adapters and a fresh optimizer: {_WITHOUT_OPTIMIZER}."
        )
    for part in parts:
        if part not in saved.contents:
            warn(group, f"{path} was saved without `{part}`, so that state is not restored.")
    return [part for part in parts if part in saved.contents]


def _require_fit(
    group: Group,
    job: ManagerConfig,
    chunks: Sequence[Any],
    path: Path,
    saved: Manifest,
    now: Manifest,
) -> None:
    folder, kind = path / FOLDERS["optimizer"], saved.optimizer_sharding
    changed = (
        layout.changes(saved.layout, now.layout, layout.OPTIMIZER) if kind == BY_BUCKET else ""
    )
    if why := changed or optimizer.misfit(group, folder, job.optimizer, chunks, kind):
        raise UnshardError(
            f"the optimizer state in {path} does not fit this job: {why}. Resume as it "
            f"was saved, or with a fresh optimizer: {_WITHOUT_OPTIMIZER}."
        )


def follow_weights(group: Group, job: ManagerConfig) -> None:
    """Or the optimizer's own copy of the old weights would be back after the next step."""
    with jointly(group, "the optimizer could not take the loaded weights"):
        if job.optimizer is not None:
            job.optimizer.reload_model_params()
