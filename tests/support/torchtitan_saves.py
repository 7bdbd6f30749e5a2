"""Save tiny models of the real torchtitan 0.4. Run it as a script, with torchtitan on the path.

Each model gets a folder with `step-1` (as the trainer saves it), `config.json`, `exported.pt` (what
torchtitan's own adapter gives for Hugging Face) and, where a CPU can run it, `logits.pt`.
"""

import json
import sys
from functools import wraps
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # It remembers which packages exist, so it looks before any is faked.
import torch.distributed.checkpoint as dcp
from peers import hollow

VOCAB = 40
UNUSED = "grain", "renderers", "torchao", "torchvision", "attn_gym", "pyarrow", "av"
TEXT = {"vocab_size": VOCAB, "hidden_size": 256, "num_hidden_layers": 2}
TEXT |= {"max_position_embeddings": 16384, "tie_word_embeddings": False, "pad_token_id": 0}
HEADS = {"n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
GROUPED = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
EXPERTS = {"moe_hidden_dim": 8, "num_experts": 4, "top_k": 2}
ROUTED = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}

LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 6, "v_head_dim": 10}
MLA = LATENT | {"n_layers": 2, "n_heads": 2, "dense_hidden_dim": 20, "moe_hidden_dim": 8}
DEEPSEEK = TEXT | LATENT | {"num_attention_heads": 2, "num_key_value_heads": 2}
DEEPSEEK |= {"qk_rope_head_dim": 64, "intermediate_size": 20, "moe_intermediate_size": 8}
DEEPSEEK |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 2}
DEEPSEEK |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
DEEPSEEK |= {"first_k_dense_replace": 1, "rms_norm_eps": 1e-6, "model_type": "deepseek_v3"}
DEEPSEEK |= {"num_nextn_predict_layers": 0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"original_max_position_embeddings": 4096}
DEEPSEEK["rope_scaling"] = YARN | {"factor": 40.0, "mscale": 0.7, "mscale_all_dim": 0.7}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}

DELTA = {"n_layers": 4, "key_head_dim": 4, "value_head_dim": 6}
QWEN35 = GROUPED | {"num_hidden_layers": 4, "head_dim": 64, "linear_conv_kernel_dim": 4}
QWEN35 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 4, "mtp_num_hidden_layers": 1}
QWEN35 |= {"linear_num_value_heads": 4, "linear_value_head_dim": 6}
QWEN35 |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
QWEN35_MOE = QWEN35 | ROUTED | {"shared_expert_intermediate_size": 10}
TOWER = {"dim": 16, "num_layers": 2, "num_heads": 2, "patch_size": 3}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 12, "depth": 2, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 3, "temporal_patch_size": 2, "spatial_merge_size": 2}
QWEN_TOWER |= {"out_hidden_size": 256, "num_position_embeddings": 1024}
QWEN35_SIZES = {
    "_build_qwen35_layers": DELTA | {"hidden_dim": 20},
    "_build_qwen35_moe_layers": DELTA | EXPERTS | {"shared_expert_hidden_dim": 10},
    "_qwen35_vision_encoder_config": TOWER | {"ffn_dim": 12},
}
MOON_TOWER = {"patch_size": 3, "num_hidden_layers": 2, "vt_num_hidden_layers": 2}
KIMI_SIZES = {"_build_kimi_layers": MLA, "_vision_encoder_config": TOWER | {"ffn_dim": 12}}
K3_SIZES = LATENT | {"num_layers": 3, "full_attention_layers": {2}, "attn_res_block_size": 2}
K3_SIZES |= {"dense_hidden_dim": 20, "latent_dim": 8, "expert_hidden_dim": 8}
K3 = TEXT | LATENT | {"num_hidden_layers": 3, "model_type": "kimi_linear", "hidden_act": "situ"}
K3 |= {"num_attention_heads": 4, "qk_rope_head_dim": 64, "intermediate_size": 20}
K3 |= {"first_k_dense_replace": 1, "num_experts": 8, "num_experts_per_token": 2}
K3 |= {"num_shared_experts": 2, "moe_intermediate_size": 8, "routed_expert_hidden_size": 8}
K3 |= {"attn_res_block_size": 2, "moe_router_activation_func": "sigmoid"}
K3["linear_attn_config"] = {"kda_layers": [1, 2], "full_attn_layers": [3], "num_heads": 4}
K3["linear_attn_config"] |= {"head_dim": 128, "short_conv_kernel_size": 4}


def config(hf_class, model_type, text, vision=None):
    top = {"architectures": [hf_class], "model_type": model_type, "tie_word_embeddings": False}
    return top | {"text_config": text, "vision_config": vision} if vision else text | top


