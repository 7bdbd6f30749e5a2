"""DeepSpeed ZeRO stage 3, beside DeepSpeed's own zero_to_fp32."""

import compileall
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import torch
from checkpoints import Generated
from contenders import CP, Contender, check_weights, convert
from scenarios import WARM, Scenario
from targets import faster, megabytes, within

sys.path.append(str(Path(__file__).parents[3] / "tests"))

from support.deepspeed_runs import NEEDS, environment
from support.upstream import unpacked


def _share(tensor, rank, world):
    size = -(-tensor.numel() // world)
    own = tensor.reshape(-1)[rank * size : (rank + 1) * size]
    return torch.nn.functional.pad(own, (0, size - len(own)))


def write_zero3(weights, folder, world):
    """One rank's share in memory at a time. zero_to_fp32's right answer vouches for the layout.

    Adam's moments, which neither contender reads, are left out.
    """
    save = folder / "global_step1"
    save.mkdir()
    (folder / "latest").write_text(save.name)
    # Matrices and vectors, as HF's Trainer groups them for weight decay.
    groups = [[name for name in weights.names if weights[name].dim() == dim] for dim in (2, 1)]
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights.names},
        "buffer_names": [],
        "param_shapes": [OrderedDict((n, weights[n].shape) for n in names) for names in groups],
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "shared_params": {},
        "global_steps": 1,
        "dp_world_size": world,
        "mp_world_size": 1,
    }
    for rank in range(world):
        masters = [torch.cat([_share(weights[n], rank, world) for n in names]) for names in groups]
        optimizer = {"zero_stage": 3, "partition_count": world, "fp32_flat_groups": masters}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, save / f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, save / f"bf16_{stem}_optim_states.pt")


def _zero_to_fp32(job):
    settings = [f"{name}={value}" for name, value in environment().items()]
    # As pip would have, so that compiling DeepSpeed is not counted against it.
    compileall.compile_dir(unpacked(*NEEDS) / "deepspeed", quiet=2)
    script = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", "--safe_serialization"]
    return ["env", *settings, *script, job.source, job.output]


ZERO3 = Generated("zero3", "1.5b", partial(write_zero3, world=8), dtype=torch.float32)
ZERO_TO_FP32 = Contender("zero_to_fp32", _zero_to_fp32, check_weights)
SCENARIOS = [
    Scenario(
        "zero3",
        "DeepSpeed ZeRO-3, world 8, beside zero_to_fp32",
        ZERO3,
        [convert(), CP, ZERO_TO_FP32],
        [faster(5, "zero_to_fp32"), megabytes(256), within(1.5)],
        WARM,
    )
]
