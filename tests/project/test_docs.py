"""The manual: its examples run, its links lead somewhere, and it names what exists."""

import importlib
import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import families_table
from support.corpus import CORPUS, assert_converted, case_args, expected, read_json
from unshard import registry
from unshard.tools.cli.parser import make_parser

ROOT = Path(__file__).parents[2]
CASE = "megatron-dist-qwen2-tied-tp2-pp2"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in ("tests", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_the_commands_run(cli, clone, page):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line[2:], comments=True) for line in lines if line.startswith("$ ")]
    assert commands
    for program, *args in commands:
        assert program == "unshard"
        assert cli(*args).out


def test_the_readmes_first_command_converts(cli, clone):
    command = blocks(ROOT / "README.md", "sh")[0].split("&&")[-1]
    cli(*shlex.split(command)[1:])
    assert_converted(clone / "out" / "qwen2", CASE)


def test_the_api_example_runs(clone):
    exec(blocks(ROOT / "docs" / "api.md", "python")[0], {})
    assert read_json(clone / "out" / "critic" / "config.json")["dtype"] == "float32"


@pytest.mark.slow
def test_the_check_spec_example_runs(clone):
    names = {}
    exec(blocks(ROOT / "docs" / "adding-an-architecture.md", "python")[0], names)
    with pytest.raises(registry.UnshardError, match="does not have"):
        registry.check_spec(registry.get_spec("mistral").derive("x", classes="Phi3"), names["tiny"])


@pytest.mark.slow
def test_the_peft_example_loads_the_adapter(cli, clone):
    import torch
    from peft import PeftModel
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    case = CORPUS / "megatron-lora-dist-tp2"
    cli("convert", case / "ckpt", "out/lora-adapter", *case_args(case), "--lora", "adapter")
    names = {"PeftModel": PeftModel, "AutoModelForCausalLM": AutoModelForCausalLM}
    exec(blocks(ROOT / "docs" / "lora.md", "python")[0], names, found := {"base": case / "base"})
    probe = load_file(case / "probe.safetensors")
    logits = found["model"](probe["input_ids"]).logits
    torch.testing.assert_close(logits, probe["logits"], atol=1e-3, rtol=0)


def run_training_examples():
    import torch

    from support import megatron

    megatron.init_parallel(tp=2)
    models = megatron.load_case(CASE, dtype=torch.bfloat16)
    chunks, optimizer, scheduler = megatron.make_optimizer(models)
    streamed = {}
    names = dict.fromkeys(("models", "wrapped_models", "chunks"), chunks) | {
        "torch": torch,
        "hf_config": megatron.case_config(CASE),
        "engine": SimpleNamespace(load_weights=streamed.update),
        "tokenizer": None,
        "optimizer": optimizer,
        "scheduler": scheduler,
    }
    for page in ("README.md", "docs/verl.md", "docs/checkpoint-manager.md"):
        exec("".join(blocks(ROOT / page, "python")), names)
    return names["step"], [
        sorted(found) for found in (names["state_dict"], names["state"], streamed)
    ]


@pytest.mark.slow
def test_the_training_examples_run(clone):
    import support.megatron  # noqa: F401
    from support.ranks import run_ranks

    assert run_ranks(2, run_training_examples)[0] == (20, [sorted(expected(CASE))] * 3)
    assert_converted(clone / "out" / "model", CASE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_table_of_families_is_the_registrys():
    assert families_table.PAGE.read_text() == families_table.page()


@pytest.mark.parametrize("module", ["arch", "converters", "registry", "tools"])
def test_the_api_page_has_every_public_name(module):
    page = (ROOT / "docs" / "api.md").read_text()
    public = importlib.import_module(f"unshard.{module}").__all__
    assert [name for name in public if not re.search(rf"`{name}[`(]", page)] == []


def test_the_api_page_has_the_real_arguments():
    rows = re.findall(r"(?m)^\| `(\w+)\((.*?)\)`", (ROOT / "docs" / "api.md").read_text())
    assert len(rows) > 5
    for name, arguments in rows:
        real = inspect.signature(getattr(registry, name)).parameters
        assert arguments.replace("*, ", "").split(", ") == list(real)


def test_the_manual_has_every_flag():
    manual = "".join(page.read_text() for page in PAGES)
    commands = make_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for command in commands for flag in command._option_string_actions}
    assert sorted(flag for flag in flags - {"-h", "--help"} if flag not in manual) == []
