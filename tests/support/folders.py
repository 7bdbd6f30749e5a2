"""Model folders and adapters that a test makes from a corpus case, without torch."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from support.corpus import edit_json, expected, folder_of

LLAMA = "fsdp-v1-llama"
Q_PROJ = "model.layers.0.self_attn.q_proj"


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_folder(folder, tensors=None, case=LLAMA, **config):
    """The case's right model, perhaps with other tensors or fields."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder_of(case) / "expected/config.json", folder / "config.json")
    edit_json(folder / "config.json", **config)
    save_file(tensors or expected(case), folder / "model.safetensors", {"format": "pt"})
    return folder


def adapter_folder(folder, **fields):
    """LoRA on the first Q of the Llama case. Returns what merging adds to it."""
    folder.mkdir(parents=True, exist_ok=True)
    a, b = noise(2, 16), noise(16, 2)
    stem = f"base_model.model.{Q_PROJ}"
    factors = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings | fields))
    return 2 * b @ a


def write_tokenizer(folder, size, eos="<eos>"):
    vocab = {f"t{number}": number for number in range(size - 1)}
    whole = {"model": {"vocab": vocab}, "added_tokens": [{"id": size - 1, "content": eos}]}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))


def large_model(folder):
    """A model whose file is uploaded in several parts."""
    folder.mkdir()
    values = np.random.default_rng(0).random((5, 1024, 1400), np.float32)
    tensors = {f"blocks.{n}.weight": tensor for n, tensor in enumerate(values)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text('{"model_type": "any", "architectures": ["AnyModel"]}')
    return folder
