"""LoRA on towers, delta nets and Mamba layers, as PEFT and Megatron-Bridge train it."""

import shutil

import pytest
from peers.stacks import BRIDGE

from support.corpus import folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

BY_PEFT = {
    "vision-qwen25vl-bridge-tp2": {},
    "vision-qwen35moe-bridge-tp2-ep2": {
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]
    },
    "vision-gemma3vl-bridge-tp2": {},
    "vision-glm45v-bridge-tp2-ep2": {},
    "text-qwen3next-tp2-ep2": {},
    "text-nemotronh-tp2": {
        "target_modules": ["in_proj", "q_proj"],
        "target_parameters": ["experts.up_proj", "experts.down_proj"],
    },
    "names-minimax-m2": {},
}
_USUAL = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
BY_BRIDGE = {
    "vision-qwen3vl-bridge-tied-tp2": ({"tp": 2}, _USUAL),
    "vision-qwen35moe-bridge-tp2-ep2": ({"tp": 2, "ep": 2}, [*_USUAL, "in_proj", "out_proj"]),
    "text-qwen3next-tp2-ep2": ({"tp": 2, "ep": 2}, [*_USUAL, "in_proj", "out_proj"]),
    "text-nemotronh-tp2": ({"tp": 2}, [*_USUAL, "in_proj"]),
    "vision-qwen25vl-bridge-tp2": ({"tp": 2}, [*_USUAL, "qkv", "up_proj"]),
}


@pytest.mark.parametrize("case", BY_PEFT)
def test_pefts_adapters_reach_the_hubs_tensors(cli, tmp_path, case):
    from support import hf_models, lora_judging

    base = tmp_path / "base"
    shutil.copytree(folder_of(case) / "expected", base)
    model = hf_models.adapted(hf_models.load(base), **BY_PEFT[case])
    model.save_pretrained(tmp_path / "peft")
    shards = hf_models.save_alone(model.state_dict(), tmp_path / "shards", model.config)
    model.peft_config["default"].save_pretrained(shards / "lora_adapter")
    merged = model.merge_and_unload().state_dict()
    for source in tmp_path / "peft", shards:
        lora_judging.assert_both_forms(cli, source, base, merged, tmp_path / f"from-{source.name}")


def train(base, folder, targets):
    from support import lora_bridge

    lora_bridge.run(base, folder, targets)


@pytest.mark.parametrize("case", BY_BRIDGE)
def test_bridges_adapters_change_what_they_changed_in_training(cli, tmp_path, case):
    from support import hf_models, lora_judging

    (layout, targets), base = BY_BRIDGE[case], folder_of(case) / "expected"
    BRIDGE.run(train, base, tmp_path, targets, **layout)
    shutil.copy(base / "config.json", tmp_path / "merged")
    merged = hf_models.load(tmp_path / "merged").state_dict()
    lora_judging.assert_both_forms(
        cli, tmp_path / "ckpt", base, merged, tmp_path, "--lora-alpha", 6
    )