# The package, its flavor, smaller arguments for its builders, and the equal Hugging Face config.
MODELS = {
    "llama": (
        "llama3",
        "debugmodel",
        {"_build_llama3_layers": {"n_layers": 2, "n_kv_heads": 4, "hidden_dim": 20}},
        config("LlamaForCausalLM", "llama", TEXT)
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 20}
        | {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_scaling": LLAMA3},
    ),
    "qwen3": (
        "qwen3",
        "debugmodel",
        {"_build_qwen3_layers": HEADS | {"hidden_dim": 20}},
        config("Qwen3ForCausalLM", "qwen3", GROUPED)
        | {"head_dim": 128, "intermediate_size": 20, "rope_theta": 1e6}
        | {"tie_word_embeddings": True},
    ),
    "qwen3_moe": (
        "qwen3",
        "debugmodel_moe",
        {"_build_qwen3_moe_layers": HEADS | EXPERTS},
        config("Qwen3MoeForCausalLM", "qwen3_moe", GROUPED | ROUTED)
        | {"head_dim": 128, "intermediate_size": 20, "rope_theta": 1e6, "norm_topk_prob": True},
    ),
    "deepseek": (
        "deepseek_v3",
        "debugmodel",
        {"_build_dsv3_layers": MLA},
        config("DeepseekV3ForCausalLM", "deepseek_v3", DEEPSEEK),
    ),
    "deepseek_mtp": (
        "deepseek_v3",
        "debugmodel",
        {"_build_dsv3_layers": MLA, "_build_mtp_layers": {"num_mtp_layers": 1}},
        config("DeepseekV3ForCausalLM", "deepseek_v3", DEEPSEEK) | {"num_nextn_predict_layers": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        "debugmodel",
        {
            "_build_gptoss_layers": {"n_layers": 2, "hidden_dim": 8},
            "_make_gptoss_attn_config": {"n_heads": 4, "n_kv_heads": 2},
        },
        config("GptOssForCausalLM", "gpt_oss", GROUPED)
        | {"head_dim": 64, "intermediate_size": 8, "num_local_experts": 8, "rms_norm_eps": 1e-5}
        | {"num_experts_per_tok": 4, "sliding_window": 128, "rope_theta": 150000.0}
        | {"rope_scaling": YARN | {"factor": 32.0, "truncate": False}},
    ),
    "qwen3_5": (
        "qwen3_5",
        "debugmodel",
        QWEN35_SIZES,
        config(
            "Qwen3_5ForConditionalGeneration",
            "qwen3_5",
            QWEN35 | {"intermediate_size": 20},
            QWEN_TOWER,
        ),
    ),
    "qwen3_5_moe": (
        "qwen3_5",
        "debugmodel_moe",
        QWEN35_SIZES,
        config("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", QWEN35_MOE, QWEN_TOWER),
    ),
    "qwen3_5_moe_text": (
        "qwen3_5",
        "debugmodel_moe",
        QWEN35_SIZES,
        config("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", QWEN35_MOE),
    ),
    "kimi_vl": (
        "kimi_k2_7",
        "debugmodel",
        KIMI_SIZES,
        config("KimiVLForConditionalGeneration", "kimi_vl", DEEPSEEK, MOON_TOWER),
    ),
    "kimi_k25": (
        "kimi_k2_7",
        "debugmodel",
        KIMI_SIZES,
        config("KimiK25ForConditionalGeneration", "kimi_k25", DEEPSEEK, MOON_TOWER),
    ),
    "kimi_k3": (
        "kimi_k3",
        "debugmodel",
        {
            "_kimi_k3_config": K3_SIZES,
            "_vision_encoder_config": TOWER | {"qkv_dim": 16, "hidden_dim": 12},
        },
        config("KimiK3ForConditionalGeneration", "kimi_k3", K3, MOON_TOWER),
    ),
}
RUN_ON_A_CPU = "llama", "qwen3", "qwen3_moe", "deepseek", "gpt_oss"


def overridden(builder, sizes):
    return wraps(builder)(lambda *args, **keywords: builder(*args, **keywords | sizes))


def build(name):
    package, flavor, sizes, hf_config = MODELS[name]
    flavors = import_module(f"torchtitan.models.{package}.flavors")
    smaller = {key: overridden(getattr(flavors, key), own) for key, own in sizes.items()}
    with mock.patch.multiple(flavors, **smaller):
        made = flavors.build_model_config(
            flavor, parallelism=flavors.ParallelismConfig(), seq_len=16, attn_backend="flex"
        )
    made.vocab_size = made.tok_embeddings.num_embeddings = made.lm_head.out_features = VOCAB
    if "vision_config" not in hf_config and hasattr(made, "vision_encoder"):
        made.vision_encoder = None
    model = made.build().eval()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn_like(tensor) * 0.1 + (tensor.dim() == 1))
    adapters = vars(import_module(f"torchtitan.models.{package}.state_dict_adapter")).values()
    *_, adapter = (kind for kind in adapters if hasattr(kind, "to_hf"))
    return model, adapter(made, None)


def save(name, folder):
    model, adapter = build(name)
    dcp.save(model.state_dict(), checkpoint_id=folder / "step-1")
    (folder / "config.json").write_text(json.dumps(MODELS[name][-1]))
    if name == "kimi_vl":  # The adapter tells the two Kimis apart by the index of the base model.
        adapter.fqn_to_index_mapping = {"multi_modal_projector.pre_norm.weight": 1}
    torch.save(adapter.to_hf(model.state_dict()), folder / "exported.pt")
    if name in RUN_ON_A_CPU:
        ids, positions = torch.randint(VOCAB, (16,)), torch.arange(16)
        with torch.no_grad():
            logits = model(ids, positions, model._get_attention_metadata(positions))
        torch.save((ids, logits), folder / "logits.pt")


if __name__ == "__main__":
    hollow.install((*UNUSED, "torchtitan.models.common.dist_moe"))
    torch.manual_seed(0)
    for name in MODELS:
        save(name, Path(sys.argv[1], name))
