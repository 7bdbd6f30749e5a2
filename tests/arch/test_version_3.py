"""A stored spec file of version 3 keeps its meaning, which is written out here by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import assert_same, dist_tensors, load_tensors
from unshard.arch import Scope, UnshardError
from unshard.registry import convert, load_spec, to_megatron

FILE = Path(__file__).parents[1] / "stored" / "spec-v3" / "egret.yaml"
CONFIG = {
    "model_type": "egret",
    "vocab_size": 6,
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "routed_layers": "0, 7",
    "table_base": 4,  # The table has 5 + 7 rows.
}
LAYER = "model.layers.0"


@pytest.fixture
def hf(tmp_path):
    shapes = {
        "model.embed_tokens.weight": (6, 4),
        "lm_head.weight": (6, 4),
        **{f"model.table.{block}": (3, 2) for block in range(4)},
        **dict.fromkeys(("model.mixer", "model.queries.1", "model.eye.lens"), (2,)),
        "model.decay": (4,),
        "model.rows": (4, 3),
        "model.columns": (2, 6),
        "model.stack": (2, 2, 3),
        **dict.fromkeys((f"{LAYER}.value.weight", f"{LAYER}.gate.weight"), (2, 4)),
        **{f"{LAYER}.experts.{e}.{m}_proj.weight": (2, 4) for e in (2, 3) for m in ("gate", "up")},
        **{f"{LAYER}.experts.{e}.down_proj.weight": (4, 2) for e in (2, 3)},
        f"{LAYER}.w13": (2, 4, 3),
        f"{LAYER}.w2": (2, 3, 2),
    }
    random = np.random.default_rng(0)
    tensors = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    tensors["model.decay"][2:] = 0
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "config.json").write_text(json.dumps(CONFIG))
    save_file(tensors, tmp_path / "hf" / "model.safetensors")
    return tensors


@pytest.fixture
def megatron(hf, tmp_path):
    to_megatron(tmp_path / "hf", tmp_path / "ckpt", arch=load_spec(FILE), layout="bare")
    return tmp_path / "ckpt"


@pytest.mark.slow
def test_each_concept_puts_its_rows_where_it_says(hf, megatron):
    found = {key: tensor.numpy() for key, tensor in dist_tensors(megatron).items()}
    value, gate, w13 = (hf[f"{LAYER}.{name}"] for name in ("value.weight", "gate.weight", "w13"))
    wanted = {
        "table": np.concatenate([hf[f"model.table.{block}"] for block in range(4)]),
        "decay": hf["model.decay"][:2],
        "b": hf["model.rows"][2:],
        "d": hf["model.columns"][:, 3:],
        "f": hf["model.stack"][1],
        "decoder.layers.query": hf["model.queries.1"][None],
        "decoder.layers.mix.weight": np.stack(
            [[value[0], *[gate[0]] * 3, value[1], *[gate[1]] * 3]]
        ),
        "decoder.layers.mlp.text_layer.experts.experts.linear_fc2.weight": np.stack(
            [[hf[f"{LAYER}.experts.{expert}.down_proj.weight"] for expert in (2, 3)]]
        ),
        "decoder.layers.mlp.image_layer.experts.experts.linear_fc1.weight": w13[
            None, :, [0, 2, 1, 3]
        ],
    }
    assert_same({key: found[key] for key in wanted}, wanted)


def test_the_way_back_gives_the_same_model(hf, megatron, out):
    convert(megatron, out, arch=load_spec(FILE))
    assert_same(load_tensors(out), hf)


def test_a_cast_spares_the_tensors_that_keep_their_dtype(megatron, out):
    convert(megatron, out, arch=load_spec(FILE), dtype="float16")
    kept = {name for name, tensor in load_tensors(out).items() if tensor.dtype == np.float32}
    assert kept == {"model.eye.lens", f"{LAYER}.value.weight", f"{LAYER}.gate.weight"}


@pytest.mark.parametrize(
    "expr", ["primes(2 ** 16 * 2 ** 16, 1)", "primes(2, 513)", "sum([[1]], [])"]
)
def test_the_new_functions_are_bounded(expr):
    with pytest.raises(UnshardError, match="cannot be worked out"):
        Scope({}, {}).value(expr)
