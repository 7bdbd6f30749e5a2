"""Every scheme for every family that transformers builds, judged by readers that are not ours."""

import ast
import re
from functools import cache
from types import MappingProxyType

import pytest

from support import quantised_families as families
from support.corpus import read_json
from support.quantised import raw
from support.upstream import unpacked
from unshard.registry import UnshardError, convert

pytestmark = pytest.mark.filterwarnings("ignore")
SCHEMES = "fp8", "fp8-rows", "mxfp8", "nvfp4", "int4"
_STACKS_ONLY = "gemma4-moe", "qwen3_vl_moe", "muse_spark", "mistral4"
REFUSED = {
    "gpt2": SCHEMES,
    "gpt_oss": SCHEMES,
    "inkling2": SCHEMES,
    "granitemoe": SCHEMES[1:],
    "step3p7": SCHEMES[1:],
    **dict.fromkeys(_STACKS_ONLY, ("int4",)),
}
UNCONFIRMED = {("ernie4_5_vl_moe", "fp8")}
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}
"""From SGLang's models, as are the names in `served_names`."""


@cache
def sglang():
    """SGLang's own matching code, taken from files whose other imports need a GPU."""
    folder = unpacked("sglang==1.0.1") / "sglang/srt/layers/quantization"
    names = {"re": re, "MappingProxyType": MappingProxyType}
    starts = "_FALLBACK_FUSED", "_mixed_shard", "_module_path", "is_layer_skipped", "should_ignore"
    wanted = re.compile(rf"(def )?({'|'.join(starts)}|\w+_regex_match)")
    for path in "utils.py", "compressed_tensors/utils.py":
        for text in map(ast.unparse, ast.parse((folder / path).read_text()).body):
            if wanted.match(text):
                exec(f"from __future__ import annotations\n{text}", names)
    return names


def plain_in_sglang(stated, module):
    if "ignore" in stated:
        return sglang()["should_ignore_layer"](module, stated["ignore"], _FUSED)
    return sglang()["is_layer_skipped"](module, stated["ignored_layers"], _FUSED)


def served_names(module, stated, tensors):
    """SGLang joins some modules, renames a tower's attention, and has prefixes of its own."""
    if "ignore" not in stated:
        module = re.sub(r"(?<=experts)\.\d+\..*", "", module)
    parent, _, last = module.rpartition(".")
    if re.search(r"vis(ion|ual)|audio_", parent) and not parent.endswith("moe"):
        last = {"qkv": "qkv_proj", "out_proj": "proj"}.get(last, last)
        return [f"{parent}.{last}", f"{parent.removeprefix('model.')}.{last}"]
    if not (layer := re.search(r"layers\.\d+\..*", module)):
        return [module]
    tail = layer[0]
    for fused, parts in _FUSED.items():
        names = (f"{parent}.{part}.weight" for part in parts)
        present = sum(name in tensors or f"{name}_packed" in tensors for name in names)
        if last in parts and present > 1 and ".experts." not in tail:
            tail = tail.removesuffix(last) + fused
    return [f"{prefix}.{tail}" for prefix in ("model", "language_model.model")]


def assert_lists_are_right(folder, source):
    import torch
    from transformers.quantizers.quantizers_utils import should_convert_module

    stated, tensors = read_json(folder / "config.json")["quantization_config"], raw(folder)
    for name, (dtype, shape, _) in tensors.items():
        module, _, last = name.rpartition(".")
        if last in ("weight", "weight_packed") and len(shape) == 2:
            for served in served_names(module, stated, tensors):
                assert plain_in_sglang(stated, served) == (dtype in ("BF16", "F32")), served
    if "ignore" not in stated:  # On a CPU, transformers dequantises FP8 and reads no list.
        model, original = (
            families.load(folder),
            dict(families.load_source(source).named_parameters()),
        )
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and f"{name}.weight" in original:
                rounded = not module.weight.equal(original[f"{name}.weight"])
                assert should_convert_module(name, stated["modules_to_not_convert"]) == rounded, (
                    name
                )


@pytest.mark.parametrize("family", families.configs())
def test_outside_readers_give_the_expected_logits(tmp_path, family):
    if family == "qwen3_asr":
        pytest.skip("transformers' class has other tensors than the published model")
    if not families.save_wide(family, source := tmp_path / "source"):
        pytest.skip("transformers has no class for it")
    for scheme in SCHEMES:
        if scheme in REFUSED.get(family, ()):
            with pytest.raises(UnshardError, match=r"--quantize|--allow-mismatch"):
                convert(source, tmp_path / scheme, quantize=scheme)
        elif (family, scheme) not in UNCONFIRMED:
            families.confirm(family, scheme, source, tmp_path)
            assert_lists_are_right(tmp_path / scheme, source)
    if family == "gpt_oss":
        families.confirm(family, "mxfp4", source, tmp_path)
