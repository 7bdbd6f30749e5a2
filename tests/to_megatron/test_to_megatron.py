"""`unshard to-megatron`. That Megatron loads each family's result is in test_families.py."""

import io
import pickle
import shutil
import subprocess
import sys
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CORPUS,
    assert_converted,
    assert_same,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    read_json,
    snapshot,
)

DENSE = "megatron-dist-qwen2-tied-tp2-pp2"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(CORPUS / DENSE / "expected", tmp_path / "model")


def keys_of(folder):
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(folder).read_metadata().state_dict_metadata


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "key"),
    [
        ("auto", "decoder.layers.mlp.linear_fc2.weight"),
        ("per-layer", "decoder.layers.1.mlp.linear_fc2.weight"),
    ],
)
def test_it_converts_back_with_no_flag(cli, model, tmp_path, out, monkeypatch, choice, key):
    monkeypatch.setattr("unshard.converters.writers.torch_dist._CHUNK", 700)
    monkeypatch.setattr("unshard.converters.writers.torch_dist._FILE", 9000)
    (model / "tokenizer.json").write_text("{}")
    cli("to-megatron", model, tmp_path / "megatron", "--layer-keys", choice)
    assert key in keys_of(tmp_path / "megatron")
    assert len(list((tmp_path / "megatron").rglob("*.distcp"))) > 3
    cli("convert", tmp_path / "megatron", out)
    assert_converted(out, DENSE)
    assert (out / "tokenizer.json").read_text() == "{}"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["all", "bare"])
def test_every_chunk_is_a_zip_file_with_the_right_crc(cli, model, out, monkeypatch, layout):
    """Blocks are made so small that several threads share each chunk."""
    monkeypatch.setattr("unshard.converters.reading.reader.BLOCK", 128)
    monkeypatch.setattr("unshard.converters.reading.reader.TASK", 256)
    cli("to-megatron", model, out, "--layout", layout, "--workers", 4)
    places = pickle.loads((out / ".metadata").read_bytes()).storage_data.values()
    storages = 0
    for place in places:
        data = (out / place.relative_path).read_bytes()[place.offset :][: place.length]
        archive = zipfile.ZipFile(io.BytesIO(data))
        assert archive.testzip() is None
        storages += archive.namelist().count("archive/data/0")
    assert storages > 10


def test_it_replaces_only_its_own_output_and_only_when_told(cli, model, tmp_path, out):
    cli("to-megatron", model, out)
    first = snapshot(out)
    assert "--overwrite" in cli("to-megatron", model, out, status=2).err
    cli("to-megatron", model, out, "--overwrite")
    assert snapshot(out).keys() == first.keys()
    trained = shutil.copytree(CORPUS / DENSE / "ckpt" / "dist_ckpt", tmp_path / "trained")
    cli("to-megatron", model, trained, "--overwrite", status=2)
    assert snapshot(trained) == snapshot(CORPUS / DENSE / "ckpt" / "dist_ckpt")


def test_a_gptq_model_is_refused_by_name(cli, model, out):
    tensors, module = expected(DENSE), "model.layers.0.mlp.up_proj"
    rows, columns = tensors.pop(f"{module}.weight").shape
    tensors[f"{module}.qweight"] = np.ones((columns // 8, rows), np.int32)
    tensors[f"{module}.qzeros"] = np.ones((1, rows // 8), np.int32)
    tensors[f"{module}.scales"] = np.ones((1, rows), np.float16)
    save_file(tensors, model / "model.safetensors")
    edit_json(model / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "quantised with gptq" in cli("to-megatron", model, out, status=2).err
    assert not out.exists()


def test_a_quantised_tensor_is_refused_by_name(cli, model, out):
    tensors, name = expected(DENSE), "model.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
    save_file(tensors, model / "model.safetensors")
    assert f"{name} is quantised" in cli("to-megatron", model, out, status=2).err


def test_unlike_layers_cannot_be_stacked(cli, out):
    model = CORPUS / "megatron-dist-deepseekv3-ep2" / "expected"
    assert "per-layer" in cli("to-megatron", model, out, "--layer-keys", "stacked", status=2).err


def test_a_checkpoint_is_not_a_model(cli, out):
    assert "unshard convert" in cli("to-megatron", CORPUS / DENSE / "ckpt", out, status=2).err


def test_it_imports_no_torch(model, out):
    code = "import sys, unshard.registry as r; r.to_megatron(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, model, out], text=True)
    assert "torch" not in modules.split()


def test_the_adapter_beside_a_merged_model_is_folded_in(cli, tmp_path, out):
    source = CORPUS / "fsdp-lora" / "ckpt"
    flags = "--backend", "fsdp", "--lora", "beside"
    cli("merge", *flags, "--local_dir", source, "--target_dir", tmp_path / "merged")
    cli("convert", tmp_path / "merged", tmp_path / "folded")
    cli("to-megatron", tmp_path / "merged", tmp_path / "megatron")
    cli("convert", tmp_path / "megatron", out)
    back, base = load_tensors(out), load_tensors(tmp_path / "merged")
    assert_same(back, load_tensors(tmp_path / "folded"))
    assert any((back[name] != base[name]).any() for name in base)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "centred"),
    [("text-gemma2-tp2", True), ("text-qwen3next-tp2-ep2", True), ("text-olmoe-ep2", False)],
)
def test_norms_are_stored_as_bridge_stores_them_and_the_folder_says_how(
    cli, tmp_path, out, case, centred
):
    """Qwen3-Next has norms of both kinds, and Megatron has one setting for all."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.serialization import load

    def norms(folder):
        dcp_to_torch_save(next(folder.rglob(".metadata")).parent, tmp_path / "whole.pt")
        whole = load(tmp_path / "whole.pt", weights_only=False)
        return {k: v.tolist() for k, v in whole.items() if "norm" in k and "_extra_state" not in k}

    written = tmp_path / "megatron"
    told = cli("to-megatron", folder_of(case) / "expected", written, "--producer", "bridge").out
    assert ("zero-centred" in told) == centred
    settings = read_json(written / "release/transformer_config.json")
    assert settings["layernorm_zero_centered_gamma"] is centred
    ours, theirs = norms(written), norms(folder_of(case) / "ckpt")
    assert {key: ours[key] for key in theirs} == theirs != {}
    cli("convert", written, out)
    assert_same(load_tensors(out), expected(case))


@pytest.mark.slow
def test_torch_loads_a_chunk_of_any_dtype():
    import torch

    from unshard.converters.files.torch_writer import around_tensor, with_crc
    from unshard.converters.tensors.dtypes import DTYPES

    for dtype in DTYPES.values():
        data = bytes(byte % 2 if dtype.name == "bool" else byte for byte in range(6 * dtype.size))
        before, after = around_tensor(dtype, (1, 2, 3))
        tensor = torch.load(
            io.BytesIO(before + data + with_crc(after, zlib.crc32(data))), weights_only=True
        )
        assert (tensor.dtype, tensor.shape) == (getattr(torch, dtype.name), (1, 2, 3))
        assert tensor.view(torch.uint8).numpy().tobytes() == data
