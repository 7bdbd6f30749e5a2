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


PLAIN = "template_cls=<class 'swift.template.base.Template'>"
CHATML = (
    r"prefix=[], prompt=['<|im_start|>user\n{{QUERY}}<|im_end|>\n<|im_start|>assistant\n'], "
    r"chat_sep=['<|im_end|>\n'], suffix=['<|im_end|>\n'], "
    rf"system_prefix=['<|im_start|>system\n{{{{SYSTEM}}}}<|im_end|>\n'], {PLAIN}"
)
METAS = {
    "qwen": f"M({CHATML}, default_system='Be kind.')",
    "qwen2_5": f"M({CHATML}, default_system='You are Qwen. Be kind.')",
    "qwen3": rf"M({CHATML}, is_thinking=True, non_thinking_prefix='<think>\n\n</think>\n\n')",
    "deepseek_r1": (
        "M(prefix=['<s>'], prompt=['<User>{{QUERY}}<Bot>'], chat_sep=['</s>'], suffix=['</s>'], "
        rf"is_thinking=True, thinking_prefix='<think>\n', {PLAIN})"
    ),
}
BASES_TEMPLATE = (
    r"{% if messages[0].role != 'system' %}"
    r"{{ '<|im_start|>system\nYou are Qwen. Be kind.<|im_end|>\n' }}{% endif %}"
    r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    r"{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    "{# tools #}"
)
CHAT = [("user", "Hi"), ("assistant", "<think>Hm.</think>Yo"), ("user", "1+1?")]
TURNS = (
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>Hm.</think>Yo<|im_end|>\n"
    "<|im_start|>user\n1+1?<|im_end|>\n<|im_start|>assistant\n"
)


def template_after(tmp_path, base, name, **arguments):
    (base / "chat_template.jinja").write_text(BASES_TEMPLATE)
    listed = " ".join(f"template='{each}'" for each in METAS)
    arguments |= {"template": name, "template_meta": METAS[name], "model_meta": listed}
    convert(run_with(tmp_path, swift_version="4.6.0", **arguments), tmp_path / "out", base=base)
    return (tmp_path / "out/chat_template.jinja").read_text()


def rendered(template, chat, **options):
    jinja2 = pytest.importorskip("jinja2")
    messages = [{"role": role, "content": content} for role, content in chat]
    return jinja2.Template(template).render(messages=messages, **options)


@pytest.mark.parametrize(
    ("name", "system", "has_tools", "wanted"),
    [
        ("qwen", None, True, f"<|im_start|>system\nBe kind.<|im_end|>\n{TURNS}"),
        ("qwen2_5", "", True, TURNS),
        ("qwen3", None, False, TURNS.replace("<think>Hm.</think>", "") + "<think>\n\n</think>\n\n"),
        ("deepseek_r1", None, False, "<s><User>Hi<Bot>Yo</s><User>1+1?<Bot><think>\n"),
    ],
    ids=["default system", "no system", "no thinking", "other markers"],
)
def test_a_chat_is_formatted_as_in_the_run(tmp_path, base, name, system, has_tools, wanted):
    template = template_after(tmp_path, base, name, system=system)
    assert rendered(template, CHAT, add_generation_prompt=True) == wanted
    assert ("tools" in template) == has_tools


def test_a_template_that_agrees_with_the_run_is_not_touched(tmp_path, base):
    assert template_after(tmp_path, base, "qwen2_5") == BASES_TEMPLATE


def test_an_answer_without_thinking_gets_the_empty_block_that_was_trained(tmp_path, base):
    template = template_after(tmp_path, base, "qwen3", add_non_thinking_prefix=True)
    wanted = f"{TURNS}<think>\n\n</think>\n\n2<|im_end|>\n"
    assert rendered(template, [*CHAT, ("assistant", "2")]) == wanted
