"""The config and the side files describe the weights that were written."""

import json

import pytest

from support.corpus import copy_case, expected, folder_of, read_json
from support.folders import LLAMA, model_folder, noise, write_tokenizer
from unshard.registry import convert

VL = "vision-qwen35-bridge-tied-tp2"


def written(source, out, **options):
    notes = " ".join(convert(source, out, **options).notes)
    return read_json(out / "config.json"), notes


def nested(tmp_path, case, tensors=None, **text):
    inner = read_json(folder_of(case) / "expected/config.json")["text_config"]
    return model_folder(tmp_path / "in", tensors, case, text_config=inner | text)


def test_promises_are_corrected_inside_a_nested_config(tmp_path, out):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = nested(tmp_path, VL, mtp_num_hidden_layers=1, quantization_config=fp8)
    config, notes = written(source, out)
    assert config["text_config"]["mtp_num_hidden_layers"] == 0
    assert "quantization_config" not in config["text_config"]
    assert "promised 1 MTP layers" in notes and "quantization_config is removed" in notes


def test_added_tokens_enlarge_a_nested_vocabulary(tmp_path, out):
    tensors, name = expected(VL), "model.language_model.embed_tokens.weight"
    rows, width = tensors[name].shape
    tensors[name] = noise(rows + 3, width, dtype=tensors[name].dtype)
    config, notes = written(nested(tmp_path, VL, tensors), out)
    assert config["text_config"]["vocab_size"] == rows + 3
    assert "adding tokens" in notes


def test_mrope_is_where_transformers_4_reads_it(out):
    config, _ = written(folder_of("names-qwen2_5-vl") / "ckpt", out)
    text = config.get("text_config", config)
    assert text["rope_scaling"]["mrope_section"] == text["rope_parameters"]["mrope_section"]


def test_so_is_the_rope_of_each_type_of_layer(tmp_path, out):
    by_type = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 7e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
    }
    source = model_folder(tmp_path / "in", case="text-gemma3-tp2", rope_parameters=by_type)
    config, _ = written(source, out)
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (7e5, 3e3)
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 8.0}


def test_a_class_that_transformers_lacks_gets_a_note(tmp_path, out):
    case = "vision-qwen25vl-bridge-tp2"
    tensors = {name: t for name, t in expected(case).items() if name != "lm_head.weight"}
    like = tensors["model.norm.weight"]
    tensors["score.weight"] = noise(1, len(like), dtype=like.dtype)
    config, notes = written(model_folder(tmp_path / "in", tensors, case), out)
    assert f"has no {config['architectures'][0]}" in notes


def test_a_score_with_no_bias_is_a_reward_models(tmp_path, out):
    tensors = {n: t for n, t in expected(LLAMA).items() if n != "lm_head.weight"}
    source = model_folder(tmp_path / "in", tensors | {"score.weight": noise(1, 16)})
    assert written(source, out)[0]["architectures"] == ["LlamaForSequenceClassification"]


@pytest.mark.parametrize("below", ["", "dist_ckpt"])
def test_the_runs_own_files_count_when_a_folder_below_them_is_named(tmp_path, out, below):
    source = copy_case("megatron-dist-qwen2-tied-tp2-pp2", tmp_path) / "ckpt"
    write_tokenizer(source / "huggingface", 50, eos="<own>")
    convert(source / below, out)
    assert read_json(out / "tokenizer_config.json") == {"eos_token": "<own>"}


def test_an_exported_adapter_records_the_base_that_the_run_names(tmp_path, out):
    source = copy_case("megatron-lora-dist-tp2", tmp_path) / "ckpt"
    run = {"model": {"hf_model_id": "Qwen/Qwen2.5-0.5B"}}
    (source / "run_config.yaml").write_text(json.dumps(run))
    convert(source, out, lora="adapter", lora_alpha=8)
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == "Qwen/Qwen2.5-0.5B"
