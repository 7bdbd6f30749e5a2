"""Checkpoints that real DeepSpeed writes on CPUs, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.upstream import unpacked

NEEDS = "deepspeed==0.20.3", "einops", "hjson", "msgpack", "ninja", "py-cpuinfo"
CONFIG = {
    "vocab_size": 37,
    "hidden_size": 12,
    "intermediate_size": 17,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16,
}


def environment():
    """For a process that imports DeepSpeed."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Its setup.py asks too.
    paths = unpacked(*NEEDS), Path(__file__).parents[1]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


def written(folder, runs):
    """Each run leaves `ckpt/`, the model that it began with in `base/`, and `truth/`."""
    command = [sys.executable, "-m", __name__, str(folder), json.dumps(runs)]
    done = subprocess.run(
        command, env=os.environ | environment(), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def _model(folder, tied, frozen, lora):
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(0)
    model = Qwen2ForCausalLM(Qwen2Config(**CONFIG, tie_word_embeddings=tied))
    for name, parameter in model.named_parameters():
        # Values that 16 bits hold, so that frozen weights are the base's in any dtype.
        parameter.data = (torch.randn_like(parameter) * 0.2).bfloat16().half().float()
        parameter.requires_grad_(not any(word in name for word in frozen))
    if os.environ["RANK"] == "0":
        model.save_pretrained(folder / "base")
    if lora:
        from peft import LoraConfig, get_peft_model

        settings = LoraConfig(r=3, lora_alpha=6, init_lora_weights=False, **lora)
        model = get_peft_model(model, settings)
        if os.environ["RANK"] == "0":
            settings.save_pretrained(folder / "ckpt")
    return model


def _train(folder, stage, dtype="bf16", tied=False, frozen=(), lora=None, exclude=False, **more):
    import deepspeed
    import torch
    from deepspeed.utils import safe_get_full_fp32_param
    from safetensors.torch import save_file

    model = _model(folder, tied, frozen, lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[p for p in trained if (p.dim() == 1) == vectors] for vectors in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, **more.get("zero", {})},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": dtype == "bf16"},
        **more.get("config", {}),
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    torch.manual_seed(engine.global_rank)
    for _ in range(more.get("steps", 2)):
        ids = torch.randint(CONFIG["vocab_size"], (1, 8))
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()
        engine.save_checkpoint(folder / "ckpt", exclude_frozen_parameters=exclude)

    # The truth comes from the running engine, not from its files.
    truth = {}
    for name, parameter in model.named_parameters():
        mixed = parameter.requires_grad and dtype != "fp32"
        master = safe_get_full_fp32_param(parameter) if mixed else None
        with deepspeed.zero.GatheredParameters([parameter], enabled=stage == 3):
            truth[name] = (parameter if master is None else master).detach().clone()
    if engine.global_rank == 0:
        (folder / "truth").mkdir()
        save_file(truth, folder / "truth/model.safetensors")


def _main(folder, runs):
    import deepspeed.comm.torch
    import peft  # noqa: F401  (once, and not in each rank)
    from transformers import Qwen2ForCausalLM  # noqa: F401

    from support.ranks import run_ranks

    # It would compile a shared-memory all-reduce, in place of gloo's.
    deepspeed.comm.torch.build_shm_op = lambda: None

    def train_all(own):
        for name, run in own.items():
            _train(folder / name, **run)

    for world in sorted({run["world"] for run in runs.values()}):
        own = {name: run for name, run in runs.items() if run["world"] == world}
        run_ranks(world, train_all, own, timeout=600)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), json.loads(sys.argv[2]))
