"""A model that lacks something is refused, corrected or completed, with a spec or without."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.corpus import assert_same, copy_case, expected, load_tensors, read_json
from support.folders import LLAMA, adapter_folder, model_folder, noise, write_tokenizer
from unshard.registry import UnshardError, convert

NO_SPEC = {"model_type": "helium", "architectures": ["HeliumForCausalLM"]}
BY_TOKEN = "model.embed_tokens.weight", "lm_head.weight"
VL = "names-qwen2_5-vl"


def without(tensors, *parts):
    return {n: t for n, t in tensors.items() if not any(part in n for part in parts)}


@pytest.mark.parametrize("part", ["lm_head", "layers.0.", "layers.1."])
def test_a_class_with_no_spec_needs_its_head_and_its_layers(tmp_path, out, part):
    source = model_folder(tmp_path / "in", without(expected(LLAMA), part), **NO_SPEC)
    with pytest.raises(UnshardError, match=r"lacks (lm_head|layer \d)"):
        convert(source, out)


def test_and_its_tower(tmp_path, out):
    source = tmp_path / "in"
    source.mkdir()
    tensors = {f"language_model.{name}": t for name, t in expected(LLAMA).items()}
    save_file(tensors, source / "model.safetensors")
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    config["vision_config"] = {"model_type": "clip_vision_model", "num_hidden_layers": 2}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnshardError, match="no layers for the config's vision_config"):
        convert(source, out)


def test_numbered_experts_are_counted(tmp_path, out):
    tensors = {f"layers.0.mlp.experts.{e}.up.weight": noise(6, 8, seed=e) for e in range(2)}
    source = model_folder(tmp_path / "in", tensors)
    (source / "config.json").write_text(json.dumps({"model_type": "own", "num_experts": 4}))
    with pytest.raises(UnshardError, match="holds 2 experts, but the config has 4"):
        convert(source, out)


@pytest.mark.parametrize("config", [{}, NO_SPEC])
def test_a_shorter_embedding_must_cover_the_tokenizer(tmp_path, out, config):
    tensors = expected(LLAMA)
    tensors |= {name: tensors[name][:20] for name in BY_TOKEN}
    source = model_folder(tmp_path / "in", tensors, **config)
    write_tokenizer(source, 21)
    with pytest.raises(UnshardError, match="20"):
        convert(source, out)
    write_tokenizer(source, 20)
    convert(source, out)
    assert read_json(out / "config.json")["vocab_size"] == 20
    assert_same(load_tensors(out), tensors)


def test_an_adapter_may_bring_a_shorter_embedding(tmp_path, out):
    adapter_folder(adapter := tmp_path / "adapter")
    file = adapter / "adapter_model.safetensors"
    short = {name: noise(20, 16, seed=len(name)) for name in BY_TOKEN}
    save_file(load_file(file) | {f"base_model.model.{n}": t for n, t in short.items()}, file)
    convert(adapter, out, base=model_folder(tmp_path / "base"))
    assert read_json(out / "config.json")["vocab_size"] == 20
    assert_same({name: load_tensors(out)[name] for name in BY_TOKEN}, short)


def test_a_frozen_tower_is_supplied_beside_its_trained_merger(tmp_path, out):
    first = expected(VL)
    trained = {n: -t for n, t in without(first, "visual.blocks", "visual.patch_embed").items()}
    base = model_folder(tmp_path / "base", case=VL)
    report = convert(model_folder(tmp_path / "in", trained, VL), out, base=base)
    assert_same(load_tensors(out), first | trained)
    assert "visual.blocks" in " ".join(report.notes)
    holed = model_folder(tmp_path / "holed", without(first, "blocks.0.attn"), VL)
    with pytest.raises(UnshardError, match="blocks"):
        convert(holed, tmp_path / "other", base=base)


def test_a_tower_in_a_lost_file_is_not_supplied(tmp_path, out):
    (source := tmp_path / "in").mkdir()
    tensors = without(expected(VL), "visual.")
    places = {name: {"saved_offsets": [0] * tensor.ndim} for name, tensor in tensors.items()}
    file = source / "shard-00001-model-00001-of-00002.safetensors"
    save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(places)})
    with pytest.raises(UnshardError, match="no rank has file 2"):
        convert(source, out, base=model_folder(tmp_path / "base", case=VL))


@pytest.mark.parametrize("name", ["model_ema.safetensors", "model-mtp.safetensors"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_file_of_weights_beside_any_format_needs_allow_lossy(
    refused, tmp_path, out, name, sharded
):
    source = copy_case(LLAMA, tmp_path) / "ckpt" if sharded else model_folder(tmp_path / "in")
    save_file({"weight": noise(4, 4)}, source / name)
    refused(source, words=[name, "--allow-lossy"])
    assert name in " ".join(convert(source, out, allow_lossy=True).losses)


def test_a_critic_names_the_bias_of_the_head_that_it_drops(tmp_path, out):
    tensors = without(expected(LLAMA), "lm_head")
    tensors |= {"lm_head.bias": noise(50), "v_head.summary.weight": noise(1, 16)}
    source = model_folder(tmp_path / "in", tensors, **NO_SPEC)
    assert "lm_head.bias" in " ".join(convert(source, out).losses)


@pytest.mark.slow
def test_of_several_dicts_the_model_is_converted_and_the_others_are_losses(tmp_path, out):
    import torch
    import torch.distributed.checkpoint as dcp

    model = {name: torch.from_numpy(tensor) for name, tensor in expected(LLAMA).items()}
    state = {"ema": {name: -tensor for name, tensor in model.items()}, "model": model}
    with pytest.warns(UserWarning):
        dcp.save(state, checkpoint_id=tmp_path / "ckpt", no_dist=True)
    report = convert(
        tmp_path / "ckpt", out, hf_config=model_folder(tmp_path / "hf"), allow_lossy=True
    )
    assert_same(load_tensors(out), expected(LLAMA))
    assert "holds ema" in " ".join(report.losses)


@pytest.mark.parametrize("around", ["saved", "checkpoint-5"])
def test_a_named_adapter_has_its_own_settings_and_the_runs_tokenizer(tmp_path, out, around):
    adapter_folder(run := tmp_path / around, lora_alpha=64)
    change = adapter_folder(run / "policy")
    write_tokenizer(run, 30, eos="<run>")
    write_tokenizer(base := model_folder(tmp_path / "base"), 30)
    convert(run / "policy", out, base=base)
    assert read_json(out / "tokenizer_config.json")["eos_token"] == "<run>"
    name = "model.layers.0.self_attn.q_proj.weight"
    np.testing.assert_allclose(load_tensors(out)[name], expected(LLAMA)[name] + change, atol=1e-5)


def test_a_cast_keeps_the_scales_of_a_quantised_cache(tmp_path, out):
    scale = {"model.layers.0.self_attn.k_scale": noise(1)}
    convert(model_folder(tmp_path / "in", expected(LLAMA) | scale, **NO_SPEC), out, dtype="bf16")
    assert_same({name: load_tensors(out)[name] for name in scale}, scale)


@pytest.mark.parametrize("name", ["checkpoint_{}", "epoch_{}", "{}"])
def test_saves_may_have_any_numbered_name(cli, tmp_path, out, name):
    for step in (10, 2):
        model_folder(tmp_path / "run" / name.format(step))
    cli("convert", tmp_path / "run", out, "--all")
    assert {path.name for path in out.iterdir()} == {name.format(2), name.format(10)}


@pytest.mark.parametrize("file", ["adapter/model.safetensors", "value_head.safetensors"])
def test_a_value_head_is_found_where_trainers_keep_it(tmp_path, out, file):
    adapter_folder(tmp_path / "save/adapter")
    save_file({"v_head.summary.weight": noise(1, 16)}, tmp_path / "save" / file)
    convert(tmp_path / "save/adapter", out, base=model_folder(tmp_path / "base"))
    # TRL's file is a policy's, and LLaMA-Factory's a reward model's.
    name = "v_head.summary.weight" if file.startswith("adapter") else "score.weight"
    np.testing.assert_array_equal(load_tensors(out)[name], noise(1, 16))


@pytest.mark.parametrize("quantised", [False, True])
def test_a_quantisers_own_file_goes_only_with_its_codes(tmp_path, out, quantised):
    codes = {"model.layers.0.mlp.up_proj.weight": np.arange(64, dtype=np.uint8).reshape(8, 8)}
    source = model_folder(
        tmp_path / "in", expected(LLAMA) | (codes if quantised else {}), **NO_SPEC
    )
    (source / "hf_quant_config.json").write_text("{}")
    convert(source, out)
    assert (out / "hf_quant_config.json").exists() == quantised


def test_what_cannot_be_done_is_refused_by_its_name(cli, tmp_path, out):
    (tmp_path / "model.gguf").write_bytes(b"")
    assert "GGUF" in cli("convert", tmp_path, out, status=2).err
