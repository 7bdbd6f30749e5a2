"""Save and restore the model's weights as Megatron's shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.dict_utils import extract_matching_values, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, apply_factories

from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.arch.megatron.modules import HEAD_MODULES
from unshard.converters.gather.cuts import is_value_head
from unshard.converters.group import Group
from unshard.converters.sources.trainer_state import is_trainers
from unshard.tools.manager import dist_io
from unshard.tools.manager.adapters import is_adapter
from unshard.tools.manager.dist_io import State
from unshard.tools.manager.failures import jointly


def require_present(chunks: Sequence[Any]) -> None:
    """Refuse a model whose parameters are offloaded, since touching one crashes the process."""
    freed = [
        name
        for chunk in chunks
        for name, parameter in chunk.named_parameters()
        if type(parameter.data) is torch.Tensor  # Quantised tensors keep their bytes elsewhere.
        and parameter.numel()
        and not parameter.untyped_storage().nbytes()
    ]
    if freed:
        raise UnshardError(
            f"these parameters are offloaded, with a storage of size 0: {listing(freed)}. "
            "Load the model back onto its device first."
        )


def has_value_head(chunks: Sequence[Any], share: int) -> bool:
    """Return whether this rank holds a value head in place of a language-model head.

    `share` is roughly the number of vocabulary rows on one TP rank.
    """
    modules = (
        (name.rpartition(".")[2], module)
        for chunk in chunks
        for name, module in chunk.named_modules()
    )
    weights = (getattr(module, "weight", None) for name, module in modules if name in HEAD_MODULES)
    return any(weight is not None and is_value_head(len(weight), share) for weight in weights)


def metadata() -> State:
    """Return the metadata that makes Megatron name and cut its shards as its own trainer does."""
    return {
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True),
    }


def sharded(chunks: Sequence[Any]) -> State:
    """Return the sharded state of every model chunk."""
    state = {}
    for stage, (name, chunk) in enumerate(_named(chunks).items()):
        if not hasattr(chunk, "sharded_state_dict"):
            raise UnshardError(
                f"{type(chunk).__name__} has no sharded_state_dict, so it cannot be saved in "
                'shards. Use a megatron-core model, or checkpoint_contents=["hf_model", "extra"].'
            )
        if len(chunks) == 1 or hasattr(chunk, "vp_stage"):
            state[name] = chunk.sharded_state_dict(metadata=metadata())
            continue
        # Older releases number a chunk's layers by a global.
        before = mpu.get_virtual_pipeline_model_parallel_rank()
        mpu.set_virtual_pipeline_model_parallel_rank(stage)
        try:
            state[name] = chunk.sharded_state_dict(metadata=metadata())
        finally:
            mpu.set_virtual_pipeline_model_parallel_rank(before)
    return state


def trained(chunks: Sequence[Any]) -> State:
    """Return the shards of a LoRA run's adapters, and of any other weights that are not frozen."""
    named = (pair for chunk in chunks for pair in chunk.named_parameters())
    frozen = {id(value) for name, value in named if not (value.requires_grad or is_adapter(name))}

    def changes(entry: Any) -> bool:
        return not isinstance(entry, ShardedObject) and id(entry.data) not in frozen

    kept: State = extract_matching_values(sharded(chunks), changes)[0]
    return kept


def load(group: Group, folder: Path, chunks: Sequence[Any]) -> None:
    """Load the model's weights. If only adapters were saved, the base weights stay as they are."""
    doing = f"{folder} could not be loaded"
    with jointly(group, doing):
        stored = dist_io.entries(folder)
        tensors = {key for key in dist_io.shapes(folder) if not is_trainers(key)}
        keys = _keys(sharded(chunks))
    wanted = set().union(*group.gather(keys))
    if tensors < wanted and any(map(is_adapter, tensors)):
        with jointly(group, doing):
            keys = _keys(trained(chunks))
        if tensors in (set().union(*group.gather(keys)), set(filter(is_adapter, wanted))):
            wanted = tensors
    if wanted != tensors:
        raise UnshardError(
            f"{folder} holds another model. Only in the checkpoint: "
            f"{listing(sorted(tensors - wanted)) or 'nothing'}. Only in this model: "
            f"{listing(sorted(wanted - tensors)) or 'nothing'}. Build the model as it was saved."
        )

    def kept(entry: Any) -> bool:
        # Which modules have an `_extra_state` depends on the release and on TransformerEngine.
        if isinstance(entry, ShardedObject):
            return entry.unique_key in stored
        return _keys({"entry": entry}) <= tensors

    loaded = dist_io.read(group, folder, lambda: extract_matching_values(sharded(chunks), kept)[0])
    with jointly(group, doing), torch.no_grad():
        for name, chunk in _named(chunks).items():
            values = loaded.get(name, {})
            # LoRA wrappers list their tensors under names that `load_state_dict` does not know.
            unexpected = chunk.load_state_dict(values, strict=False).unexpected_keys
            targets = chunk.state_dict(keep_vars=True) if unexpected else {}
            for key in unexpected:
                if isinstance(targets.get(key), torch.Tensor) and "_extra_state" not in key:
                    targets[key].copy_(values[key])


def _keys(state: State) -> set[str]:
    apply_factories(state)
    return {shard.key for shard in nested_values(state) if isinstance(shard, ShardedTensor)}


def _named(chunks: Sequence[Any]) -> dict[str, Any]:
    return {"model" if len(chunks) == 1 else f"model{i}": chunk for i, chunk in enumerate(chunks)}
