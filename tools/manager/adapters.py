"""A LoRA run's adapters: their settings, which no shard records, and verl 0.7's adapter files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.names.adapters import factor_of
from unshard.converters.group import Group
from unshard.converters.live.hf_objects import config_dict
from unshard.converters.live.modules import adapter_alpha
from unshard.converters.runs.local_paths import hub_id_of
from unshard.tools.manager.config import ManagerConfig
from unshard.tools.manager.failures import jointly, warn


def is_adapter(name: str) -> bool:
    """Return whether a Megatron parameter is a LoRA factor."""
    return factor_of(name, megatron=True) is not None


def settings(group: Group, job: ManagerConfig, chunks: Sequence[Any]) -> dict[str, Any] | None:
    """Return the adapters' settings under PEFT's names, or `None` for a model with no adapter."""
    with jointly(group, "the adapters could not be described"):
        named = [(c, name) for c in chunks for name, _ in c.named_parameters() if is_adapter(name)]
        own = {adapter_alpha(chunk, name) for chunk, name in named}
        base = config_dict(job.hf_config).get("_name_or_path") or None
    if not (found := set().union(*group.gather(own))):
        return None
    alphas = sorted(filter(None, found))
    if len(alphas) > 1:
        warn(
            group,
            f"The adapters have several alphas ({listing(alphas)}), and the checkpoint "
            "records none. Add `hf_model` to its contents, or export the model with save_hf.",
        )
    stated = getattr(job.peft, "alpha", None)
    return {
        "lora_alpha": None if len(alphas) > 1 else next(iter(alphas), stated),
        "r": getattr(job.peft, "dim", None),
        "base_model_name_or_path": hub_id_of(base),
    }


def load_rank_file(group: Group, folder: Path, chunks: Sequence[Any]) -> None:
    """Load this rank's adapters from the file that verl 0.7 wrote for it.

    Such a file holds only the rank's first virtual stage.
    """
    with jointly(group, f"{folder} could not be loaded"):
        path = folder / f"{_rank_name()}_adapter.pt"
        saved = torch.load(path, "cpu", weights_only=True) if path.exists() else {}
        saved = saved.get("adapter_state_dict", {})
        own = {name: value for name, value in chunks[0].named_parameters() if is_adapter(name)}
        alike = own.keys() == saved.keys() and all(own[n].shape == saved[n].shape for n in own)
        if len(chunks) > 1 or not alike:
            raise UnshardError(
                f"{folder} does not hold this rank's adapters. Resume at the layout that saved it; "
                "with virtual pipeline stages, verl 0.7 saved only the first one's."
            )
    with torch.no_grad():
        for name, parameter in own.items():
            parameter.copy_(saved[name])


def _rank_name() -> str:
    """Return Megatron's name for this rank, such as `mp_rank_01_000`."""
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02}"
    for group in mpu.get_pipeline_model_parallel_group(), mpu.get_expert_model_parallel_group():
        name += f"_{group.rank():03}" if group.size() > 1 else ""
    return name
