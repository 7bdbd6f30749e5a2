"""`unshard to-megatron`. That Megatron loads each family's result is in test_families.py."""

import shutil

import ml_dtypes
import pytest
from safetensors.numpy import save_file

from support.corpus import CORPUS, assert_converted, edit_json, expected, snapshot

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
    assert len(list((tmp_path / "megatron").glob("*.distcp"))) > 3
    cli("convert", tmp_path / "megatron", out)
    assert_converted(out, DENSE)
    assert (out / "tokenizer.json").read_text() == "{}"


@pytest.mark.slow
def test_it_replaces_only_its_own_output_and_only_when_told(cli, model, tmp_path, out):
    cli("to-megatron", model, out)
    first = snapshot(out)
    assert "--overwrite" in cli("to-megatron", model, out, status=2).err
    cli("to-megatron", model, out, "--overwrite")
    assert snapshot(out).keys() == first.keys()
    trained = shutil.copytree(CORPUS / DENSE / "ckpt" / "dist_ckpt", tmp_path / "trained")
    cli("to-megatron", model, trained, "--overwrite", status=2)
    assert snapshot(trained) == snapshot(CORPUS / DENSE / "ckpt" / "dist_ckpt")


def test_a_quantised_config_is_refused_by_name(cli, model, out):
    edit_json(model / "config.json", quantization_config={"quant_method": "gptq"})
    assert "quantised (gptq)" in cli("to-megatron", model, out, status=2).err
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
