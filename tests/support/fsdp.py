"""Checkpoints written by real FSDP, on CPU over gloo, in the folder layout that verl uses.

Each `save_*` takes a transformers model (PEFT-wrapped or not) and a folder, leaves the model as it
was, and returns its full state dict: the truth, under the model's own names, with a tied head
listed twice and transformers 5's experts fused.
"""

import json
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.ranks import run_ranks

_COLUMN_PARALLEL = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
_ROW_PARALLEL = {"o_proj", "down_proj"}


def save_fsdp2(model, folder, world, shard_dim=0):
    """FSDP2. `shard_dim=1` cuts by columns each matrix that `world` divides evenly that way."""
    return _save_rank_files(model, folder, world, _fsdp2_state, shard_dim)


def save_hsdp(model, folder, axes, shard_axis, column_major=False):
    """Shards along `shard_axis` of the mesh `axes` (two names to sizes), replicas along the other.

    `column_major` numbers the ranks down the first axis, so that their order is not the mesh's.
    """
    world = math.prod(axes.values())
    return _save_rank_files(model, folder, world, _hsdp_state, axes, shard_axis, column_major)


def save_fsdp2_tp(model, folder, dp, tp):
    """FSDP2 over tensor parallelism: strided shards, uneven where `dp` does not divide them."""
    return _save_rank_files(model, folder, dp * tp, _tensor_parallel_state, dp, tp)


def save_fsdp1(model, folder, world, mesh=True):
    """FSDP1, which saves DTensors if it has a mesh, and ShardedTensors if not."""
    return _save_rank_files(model, folder, world, _fsdp1_state, mesh, version=1)


def save_wrapped(model, folder, world):
    """FSDP2 with `_orig_mod.` and `_checkpoint_wrapped_module.` left in the keys."""
    return _save_rank_files(model, folder, world, _wrapped_state)


def save_partial(model, folder, world, key):
    """FSDP2, except that the tensor `key` is a sum that the ranks have yet to reduce."""
    return _save_rank_files(model, folder, world, _partial_state, key)


def save_dcp(model, folder, world, prefix="model"):
    """Plain torch.distributed.checkpoint with Adam's state, and no config.

    `prefix` is the dotted path to the weights, such as "app.model", or "" for none.
    """
    run_ranks(world, _write_dcp, model, Path(folder), prefix)
    return _full_state(model)


def sharded(model, mesh=None, **options):
    """Put a model under FSDP2 on the running ranks, by default over all of them."""
    return _shard(model, mesh or _flat_mesh(), **options)


def _full_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _save_rank_files(model, folder, world, make_state, *args, version=2):
    folder = Path(folder)
    model.config.save_pretrained(folder / "huggingface")
    _write_json(folder / "fsdp_config.json", FSDP_version=version, world_size=world)
    if lora := getattr(model, "peft_config", {}).get("default"):
        path = folder / "lora_train_meta.json"
        _write_json(path, r=lora.r, lora_alpha=lora.lora_alpha, task_type=lora.task_type)
    run_ranks(world, _write_rank_file, model, folder, make_state, args)
    return _full_state(model)


def _write_json(path, **fields):
    path.write_text(json.dumps(fields))


def _write_rank_file(model, folder, make_state, args):
    name = f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(make_state(model, *args), folder / name)


def _flat_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))


def _layers(model):
    return {n: m for n, m in model.named_modules() if type(m).__name__.endswith("DecoderLayer")}


def _shard(model, mesh, **options):
    for module in [*_layers(model).values(), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def _fsdp2_state(model, shard_dim=0):
    def placement(parameter):
        # FSDP2 pads only the first axis.
        fits = parameter.ndim > shard_dim and parameter.size(shard_dim) % dist.get_world_size() == 0
        return Shard(shard_dim if fits else 0)

    return _shard(model, _flat_mesh(), shard_placement_fn=placement).state_dict()


def _hsdp_state(model, axes, shard_axis, column_major):
    ranks, shape = torch.arange(dist.get_world_size()), tuple(axes.values())
    grid = ranks.view(shape[::-1]).T if column_major else ranks.view(shape)
    mesh = DeviceMesh("cpu", grid, mesh_dim_names=tuple(axes))
    if list(axes).index(shard_axis) == 1:
        return _shard(model, mesh).state_dict()
    # `fully_shard` always replicates first; the other order comes from DTensor itself.
    placements = [Shard(0), Replicate()]
    return {k: distribute_tensor(v, mesh, placements) for k, v in model.state_dict().items()}


def _tensor_parallel_state(model, dp, tp):
    mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    styles = dict.fromkeys(_COLUMN_PARALLEL, ColwiseParallel)
    styles |= dict.fromkeys(_ROW_PARALLEL, RowwiseParallel)
    for name, module in list(model.named_modules()):
        # Under PEFT the linears are inside the projection: its base layer, and its adapters.
        projection = styles.keys() & name.split(".")
        if projection and isinstance(module, torch.nn.Linear):
            parallelize_module(module, mesh["tp"], styles[projection.pop()]())
    return _shard(model, mesh["dp"]).state_dict()


def _fsdp1_state(model, mesh):
    sharded = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(layer) for layer in _layers(model).values()}),
        device_id=torch.device("cpu"),
        device_mesh=_flat_mesh() if mesh else None,
        use_orig_params=True,  # or frozen and trained weights could not share a unit
    )
    with FullyShardedDataParallel.state_dict_type(sharded, StateDictType.SHARDED_STATE_DICT):
        return sharded.state_dict()


def _wrapped_state(model):
    for name, layer in _layers(model).items():
        model.set_submodule(name, checkpoint_wrapper(layer))
    compiled = torch.compile(_shard(model, _flat_mesh()), backend="eager")
    # `state_dict` would strip the activation-checkpoint prefix; scripts that go without it do not.
    return {name: p.detach() for name, p in compiled.named_parameters(remove_duplicate=False)}


def _partial_state(model, key):
    whole = model.state_dict()[key].clone()
    term = whole if dist.get_rank() == 0 else torch.zeros_like(whole)
    state = _fsdp2_state(model)
    state[key] = DTensor.from_local(term, _flat_mesh(), [Partial()])
    return state


def _write_dcp(model, folder, prefix):
    _shard(model, _flat_mesh())
    # `get_state_dict` fills in Adam's moments by a step at a learning rate of zero.
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    *outer, inner = prefix.split(".")
    state = ({inner: weights} if inner else weights) | {"optim": optimizer}
    for key in reversed(outer):
        state = {key: state}
    dcp.save(state, checkpoint_id=folder)
