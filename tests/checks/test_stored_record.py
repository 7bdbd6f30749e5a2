"""An output with the second version of `unshard.json` keeps verifying."""

import shutil
from pathlib import Path

from support.corpus import edit_json, folder_of, read_json

SAMPLE = Path(__file__).parents[1] / "stored" / "record-v2"


def test_it_verifies_with_the_options_that_it_records(cli, out):
    shutil.copytree(SAMPLE, out)
    source = folder_of("text-qwen3next-swift-tp2") / "ckpt"
    assert read_json(out / "unshard.json")["format_version"] == 2
    assert "quantised to FP8" in cli("verify", out, "--source", source).out
    edit_json(out / "config.json", rms_norm_eps=0.5)
    cli("verify", out, "--source", source, status=1)
