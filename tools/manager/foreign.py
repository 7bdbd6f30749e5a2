"""Load a folder that this manager did not write: any model's weights, or a verl run's state."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unshard.arch.megatron.settings import PARALLEL_SIZES
from unshard.converters.files.dcp import METADATA, Dcp
from unshard.converters.group import Group
from unshard.converters.runs.folder_names import step_of
from unshard.converters.sources.torch_dist import MARKER
from unshard.converters.sources.trainer_state import is_trainers
from unshard.converters.storage.inputs import names_in, read_json
from unshard.converters.storage.paths import files_under
from unshard.registry import load_hf
from unshard.tools.manager import adapters, dist_io, formats, layout, optimizer, rng, weights
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.loading import WEIGHTS, cannot_resume, refresh_masters, restore_scheduler
from unshard.tools.manager.manifest import SETTINGS

_CONTENTS = "ckpt_contents.json"
_KEYS: dict[str, Callable[[str], bool]] = {
    "model": lambda key: adapters.is_adapter(key) and not is_trainers(key),
    "optimizer": lambda key: is_trainers(key) and "optimizer." in key,
    "extra": lambda key: key.startswith("rng_state/"),
}
"""For each part, the keys that show that a folder of shards holds it.

Only a model's adapters are read from shards here; `load_hf` reads all other weights.
"""
_OPTIMIZER_FILE = re.compile(r"(.*/)?(distrib_)?optim(izer)?(_.*|\.pt|/.*)|.*_optim_states\.pt")


def load(group: Group, job: ManagerConfig, chunks: Sequence[Any], path: Path) -> int | None:
    """Restore the job from the folder, and return the step if the run's state was restored too."""
    doing, wanted = f"{path} could not be loaded", job.load_contents
    with jointly(group, doing):
        found = {part: _folder(path, part) for part in ("optimizer", "extra") if part in wanted}
        states, generators = found.get("optimizer"), found.get("extra")
        step = _step(path) if states or generators else None
        if "optimizer" in wanted and not states:
            if generators:
                raise cannot_resume(path, "the checkpoint was saved without `optimizer`")
            if _has_other_optimizer(path):
                raise cannot_resume(path, "its state is not in this manager's format or verl's")
    if found and not any(found.values()):
        warn(
            group,
            f"{path} has no state of this manager's or verl's, so only its model weights are "
            "loaded: optimizer state, the scheduler and RNG state are not read.",
        )
    elif "extra" in wanted and not generators:
        warn(group, f"{path} was saved without `extra`, so RNG state is not restored.")

    common = dist_io.read_common(group, states) if states else {}
    kind = _sharding(common, job)
    if states and (why := _misfit(group, job, chunks, path, states, kind)):
        raise cannot_resume(path, why)
    if set(WEIGHTS) & set(wanted):
        _load_weights(group, job, chunks, path)
    if states:
        optimizer.load(group, states, job.optimizer, chunks, kind)
    elif set(WEIGHTS) & set(wanted):
        refresh_masters(group, job)
    if generators:
        _load_generators(group, generators)
    with jointly(group, doing):
        restore_scheduler(group, job, path, common)
    return step


def _folder(path: Path, part: str) -> Path | None:
    """Return the folder of shards that holds a part, if there is one.

    From 0.9, verl gives each part a folder of its own. Before that, all parts share one.
    """
    folders = (f for f in (path / part / "dist_ckpt", path / "dist_ckpt") if (f / MARKER).exists())
    return next((f for f in folders if any(map(_KEYS[part], dist_io.entries(f)))), None)


def _has_other_optimizer(path: Path) -> bool:
    """Return whether the folder holds optimizer state that another trainer saved."""
    for file in files_under(path):
        if _OPTIMIZER_FILE.fullmatch(file.relative_to(path).as_posix()):
            return True
        if file.name == METADATA and any(map(_KEYS["optimizer"], Dcp(file.parent).tensor_keys)):
            return True
    return False


def _step(path: Path) -> int | None:
    """Return the step that verl recorded, or else the step in the folder's name."""
    step = read_json(path / _CONTENTS).get("global_step") if (path / _CONTENTS).exists() else None
    named = (step_of(folder.name) for folder in (path, path.parent))
    return next((number for number in (step, *named) if type(number) is int), None)


def _sharding(common: State, job: ManagerConfig) -> str | None:
    """Return the format in which the distributed optimizer's state was saved."""
    if (recorded := common.get("content_metadata")) is not None:
        kind: str | None = recorded.get(formats.KIND)
        return kind
    return formats.FLATTENED if optimizer.is_distributed(job.optimizer) else None


def _misfit(
    group: Group,
    job: ManagerConfig,
    chunks: Sequence[Any],
    path: Path,
    folder: Path,
    kind: str | None,
) -> str:
    """Return why the saved optimizer state does not fit this job, or an empty string."""
    with jointly(group, f"{path} could not be loaded"):
        settings = read_json(path / SETTINGS) if (path / SETTINGS).exists() else {}
    now = layout.current(chunks)
    axes = ["tp", "pp", "vpp"]
    if settings.get("num_moe_experts"):
        axes += ["ep", "etp"]
    saved = {a: settings[PARALLEL_SIZES[a]] or 1 for a in axes if PARALLEL_SIZES[a] in settings}
    if kind == formats.BY_BUCKET and (changed := layout.changes(saved, now, list(saved))):
        return changed
    misplaced = any(group.gather(optimizer.misplaces_parameters(job.optimizer)))
    if kind == formats.BY_PARAMETER and misplaced:
        return (
            "for this model, megatron-core before 0.21 saves wrong values under "
            "dist_ckpt_optim_fully_reshardable"
        )
    return optimizer.misfit(group, folder, job.optimizer, chunks, kind)


def _load_weights(group: Group, job: ManagerConfig, chunks: Sequence[Any], path: Path) -> None:
    """Load the weights, and keep a LoRA run's adapters apart from its base.

    `load_hf` would merge a checkpoint's adapters into the base, and a resumed run needs them.
    """
    names = (name for chunk in chunks for name, _ in chunk.named_parameters())
    adapted = any(group.gather(any(map(adapters.is_adapter, names))))
    with jointly(group, f"{path} could not be loaded"):
        sharded = _folder(path, "model") if adapted else None
    if sharded:
        weights.load(group, sharded, chunks)
    elif adapted and names_in(by_rank := path / "adapter_checkpoint"):
        adapters.load_rank_file(group, by_rank, chunks)
    else:
        load_hf(job.models, job.hf_config, path, optimizer=job.optimizer, **job.live_options)


def _load_generators(group: Group, folder: Path) -> None:
    """Restore the RNG state that verl saved, if the TP and PP sizes are the same."""
    doing = f"{folder} could not be loaded"
    with jointly(group, doing):
        wanted = rng.sharded_as_verl()
        fits = wanted["rng_state"].unique_key in dist_io.entries(folder)
    if not all(group.gather(fits)):
        warn(group, f"RNG state is not restored from {folder}: it was saved at another TP or PP.")
        return
    state = dist_io.read(group, folder, lambda: wanted)
    with jointly(group, doing):
        rng.restore(rng.from_verl(state["rng_state"]))
