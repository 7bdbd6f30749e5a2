"""torchtitan 0.4's models, judged by its own export to Hugging Face and by its own logits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.corpus import assert_same, edit_json, load_tensors
from support.upstream import unpacked

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]
PACKAGES = (
    *("torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"),
    *("torch_checkpointing==0.1.1", "einops==0.8.2", "--ignore-requires-python"),
)
WITH_LOGITS = "llama", "qwen3", "qwen3_moe", "deepseek", "gpt_oss"
OTHERS = "deepseek_mtp", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "kimi_vl", "kimi_k25"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchtitan")
    path = os.pathsep.join(map(str, [unpacked(*PACKAGES), TESTS]))
    env = os.environ | {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([sys.executable, "-m", "support.torchtitan_saves", root], env=env, check=True)
    return root


def exported(folder):
    import torch

    return {name: tensor.numpy() for name, tensor in torch.load(folder / "exported.pt").items()}


@pytest.mark.parametrize("name", [*WITH_LOGITS, *OTHERS])
def test_the_weights_are_those_of_torchtitans_own_export(cli, saves, out, name):
    cli("convert", saves / name, out)
    assert_same(load_tensors(out), exported(saves / name))


def test_kimi_k3_is_torchtitans_export_with_the_padding_of_the_published_model(cli, saves, out):
    import numpy as np

    cli("convert", saves / "kimi_k3", out)
    wanted = exported(saves / "kimi_k3")
    wanted |= {n: np.pad(t, (0, 128 - len(t))) for n, t in wanted.items() if n.endswith("A_log")}
    assert_same(load_tensors(out), wanted)


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_transformers_gives_torchtitans_logits(cli, saves, out, name):
    import torch
    from transformers import AutoModelForCausalLM

    cli("convert", saves / name, out)
    ids, logits = torch.load(saves / name / "logits.pt")
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    with torch.no_grad():
        # torchtitan computes its experts in bfloat16.
        tolerance = 1e-3 if name in ("llama", "qwen3") else 3e-2
        torch.testing.assert_close(model(ids[None]).logits[0], logits, atol=tolerance, rtol=0)


def test_a_config_whose_heads_do_not_fit_the_fused_rows_is_refused(refused, saves, tmp_path):
    (tmp_path / "config.json").write_text((saves / "llama/config.json").read_text())
    edit_json(tmp_path / "config.json", num_key_value_heads=2)
    refused(saves / "llama", "--hf-config", tmp_path, words=["wqkv", "Check the config"])
