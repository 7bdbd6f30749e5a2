"""A Hugging Face folder as the source, and as the base of a run that left parts out."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    assert_converted,
    assert_same,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    read_json,
)

CASE = "trainer-hfwriter-qwen2"
VISION, MTP = "vision-qwen25vl-bridge-tp2", "text-glm45-tp2-ep2-mtp"


def without(case, folder, start):
    """The case's model, but for the tensors whose names start so."""
    folder.mkdir()
    shutil.copy(folder_of(case) / "expected/config.json", folder)
    kept = {name: t for name, t in expected(case).items() if not name.startswith(start)}
    assert len(kept) < len(expected(case))
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16), ("fp32", np.float32)]
)
def test_a_model_is_cast(cli, out, name, dtype):
    cli("convert", folder_of(CASE) / "expected", out, "--dtype", name)
    assert_same(load_tensors(out), {n: t.astype(dtype) for n, t in expected(CASE).items()})
    assert read_json(out / "config.json")["dtype"] == np.dtype(dtype).name


def test_a_model_is_resharded_and_a_lost_shard_is_noticed(cli, refused, tmp_path):
    many, one = tmp_path / "many", tmp_path / "one"
    cli("convert", folder_of(CASE) / "expected", many, "--max-shard-size", "8KB")
    *shards, last = sorted(many.glob("*.safetensors"))
    cli("convert", many, one)
    assert len(shards) > 1 and len(list(one.glob("*.safetensors"))) == 1
    assert_converted(one, CASE)
    last.unlink()
    refused(many, words=[last.name, "missing"])


def test_a_model_is_not_written_over_itself(cli, tmp_path):
    model = shutil.copytree(folder_of(CASE) / "expected", tmp_path / "model")
    cli("convert", model, model, "--dtype", "bf16", "--overwrite", status=2)
    assert_converted(model, CASE)


@pytest.mark.slow
def test_names_from_a_trainers_memory_become_the_hubs(cli, tmp_path, out):
    import transformers
    from safetensors.torch import save_file

    case = folder_of("names-olmoe") / "expected"
    model = transformers.OlmoeForCausalLM.from_pretrained(case)
    model.config.save_pretrained(tmp_path / "model")
    assert model.state_dict().keys() != expected("names-olmoe").keys()
    save_file(model.state_dict(), tmp_path / "model/model.safetensors")
    cli("convert", tmp_path / "model", out)
    assert_converted(out, "names-olmoe")


def mtp_layer():
    return (
        f"model.layers.{read_json(folder_of(MTP) / 'expected/config.json')['num_hidden_layers']}."
    )


@pytest.mark.parametrize("registered", [True, False])
def test_the_base_supplies_a_whole_tower_but_fills_no_gap(cli, refused, tmp_path, registered):
    base = shutil.copytree(folder_of(VISION) / "expected", tmp_path / "base")
    if not registered:
        edit_json(base / "config.json", model_type="own", architectures=["OwnForCausalLM"])
    flags = "--base", base, "--hf-config", base
    said = cli("convert", without(VISION, tmp_path / "run", "visual."), tmp_path / "whole", *flags)
    assert "Taken from the base, as the run did not save it: visual" in said.out
    assert_converted(tmp_path / "whole", VISION)
    for gap in "visual.blocks.1.", "visual.merger.", "model.layers.1.", "model.norm.":
        refused(without(VISION, tmp_path / gap, gap), *flags, words=gap)


def test_the_base_supplies_whole_mtp_layers_but_fills_no_gap(cli, refused, tmp_path):
    base, layer = folder_of(MTP) / "expected", mtp_layer()
    said = cli("convert", without(MTP, tmp_path / "run", layer), tmp_path / "whole", "--base", base)
    assert "Taken from the base, as the run did not save it: the MTP layers" in said.out
    assert_converted(tmp_path / "whole", MTP)
    refused(without(MTP, tmp_path / "gap", f"{layer}enorm"), "--base", base, words="enorm")
