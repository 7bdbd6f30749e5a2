"""A LoRA run of Megatron-SWIFT, up to its first save. For use inside a job of `peers.stacks`.

The adapters, the checkpoint and the exports are all made by ms-swift's own functions.
"""

import json
import logging
import sys
import zlib
from argparse import Namespace
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import peft
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from peers.bridges import Swift

# What those functions read of its arguments, with its defaults.
_DEFAULTS = {
    **dict.fromkeys(("async_save", "use_rslora", "language_model_only", "no_save_optim"), False),
    **dict.fromkeys(("dist_ckpt_save_pre_mcore_014", "dist_ckpt_optim_fully_reshardable"), False),
    **dict.fromkeys(("data_parallel_random_init", "freeze_llm"), False),
    **dict.fromkeys(("freeze_vit", "freeze_aligner"), True),
    "lora_dtype": None,
    "mcore_ref_adapter": None,
    "ref_adapters": [],
    "modules_to_save": [],
    "tuner_type": "lora",
    "task_type": "causal_lm",
    "target_modules": ["all-linear"],
    "lora_bias": "none",
    "lora_dropout": 0.05,
}
_RUN = {"lora_rank": 4, "lora_alpha": 6.0, "no_save_rng": True}

# These packages' own `__init__` imports the trainers, and with them datasets, TRL and vLLM.
for _package in "swift.megatron", "swift.megatron.utils", "swift.tuners":
    sys.modules[_package] = module_from_spec(find_spec(_package))
# For LoRA, its tuners come down to PEFT's.
sys.modules["swift.tuners"].Swift = Namespace(prepare_model=peft.get_peft_model)
sys.modules["swift.tuners"].LoraConfig = lambda lora_dtype, **fields: peft.LoraConfig(**fields)
logging.getLogger("modelscope").addHandler(logging.NullHandler())
import_module("modelscope.utils.logger").get_logger = partial(logging.getLogger, "modelscope")
_tuning = import_module("swift.megatron.utils.utils")
_saving = import_module("swift.megatron.utils.megatron_lm_utils")


def _train(model):
    """Ranks that hold the same factor give it the same values."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            cut = getattr(weight, "tensor_model_parallel", False)
            share = mpu.get_tensor_model_parallel_rank() if cut else 0
            share = mpu.get_expert_model_parallel_rank() if ".experts." in name else share
            seed = zlib.crc32(f"{name} {share} {mpu.get_pipeline_model_parallel_rank()}".encode())
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            weight.data += 0.1 * noise.to(weight.dtype)


def run(base, folder, flags):
    """Writes `checkpoint-7`, and beside it ms-swift's own `merged` weights."""
    built = Swift(base).fill()
    models = [wrapped.module for wrapped in built.models]
    visual = getattr(models[0], "visual", None)
    recorded = _DEFAULTS | _RUN | flags | {"model": str(base), "is_multimodal": visual is not None}
    args = Namespace(**recorded, megatron_model_meta=Namespace(visual_cls=type(visual)))
    tuned = [_tuning.prepare_mcore_model(args, model) for model in models]
    for model in models:
        _train(model)
    del args.megatron_model_meta
    save = folder / "checkpoint-7"
    _saving.save_mcore_checkpoint(args, models, iteration=7, output_dir=str(save), peft_format=True)
    if dist.get_rank() == 0:
        (save / "args.json").write_text(json.dumps(recorded))
    built.bridge.save_weights([model.merge_and_unload() for model in tuned], str(folder / "merged"))
