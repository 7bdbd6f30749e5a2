"""Outputs with each version of `unshard.json` keep verifying. tests/release has version 1."""

import shutil
from pathlib import Path

import pytest

from support.corpus import edit_json, folder_of, read_json

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("version", "case", "change"),
    [(2, "text-qwen3next-swift-tp2", "quantised to FP8"), (3, "fsdp-critic", "bias is left out")],
)
def test_it_verifies_with_the_options_that_it_records(cli, out, version, case, change):
    shutil.copytree(STORED / f"record-v{version}", out)
    source = folder_of(case) / "ckpt"
    assert read_json(out / "unshard.json")["format_version"] == version
    assert change in cli("verify", out, "--source", source).out
    edit_json(out / "config.json", rms_norm_eps=0.5)
    cli("verify", out, "--source", source, status=1)
