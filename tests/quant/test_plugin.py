"""The manual's example adds a scheme, with no change to unshard."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.corpus import folder_of, load_tensors, read_json

pytestmark = pytest.mark.slow
DOWN = "model.layers.0.mlp.down_proj.weight"


def test_a_plugins_scheme_is_written_by_name_and_read_by_method(tmp_path, out, refused):
    page = (Path(__file__).parents[2] / "docs" / "quantised.md").read_text()
    (tmp_path / "int8_rows.py").write_text(re.search(r"(?ms)^```python\n(.*?)^```", page)[1])
    (info := tmp_path / "int8_rows-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: int8_rows\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[unshard]\nint8_rows = int8_rows\n")
    source, codes = folder_of("quantised-fp8-qwen3-ragged") / "source", tmp_path / "codes"
    for args in (source, codes, "int8-rows"), (codes, tmp_path / "plain", "none"):
        command = sys.executable, "-m", "unshard.tools", "convert", *args[:2], "--quantize", args[2]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)

    wanted = load_tensors(source)[DOWN].astype("f4")
    steps = np.abs(wanted).max(axis=1, keepdims=True) / 127
    np.testing.assert_array_equal(load_tensors(codes)[DOWN], (wanted / steps).round().astype("i1"))
    got = load_tensors(tmp_path / "plain")[DOWN].astype("f4")
    assert (np.abs(got - wanted) <= steps).all()
    stated = read_json(codes / "config.json")["quantization_config"]
    assert stated["quant_method"] == "int8-rows" and "lm_head" in stated["modules_to_not_convert"]
    refused(source, "--quantize", "int8-rows", words="must be one of fp8")
    refused(codes, "--quantize", "none", words="quantised with int8-rows")
