"""LoRA as Megatron-SWIFT trains and saves it, judged by its own merge and by PEFT."""

import shutil

import pytest
from peers.stacks import SWIFT_16

from support.corpus import folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

STACK = SWIFT_16.plus("ms-swift==4.6.0", hollow=("json_repair", "pandas"))
TP, TP_EP = {"tp": 2}, {"tp": 2, "ep": 2}
RUNS = {
    "dense": ("megatron-dist-qwen2-tied-tp2-pp2", {"tp": 2, "pp": 2}, {"ref_adapters": ["dpo"]}),
    "experts": (
        "megatron-dist-qwen2moe-ep2",
        TP_EP,
        {"target_modules": ["all-linear", "all-router"]},
    ),
    "latent attention": ("text-deepseekv32-swift-tp2-ep2", {"ep": 2}, {}),
    "delta net": ("text-qwen3next-swift-tp2", TP_EP, {}),
    # Megatron cannot save a Mamba layer whose `in_proj` is wrapped.
    "mamba": (
        "text-nemotronh-swift-tp2",
        TP_EP,
        {"target_modules": ["linear_qkv", "linear_fc1", "linear_fc2"]},
    ),
    "tower": ("vision-qwen25vl-swift-tp2", TP, {"freeze_vit": False, "freeze_aligner": False}),
    "whole modules": (
        "vision-qwen35-swift-tp2",
        TP,
        {"modules_to_save": ["word_embeddings", "output_layer"]},
    ),
}


def train(base, folder, flags):
    from support import lora_swift

    lora_swift.run(base, folder, flags)


@pytest.mark.parametrize("run", RUNS)
def test_its_checkpoint_gives_its_own_merged_weights(cli, tmp_path, run):
    from support import hf_models, lora_judging

    case, layout, flags = RUNS[run]
    base = folder_of(case) / "expected"
    STACK.run(train, base, tmp_path, flags, **layout)
    shutil.copy(base / "config.json", tmp_path / "merged")
    merged = hf_models.load(tmp_path / "merged").state_dict()
    lora_judging.assert_both_forms(cli, tmp_path / "checkpoint-7", base, merged, tmp_path)


def test_rslora_may_never_have_reached_its_layers(cli, refused, tmp_path):
    from support import hf_models, lora_judging

    base, save = folder_of(RUNS["dense"][0]) / "expected", tmp_path / "checkpoint-7"
    STACK.run(train, base, tmp_path, {"use_rslora": True})
    refused(save, "--base", base, words=["rsLoRA", "mcore-bridge 1.8", "adapter_config.json"])
    (save / "adapter_config.json").write_text('{"use_rslora": true, "peft_version": "0.19.0"}')
    refused(save, "--base", base, words="rsLoRA")
    (save / "adapter_config.json").write_text('{"use_rslora": false}')
    shutil.copy(base / "config.json", tmp_path / "merged")
    merged = hf_models.load(tmp_path / "merged").state_dict()
    lora_judging.assert_both_forms(cli, save, base, merged, tmp_path)
