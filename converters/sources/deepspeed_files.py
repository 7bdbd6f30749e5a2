"""Read the two kinds of file in a DeepSpeed save."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unshard.arch import UnshardError
from unshard.arch.megatron.modules import PRE_CORE_ROOT
from unshard.converters.files.pickles import Record
from unshard.converters.files.torch_file import (
    TorchFile,
    open_torch,
    sizes,
    state_dict,
    well_formed,
)
from unshard.converters.sources.deepspeed_partitions import Shapes
from unshard.converters.sources.trainer_state import other_weights
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.tensors.lazy import Blob, LazyTensor

FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(?P<rank>\d{1,6})_?)?mp_rank_00_(?P<kind>model|optim)_states\.pt"
)
ANY_FILE = re.compile(r"(.*mp_rank_\d+_(model|optim)|layer_\d+-model(_\d+-model)?)_states\.pt")

_EXPERTS = "DeepSpeed's expert parallelism (MoE, AutoEP)"
_UNREAD = {
    r"layer_\d+-model.*": "DeepSpeed's pipeline parallelism",
    r"(layer_\d+_)?expert_\d+_mp_rank.*|expp_rank_.*": _EXPERTS,
    r".*mp_rank_(?!00_)\d+_.*_states\.pt": "DeepSpeed's model parallelism",
    r"offloaded_tensors": "DeepSpeed's NVMe offload",
}


@dataclass(frozen=True, kw_only=True)
class ModelStates:
    """What unshard needs from a `*_model_states.pt` file."""

    module: dict[str, LazyTensor]
    """The model's state dict. At stage 3 its parameters are empty."""
    groups: list[Shapes]
    """The trained parameters of each of the optimizer's groups."""
    frozen: Shapes | None
    """The frozen parameters, or `None` if they are not saved apart."""
    fragments: dict[str, LazyTensor]
    shared: dict[str, str]
    """Each further name of a shared parameter, with the parameter's first name."""
    others: list[str]
    step: int | None


@dataclass(frozen=True, kw_only=True)
class OptimStates:
    """What unshard needs from one rank's `*_optim_states.pt` file."""

    masters: list[LazyTensor]
    """This rank's flat vector of each group's master weights."""
    paddings: list[list[int]] | None
    stage: int
    world: int
    progress: tuple[Any, ...]
    """The optimizer's step and learning rate, which are equal on all ranks of one save."""


def refuse_variants(folder: StoragePath, names: Sequence[str]) -> None:
    """Refuse, by name, the kinds of DeepSpeed save that unshard does not read."""
    if "zero" in names:
        raise UnshardError(
            f"{folder} is a DeepSpeed universal checkpoint, which unshard does not read. Give the "
            "ZeRO save that it was made from."
        )
    for pattern, variant in _UNREAD.items():
        if name := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise UnshardError(f"{folder / name}: {_unread(variant)}")


def _unread(variant: str) -> UnshardError:
    return UnshardError(
        f"it was saved with {variant}, which unshard does not read. Load it in the trainer, and "
        "export the model from there."
    )


def read_model_states(path: StoragePath) -> ModelStates:
    """Read a file of model states."""
    with open_torch(path) as file, well_formed("model states"):
        _check_name(file, path)
        saved = file.root
        if saved.get("mp_world_size", 1) != 1:
            raise _unread("DeepSpeed's model parallelism")
        if saved.get("ds_autoep_layers") or saved.get("autoep_layers"):
            raise _unread(_EXPERTS)
        if saved["module"] is None:
            raise _unread("DeepSpeed's pipeline parallelism")
        if PRE_CORE_ROOT in saved["module"]:
            raise _unread("Megatron-DeepSpeed")
        groups, frozen = saved.get("param_shapes") or [], saved.get("frozen_param_shapes")
        if type(groups) is not list:
            raise _unread("a DeepSpeed from before 0.6")
        shared, step = dict(saved.get("shared_params") or {}), saved.get("global_steps")
        if not all(type(name) is str for pair in shared.items() for name in pair):
            raise ValueError
        return ModelStates(
            module=state_dict(file, saved["module"]),
            groups=[_shapes(group) for group in groups],
            frozen=None if frozen is None else _shapes(frozen),
            fragments=state_dict(file, saved.get("frozen_param_fragments") or {}),
            shared=shared,
            others=other_weights(saved, but=[saved["module"], saved.get("frozen_param_fragments")]),
            step=step if type(step) is int else None,
        )


def read_optim_states(path: StoragePath) -> OptimStates:
    """Read a file of optimizer states, without its moments."""
    with open_torch(path) as file, well_formed("optimizer states"):
        _check_name(file, path)
        saved = file.root["optimizer_state_dict"]
        stage_3 = "fp32_flat_groups" in saved
        vectors = saved["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"]
        masters, counts = [file.tensor(vector) for vector in vectors], saved["partition_count"]
        worlds = {_count(count) for count in (counts if type(counts) is list else [counts])}
        if len(worlds) > 1 or saved.get("ds_zero_partition_groups"):
            raise _unread(_EXPERTS)
        if any(len(master.shape) != 1 for master in masters) or not min(worlds):
            raise ValueError
        paddings = saved.get("param_alignment_paddings")
        # BF16_Optimizer records no stage.
        stage = saved.get("zero_stage", 1)
        return OptimStates(
            masters=masters,
            paddings=paddings and [list(map(_count, group)) for group in paddings],
            stage=3 if stage_3 else _count(stage.args[0] if type(stage) is Record else stage),
            world=min(worlds),
            progress=_progress(
                file, saved.get("optimizer_state_dict" if stage_3 else "base_optimizer_state")
            ),
        )


def _check_name(file: TorchFile, path: StoragePath) -> None:
    """Refuse a file that was saved under another rank's name.

    No field holds the rank, but `torch.save` names the folder inside a file after the file.
    """
    saved, named = FILE.fullmatch(f"{file.saved_as}.pt"), FILE.fullmatch(path.name)
    if saved and named and saved["rank"] != named["rank"]:
        raise UnshardError(
            f"it was saved as {saved[0]}, so the ranks' files were swapped, renamed or copied over "
            "each other. Give each its own name back."
        )


def _progress(file: TorchFile, optimizer: Any) -> tuple[Any, ...]:
    """Return the inner optimizer's step and learning rate, wherever it keeps them."""
    if type(optimizer) is not dict:
        return ()
    group: Any = next(iter(optimizer.get("param_groups") or ()), {})
    state = optimizer.get("state", {}).get(0, {})
    values = group.get("lr"), group.get("step"), state.get("step")
    return tuple(_scalar(file, value) for value in values)


def _scalar(file: TorchFile, value: Any) -> Any:
    if type(value) is Record and value.kind.startswith("_rebuild_tensor"):
        # Four bytes are equal if their checksums are, which saves reading them.
        blob = file.tensor(value).pieces[0].store
        return blob.crc if isinstance(blob, Blob) and blob.size <= 8 else None
    return repr(value) if type(value) in (int, float) else None


def _shapes(saved: Any) -> Shapes:
    if not all(type(name) is str for name in saved):
        raise ValueError
    return {name: sizes(shape) for name, shape in saved.items()}


def _count(value: Any) -> int:
    return sizes((value,))[0]
