"""The manual: its examples run, its links lead somewhere, and it names what exists."""

import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest

from support import families_table
from support.corpus import assert_converted, read_json
from unshard import registry
from unshard.tools.cli.parser import make_parser

ROOT = Path(__file__).parent.parent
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
    assert_converted(clone / "out" / "qwen2", "megatron-dist-qwen2-tied-tp2-pp2")


def test_the_api_example_runs(clone):
    exec(blocks(ROOT / "docs" / "api.md", "python")[0], {})
    assert read_json(clone / "out" / "critic" / "config.json")["dtype"] == "float32"


@pytest.mark.slow
def test_the_check_spec_example_runs(clone):
    names = {}
    exec(blocks(ROOT / "docs" / "adding-an-architecture.md", "python")[0], names)
    with pytest.raises(registry.UnshardError, match="does not have"):
        registry.check_spec(registry.get_spec("mistral").derive("x", classes="Phi3"), names["tiny"])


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
