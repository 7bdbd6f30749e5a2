"""Language, value and reward heads, and tying."""

import itertools

import numpy as np
import pytest

from support.corpus import (
    CORPUS,
    assert_same,
    copy_case,
    edit_json,
    expected,
    load_tensors,
    read_json,
)

CRITIC = "megatron-dist-qwen2-critic"
ACTOR = "megatron-dist-qwen2-tied-tp2-pp2"
OLD = "verl-legacy-qwen2-tied-tp2"


def rewrite(folder, change):
    """Applies `change` to the last state dict in each rank's file."""
    import torch

    for path in folder.rglob("model*.pt"):
        saved = torch.load(path, map_location="cpu", weights_only=False)
        change(saved[-1])
        torch.save(saved, path)
    return folder


def test_a_value_head_is_recognised_although_the_config_says_causal_and_tied(cli, out):
    given = read_json(CORPUS / CRITIC / "ckpt" / "huggingface" / "config.json")
    assert (given["architectures"], given["tie_word_embeddings"]) == (["Qwen2ForCausalLM"], True)
    cli("convert", CORPUS / CRITIC / "ckpt", out)
    written = read_json(out / "config.json")
    assert written["architectures"] == ["Qwen2ForTokenClassification"]
    assert (written["id2label"], written["label2id"]) == ({"0": "LABEL_0"}, {"LABEL_0": 0})


@pytest.mark.parametrize(
    "flags", [("--head", "sequence"), ("--arch", "Qwen2ForSequenceClassification")]
)
def test_a_reward_model_drops_a_trained_bias_only_if_allowed(cli, refused, out, flags):
    source = CORPUS / CRITIC / "ckpt"
    refused(source, *flags, words=["bias is left out", "--allow-lossy"])
    assert "Dropped The head's" in cli("convert", source, out, *flags, "--allow-lossy").out
    assert read_json(out / "config.json")["architectures"] == ["Qwen2ForSequenceClassification"]
    assert_same(load_tensors(out), {n: t for n, t in expected(CRITIC).items() if n != "score.bias"})


@pytest.mark.parametrize(("case", "head"), [(CRITIC, "lm"), (ACTOR, "token"), (ACTOR, "sequence")])
def test_a_head_that_the_model_lacks_is_refused(refused, case, head):
    refused(CORPUS / case / "ckpt", "--head", head, words="value head")


def test_a_critics_config_on_an_actors_weights_is_refused(refused, tmp_path):
    source = copy_case(ACTOR, tmp_path) / "ckpt"
    edit_json(source / "huggingface/config.json", architectures=["Qwen2ForTokenClassification"])
    refused(source, words="no value head")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "hf_class", "row"), [((), "Sequence", 1), (("--head", "token"), "Token", 0)]
)
def test_an_old_verl_reward_head_is_a_reward_models(cli, tmp_path, out, flags, hf_class, row):
    import torch

    rows = torch.randn(2, 1, 32).bfloat16()
    heads = {"lm_head.weight": rows[0], "reward_head.weight": rows[1]}
    source = rewrite(copy_case(OLD, tmp_path) / "ckpt", lambda state: state.update(heads))
    assert "is left out" in cli("convert", source, out, *flags).out
    assert read_json(out / "config.json")["architectures"] == [f"Qwen2For{hf_class}Classification"]
    tensors = load_tensors(out)
    np.testing.assert_array_equal(tensors["score.weight"].astype(np.float32), rows[row].float())
    if hf_class == "Token":
        assert tensors["score.bias"].tolist() == [0]


@pytest.mark.slow
def test_a_tied_copy_that_drifted_by_one_value_is_reported_and_kept(cli, tmp_path, out):
    def drift(state):
        if "output_layer.weight" in state:
            state["output_layer.weight"] = state["output_layer.weight"].clone()
            state["output_layer.weight"][3, 5] = 99

    case = copy_case("megatron-ranks-qwen2-tied-tp2-pp2-vpp2", tmp_path)
    summary = cli("convert", rewrite(case / "ckpt", drift), out).out
    assert "drifted apart" in summary
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    tensors = load_tensors(out)
    assert tensors["lm_head.weight"][3, 5] == 99 != tensors["model.embed_tokens.weight"][3, 5]


@pytest.mark.slow
def test_norms_that_drifted_between_ranks_need_allow_mismatch(cli, refused, tmp_path, out):
    steps = itertools.count()

    def drift(state):
        state["model.norm.weight"] = state["model.norm.weight"] * (1 + 0.02 * next(steps))

    source = rewrite(copy_case(OLD, tmp_path) / "ckpt", drift)
    refused(source, words=["model.norm.weight differ", "--allow-mismatch"])
    assert "the first is used" in cli("convert", source, out, "--allow-mismatch").out


@pytest.mark.slow
def test_copies_that_have_nothing_in_common_are_not_drift(refused, tmp_path):
    import torch

    def replace(state):
        state["model.norm.weight"] = torch.randn(32).bfloat16()

    source = rewrite(copy_case(OLD, tmp_path) / "ckpt", replace)
    refused(source, words=["model.norm.weight", "little in common"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update(stray=state["model.norm.weight"]), ["stray", "does not have"]),
        (lambda state: state.pop("model.norm.weight"), ["lacks model.norm.weight"]),
    ],
)
def test_an_unknown_or_missing_tensor_is_an_error_that_names_it(refused, tmp_path, change, words):
    refused(rewrite(copy_case(OLD, tmp_path) / "ckpt", change), words=words)


@pytest.mark.slow
def test_a_head_that_the_run_tied_must_equal_its_embedding(cli, refused, tmp_path, out):
    def from_another_save(state):
        if "output_layer.weight" in state:
            state["output_layer.weight"] = state["output_layer.weight"] * 1.1

    case = copy_case("megatron-ranks-qwen2-tied-tp2-pp2-vpp2", tmp_path)
    source = rewrite(case / "ckpt", from_another_save)
    (source / "transformer_config.json").write_text('{"share_embeddings_and_output_weights": true}')
    refused(source, words=["its two copies differ", "--allow-mismatch"])
    cli("convert", source, out, "--allow-mismatch")
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
