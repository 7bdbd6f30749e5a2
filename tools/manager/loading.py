"""Load one checkpoint: refuse what cannot work before anything changes, then restore each part."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.group import Group
from unshard.converters.runs.folder_names import LORA_SETTINGS
from unshard.converters.storage.inputs import names_in
from unshard.registry import load_hf
from unshard.tools.manager import dist_io, hf_side, layout, optimizer, rng, weights
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.draft import Draft
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.formats import BY_BUCKET
from unshard.tools.manager.manifest import FOLDERS, MANIFEST, MARKER, Manifest
from unshard.tools.manager.remote import Remote

WEIGHTS = "model", "hf_model"
WITHOUT_OPTIMIZER = 'checkpoint_contents={"load_contents": ["model", "extra"]}'


def find(group: Group, path: Path, remote: Remote | None) -> Manifest | None:
    """Make sure that `path` holds a checkpoint, downloading it if need be, and return its manifest.

    A checkpoint that another tool wrote has no manifest, and gives `None`.
    """
    draft, doing, absent = Draft(path), f"{path} could not be loaded", False
    with jointly(group, doing):
        if group.rank == 0:
            draft.finish()
            names = names_in(path)
            absent = not names or (MARKER in names and MANIFEST not in names)
    if group.first(absent) and remote:
        remote.download(draft, group)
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
    """Restore the job from a checkpoint of this manager's. `now` describes the running job."""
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
        folder = path / FOLDERS["hf_model"]
        load_hf(job.models, job.hf_config, folder, optimizer=job.optimizer, **job.live_options)
    state: State = {}
    if "optimizer" in parts:
        folder, kind = path / FOLDERS["optimizer"], saved.optimizer_sharding
        state |= optimizer.load(group, folder, job.optimizer, chunks, kind)
    elif set(WEIGHTS) & set(parts):
        refresh_masters(group, job)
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
    """Restore the scheduler from the loaded `state`, unless the job asked to keep its own."""
    if job.scheduler is not None and job.restore_scheduler:
        if "lr_scheduler" in state:
            optimizer.load_scheduler(job.scheduler, state["lr_scheduler"])
        elif state:
            warn(group, f"{path} was saved without a scheduler, so the schedule starts anew.")


def _parts(
    group: Group, job: ManagerConfig, path: Path, saved: Manifest, now: Manifest
) -> list[str]:
    """Return the parts to read, and refuse a checkpoint that lacks one which the job needs."""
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
        parts.append(next((part for part in held if names_in(path / FOLDERS[part])), held[0]))
    resumes_optimizer = "optimizer" in parts and "optimizer" in saved.contents
    if resumes_optimizer and "hf_model" in parts and LORA_SETTINGS in saved.files:
        raise UnshardError(
            f"{path} has its adapters folded into `hf_model`, and its optimizer would add them "
            f"again. Go on with new adapters and a fresh optimizer: {WITHOUT_OPTIMIZER}."
        )
    if "optimizer" in parts and "optimizer" not in saved.contents:
        raise cannot_resume(path, "the checkpoint was saved without `optimizer`")
    if "extra" in parts and "extra" not in saved.contents:
        warn(group, f"{path} was saved without `extra`, so RNG state is not restored.")
    return [part for part in parts if part in saved.contents]


def _require_fit(
    group: Group,
    job: ManagerConfig,
    chunks: Sequence[Any],
    path: Path,
    saved: Manifest,
    now: Manifest,
) -> None:
    """Refuse optimizer state that this job's layout or optimizer cannot take."""
    folder, kind = path / FOLDERS["optimizer"], saved.optimizer_sharding
    changed = (
        layout.changes(saved.layout, now.layout, layout.OPTIMIZER) if kind == BY_BUCKET else ""
    )
    if why := changed or optimizer.misfit(group, folder, job.optimizer, chunks, kind):
        raise cannot_resume(path, why)


def cannot_resume(path: Path, why: str) -> UnshardError:
    """Return the error for an optimizer that was to be resumed from `path`, and cannot be."""
    return UnshardError(
        f"the optimizer cannot be resumed from {path}: {why}. Resume the job as it was saved, or "
        f"start a fresh optimizer with {WITHOUT_OPTIMIZER}."
    )


def refresh_masters(group: Group, job: ManagerConfig) -> None:
    """Copy the loaded weights into the optimizer's fp32 master weights.

    Without this, the next step would put the old weights back.
    """
    with jointly(group, "the optimizer could not take the loaded weights"):
        if job.optimizer is not None:
            job.optimizer.reload_model_params()
