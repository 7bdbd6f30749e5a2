"""A class with no spec is checked against the tensors that transformers gives it."""

import numpy as np
import pytest

from support.corpus import assert_same, expected, folder_of, load_tensors, read_json
from support.folders import LLAMA, model_folder
from unshard.registry import convert

HELIUM = {"model_type": "helium", "architectures": ["HeliumForCausalLM"]}
"""It has Llama's tensors, and no spec."""


def renamed(case, old, new):
    return {name.replace(old, new): tensor for name, tensor in expected(case).items()}


def test_the_classes_own_names_pass_beside_buffers_and_mtp_layers(tmp_path, out):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f")}
    extra["mtp.layers.0.eh_proj.weight"] = np.ones((4, 4), "f")
    report = convert(model_folder(tmp_path / "in", expected(LLAMA) | extra, **HELIUM), out)
    assert "have the Hub's names" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("old", "new"),
    [("mlp.gate_proj", "mlp.w1"), ("self_attn.", "attention."), ("model.layers", "model.blocks")],
)
def test_a_trainers_own_names_are_refused(refused, tmp_path, old, new):
    source = model_folder(tmp_path / "in", renamed(LLAMA, old, new), **HELIUM)
    refused(source, words=(new, "random weights", "--allow-mismatch"))


def test_a_tensor_that_would_be_random_is_refused(refused, tmp_path):
    source = model_folder(tmp_path / "in", renamed(LLAMA, "model.norm", "model.last"), **HELIUM)
    refused(source, words="lacks model.norm.weight")


def test_a_models_own_code_may_name_its_tensors_as_it_likes(tmp_path, out):
    tensors, code = renamed(LLAMA, "gate_proj", "w1"), {"AutoModelForCausalLM": "team/a--b.C"}
    report = convert(model_folder(tmp_path / "in", tensors, **HELIUM, auto_map=code), out)
    assert "the Hub's names" not in " ".join(report.notes)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (
            "vision-qwen35-bridge-tied-tp2",
            {
                "model.language_model.": "model.language_model.language_model.language_model.",
                "model.visual.": "model.language_model.visual.",
            },
        ),
        ("vision-qwen35moe-bridge-tp2-ep2", {"model.visual.": "model.language_model.visual."}),
        ("vision-gemma3vl-bridge-tp2", {"language_model.model.": "language_model.model.model."}),
        ("text-nemotronh-tp2", {"backbone.embeddings.": "backbone.embedding."}),
    ],
)
def test_names_that_transformers_saved_wrongly_are_repaired(tmp_path, out, case, changes):
    tensors = expected(case)
    for old, new in changes.items():
        assert any(name.startswith(old) for name in tensors)
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    convert(model_folder(tmp_path / "in", tensors, case), out)
    assert_same(load_tensors(out), expected(case))


@pytest.mark.slow
def test_qwen3_omni_converts_from_its_names_in_memory(tmp_path, out):
    import transformers

    from support.hf_models import save_alone

    case = "peer-qwen3omni-bridge"
    hf_class = read_json(folder_of(case) / "expected/config.json")["architectures"][0]
    model = getattr(transformers, hf_class).from_pretrained(folder_of(case) / "expected")
    assert not model.state_dict().keys() <= expected(case).keys()
    convert(save_alone(model.state_dict(), tmp_path, model.config), out)
    assert_same(load_tensors(out), expected(case))
