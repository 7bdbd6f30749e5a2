"""Adapters as trainers save them: with files beside them, with new tokens, and incomplete."""

import pytest

from support.corpus import edit_json, folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TIED = {"tie_word_embeddings": True}
QV = {"target_modules": ["q_proj", "v_proj"]}


def train_in_place(hf, model, *words):
    """Train the parameters with one of these words in their names, and return them."""
    hf.scramble(model, lambda name, _: any(word in name for word in words), seed=2)
    return {name: p for name, p in model.named_parameters() if any(word in name for word in words)}


def assert_weights(hf, folder, model):
    import torch

    torch.testing.assert_close(hf.load(folder).state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("file", "words", "prefix"),
    [
        ("vit.safetensors", ["vision_tower", "projector"], ""),
        ("non_lora_trainables.bin", ["projector"], ""),
        ("mm_projector.bin", ["projector"], "base_model.model."),
        ("aligner.pt", ["projector"], "base_model.model."),
        ("non_lora_state_dict.bin", ["projector"], ""),
    ],
)
def test_trained_weights_beside_an_adapter_are_applied(
    cli, hf, judging, train, adapter, base, out, file, words, prefix
):
    model = train("llava", target_modules=r".*language_model.*q_proj")
    trained = train_in_place(hf, model, *words)
    if file == "non_lora_state_dict.bin":
        trained = dict(model.named_parameters())  # Some forks save the frozen weights too.
    weights = {n.removeprefix(prefix): t for n, t in trained.items() if "lora_" not in n}
    judging.store(weights, adapter / file)
    assert file in cli("convert", adapter, out, "--base", base).out
    cli("verify", out, "--source", adapter, "--base", base)
    assert_weights(hf, out, model)


@pytest.mark.parametrize("base_stores_head", [False, True])
def test_a_tied_head_follows_an_embedding_that_was_trained_in_place(
    cli, hf, judging, train, adapter, base, out, tmp_path, base_stores_head
):
    model = train("llama", TIED, **QV)
    if base_stores_head:
        weights = judging.load_file(base / "model.safetensors")
        head = {"lm_head.weight": weights["model.embed_tokens.weight"]}
        judging.store(weights | head, base / "model.safetensors")
    judging.store(train_in_place(hf, model, "embed", "norm"), adapter / "trainable_params.bin")
    cli("convert", adapter, out, "--base", base)
    hf.assert_logits(hf.load(out), hf.logits(model))
    cli("convert", adapter, tmp_path / "alone", "--base", base, "--lora", "adapter")
    hf.assert_logits(hf.load_adapter(base, tmp_path / "alone"), hf.logits(model))


@pytest.mark.parametrize(
    ("file", "name"),
    [("ema.safetensors", "model.norm.weight"), ("mm_projector.bin", "model.mm_projector.weight")],
)
def test_other_files_beside_an_adapter_need_a_flag(
    cli, hf, judging, refused, train, adapter, base, out, file, name
):
    model = train("llama", **QV)
    judging.store({name: 2 * model.base_model.model.model.norm.weight}, adapter / file)
    refused(adapter, "--base", base, words=[file, "--allow-lossy"])
    cli("convert", adapter, out, "--base", base, "--allow-lossy")
    hf.assert_logits(hf.load(out), hf.logits(model))


