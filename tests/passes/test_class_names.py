"""Classes without a spec: sound saves convert, and what would load as random is refused."""

import pytest

from support.corpus import load_tensors, read_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def hf():
    from support import hf_models

    return hf_models


def assert_loads_as(hf, folder, model):
    import torch

    loaded = hf.load(folder)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def save_module(model, prefix, path):
    """Save a model as Lightning does, when a training module holds it under `prefix`."""
    import torch

    path.parent.mkdir()
    torch.save({"state_dict": {prefix + n: t for n, t in model.state_dict().items()}}, path)
    return path


@pytest.mark.parametrize(
    ("family", "hf_class"),
    [
        ("bert", "BertForSequenceClassification"),
        ("roberta", "RobertaForSequenceClassification"),
        ("bert", "BertForTokenClassification"),
        ("bart", "BartForSequenceClassification"),
        ("vit", None),
        ("jamba", None),
        ("t5", None),
    ],
)
def test_a_sound_folder_converts(cli, hf, tmp_path, out, family, hf_class):
    model = hf.tiny(family, hf_class)
    model.save_pretrained(tmp_path / "saved")
    cli("convert", tmp_path / "saved", out)
    assert_loads_as(hf, out, model)


def test_a_body_may_keep_the_name_of_its_class_with_a_head(cli, hf, tmp_path, out):
    model = hf.tiny("bert", "BertModel")
    model.save_pretrained(tmp_path / "saved")
    hf.tiny("bert").config.save_pretrained(tmp_path / "saved")
    cli("convert", tmp_path / "saved", out)
    assert load_tensors(out).keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("family", "hf_class", "old", "new"),
    [
        ("olmo2", "Olmo2ForSequenceClassification", "score.", "rm_head."),
        ("cohere", None, "1.mlp.up_proj", "1.mlp.w3"),
        ("t5", None, "SelfAttention", "attn"),
    ],
)
def test_a_renamed_tensor_is_refused(refused, hf, tmp_path, family, hf_class, old, new):
    from safetensors.numpy import save_file

    folder = tmp_path / "saved"
    hf.tiny(family, hf_class).save_pretrained(folder)
    tensors = {name.replace(old, new): t.copy() for name, t in load_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    refused(folder, words=[new, "random weights"])


@pytest.mark.parametrize("family", ["vit", "bert", "t5", "clip"])
def test_a_training_modules_prefix_is_removed(cli, hf, tmp_path, out, family):
    model = hf.tiny(family)
    model.save_pretrained(tmp_path / "base")
    hf.scramble(model, lambda *_: True, seed=2)
    saved = save_module(model, "model.", tmp_path / "run/last.ckpt")
    cli("convert", saved, out, "--hf-config", tmp_path / "base")
    assert_loads_as(hf, out, model)


def test_a_save_with_none_of_the_folders_names_is_refused(refused, hf, tmp_path):
    hf.tiny("clip").save_pretrained(tmp_path / "base")
    saved = save_module(hf.tiny("t5"), "net.", tmp_path / "run/last.ckpt")
    refused(saved, "--hf-config", tmp_path / "base", words="random weights")


@pytest.mark.parametrize(
    ("family", "hf_class", "labels", "flags"),
    [
        ("modernbert", "ModernBertForSequenceClassification", 1, []),
        ("modernbert", "ModernBertForTokenClassification", 3, ["--head", "token"]),
        ("bert", "BertForSequenceClassification", 3, []),
        ("bert", "BertForTokenClassification", 3, []),
    ],
)
def test_an_encoder_gets_the_head_that_it_has(
    cli, refused, hf, tmp_path, out, family, hf_class, labels, flags
):
    model = hf.tiny(family, hf_class, num_labels=labels)
    saved = hf.save_alone(model.state_dict(), tmp_path / "run", hf.tiny(family).config)
    if flags:
        refused(saved, words="--head token")
    cli("convert", saved, out, *flags)
    assert_loads_as(hf, out, model)


@pytest.mark.parametrize(
    ("family", "base_class", "hf_class", "task"),
    [
        ("roberta", None, "RobertaForSequenceClassification", "SEQ_CLS"),
        ("roberta", None, "RobertaForTokenClassification", "TOKEN_CLS"),
        ("modernbert", None, "ModernBertForSequenceClassification", "SEQ_CLS"),
        ("bert", "BertModel", "BertForSequenceClassification", "SEQ_CLS"),
    ],
)
def test_an_adapter_brings_its_head_to_an_encoder(
    cli, hf, tmp_path, out, family, base_class, hf_class, task
):
    import peft
    import transformers

    base, adapter, alone = tmp_path / "base", tmp_path / "adapter", tmp_path / "alone"
    hf.tiny(family, base_class).save_pretrained(base)

    def classifier():
        return getattr(transformers, hf_class).from_pretrained(base, num_labels=3)

    model = hf.adapted(classifier(), target_modules=["query", "Wqkv"], task_type=task)
    model.save_pretrained(adapter)
    cli("convert", adapter, alone, "--base", base, "--lora", "adapter")
    hf.assert_logits(peft.PeftModel.from_pretrained(classifier(), alone), hf.logits(model))
    cli("convert", adapter, out, "--base", base)
    assert len(read_json(out / "config.json")["id2label"]) == 3
    hf.assert_logits(hf.load(out), hf.logits(model))


def test_an_adapter_is_refused_if_its_run_had_a_random_pooler(refused, hf, tmp_path):
    import transformers

    hf.tiny("bert").save_pretrained(tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    hf.adapted(model, target_modules=["query"], task_type="SEQ_CLS").save_pretrained(tmp_path / "a")
    refused(tmp_path / "a", "--base", tmp_path / "base", words="bert.pooler.dense.weight")
