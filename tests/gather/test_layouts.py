"""Seeded property tests over the shapes and parallel layouts that the corpus lacks."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpus import assert_same, load_tensors
from support.layouts import Layout, hf_tensors, save_rank_files
from unshard.registry import convert

pytestmark = pytest.mark.slow
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def pick(draw, *choices):
    return draw(st.sampled_from(choices))


@st.composite
def runs(draw, model_types, names):
    model_type, names = pick(draw, *model_types), pick(draw, *names)
    tp, pp = pick(draw, 1, 2, 3, 4, 8), pick(draw, 1, 2, 3)
    vpp = pick(draw, 1, 2, 3) if pp > 1 else 1
    stages = draw(st.lists(st.integers(0, 2), min_size=pp * vpp, max_size=pp * vpp).filter(sum))
    groups = pick(draw, tp, 2 * tp, *(n for n in range(1, tp) if tp % n == 0))
    old = names == "verl"
    config = {
        "model_type": model_type,
        "hidden_size": pick(draw, 3, 8),
        "head_dim": 2 if old else tp * pick(draw, 1, 2),
        "num_key_value_heads": groups,
        "num_attention_heads": max(groups, tp) * pick(draw, 1, 3),
        "intermediate_size": tp * pick(draw, 1, 5),
        "vocab_size": tp * pick(draw, 4, 7) if old else draw(st.integers(25, 40)),
        "num_hidden_layers": sum(stages),
        "tie_word_embeddings": draw(st.booleans()),
    }
    layout = Layout(
        tuple(stages),
        pp=pp,
        tp=tp,
        names=names,
        padding=0 if old else pick(draw, 0, 1, 100),
        with_args=not old and draw(st.booleans()),
    )
    if model_type == "qwen3_moe":
        ep = pick(draw, 1, 2, 4)
        config["num_experts"] = ep * pick(draw, 1, 3)
        config["moe_intermediate_size"] = config["intermediate_size"]
        etp = pick(draw, *(n for n in range(1, tp + 1) if tp % n == 0))
        experts = pick(draw, "sequential", "grouped", "legacy")
        layout = replace(layout, ep=ep, etp=etp, experts=experts)
    return config, layout, pick(draw, 0, 0, 1, 3)


def check(config, layout, labels=0):
    tensors = hf_tensors(config, seed=0, labels=labels)
    with TemporaryDirectory() as folder:
        save_rank_files(Path(folder, "in"), config, tensors, layout)
        # These runs pad by any number of rows, which no setting of Megatron explains.
        options = {"max_shard_size": 4000, "fsync": False, "allow_lossy": layout.padding > 0}
        convert(Path(folder, "in"), Path(folder, "out"), **options)
        assert_same(load_tensors(Path(folder, "out")), tensors)


@seeded
@given(runs(["llama", "mistral", "qwen2", "qwen3"], ["local", "te"]))
def test_any_dense_layout(run):
    check(*run)


@seeded
@given(runs(["llama", "qwen2"], ["verl"]))
def test_any_layout_of_verls_old_modules(run):
    check(*run)


@seeded
@given(runs(["qwen3_moe"], ["local", "te"]))
def test_any_expert_layout(run):
    check(*run)


MOE = {
    "model_type": "qwen3_moe",
    "hidden_size": 4,
    "head_dim": 2,
    "num_key_value_heads": 2,
    "num_attention_heads": 2,
    "intermediate_size": 2,
    "moe_intermediate_size": 2,
    "vocab_size": 8,
    "num_hidden_layers": 2,
    "tie_word_embeddings": False,
    "num_experts": 240,
}


@pytest.mark.parametrize("experts", ["sequential", "grouped", "legacy"])
@pytest.mark.parametrize("ep", [2, 12])
def test_expert_numbers_of_two_and_three_digits(experts, ep):
    check(MOE, Layout((2,), ep=ep, experts=experts))


@pytest.mark.parametrize("experts", ["sequential", "grouped", "legacy"])
@pytest.mark.parametrize(("lost", "numbers"), [(1, "60-119"), (3, "180-239")])
def test_missing_experts_are_refused_with_their_numbers(refused, tmp_path, experts, lost, numbers):
    # The legacy matrices do not show how many experts they hold; the run's arguments do.
    layout = Layout((2,), ep=4, experts=experts, with_args=experts == "legacy")
    save_rank_files(tmp_path / "in", MOE, hf_tensors(MOE, 0), layout)
    shutil.rmtree(tmp_path / "in" / "model" / f"mp_rank_00_{lost:03}")
    refused(tmp_path / "in", words=[f"experts {numbers} are missing from layers 0-1"])


def test_a_first_stage_with_no_layers_is_not_taken_for_an_expert_rank():
    check(MOE | {"num_experts": 2}, Layout((0, 2), pp=2, with_args=False))


def test_a_config_with_narrower_experts_does_not_make_shards_pass_for_copies(refused, tmp_path):
    config = MOE | {"num_experts": 2}
    layout = Layout((2,), tp=2, etp=2)
    narrower = config | {"moe_intermediate_size": 1}
    save_rank_files(tmp_path / "in", narrower, hf_tensors(config, 0), layout)
    refused(tmp_path / "in", words="ranks hold different values")
