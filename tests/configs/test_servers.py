"""What `tests/consumers` found that servers need of a derived config, checked without them."""

import shutil

import pytest

from support.corpus import case_args, folder_of, read_json


def test_a_rope_factor_is_a_float(cli, out):
    case = "run-lm-llama-interpolation"
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case))
    config = read_json(out / "config.json")
    assert {type(config[name]["factor"]) for name in ("rope_scaling", "rope_parameters")} == {float}


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("text-minimaxm2-tp2-ep2", {"scoring_func": "sigmoid", "use_routing_bias": True}),
        ("text-hyv3-tp2-ep2", {"expert_hidden_dim": 12, "route_norm": True, "qk_norm": True}),
    ],
)
def test_fields_that_transformers_takes_for_granted(cli, tmp_path, out, case, fields):
    model, run = folder_of(case) / "expected", tmp_path / "run"
    cli("to-megatron", model, run, "--layout", "release")
    shutil.rmtree(next(run.rglob("huggingface")))
    cli("convert", run, out, "--arch", read_json(model / "config.json")["model_type"])
    assert fields.items() <= read_json(out / "config.json").items()
