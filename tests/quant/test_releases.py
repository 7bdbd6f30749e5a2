"""The forms of DeepSeek-V4, Kimi K3 and MiMo-V2, made with torch as their servers read them."""

import pytest

from support.corpus import edit_json, folder_of, read_json
from support.quantised import random_model, raw
from unshard.registry import convert, to_megatron

pytestmark = pytest.mark.slow
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def read(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def write(tensors, folder):
    from safetensors.torch import save_file

    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def in_blocks(torch, matrix):
    """The codes, the scales and the values of block FP8."""
    scales = torch.max_pool2d(matrix.float().abs()[None], 128, ceil_mode=True)[0] / 448
    each = scales.kron(torch.ones(128, 128))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / each).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * each).bfloat16()


def random_mxfp4(torch, rows, columns):
    """The packed codes, the exponents and the values."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    exponents = torch.randint(118, 124, (rows, columns // 32), dtype=torch.uint8)
    values = torch.tensor(E2M1)[codes.long()] * (exponents - 127.0).exp2().repeat_interleave(32, 1)
    return codes[:, ::2] | codes[:, 1::2] << 4, exponents, values.bfloat16()


def assert_round_trip(release, wanted, tmp_path):
    to_megatron(release, tmp_path / "start")
    convert(tmp_path / "start", tmp_path / "plain", base=release)
    got = read(tmp_path / "plain")
    assert wanted and all(got[name].equal(values) for name, values in wanted.items())
    convert(
        tmp_path / "start", tmp_path / "out", base=release, hf_config=release, quantize="config"
    )
    assert raw(tmp_path / "out") == raw(release)
    return read_json(tmp_path / "out" / "config.json")


def test_deepseek_v4_has_fp4_experts_and_calls_its_scales_scale(torch, tmp_path):
    config = read_json(folder_of("text-deepseekv4-ep2-mtp") / "expected" / "config.json")
    config |= {"hidden_size": 64, "moe_intermediate_size": 32, "expert_dtype": "fp4"}
    release, wanted = random_model(config, tmp_path / "release"), {}
    tensors = read(release)
    for name, tensor in list(tensors.items()):
        scale = name.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes, exponents, wanted[name] = random_mxfp4(torch, *tensor.shape)
            tensors[name], tensors[scale] = (
                codes.view(torch.int8),
                exponents.view(torch.float8_e8m0fnu),
            )
        elif name.endswith(("wq_a.weight", "wq_b.weight", "attn.wkv.weight", "wo_b.weight")):
            tensors[name] = (tensor * 1024).to(torch.float8_e4m3fn)
            tensors[scale] = torch.full((1, 1), 2.0**-10).to(torch.float8_e8m0fnu)
            wanted[name] = (tensors[name].float() / 1024).bfloat16()
        elif name.endswith("tid2eid"):
            tensors[name] = torch.randint(2, tensor.shape, dtype=torch.int32)
    write(tensors, release)
    edit_json(release / "config.json", quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    assert assert_round_trip(release, wanted, tmp_path)["expert_dtype"] == "fp4"
    convert(release, tmp_path / "fp8", quantize="fp8")
    assert read_json(tmp_path / "fp8" / "config.json")["expert_dtype"] == "fp8"


def test_kimi_k3_has_mxfp4_experts_and_says_so_in_its_text_config(torch, tmp_path):
    plain = folder_of("vision-kimik3-bridge-tp2-ep2") / "expected"
    config = read_json(plain / "config.json")
    config["text_config"] |= {"moe_intermediate_size": 64, "routed_expert_hidden_size": 32}
    release, wanted = random_model(config, tmp_path / "release"), {}
    tensors = {n: t for n, t in read(plain).items() if "language_model" not in n} | read(release)
    tensors |= {name: tensor for name, tensor in read(plain).items() if name.endswith("A_log")}
    for name in [name for name in tensors if ".experts." in name]:
        made = random_mxfp4(torch, *tensors.pop(name).shape)
        tensors[f"{name}_packed"], tensors[f"{name}_scale"], wanted[name] = made
    write(tensors, release)
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    config["text_config"]["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head.*"],
    }
    edit_json(release / "config.json", **config)
    written = assert_round_trip(release, wanted, tmp_path)
    assert "quantization_config" in written["text_config"] and "quantization_config" not in written


@pytest.mark.parametrize("joint", [True, False], ids=["keys with values", "keys alone"])
def test_mimo_v2_has_a_grid_for_each_chunk_of_its_keys(torch, tmp_path, joint):
    config = read_json(folder_of("text-mimov2flash-tp2") / "expected" / "config.json")
    config |= {"hidden_size": 512, "head_dim": 192, "v_head_dim": 128}
    assert config["num_key_value_heads"] == 2
    config |= {f"swa_{n}": config[n] for n in ("head_dim", "v_head_dim") if f"swa_{n}" in config}
    release, wanted = random_model(config, tmp_path / "release"), {}
    tensors = read(release)
    keys, values = (f"model.layers.0.self_attn.{each}_proj.weight" for each in "kv")
    tensors[values].view(2, 128, -1)[:, :64] *= 4
    chunks = []
    for k, v in zip(tensors[keys].chunk(2), tensors[values].chunk(2)):
        if joint:
            codes, scales, plain = in_blocks(torch, torch.cat([k, v]))
            chunks.append([*codes.split(192), *scales.split(2), *plain.split(192)])
        else:
            chunks.append(
                [part for pair in zip(in_blocks(torch, k), in_blocks(torch, v)) for part in pair]
            )
    parts = [torch.cat(each) for each in zip(*chunks)]
    names = keys, values, f"{keys}_scale_inv", f"{values}_scale_inv"
    write(tensors | dict(zip(names, parts)), release)
    wanted = dict(zip(names, parts[4:]))
    edit_json(release / "config.json", quantization_config=FP8)
    assert_round_trip(release, wanted, tmp_path)
