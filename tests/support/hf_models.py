"""Tiny transformers and PEFT models with random values everywhere, and how to judge a folder."""

import json
import warnings

import torch
import transformers

from support.corpus import read_json
from support.families import TINY, hf_model

IDS = torch.tensor([[1, 7, 23, 4, 41, 9, 30, 16], [5, 3, 44, 12, 8, 27, 19, 36]])
_WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _WIDTHS | _TOKENS | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
_VISION = _WIDTHS | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_ENCODER = _WIDTHS | _TOKENS | {"num_attention_heads": 2}
_T5 = _TOKENS | {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2}
_BART = _TOKENS | {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
OTHERS = {
    "gpt2": ("GPT2LMHeadModel", _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gemma2": ("Gemma2ForCausalLM", _TEXT),
    "cohere2": ("Cohere2ForCausalLM", _TEXT),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "phi": ("PhiForCausalLM", _TEXT),
    "granitemoe": (
        "GraniteMoeForCausalLM",
        _TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "granitemoeshared": ("GraniteMoeSharedForCausalLM", _TEXT | _EXPERTS),
    "phimoe": ("PhimoeForCausalLM", _TEXT | _EXPERTS),
    "cohere": ("CohereForCausalLM", _TEXT),
    "olmo2": ("Olmo2ForCausalLM", _TEXT),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT),
    "falcon": ("FalconForCausalLM", _ENCODER),
    "jamba": ("JambaForCausalLM", _TEXT | {"num_hidden_layers": 5, "use_mamba_kernels": False}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "bert": ("BertForMaskedLM", _ENCODER),
    "roberta": ("RobertaForMaskedLM", _ENCODER),
    "modernbert": ("ModernBertForMaskedLM", _ENCODER | {"pad_token_id": 0}),
    "bart": ("BartForConditionalGeneration", _BART),
    "vit": ("ViTForImageClassification", _VISION),
    "clip": ("CLIPModel", {"text_config": _ENCODER, "vision_config": _VISION}),
    "llama4_text": ("Llama4ForCausalLM", _TEXT | {"num_local_experts": 4}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 49,
        },
    ),
}


def tiny(family, hf_class=None, **changes):
    """A two-layer model. Of the `OTHERS`, only GPT-2 and Gemma 2 have a spec."""
    if family in TINY:
        config = TINY[family] | {"num_hidden_layers": 2} | changes
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][:2]
        return hf_model(config | ({"architectures": [hf_class]} if hf_class else {}))
    usual, fields = OTHERS[family]
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(fields | changes)))
    config.architectures = [hf_class or usual]
    config._experts_implementation = "eager"
    model = getattr(transformers, hf_class or usual)(config).eval()
    return scramble(model, lambda name, parameter: True)


def scramble(model, chosen, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if chosen(name, parameter):
                parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model


def adapted(model, **settings):
    """`model` under PEFT, as if everything trainable had been trained."""
    import peft

    usual = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    return scramble(model.eval(), lambda name, parameter: parameter.requires_grad, seed=1)


def save_alone(state, folder, config, **lora_meta):
    """A state dict as verl saves it at world size 1."""
    config.save_pretrained(folder / "huggingface")
    torch.save(dict(state), folder / "model_world_size_1_rank_0.pt")
    if lora_meta:
        (folder / "lora_train_meta.json").write_text(json.dumps(lora_meta))
    return folder


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


def load(folder, hf_class=None):
    """With no key missing or left over, unless it is loaded as another class."""
    kind = getattr(transformers, hf_class or read_json(folder / "config.json")["architectures"][0])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if hf_class and "Classification" in hf_class:
        options["num_labels"] = 1
    # Qwen2.5-Omni's own method also wants a file of speakers, and cannot return the report.
    model, info = transformers.PreTrainedModel.from_pretrained.__func__(
        kind, folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert hf_class or not any(info.values()), info
    return model.eval()


def load_adapter(base, folder, hf_class=None):
    """As a user would, except that a key that PEFT misses is an error."""
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return peft.PeftModel.from_pretrained(load(base, hf_class), folder).eval()


def assert_logits(model, wanted, ids=IDS):
    torch.testing.assert_close(logits(model, ids), wanted, atol=2e-4, rtol=1e-4)


def as_arrays(state, drop=()):
    return {name: tensor.detach().numpy() for name, tensor in state.items() if name not in drop}