@pytest.mark.parametrize("saves_embedding", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_that_are_trained_alone_grow_the_vocabulary(
    cli, hf, adapter, base, out, tied, saves_embedding
):
    import torch

    model = hf.tiny("llama", tie_word_embeddings=tied)
    model.save_pretrained(base)
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    tokens = {"trainable_token_indices": {"embed_tokens": [size + 1, 3, size]}}
    model = hf.adapted(model, **QV, **tokens, modules_to_save=None if tied else ["lm_head"])
    model.save_pretrained(adapter, save_embedding_layers=saves_embedding)
    cli("convert", adapter, out, "--base", base)
    ids = torch.tensor([[size, 3, 4, size + 1]])
    hf.assert_logits(hf.load(out), hf.logits(model, ids), ids)
    assert hf.load(out).config.tie_word_embeddings == tied


def test_pefts_method_of_trainable_tokens_merges(cli, hf, adapter, base, out):
    import peft

    hf.tiny("llama", **TIED).save_pretrained(base)
    model = peft.get_peft_model(hf.load(base), peft.TrainableTokensConfig(token_indices=[7, 23]))
    hf.scramble(model, lambda _, parameter: parameter.requires_grad).save_pretrained(adapter)
    cli("convert", adapter, out, "--base", base)
    hf.assert_logits(hf.load(out), hf.logits(model))


@pytest.mark.parametrize(
    ("lora", "lost", "words"),
    [
        (QV, "", "is empty"),
        (QV, "layers.1.", "layers.1.self_attn.q_proj"),
        (QV, "v_proj", "v_proj"),
        ({"target_modules": r".*\.(q|v)_proj"}, "layers.0.", "target_modules"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head", "lm_head"),
        (QV | {"modules_to_save": ["input_layernorm"]}, "1.input", "modules_to_save"),
        (QV | {"trainable_token_indices": [3]}, "token_adapter", "trainable_token_indices"),
        (QV | {"use_dora": True}, "magnitude", "use_dora"),
    ],
)
def test_an_adapter_that_lacks_what_its_config_names_is_refused(
    judging, refused, train, adapter, base, lora, lost, words
):
    train("llama", **lora)
    judging.rewrite(adapter, lambda held: {n: t for n, t in held.items() if lost not in n})
    refused(adapter, "--base", base, words=words)


@pytest.mark.parametrize("emptied", ["projector", "lora_"])
def test_tensors_that_zero3_did_not_gather_are_refused(
    judging, refused, train, adapter, base, emptied
):
    train("llava", **QV, modules_to_save=["multi_modal_projector"])

    def ungathered(held):
        return {name: t.new_empty(0) if emptied in name else t for name, t in held.items()}

    judging.rewrite(adapter, ungathered)
    refused(adapter, "--base", base, words=[emptied, "empty"])


@pytest.mark.parametrize("evidence", ["adapted embedding", "resized embedding", "whole shards"])
def test_another_base_is_caught_by_the_frozen_weights_in_the_save(
    cli, hf, refused, train, adapter, base, out, tmp_path, evidence
):
    import torch

    source, flags = adapter, []
    if evidence == "resized embedding":
        hf.tiny("llama").save_pretrained(base)
        model = hf.load(base)
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        hf.adapted(model, **QV).save_pretrained(adapter, save_embedding_layers=True)
    else:
        train("llama", target_modules=["embed_tokens", "q_proj"])
    if evidence == "whole shards":
        source, flags = tmp_path / "shards", ["--lora", "adapter"]
    other = hf.scramble(hf.load(base), lambda *_: True, seed=5)
    other.save_pretrained(tmp_path / "other")
    refused(source, "--base", tmp_path / "other", *flags, words="not the model that the run")
    hf.load(base).to(torch.bfloat16).save_pretrained(tmp_path / "rounded")
    cli("convert", source, out, "--base", tmp_path / "rounded", *flags)


def test_deepspeeds_buffers_are_no_part_of_the_adapter(cli, hf, judging, refused, base, out):
    hf.load(folder_of("text-gemma4-dense") / "expected").save_pretrained(base)
    model = hf.adapted(hf.load(base), **QV, modules_to_save=["post_attention_layernorm"])
    save = judging.save_trained_only(model, base.parent / "save")
    for flags in ["--base", base], ["--hf-config", base]:
        cli("convert", save, out, *flags, "--lora", "adapter", "--overwrite")
        hf.assert_logits(hf.load_adapter(base, out), hf.logits(model))
    model.base_model.model.model.layers[0].layer_scalar *= 2
    moved = judging.save_trained_only(model, base.parent / "moved")
    refused(moved, "--base", base, "--lora", "adapter", "--overwrite", words="layer_scalar")


def test_an_adapter_carries_what_whole_shards_trained_besides(cli, hf, train, base, out, tmp_path):
    model = train("llama", **QV)
    train_in_place(hf, model, "input_layernorm")
    shards = hf.save_alone(model.state_dict(), tmp_path / "shards", model.config)
    cli("convert", shards, out, "--base", base, "--lora", "adapter")
    hf.assert_logits(hf.load_adapter(base, out), hf.logits(model))


def test_a_quoted_alpha_is_a_number(cli, hf, train, adapter, base, out):
    model = train("llama", **QV, alpha_pattern={"v_proj": 7})
    edit_json(adapter / "adapter_config.json", lora_alpha="5", alpha_pattern={"v_proj": "7.0"})
    cli("convert", adapter, out, "--base", base)
    hf.assert_logits(hf.load(out), hf.logits(model))
