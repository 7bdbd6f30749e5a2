"""The rarer forms of what ms-swift records in args.json. The real trainer judges the usual ones."""

import json

import pytest

from support.corpus import edit_json, read_json
from support.folders import adapter_folder, model_folder, write_tokenizer
from unshard.converters.findings import Findings
from unshard.converters.runs.swift import SwiftRun
from unshard.registry import convert

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def base(tmp_path):
    write_tokenizer(folder := model_folder(tmp_path / "base"), 40)
    return folder


def run_with(tmp_path, **arguments):
    adapter_folder(tmp_path / "run")
    (tmp_path / "run/args.json").write_text(json.dumps(arguments))
    return tmp_path / "run"


def test_another_programs_args_json_changes_nothing(tmp_path, base, out):
    convert(run_with(tmp_path, rope_scaling=YARN, max_model_len=9), out, base=base)
    assert "yarn" not in (out / "config.json").read_text()


def test_a_scaling_that_is_not_worked_out_is_refused(refused, tmp_path, base):
    run = run_with(tmp_path, swift_version="4.6.0", rope_scaling="yarn")
    refused(run, "--base", base, words="rope_scaling")


def test_the_scaling_goes_to_the_language_model_and_keeps_its_sections():
    rope = {"rope_type": "default", "rope_theta": 5.0, "mrope_section": [1, 1]}
    config = {"text_config": {"rope_parameters": rope, "max_position_embeddings": 64}}
    run = SwiftRun.of({"swift_version": "3.9", "rope_scaling": YARN, "max_model_len": 256})
    text = run.edited_config(config, None, Findings())["text_config"]
    assert text["rope_parameters"] == rope | YARN | {"rope_type": "yarn"}
    assert text["max_position_embeddings"] == 256


def test_new_tokens_follow_those_that_only_the_settings_list(tmp_path, base, out):
    edit_json(base / "tokenizer_config.json", added_tokens_decoder={"40": {"content": "<tool>"}})
    run = run_with(tmp_path, new_special_tokens=["<a>", "<tool>", "t3", "<b>"])
    convert(run, out, base=base)
    added = {t["content"]: t["id"] for t in read_json(out / "tokenizer.json")["added_tokens"]}
    assert added == {"t3": 3, "<eos>": 39, "<tool>": 40, "<a>": 41, "<b>": 42}


def test_the_models_usual_template_is_kept(tmp_path, base, out):
    (base / "chat_template.jinja").write_text("with tools")
    meta = "Meta(suffix=['t5\\n'], template_cls=<class 'swift.template.base.Template'>)"
    arguments = {"template": "qwen3", "template_meta": meta, "model_meta": "M(template='qwen3')"}
    convert(run_with(tmp_path, swift_version="4.6.0", **arguments), out, base=base)
    assert (out / "chat_template.jinja").read_text() == "with tools"
    assert 5 in read_json(out / "generation_config.json")["eos_token_id"]


def test_the_bases_template_does_not_stand_in_for_another(refused, tmp_path, base):
    (base / "chat_template.jinja").write_text("the base's format")
    meta = "Meta(suffix=['t5'], template_cls=<class 'swift.template.templates.glm.GLM4Template'>)"
    arguments = {"template": "glm4", "template_meta": meta, "model_meta": "M(template='qwen3')"}
    run = run_with(tmp_path, swift_version="4.6.0", **arguments)
    refused(run, "--base", base, words="template glm4")
