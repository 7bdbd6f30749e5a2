"""verl's FSDP checkpoints: real DTensor pickles, one rank's share in memory at a time."""

import json

import torch
import torch.distributed as dist
from models import LORA_ALPHA, LORA_RANK
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def _state_dict(weights):
    state = {name: weights[name] for name in weights.names}
    # A tied model's state dict still lists its head.
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    if not weights.adapted:
        return state
    peft = {}
    for name, tensor in state.items():
        module, kind = name.rsplit(".", 1)
        wrapped = f"{module}.weight" in weights.adapted
        peft[f"{module}.base_layer.{kind}" if wrapped else name] = tensor
        if name in weights.adapted:
            for side, factor in zip("AB", weights.adapter(name)):
                peft[f"{module}.lora_{side}.default.weight"] = factor
    return {f"base_model.model.{name}": tensor for name, tensor in peft.items()}


def _shard(tensor, mesh, rank):
    rows = -(-len(tensor) // mesh.size())
    local = tensor[rank * rows : (rank + 1) * rows].clone()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride())


def write_fsdp(weights, folder, world):
    state = _state_dict(weights)
    for rank in range(world):
        # PyTorch's fake backend gives a mesh its rank and size without any other process.
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        try:
            mesh = init_device_mesh("cpu", (world,), mesh_dim_names=("fsdp",))
            path = folder / f"model_world_size_{world}_rank_{rank}.pt"
            torch.save({name: _shard(tensor, mesh, rank) for name, tensor in state.items()}, path)
        finally:
            dist.destroy_process_group()
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": world}))
    if weights.adapted:
        lora = {"r": LORA_RANK, "lora_alpha": LORA_ALPHA, "task_type": "CAUSAL_LM"}
        (folder / "lora_train_meta.json").write_text(json.dumps(lora))
