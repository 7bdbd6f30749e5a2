"""FSDP saves of classes that no spec describes, and of value heads that wrappers add."""

import pytest

from support.corpus import assert_same, edit_json, load_tensors, read_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hf():
    from support import hf_models

    return hf_models


def on_hub(name):
    """LLaVA's names, as its published checkpoints have them."""
    for held, published in {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.": "",
    }.items():
        if name.startswith(held):
            return published + name.removeprefix(held)
    return name


@pytest.mark.parametrize(
    ("family", "tied"),
    [("gpt_bigcode", True), ("cohere2", False), ("phimoe", False), ("llava", True)],
)
def test_an_unregistered_model_gets_the_hubs_names(cli, hf, tmp_path, out, family, tied):
    from support.fsdp import save_fsdp2

    model = hf.tiny(family, tie_word_embeddings=tied)
    state = hf.as_arrays(save_fsdp2(model, tmp_path / "ckpt", 2), drop=["lm_head.weight"] * tied)
    model.save_pretrained(tmp_path / "saved")
    wanted = load_tensors(tmp_path / "saved")
    if family == "llava":
        wanted = {on_hub(name): tensor for name, tensor in state.items()}
    assert "not a registered architecture" in cli("convert", tmp_path / "ckpt", out).out
    assert_same(load_tensors(out), wanted)
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_an_unknown_class_keeps_its_names_with_a_note(cli, hf, tmp_path, out):
    model = hf.tiny("qwen3_moe")
    ckpt = hf.save_alone(model.state_dict(), tmp_path / "ckpt", model.config)
    edit_json(ckpt / "huggingface/config.json", architectures=["NewForCausalLM"], model_type="new")
    assert "keep their names" in " ".join(cli("convert", ckpt, out).out.split())
    assert_same(load_tensors(out), hf.as_arrays(model.state_dict()))


@pytest.mark.parametrize("tied", [True, False])
def test_the_values_decide_where_the_config_is_silent_about_tying(cli, hf, tmp_path, out, tied):
    model = hf.tiny("gpt_bigcode", tie_word_embeddings=tied)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    ckpt = hf.save_alone(state, tmp_path / "ckpt", model.config)
    edit_json(ckpt / "huggingface/config.json", drop=["tie_word_embeddings"])
    cli("convert", ckpt, out)
    assert ("lm_head.weight" in load_tensors(out)) != tied
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_a_cast_leaves_integer_buffers_alone(cli, hf, tmp_path, out):
    import torch

    model = hf.tiny("cohere2")
    buffers = {"model.positions": torch.arange(1000, 1009), "model.mask": torch.eye(3).bool()}
    ckpt = hf.save_alone(model.state_dict() | buffers, tmp_path / "ckpt", model.config)
    cli("convert", ckpt, out, "--dtype", "bfloat16")
    written = load_tensors(out)
    assert_same({name: written.pop(name) for name in buffers}, hf.as_arrays(buffers))
    assert {tensor.dtype.name for tensor in written.values()} == {"bfloat16"}


def test_a_head_with_fewer_rows_than_the_embedding_is_no_value_head(cli, hf, tmp_path, out):
    """Some vision-language models embed image tokens that they never predict."""
    model = hf.tiny("llava", tie_word_embeddings=False)
    state = model.state_dict()
    state["lm_head.weight"] = state["lm_head.weight"][:42].clone()
    cli("convert", hf.save_alone(state, tmp_path / "ckpt", model.config), out)
    assert_same(load_tensors(out), hf.as_arrays({on_hub(name): t for name, t in state.items()}))
    assert read_json(out / "config.json")["architectures"] == model.config.architectures


def test_a_custom_class_keeps_its_name_and_its_head(cli, hf, tmp_path, out):
    model = hf.tiny("gemma2", "Gemma2ForSequenceClassification", num_labels=1)
    model.config.architectures = ["MyRewardModel"]
    cli("convert", hf.save_alone(model.state_dict(), tmp_path / "ckpt", model.config), out)
    assert_same(load_tensors(out), hf.as_arrays(model.state_dict()))
    assert read_json(out / "config.json")["architectures"] == ["MyRewardModel"]


@pytest.mark.parametrize(
    ("family", "classes"), [("phi", "Phi"), ("gpt2", "GPT2"), ("gpt_bigcode", "GPTBigCode")]
)
def test_a_critic_whose_config_describes_the_actor_loads(cli, hf, tmp_path, out, family, classes):
    model = hf.tiny(family, f"{classes}ForTokenClassification", num_labels=1)
    model.config.architectures = [hf.OTHERS[family][0]]
    cli("convert", hf.save_alone(model.state_dict(), tmp_path / "ckpt", model.config), out)
    assert read_json(out / "config.json")["architectures"] == [f"{classes}ForTokenClassification"]
    hf.assert_logits(hf.load(out), hf.logits(model))


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_bigcode", "phi"])
def test_a_trl_policy_gives_its_critic_or_its_language_model(cli, hf, tmp_path, out, family):
    import torch

    model = hf.tiny(family)
    head = torch.nn.Linear(model.config.hidden_size, 1).requires_grad_(False)
    state = model.state_dict(prefix="pretrained_model.") | head.state_dict(prefix="v_head.summary.")
    ckpt = hf.save_alone(state, tmp_path / "ckpt", model.config)
    cli("convert", ckpt, out, "--head", "token")
    with torch.no_grad():
        hf.assert_logits(hf.load(out), head(model.base_model(hf.IDS).last_hidden_state))
    cli("convert", ckpt, tmp_path / "actor")
    hf.assert_logits(hf.load(tmp_path / "actor"), hf.logits(model))
