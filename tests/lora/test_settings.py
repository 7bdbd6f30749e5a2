"""Where alpha comes from, and what happens to an adapter tensor that fits nowhere."""

import shutil

import pytest
from safetensors.numpy import save_file

from support.corpus import CORPUS, assert_converted, copy_case, edit_json, load_tensors

MEGATRON = CORPUS / "megatron-lora-dist-tp2"
UP = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.fixture
def shards(tmp_path):
    return copy_case("fsdp-lora", tmp_path) / "ckpt"


@pytest.mark.parametrize("alpha", [0, None])
def test_an_unknown_alpha_is_refused_until_the_flag_gives_it(cli, refused, shards, out, alpha):
    edit_json(shards / "lora_train_meta.json", lora_alpha=alpha)
    for mode in "merge", "adapter":
        assert refused(shards, "--lora", mode).count("--lora-alpha") == 1
    cli("convert", shards, out, "--lora-alpha", 6)
    assert_converted(out, "fsdp-lora")


def test_an_older_mergers_alpha_of_0_does_not_hide_the_recorded_one(cli, shards, out):
    shutil.copytree(CORPUS / "fsdp-lora/expected_adapter", shards / "lora_adapter")
    edit_json(shards / "lora_adapter/adapter_config.json", lora_alpha=0)
    cli("convert", shards, out)
    assert_converted(out, "fsdp-lora")


def test_alphas_that_disagree_are_refused(refused, shards):
    refused(shards, "--lora-alpha", 7, words=["7", "lora_train_meta.json says 6"])
    shutil.copytree(CORPUS / "fsdp-lora/expected_adapter", shards / "lora_adapter")
    edit_json(shards / "lora_adapter/adapter_config.json", lora_alpha=8)
    refused(shards, words=["8 in", "6 in", "--lora-alpha"])


@pytest.mark.parametrize("alpha", ["0", "-2", "nan", "inf"])
def test_a_flag_that_is_no_alpha_is_refused(refused, alpha):
    refused(MEGATRON / "ckpt", "--base", MEGATRON / "base", "--lora-alpha", alpha, words="above 0")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run_config.yaml", "peft:\n  _target_: megatron.bridge.peft.lora.LoRA\n  alpha: 6\n"),
        ("huggingface/adapter/adapter_config.json", '{"r": 4, "lora_alpha": 6}'),
    ],
)
def test_a_megatron_runs_files_give_alpha(cli, tmp_path, out, name, text):
    ckpt = shutil.copytree(MEGATRON / "ckpt", tmp_path / "ckpt")
    (ckpt / name).parent.mkdir(exist_ok=True)
    (ckpt / name).write_text(text)
    cli("convert", ckpt, out, "--base", MEGATRON / "base")
    assert_converted(out, MEGATRON.name)


@pytest.mark.parametrize("flags", [["--lora", "adapter"], ["--lora-alpha", 4]], ids=str)
def test_lora_flags_are_refused_where_there_is_no_adapter(refused, flags):
    refused(CORPUS / "fsdp-v1-llama/ckpt", *flags, words=[flags[0], "no adapters"])


FAULTS = {
    "lacks lora_B": lambda tensors: tensors.pop(f"{UP}.lora_B.weight"),
    "not a tensor of this model": lambda tensors: tensors.update(
        {name.replace(".1.", ".9."): t for name, t in tensors.items() if name.startswith(UP)}
    ),
    "makes a [2, ": lambda tensors: tensors.update(
        {f"{UP}.lora_B.weight": tensors[f"{UP}.lora_B.weight"][:2]}
    ),
    "lora_E": lambda tensors: tensors.update({f"{UP}.lora_E": tensors[f"{UP}.lora_A.weight"]}),
}


@pytest.mark.parametrize("words", FAULTS)
def test_an_adapter_tensor_that_is_not_applied_is_an_error(refused, tmp_path, words):
    folder = shutil.copytree(CORPUS / "fsdp-lora/expected_adapter", tmp_path / "peft")
    tensors = load_tensors(folder)
    FAULTS[words](tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    refused(folder, "--base", CORPUS / "fsdp-lora/expected", words=words)


def test_a_base_with_adapters_of_its_own_is_refused(refused):
    folder = CORPUS / "fsdp-lora"
    refused(folder / "expected_adapter", "--base", folder / "ckpt", words="adapters of its own")


def test_another_models_base_is_refused(refused):
    base = CORPUS / "megatron-lora-ranks-tp2-pp2/base"
    refused(MEGATRON / "ckpt", "--base", base, "--lora-alpha", 6, words="config")
