"""Checkpoints as wide as vLLM's CPU kernels need, each with its trainer's own logits."""

import json

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from support import fsdp, lora_modules
from support import megatron as mcore
from support.families import TINY, hf_config
from support.live import TOKENS, on_ranks, random_model

_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "n_shared_experts": 1,
    "rms_norm_eps": 1e-5,  # vLLM's GPT-OSS has no other.
    # Latent attention has one kernel, for DeepSeek-V3's own sizes.
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


# Its published config says how it routes, which transformers takes for granted.
_DEEPSEEK = {"num_key_value_heads": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_COMMON = {name: _SIZES.get(name, value) for name, value in TINY["qwen3"].items()}
_DELTA_NET = _COMMON | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    # Every token goes to every expert, or rounding to bfloat16 could change a choice.
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_MAMBA = _COMMON | {
    "hybrid_override_pattern": "M-*-",
    "num_hidden_layers": 4,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 128,
    "n_groups": 1,
}
_HYBRIDS = {
    "qwen3_next": _DELTA_NET | {"architectures": ["Qwen3NextForCausalLM"]},
    "qwen3_5_moe_text": _DELTA_NET | {"architectures": ["Qwen3_5MoeForCausalLM"]},
    "nemotron_h": _MAMBA | {"architectures": ["NemotronHForCausalLM"]},
}


def wide(family):
    if family in _HYBRIDS:
        return _HYBRIDS[family] | {"model_type": family}
    config = {name: value and _SIZES.get(name, value) for name, value in TINY[family].items()}
    return config | (_DEEPSEEK if "kv_lora_rank" in config else {})


def config_folder(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def layout_of(config):
    """Two ranks, which split the experts if there are any."""
    return {"ep": 2} if "num_experts_per_tok" in config else {"tp": 2}


def megatron(config, folder, lora=(), **settings):
    """Saves a megatron-core model with its run's arguments, and returns its logits."""

    @on_ranks(2, **layout_of(config))
    def logits():
        models = random_model(config, **settings)
        if lora:
            lora_modules.add_lora(models, lora, rank=8, alpha=4)
        run = {"vocab_size": config["vocab_size"], "quick_geglu": config["model_type"] == "gpt_oss"}
        mcore.save_dist(models, folder, mcore.run_args(models, **run))
        return mcore.logits(models, TOKENS)

    return logits[0]


def transformers_model(config):
    """Noise goes on top of the class's initial values, since a norm may start at 0 or at 1."""
    settings = hf_config(config)
    settings._experts_implementation = "eager"
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(settings)
    for parameter in model.parameters():
        scale = config.get("text_config", config)["hidden_size"] ** -0.5
        parameter.data += torch.randn_like(parameter) * scale
    return model.eval()


def tokenizer():
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(49)} | {"<image>": 49}, "w0"))
    words.pre_tokenizer = WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", additional_special_tokens=["<image>"]
    )


def llava():
    """A model and its processor, which needs no torchvision."""
    tower = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    tower |= {name: _SIZES[name] for name in _SIZES if "hidden" in name or "attention" in name}
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": wide("llama"),
        "vision_config": tower | {"intermediate_size": 64},
        "image_token_index": 49,
    }
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer(), 4, "default", num_additional_image_tokens=1
    )
    return transformers_model(config), processor


def fully_sharded(model, folder):
    """Saves a transformers 5 model under FSDP2, and returns its logits."""
    fsdp.save_fsdp2(model, folder, world=2)
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits
