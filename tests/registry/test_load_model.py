"""`load_model` gives the model that the run trained, straight from its checkpoint."""

import json
import os

import pytest

from support.corpus import (
    CASES,
    CORPUS,
    case_options,
    copy_case,
    expected,
    folder_of,
    packed,
)
from support.faults import flip
from support.folders import LLAMA, model_folder
from unshard.arch.names.transformers import has_class
from unshard.registry import UnshardError, convert, inspect, load_model, load_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
CASE = "megatron-dist-qwen2-tied-tp2-pp2"


@pytest.mark.parametrize(
    "case", [*CASES, *packed("trainer-*", "text-*", "vision-*", "names-*", "run-*")]
)
def test_it_reproduces_the_trainers_logits(case, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load_file

    monkeypatch.chdir(tmp_path)
    source, options = folder_of(case) / "ckpt", {"dtype": torch.float32} | case_options(case)
    if not has_class(inspect(source, **options)["class"]):
        with pytest.raises(UnshardError, match="runs no remote code"):
            load_model(source, **options)
        return
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = load_model(source, **eager, **options).float()
    inputs = load_file(folder_of(case) / "probe.safetensors")
    wanted = inputs.pop("logits")
    with torch.no_grad():
        got = model(**inputs).logits
    torch.testing.assert_close(got[..., : wanted.shape[-1]], wanted, atol=2e-3, rtol=0)
    assert not os.listdir(tmp_path)


def test_the_other_keywords_go_to_transformers():
    import torch

    source = CORPUS / CASE / "ckpt"
    model = load_model(source, dtype="fp16", device_map="cpu", attn_implementation="eager")
    assert model.dtype == torch.float16 and model.config._attn_implementation == "eager"
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert load_model(source).dtype == torch.bfloat16
    assert load_model(source, use_cache=False).config.use_cache is False
    with pytest.raises(TypeError, match="devise_map"):
        load_model(source, devise_map="cpu")


def test_the_tokenizer_and_the_generation_config_are_the_runs(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    source = copy_case(CASE, tmp_path) / "ckpt"
    with pytest.raises(UnshardError, match="no tokenizer"):
        load_tokenizer(source)
    source = copy_case(LLAMA, tmp_path) / "ckpt"
    inner = Tokenizer(models.WordLevel({"?": 0, "grey": 1, "heron": 2}, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(source / "huggingface")
    settings = {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.3}
    (source / "huggingface/generation_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(source, padding_side="left")
    assert tokenizer("heron grey")["input_ids"] == [2, 1] and tokenizer.padding_side == "left"
    generation = load_model(source).generation_config
    assert (generation.eos_token_id, generation.temperature) == ([2, 7], 0.3)


def test_weights_that_would_be_random_or_unused_are_refused(tmp_path):
    olmo = {"model_type": "cohere2", "architectures": ["Cohere2ForCausalLM"]}
    with pytest.raises(UnshardError, match=r"post_attention_layernorm"):
        load_model(model_folder(tmp_path / "other", **olmo))


def test_a_damaged_shard_is_refused(tmp_path):
    source = copy_case(CASE, tmp_path) / "ckpt"
    (piece, *_), *_ = inspect(source, pieces="*k_proj.weight")["pieces"].values()
    flip(piece["file"], piece["byte"])
    with pytest.raises(UnshardError, match="checksum"):
        load_model(source)


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    auto_map = {"AutoModelForCausalLM": "modeling_heron.HeronForCausalLM"}
    source = model_folder(tmp_path / "in", architectures=["HeronForCausalLM"], auto_map=auto_map)
    code = (
        "from transformers import LlamaForCausalLM\nclass HeronForCausalLM(LlamaForCausalLM): pass"
    )
    (source / "modeling_heron.py").write_text(code)
    with pytest.raises(UnshardError, match="trust_remote_code"):
        load_model(source)
    model = load_model(source, trust_remote_code=True)
    assert type(model).__name__ == "HeronForCausalLM"
    assert (model.lm_head.weight.detach().numpy() == expected(LLAMA)["lm_head.weight"]).all()


def assert_loads_as_its_values(quantised, plain):
    import torch

    convert(quantised, plain, quantize="none")
    got, wanted = (load_model(folder).state_dict() for folder in (quantised, plain))
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


def test_short_fp8_blocks_are_decoded_for_transformers(out):
    assert_loads_as_its_values(folder_of("quantised-fp8-qwen3-ragged") / "quantised", out)


def test_nvfp4_experts_are_decoded_for_transformers(tmp_path, out):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    widths = dict.fromkeys(("hidden_size", "moe_intermediate_size", "vocab_size"), 32)
    counts = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2)
    config = Qwen3MoeConfig(**widths, **counts, num_hidden_layers=1, num_experts=3)
    Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "nvfp4", quantize="nvfp4")
    assert_loads_as_its_values(tmp_path / "nvfp4", out)
