"""Programs written against a release, and what it stored, keep working."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from release import surface
from support.corpus import CORPUS, assert_converted, case_args, edit_json, folder_of, read_json
from unshard.registry import Report, get_spec, load_spec

RECORD = Path(__file__).parent.parent / "stored" / "release-1"
SPECS = sorted((RECORD / "specs").iterdir())
OUTPUTS = read_json(RECORD / "outputs.json")
CHANGED_DEFAULTS = "fsync", "layout"
"""CHANGELOG.md gives the upgrade step for each."""


@pytest.mark.slow
def test_every_call_that_worked_still_binds():
    now = surface.signatures()
    for name, before in read_json(RECORD / "signatures.json").items():
        assert [
            each for each in before if each not in now[name] and each[0] not in CHANGED_DEFAULTS
        ] == [], name
        added = [each for each in now[name] if each not in before]
        assert all(default != "required" for _, _, default in added), name
        by_position = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name


def test_a_report_keeps_its_fields():
    assert {*read_json(RECORD / "report.json")} <= {f.name for f in dataclasses.fields(Report)}


def test_every_flag_stays_with_its_default_and_choices():
    now = surface.flags()
    for command, flags in read_json(RECORD / "flags.json").items():
        for flag, before in flags.items():
            found = now[command][flag]
            if flag[2:] not in CHANGED_DEFAULTS:
                assert found["default"] == before["default"], (command, flag)
            assert not found["choices"] or {*before["choices"]} <= {*found["choices"]}
        required = {flag for flag, about in now[command].items() if about["required"]}
        assert required <= {flag for flag, about in flags.items() if about["required"]}


@pytest.mark.slow
def test_every_json_field_stays_with_its_type(tmp_path):
    now = surface.json_fields(tmp_path)
    for command, before in read_json(RECORD / "json-fields.json").items():
        assert sorted({*before} - {*now[command]}) == [], command


def assert_means(spec, file):
    before = read_json(RECORD / "meanings.json")[file.name]
    now = surface.meaning(spec, surface.config_for(file))
    assert (now["links"], now["class"]) == (before["links"], before["class"])
    for table in "values", "expects", "settings":
        assert {name: now[table][name] for name in before[table]} == before[table]


@pytest.mark.parametrize("file", SPECS, ids=lambda file: file.name)
def test_a_spec_file_keeps_its_meaning(file):
    assert_means(load_spec(file), file)


@pytest.mark.parametrize("family", surface.FAMILIES)
def test_a_built_in_keeps_its_meaning(family):
    assert_means(get_spec(family), RECORD / "specs" / f"{family}.json")


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("qwen2", "megatron-ranks-qwen2-tied-tp2-pp2-vpp2"),
        ("qwen2", "verl-legacy-qwen2-tied-tp2"),
        ("qwen3", "megatron-ranks-qwen3-tp4-two-kv-heads"),
        ("mixtral", "megatron-ranks-mixtral-tp2-ep2"),
        ("qwen2_moe", "megatron-dist-qwen2moe-ep2"),
        ("qwen3_moe", "fsdp-qwen3-moe"),
        ("deepseek_v3", "megatron-dist-deepseekv3-ep2"),
    ],
)
def test_a_dumped_spec_still_converts(cli, out, family, case):
    spec = RECORD / "specs" / f"{family}.json"
    cli("convert", CORPUS / case / "ckpt", out, "--spec", spec, *case_args(case))
    assert_converted(out, case)


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_still_verifies_and_an_edit_to_it_does_not(cli, out, name):
    shutil.copytree(RECORD / "outputs" / name, out)
    source = folder_of(OUTPUTS[name][0]) / "ckpt"
    cli("verify", out, "--source", source)
    tied = read_json(out / "config.json")["tie_word_embeddings"]
    edit_json(out / "config.json", tie_word_embeddings=not tied)
    cli("verify", out, "--source", source, status=1)


def test_a_spec_file_that_extends_a_family_may_still_say_exhaustive(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("format_version: 2\nextends: llama\nname: mine\nexhaustive: true\n")
    assert load_spec(file) == get_spec("llama").derive("mine")
