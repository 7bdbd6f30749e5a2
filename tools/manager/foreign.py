"""Loading a folder that this manager did not write: any model, and all of a verl run's state."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from unshard.arch.megatron.settings import PARALLEL_SIZES
from unshard.converters.group import Group
from unshard.converters.runs.folder_names import step_of
from unshard.converters.sources.torch_dist import MARKER
from unshard.converters.sources.trainer_state import is_trainers
from unshard.converters.storage.inputs import names_in, read_json
from unshard.registry import load_hf
from unshard.tools.manager import adapters, dist_io, formats, layout, optimizer, rng, weights
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.failures import jointly, warn
from unshard.tools.manager.loading import WEIGHTS, follow_weights, restore_scheduler
from unshard.tools.manager.manifest import SETTINGS

_CONTENTS = "ckpt_contents.json"
_KEYS: dict[str, Callable[[str], bool]] = {
    "model": lambda key: adapters.is_adapter(key) and not is_trainers(key),
    "optimizer": lambda key: is_trainers(key) and "optimizer." in key,
    "extra": lambda key: key.startswith("rng_state/"),
}
"""What shows that a folder of shards holds a part. Of the model, only adapters are read there."""


def load(group: Group, job: ManagerConfig, chunks: Sequence[Any], path: Path) -> int | None:
    """Returns the step, if the run's state was restored with the weights."""
    doing, wanted = f"{path} could not be loaded", job.load_contents
    with jointly(group, doing):
        found = {part: _folder(path, part) for part in ("optimizer", "extra") if part in wanted}
        states, generators = found.get("optimizer"), found.get("extra")
        step = _step(path) if states or generators else None
    if found and not any(found.values()):
        warn(
            group,
            f"{path} has no state of this manager's or verl's, so only its model weights are "
            "loaded: optimizer state, the scheduler and RNG state are not read.",
        )
    elif missing := next((part for part in found if not found[part]), None):
        warn(group, f"{path} was saved without `{missing}`, so that state is not restored.")

    common = dist_io.read_common(group, states) if states else {}
    kind = _sharding(common, job)
    if states and (why := _misfit(group, job, chunks, path, states, kind)):
        warn(group, f"The optimizer starts afresh, since its state in {path} does not fit: {why}.")
        states = None
    if set(WEIGHTS) & set(wanted):
        _load_weights(group, job, chunks, path)
    if states:
        optimizer.load(group, states, job.optimizer, chunks, kind)
    elif set(WEIGHTS) & set(wanted):
        follow_weights(group, job)
    if generators:
        _load_generators(group, generators)
    with jointly(group, doing):
        restore_scheduler(group, job, path, common)
    return step


def _folder(path: Path, part: str) -> Path | None:
    """From 0.9 verl gives each part a folder; before that, all share one."""
    folders = (f for f in (path / part / "dist_ckpt", path / "dist_ckpt") if (f / MARKER).exists())
    return next((f for f in folders if any(map(_KEYS[part], dist_io.entries(f)))), None)


def _step(path: Path) -> int | None:
    step = read_json(path / _CONTENTS).get("global_step") if (path / _CONTENTS).exists() else None
    named = (step_of(folder.name) for folder in (path, path.parent))
    return next((number for number in (step, *named) if type(number) is int), None)


def _sharding(common: State, job: ManagerConfig) -> str | None:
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
    with jointly(group, f"{path} could not be loaded"):
        settings = read_json(path / SETTINGS) if (path / SETTINGS).exists() else {}
    now = layout.current(chunks)
    axes = ("tp", "pp", "vpp", *(("ep", "etp") if settings.get("num_moe_experts") else ()))
    saved = {a: settings[PARALLEL_SIZES[a]] or 1 for a in axes if PARALLEL_SIZES[a] in settings}
    if kind == formats.BY_BUCKET and (changed := layout.changes(saved, now, list(saved))):
        return changed
    doubtful = any(group.gather(optimizer.misplaces_parameters(job.optimizer)))
    if kind == formats.BY_PARAMETER and doubtful:
        warn(
            group,
            f"The optimizer state in {path} may be wrong: for a model like this one, megatron-core "
            "before 0.21 saves wrong values under dist_ckpt_optim_fully_reshardable.",
        )
    return optimizer.misfit(group, folder, job.optimizer, chunks, kind)


def _load_weights(group: Group, job: ManagerConfig, chunks: Sequence[Any], path: Path) -> None:
    """`load_hf` would fold a checkpoint's adapters into the base, and a resumed run needs them."""
    names = (name for chunk in chunks for name, _ in chunk.named_parameters())
    adapted = any(group.gather(any(map(adapters.is_adapter, names))))
    with jointly(group, f"{path} could not be loaded"):
        sharded = _folder(path, "model") if adapted else None
    if sharded:
        weights.load(group, sharded, chunks)
    elif adapted and names_in(by_rank := path / "adapter_checkpoint"):
        adapters.load_rank_file(group, by_rank, chunks)
    else:
        load_hf(job.models, job.hf_config, path, arch=job.arch)


def _load_generators(group: Group, folder: Path) -> None:
    doing = f"{folder} could not be loaded"
    with jointly(group, doing):
        wanted = rng.verls()
        fits = wanted["rng_state"].unique_key in dist_io.entries(folder)
    if not all(group.gather(fits)):
        warn(group, f"RNG state is not restored from {folder}: it was saved at another TP or PP.")
        return
    state = dist_io.read(group, folder, lambda: wanted)
    with jointly(group, doing):
        rng.restore(rng.from_verls(state["rng_state"]))
