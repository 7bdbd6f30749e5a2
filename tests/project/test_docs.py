"""The manual: its examples run, its links lead somewhere, and it names what exists."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import families_table
import reference
from support.corpus import CORPUS, assert_converted, case_args, expected
from unshard import registry
from unshard.registry.lookup import all_specs
from unshard.tools.cli.parser import make_parser

ROOT = Path(__file__).parents[2]
CASE = "megatron-dist-qwen2-tied-tp2-pp2"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    from support import workshop

    workshop.furnish(folder := tmp_path_factory.mktemp("workshop"))
    return folder


@pytest.fixture
def workshop(clone, furnished):
    """A working directory with the run folders that the examples name."""
    return shutil.copytree(furnished, clone, dirs_exist_ok=True)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in ("tests", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def in_training(block):
    return "(models, " in block or "wrapped_models" in block or "chunks" in block


def untimed(text):
    return re.sub(r"in [\d.]+ s", "", text)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_the_commands_run_and_print_what_is_shown(cli, workshop, page):
    _, *sessions = re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))
    assert sessions
    for session in sessions:
        command, _, shown = session.partition("\n")
        program, *args = shlex.split(command)
        printed = cli(*args).out
        assert program == "unshard" and printed
        assert untimed(shown) in ("", untimed(printed))


def test_every_other_command_says_what_it_needs():
    others = [block for page in PAGES[1:] for block in blocks(page, "sh")]
    assert others and [block for block in others if not block.startswith("# Needs a ")] == []


def test_the_readmes_first_command_converts(cli, clone):
    command = blocks(ROOT / "README.md", "sh")[0].split("&&")[-1]
    cli(*shlex.split(command)[1:])
    assert_converted(clone / "out" / "qwen2", CASE)


@pytest.mark.slow
def test_the_examples_of_using_a_checkpoint_run(workshop):
    pages = "README.md", "docs/without-converting.md", "docs/recipes.md"
    names = {}
    for block in (block for page in pages for block in blocks(ROOT / page, "python")):
        if not (block.startswith("# Needs ") or in_training(block)):
            exec(block, names)
    assert names["rows"].equal(names["embedding"][:16]) and names["loss"] < 0.5
    assert names["tokenizer"]("heron")["input_ids"]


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
        "llm": SimpleNamespace(
            collective_rpc=lambda _, kwargs: streamed.update(kwargs["weights_iterator"]),
            reset_prefix_cache=lambda: None,
        ),
        "tokenizer": None,
        "optimizer": optimizer,
        "scheduler": scheduler,
    }
    names["config"] = names["hf_config"]
    for page in ("README.md", "docs/recipes.md", "docs/verl.md", "docs/checkpoint-manager.md"):
        exec("".join(filter(in_training, blocks(ROOT / page, "python"))), names)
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
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not heading or re.search(f"(?mi)^#+ {heading.replace('-', '.')}$", path.read_text())


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("tables", [families_table, reference])
def test_the_generated_tables_are_current(tables):
    assert tables.PAGE.read_text() == tables.page()


def test_the_manual_mentions_only_flags_that_exist():
    ours = {f for command in reference.commands().values() for f in command._option_string_actions}
    theirs = {
        *("--load", "--use-checkpoint-args", "--rope-scaling-factor", "--padded-vocab-size"),
        *("--enable-mixed-moe-lora-format", "--only", "--repeats", "--help", "--quick"),
        *("--ckpt-format", "--load-format", "--hf-checkpoint", "--weight-transfer-config"),
    }
    named = {flag for page in PAGES for flag in re.findall(r"`(--[\w-]+)", page.read_text())}
    assert named - ours - theirs == set()


def test_the_readme_counts_the_families():
    assert f"[{len(list(all_specs()))} families]" in PAGES[0].read_text()


def test_the_reference_has_the_fields_of_inspect():
    facts = registry.inspect(CORPUS / CASE / "ckpt", pieces="*")
    table = reference.PAGE.read_text().partition("`inspect` returns")[2].partition("##")[0]
    assert [name for name in facts if f"`{name}`" not in table] == []


@pytest.mark.slow
def test_the_benchmarks_run(tmp_path):
    only = "dist", "from-fp8", "latency", "to-megatron", "resume"
    flags = "--scale", "tiny", "--repeats", "1", "--work", tmp_path, "--only", *only
    command = sys.executable, ROOT / "tools" / "dev" / "bench" / "run.py", *flags
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert [name for name in only if f"\n{name}: " not in printed] == []


def test_the_design_page_names_functions_and_folders_that_exist():
    page = (ROOT / "docs" / "design.md").read_text()
    steps = re.findall(r"(?m)^\| \d+ \| `([\w.]+)` \| `([\w/.]+)`", page)
    assert len(steps) == 12
    for name, file in steps:
        source = (ROOT / file).read_text()
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), name
    folders = {f"converters/{path.parent.name}/" for path in ROOT.glob("converters/*/__init__.py")}
    assert folders == set(re.findall(r"`(converters/\w+/)`", page))


@pytest.mark.parametrize("name", reference.commands())
def test_each_commands_help_has_an_example_that_parses(cli, name):
    example = cli(name, "--help").out.rpartition("example:")[2]
    assert make_parser().parse_args(shlex.split(example)[1:]).command == name
