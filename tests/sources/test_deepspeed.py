"""Real DeepSpeed trains and saves; the truth is gathered from its running engine."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from support.corpus import assert_same, edit_json, load_tensors
from support.deepspeed_runs import written

pytestmark = pytest.mark.slow

FROZEN = ["embed_tokens", "layers.0.mlp", "layers.1.input_layernorm"]
LORA = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["input_layernorm"]}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
WHOLE = {
    "0": {"world": 2, "stage": 0, "dtype": "fp32", "tied": True},
    "1, one rank": {"world": 1, "stage": 1, "dtype": "fp32"},
    "3, one rank": {"world": 1, "stage": 3, "tied": True},
    "1, frozen": {"world": 2, "stage": 1, "frozen": FROZEN, "tied": True},
    "2, frozen": {"world": 2, "stage": 2, "frozen": FROZEN},
    "3, frozen": {"world": 2, "stage": 3, "frozen": FROZEN, "tied": True},
    "1, BF16_Optimizer": {"world": 2, "stage": 1, "config": FP32_GRADIENTS},
    # Ranks sort as numbers, and the last few hold only padding of the short tensors.
    "2, eleven ranks": {
        "world": 11,
        "steps": 1,
        "stage": 2,
        "dtype": "fp32",
        "zero": {"round_robin_gradients": True},
    },
    "3, eleven ranks": {
        "world": 11,
        "steps": 1,
        "stage": 3,
        "zero": {"sub_group_size": 50},
        "frozen": ["k_proj"],
    },
}
PARTIAL = {
    f"{stage}, frozen left out": {
        "world": 2,
        "stage": stage,
        "frozen": FROZEN,
        "exclude": True,
        "tied": tied,
    }
    for stage, tied in [(1, False), (2, True), (3, True)]
}
ADAPTED = {
    "2, LoRA alone": {
        "world": 2,
        "stage": 2,
        "dtype": "fp32",
        "lora": LORA,
        "exclude": True,
        "tied": True,
    },
    "3, LoRA and base": {"world": 2, "stage": 3, "dtype": "fp32", "lora": LORA},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return written(tmp_path_factory.mktemp("deepspeed"), WHOLE | PARTIAL | ADAPTED)


def widened(tensors):
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


@pytest.mark.parametrize("run", WHOLE)
def test_the_output_is_the_running_engines_masters(cli, runs, out, run):
    folder = runs / run
    said = cli("convert", folder / "ckpt", out, "--hf-config", folder / "base").out
    assert "(deepspeed)" in said and "Dropped" not in said
    assert_same(load_tensors(out), load_tensors(folder / "truth"))
    cli("verify", out, "--source", folder / "ckpt")


@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize("run", PARTIAL)
def test_the_base_supplies_what_was_frozen_and_left_out(
    cli, refused, runs, tmp_path, out, run, registered
):
    folder, base = runs / run, shutil.copytree(runs / run / "base", tmp_path / "base")
    if not registered:
        # A class of transformers that no spec describes, with these names.
        edit_json(base / "config.json", model_type="helium", architectures=["HeliumForCausalLM"])
    refused(folder / "ckpt", "--hf-config", base, words="--base")
    said = cli("convert", folder / "ckpt", out, "--base", base).out
    assert "Taken from the base" in said and "embed_tokens" in said
    assert_same(widened(load_tensors(out)), widened(load_tensors(folder / "truth")))


@pytest.mark.parametrize("run", ADAPTED)
def test_lora_is_merged_as_peft_merges_it(cli, runs, out, run):
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file
    from transformers import Qwen2ForCausalLM

    folder = runs / run
    flag = "--base" if ADAPTED[run].get("exclude") else "--hf-config"
    cli("convert", folder / "ckpt", out, flag, folder / "base")
    base = Qwen2ForCausalLM.from_pretrained(folder / "base")
    model = get_peft_model(base, LoraConfig.from_pretrained(folder / "ckpt"))
    loaded = model.load_state_dict(load_file(folder / "truth/model.safetensors"), strict=False)
    assert not loaded.unexpected_keys
    with torch.no_grad():
        merged = {name: p.numpy() for name, p in model.merge_and_unload().named_parameters()}
    assert_same(load_tensors(out), merged, atol=1e-6)


@pytest.mark.parametrize(
    ("run", "file"),
    [
        ("2, frozen", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("3, frozen", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("3, frozen", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("1, BF16_Optimizer", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_file_of_the_step_before_is_refused(refused, runs, tmp_path, run, file):
    ckpt = shutil.copytree(runs / run / "ckpt", tmp_path / "ckpt")
    shutil.copy(ckpt / "global_step1" / file, ckpt / "global_step2")
    refused(ckpt, "--hf-config", runs / run / "base", words=[file, "Keep the files of one"])


def test_frozen_weights_are_kept_when_the_optimizer_files_are_gone(cli, runs, tmp_path, out):
    folder = runs / "1, frozen"
    ignore = shutil.ignore_patterns("*optim_states.pt")
    ckpt = shutil.copytree(folder / "ckpt", tmp_path / "ckpt", ignore=ignore)
    assert "16-bit" in cli("convert", ckpt, out, "--hf-config", folder / "base").out
    truth = load_tensors(folder / "truth")
    assert_same(load_tensors(out), {n: t.astype(ml_dtypes.bfloat16) for n, t in truth.items()})


def test_deepspeeds_scripts_stay_out_of_the_model(cli, runs, tmp_path, out):
    ckpt = shutil.copytree(runs / "2, frozen/ckpt", tmp_path / "checkpoint-2")
    shutil.copy(runs / "2, frozen/base/config.json", ckpt)
    cli("convert", ckpt, out)
    assert list(ckpt.glob("*.py")) and not list(out.glob("*.py"))
