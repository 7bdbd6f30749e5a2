"""Save one checkpoint: write every part to a draft, seal the draft, and put it in place."""

import json
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import megatron.core
import torch
from megatron.core import parallel_state as mpu

from unshard.arch import UnshardError
from unshard.converters.configs.hf_config import language_config
from unshard.converters.configs.run_args import producer_of
from unshard.converters.group import Group
from unshard.converters.live.hf_objects import config_dict
from unshard.converters.live.modules import packages, run_fields
from unshard.converters.runs.folder_names import LORA_SETTINGS
from unshard.tools.manager import (
    adapters,
    dist_io,
    formats,
    hf_side,
    layout,
    optimizer,
    rng,
    weights,
)
from unshard.tools.manager import manifest as manifests
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.draft import Draft
from unshard.tools.manager.failures import jointly
from unshard.tools.manager.manifest import FOLDERS, MARKER, SETTINGS, Manifest


def require_resumable(group: Group, job: ManagerConfig) -> None:
    """Refuse a job whose optimizer state would be saved in a form that cannot be resumed."""
    if not job.reshardable or "optimizer" not in job.save_contents:
        return
    if any(group.gather(optimizer.misplaces_parameters(job.optimizer))):
        raise UnshardError(
            "for this model, megatron-core before 0.21 saves wrong optimizer state under "
            "dist_ckpt_optim_fully_reshardable. Upgrade megatron-core, or turn the setting off "
            "and resume at this layout."
        )


def describe(group: Group, job: ManagerConfig, chunks: Sequence[Any], global_step: int) -> Manifest:
    """Return the manifest that a save made now would have, without its list of files."""
    with jointly(group, "the model could not be described"):
        vocab = language_config(config_dict(job.hf_config)).get("vocab_size") or 4
        own = weights.has_value_head(chunks, vocab // mpu.get_tensor_model_parallel_world_size())
    value_head = any(group.gather(own))
    manifest = Manifest(
        id=uuid.uuid4().hex,
        role=job.role or ("critic" if value_head else "actor"),
        value_head=value_head,
        global_step=global_step,
        contents=list(job.save_contents),
        layout=layout.current(chunks),
        optimizer_sharding=optimizer.sharding(job.optimizer, job.reshardable),
        versions={"megatron-core": megatron.core.__version__, "torch": str(torch.__version__)},
    )
    return group.first(manifest)


def save(
    group: Group, job: ManagerConfig, chunks: Sequence[Any], path: Path, manifest: Manifest
) -> Manifest:
    """Write the checkpoint at `path`, and return its manifest with the list of files."""
    draft, doing = Draft(path), f"{path} could not be saved"
    lora = adapters.settings(group, job, chunks)
    try:
        with jointly(group, doing):
            if group.rank == 0:
                draft.open()
                manifest.require_role(manifests.read(draft.target), path)
        with jointly(group, doing):
            if not (draft.folder / MARKER).exists():
                raise UnshardError(
                    f"rank {group.rank} does not see what rank 0 wrote beside {path}. "
                    "Save on a file system that all ranks share."
                )
            states = _states(job, chunks, manifest, adapted=lora is not None)
        hf_side.write(group, draft.folder / FOLDERS["hf_model"], job, manifest, doing)
        for part in manifest.contents:
            if part in states:
                dist_io.write(group, draft.folder / FOLDERS[part], states[part], doing)
        with jointly(group, doing, slow=True):
            if group.rank == 0:
                built_by = {"producer": producer_of(packages(list(chunks)))}
                settings = json.dumps(run_fields(chunks[0]) | built_by, indent=2)
                (draft.folder / SETTINGS).write_text(settings + "\n")
                if lora:
                    (draft.folder / LORA_SETTINGS).write_text(json.dumps(lora, indent=2) + "\n")
                draft.seal(manifest)
                draft.finish()
                manifest = manifests.read(draft.target) or manifest
    finally:
        if group.rank == 0:
            draft.discard()
    return group.first(manifest)


def _states(
    job: ManagerConfig, chunks: Sequence[Any], manifest: Manifest, adapted: bool
) -> dict[str, Callable[[], State]]:
    """Return, for each sharded part, a function that builds the state to save."""
    # Either part may be saved or loaded without the other, and the schedule goes with both.
    schedule = {} if job.scheduler is None else {"lr_scheduler": job.scheduler.state_dict()}
    generators = rng.capture() if "extra" in manifest.contents else None
    kind = formats.metadata(manifest.optimizer_sharding)
    model = weights.trained if adapted and job.adapters_only else weights.sharded
    return {
        "model": lambda: model(chunks),
        "optimizer": lambda: optimizer.sharded(job.optimizer, chunks, kind, False) | schedule,
        "extra": lambda: rng.sharded(generators) | schedule,
    }
