"""torchtitan's own models, saved as it saves them and judged by their logits."""

import json
import sys
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

import pytest

from support.corpus import assert_converted, case_args, edit_json, folder_of
from support.upstream import unpacked

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

MOE = "trainer-titan-qwen3-moe-last"
# Their __init__ files, and these modules, bring in the trainer and its GPU kernels.
PACKAGES = "", ".models", ".models.deepseek_v3", ".models.deepseek_v3.model", ".protocols"
UNUSED = ".components.tokenizer", ".config", ".models.moe.kernels", ".models.utils", ".tools.utils"


@pytest.fixture(scope="module")
def deepseek():
    root, before = unpacked("torchtitan==0.2.0") / "torchtitan", set(sys.modules)
    for name in PACKAGES:
        sys.modules[f"torchtitan{name}"] = package = ModuleType(f"torchtitan{name}")
        package.__path__ = [str(root.joinpath(*name.split(".")))]
    sys.modules.update({f"torchtitan{name}": MagicMock() for name in (*UNUSED, ".tools.logging")})
    sys.modules["torchtitan.protocols.train_spec"] = import_module("torchtitan.protocols.model")
    yield import_module("torchtitan.models.deepseek_v3.model.model")
    for name in [name for name in set(sys.modules) - before if name.startswith("torchtitan")]:
        del sys.modules[name]


def save_deepseek(deepseek, folder, q_rank):
    """Returns the model, which is saved with its config."""
    import torch
    import torch.distributed.checkpoint as dcp

    latent = {"kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
    moe = import_module("torchtitan.models.moe").MoEArgs(
        num_experts=4, top_k=2, route_norm=True, score_before_experts=False, use_grouped_mm=False
    )
    sizes = {"dim": 16, "inter_dim": 20, "moe_inter_dim": 12, "n_layers": 2, "n_heads": 2}
    args = deepseek.DeepSeekV3ModelArgs(
        vocab_size=37, max_seq_len=16, q_lora_rank=q_rank, moe_args=moe, **sizes, **latent
    )
    torch.manual_seed(0)
    model = deepseek.DeepSeekV3Model(args).eval()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn_like(tensor) * 0.4 + (tensor.dim() == 1))
    dcp.save(model.state_dict(), checkpoint_id=folder / "step-1")
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 37,
        "hidden_size": 16,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": q_rank or None,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "rms_norm_eps": args.norm_eps,
        "rope_theta": 10000.0,
        "num_nextn_predict_layers": 0,
        **latent,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("q_rank", [0, 12])
def test_deepseek_gives_torchtitans_logits(cli, deepseek, tmp_path, out, monkeypatch, q_rank):
    import torch
    from torch.nn.attention import SDPBackend
    from transformers import AutoModelForCausalLM

    model = save_deepseek(deepseek, tmp_path / "run", q_rank)
    assert "Dropped" not in cli("convert", tmp_path / "run", out).out
    loaded, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    for layer in model.layers.values():
        layer.attention.inner_attention.sdpa_backends = [SDPBackend.MATH]
    # On a CPU it counts only floats.
    monkeypatch.setattr(torch, "histc", lambda ids, bins, **_: ids.long().bincount(minlength=bins))
    ids = torch.randint(37, (2, 16))
    with torch.no_grad():
        torch.testing.assert_close(loaded(ids).logits, model(ids), atol=1e-3, rtol=0)


def test_a_config_with_another_rotary_order_is_refused(refused, deepseek, tmp_path):
    save_deepseek(deepseek, tmp_path / "run", 0)
    edit_json(tmp_path / "run/config.json", rope_interleave=False)
    refused(tmp_path / "run", words="rope_interleave")


def test_a_trained_routing_bias_that_hf_cannot_hold_is_a_loss(cli, tmp_path, out):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder_of(MOE) / "ckpt/checkpoint/step-2", tmp_path / "whole.pt")
    state, save = torch.load(tmp_path / "whole.pt"), tmp_path / "step-3"
    state["layers.1.moe.expert_bias_E"] += 1e-3
    dcp.save(state, checkpoint_id=save)
    command = "convert", save, out, *case_args(MOE)
    assert "The run trained layers.1.moe.expert_bias_E" in cli(*command, status=2).err
    cli(*command, "--allow-lossy")
    assert_converted(out, MOE)
    assert "expert_bias_E" in cli("prune", save, "--converted", out, "--yes", status=2).err
    assert (save / ".metadata").exists()


def test_a_family_whose_row_order_is_unknown_is_refused(refused, tmp_path):
    case = folder_of("trainer-titan-llama3")
    config = json.loads((case / "hf/config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(case / "ckpt", "--hf-config", tmp_path, words=["torchtitan's names", "convert_to_hf"])


def test_its_own_lora_is_refused_by_name(refused, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder_of(MOE) / "ckpt/checkpoint/step-2", tmp_path / "whole.pt")
    state, module = torch.load(tmp_path / "whole.pt"), "layers.0.attention.wo"
    rows, columns = state[f"{module}.weight"].shape
    state[f"{module}.lora_a.weight"] = torch.randn(2, columns)
    state[f"{module}.lora_b.weight"] = torch.randn(rows, 2)
    dcp.save(state, checkpoint_id=tmp_path / "step-3")
    refused(tmp_path / "step-3", *case_args(MOE), words=[module, "torchtitan's"])
