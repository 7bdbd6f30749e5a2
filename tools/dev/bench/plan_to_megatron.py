"""The CPU time and memory with which `to-megatron` plans the largest quantised models.

    python tools/dev/bench/plan_to_megatron.py

Each model is a folder of sparse files with real headers and no weights. The run stops where writing
would begin, or at the refusal for lack of space that comes just before.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import islice
from math import prod
from pathlib import Path

from unshard.converters.files.safetensors import make_header
from unshard.converters.tensors.dtypes import DTYPES
from unshard.registry import get_spec

SECONDS, MEGABYTES = 8, 512
_SIZES = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
}
MODELS = {
    "DeepSeek-V3.2, FP8": _SIZES
    | {"model_type": "deepseek_v32", "num_attention_heads": 128, "n_routed_experts": 256}
    | {"num_nextn_predict_layers": 1, "quantization_config": _FP8},
    "Kimi-K2.5's language model, INT4": _SIZES
    | {"num_attention_heads": 64, "n_routed_experts": 384, "first_k_dense_replace": 1}
    | {"quantization_config": _INT4},
}
PLAN = """
import sys
from unshard.registry import UnshardError, to_megatron
try:
    to_megatron(*sys.argv[1:], progress=lambda done, total: sys.exit())
except UnshardError as error:
    sys.exit(0 if "Free some space" in str(error) else error)
"""


def stored_tensors(config):
    """Yield the name, dtype and shape of each tensor. The routed experts are quantised."""
    for link in {link.hf: link for link in get_spec(config["model_type"]).links(config)}.values():
        if link.expert is None:
            yield link.hf, DTYPES["bfloat16"], link.hf_shape
            continue
        rows, columns = link.hf_shape
        if config["quantization_config"] is _FP8:
            yield link.hf, DTYPES["float8_e4m3fn"], (rows, columns)
            yield f"{link.hf}_scale_inv", DTYPES["float32"], (rows // 128, columns // 128)
        else:
            yield f"{link.hf}_packed", DTYPES["int32"], (rows, columns // 8)
            yield f"{link.hf}_scale", DTYPES["bfloat16"], (rows, columns // 32)
            yield f"{link.hf}_shape", DTYPES["int32"], (2,)


def write_sparse(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors, files = stored_tensors(config), {}
    while batch := list(islice(tensors, 1500)):
        path, header = folder / f"model-{len(files):06}-of-999999.safetensors", make_header(batch)
        path.write_bytes(header)
        os.truncate(path, len(header) + sum(prod(shape) * dtype.size for _, dtype, shape in batch))
        files |= {name: path.name for name, _, _ in batch}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return len(files)


def main():
    for title, config in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            count = write_sparse(config, source := Path(scratch, "model"))
            child = subprocess.Popen([sys.executable, "-c", PLAN, source, Path(scratch, "out")])
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        print(
            f"{title}: {count:,} tensors, {usage.ru_utime + usage.ru_stime:.1f} CPU s "
            f"(target {SECONDS}), {usage.ru_maxrss / 1024:.0f} MB (target {MEGABYTES})"
        )


if __name__ == "__main__":
    main()
