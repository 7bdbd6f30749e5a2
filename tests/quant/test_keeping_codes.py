"""Values that training did not change keep their codes."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import folder_of, load_tensors
from support.quantised import copy_of, raw, rewrite
from unshard.registry import convert

INT4 = "quantised-int4-deepseekv3"


def nibbles(entry):
    packed = np.frombuffer(entry[2], np.uint8)
    return np.stack([packed & 15, packed >> 4], -1).reshape(entry[1][0], -1)


def on_kimis_grid(tensors):
    """Codes from -7 to 7, with a seventh of each group's largest value as its scale."""
    source = load_tensors(folder_of(INT4) / "source")
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        groups = source[name].astype("f4").reshape(len(source[name]), -1, 32)
        scales = (np.abs(groups).max(-1) / 7).astype(ml_dtypes.bfloat16)
        codes = ((groups / scales[..., None].astype("f4")).round().clip(-7, 7) + 8).astype("u1")
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_packed"] = *tensors[f"{name}_packed"][:2], packed.tobytes()
        tensors[f"{name}_scale"] = *tensors[f"{name}_scale"][:2], scales.tobytes()


def train(folder):
    """Move one value in twenty by a tenth of its size. Return which values stayed."""
    random, tensors, kept = np.random.default_rng(0), load_tensors(folder), {}
    for name, tensor in tensors.items():
        kept[name] = random.random(tensor.shape) > 0.05
        moved = tensor.astype("f4") * random.uniform(0.9, 1.0, tensor.shape)
        tensors[name] = np.where(kept[name], tensor, moved.astype(tensor.dtype))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return kept


@pytest.mark.parametrize("grid", [on_kimis_grid, lambda tensors: None], ids=["7", "7.5"])
def test_int4_finds_the_grid_in_the_values_alone(tmp_path, out, grid):
    base = rewrite(copy_of(INT4, tmp_path), grid)
    convert(base, tmp_path / "plain", quantize="none")
    convert(tmp_path / "plain", out, quantize="int4")
    got, wanted = raw(out), raw(base)
    assert all(got[name] == wanted[name] for name in wanted if name.endswith("_packed"))


@pytest.mark.parametrize(
    "name", [INT4, "quantised-llmcompressor-nvfp4", "quantised-llmcompressor-mxfp4"]
)
def test_a_changed_value_leaves_the_codes_of_its_neighbours(tmp_path, out, name):
    base = folder_of(name) / "quantised"
    convert(base, tmp_path / "trained", quantize="none")
    kept = train(tmp_path / "trained")
    convert(tmp_path / "trained", out, quantize="config", hf_config=base)
    got, wanted = raw(out), raw(base)
    same = [
        (nibbles(got[key]) == nibbles(wanted[key]))[kept[key.removesuffix("_packed")]]
        for key in wanted
        if key.endswith("_packed")
    ]
    assert np.concatenate(same).mean() > 0.999


@pytest.mark.parametrize("factor", [0.2, 5])
@pytest.mark.parametrize("name", [INT4, "quantised-llmcompressor-nvfp4"])
def test_published_scales_that_no_longer_fit_cost_no_precision(tmp_path, name, factor):
    base, source = folder_of(name) / "quantised", copy_of(name, tmp_path, "source")
    tensors = {
        n: (t.astype("f4") * factor).astype(t.dtype) for n, t in load_tensors(source).items()
    }
    save_file(tensors, source / "model.safetensors", {"format": "pt"})

    def error(config, label):
        convert(source, tmp_path / label, quantize="config", hf_config=config)
        convert(tmp_path / label, tmp_path / f"{label}-plain", quantize="none")
        got = load_tensors(tmp_path / f"{label}-plain")
        return sum(((got[n].astype("f8") - t.astype("f8")) ** 2).sum() for n, t in tensors.items())

    alone = shutil.copy(base / "config.json", tmp_path)
    assert error(base, "following") < 1.02 * error(alone, "afresh")
