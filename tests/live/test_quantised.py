"""A running model is quantised as the real libraries do it, and filled from what they wrote."""

import warnings
from itertools import product
from pathlib import Path

import pytest

from support.corpus import folder_of, read_json
from support.families import TINY
from support.quantised import random_model, raw
from unshard.registry import convert, iter_hf_weights, load_hf, save_hf

pytestmark = pytest.mark.slow

SETS = {
    "fp8-qwen3-ragged": ("config", {"tp": 2}),
    "fp8-qwen3-ue8m0": ("config", {"tp": 2}),
    "int4-deepseekv3": ("int4", {"tp": 2, "ep": 2, "etp": 1}),
    "mxfp4-gptoss": ("mxfp4", {"tp": 2, "etp": 1}),
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


def read(live, folder):
    """Megatron holds a router's bias in fp32, whatever it was given."""
    return {n: t.float() if "correction" in n else t for n, t in live.read_folder(folder).items()}


def as_bytes(live, tensors):
    return {(n, t.dtype, t.shape): t.flatten().view(live.torch.uint8) for n, t in tensors.items()}


def assert_same_bytes(live, got, wanted):
    got, wanted = as_bytes(live, got), as_bytes(live, wanted)
    assert got.keys() == wanted.keys()
    assert not [key for key in wanted if not got[key].equal(wanted[key])]


@pytest.mark.parametrize("name", SETS)
def test_both_directions_agree_with_the_real_library(live, name, out):
    import torch

    folder, (scheme, layout) = folder_of(f"quantised-{name}"), SETS[name]
    config = read_json(folder / "source" / "config.json")

    @live.on_ranks(2, **layout)
    def notes():
        warnings.filterwarnings("ignore", message="The last blocks")
        models = live.mcore.build_model(config, dtype=torch.bfloat16)
        load_hf(models, config, folder / "source")
        given = folder / "quantised" if scheme == "config" else config
        wanted = read(live, folder / "quantised")
        for size in (3000, "1GB"):
            pairs = iter_hf_weights(models, given, quantize=scheme, bucket_size=size)
            assert_same_bytes(live, dict(pairs), wanted)
        options = {"quantize": scheme, "max_shard_size": "30KB", "overwrite": True}
        reports = [save_hf(models, given, out, **options) for _ in range(2)]
        assert_same_bytes(live, live.read_folder(out), wanted)

        with live.warns_on_rank_zero("equantised"):
            load_hf(models, folder / "quantised", folder / "quantised")
        live.assert_equal(dict(iter_hf_weights(models, config)), read(live, folder / "plain"))
        return [report.notes for report in reports]

    assert notes[0][0] == notes[0][1] == notes[1][0]
    assert any("worst relative error" in note for note in notes[0][0])
    assert "quantization_config" in read_json(out / "config.json")
    assert read_json(out / "unshard.json")["options"]["quantize"] == scheme


def test_the_newer_schemes_give_the_bytes_that_files_give_after_each_step(live, tmp_path):
    import torch
    from safetensors.torch import save_file

    folder = folder_of("quantised-llmcompressor-nvfp4")
    config = read_json(folder / "source" / "config.json") | {"num_key_value_heads": 2}
    schemes, sources = ("nvfp4", "mxfp8", "fp8-rows", "config"), [tmp_path / "0", tmp_path / "1"]
    random_model(config, sources[0])
    tensors = {name: 3 * t.flip(0) for name, t in live.read_folder(sources[0]).items()}
    save_file(tensors, random_model(config, sources[1]) / "model.safetensors", {"format": "pt"})
    convert(sources[0], base := tmp_path / "base", quantize="nvfp4")
    for source, scheme in product(sources, schemes):
        given = base if scheme == "config" else None
        convert(source, f"{source}-{scheme}", quantize=scheme, hf_config=given)

    @live.on_ranks(2, tp=2)
    def _():
        models = live.mcore.build_model(config, dtype=torch.bfloat16)
        for source in sources:
            load_hf(models, config, source)
            for scheme in schemes:
                pairs = iter_hf_weights(
                    models, base if scheme == "config" else config, quantize=scheme
                )
                assert_same_bytes(live, dict(pairs), live.read_folder(Path(f"{source}-{scheme}")))
        save_hf(models, config, tmp_path / "saved", quantize="nvfp4")

    assert raw(tmp_path / "saved") == raw(f"{sources[1]}-nvfp4")


def test_what_cannot_be_quantised_is_refused_on_every_rank(live, out):
    import torch.distributed as dist

    config = TINY["llama"]

    @live.on_ranks(2, pp=2)
    def _():
        models = live.random_model(config)
        for scheme, word in [
            ("fp4", "fp8, fp8-rows"),
            ("int4", "multiple of 32"),
            ("config", "quantization_config"),
            ("fp8" if dist.get_rank() else None, "different"),
        ]:
            with live.refused(word):
                iter_hf_weights(models, config, quantize=scheme)
        if dist.get_rank() == 1:
            models[0].decoder.layers[0].mlp.linear_fc2.weight.data[1, 1] = float("nan")
        with live.refused("layers.2.mlp.down_proj"):
            dict(iter_hf_weights(models, config, quantize="fp8"))
        with live.refused("layers.2.mlp.down_proj"):
            save_hf(models, config, out, quantize="fp8")
        assert not out.exists()
