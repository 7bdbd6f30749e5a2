"""Outputs give their trainers' logits in vLLM. It reports them as log-probabilities."""

import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from consumers import trained
from consumers.trained import config_folder, wide
from support import hf_models, lora_modules
from support.corpus import case_args, folder_of, packed, read_json
from support.live import TOKENS, read_folder
from unshard.registry.lookup import spec_for


@pytest.fixture
def ckpt(tmp_path):
    return tmp_path / "ckpt"


def assert_logits(logprobs, logits, atol=1e-3):
    torch.testing.assert_close(logprobs, logits.log_softmax(-1), atol=atol, rtol=0)


@pytest.mark.parametrize("family", ["llama_bias", "qwen2", "mixtral", "glm4_moe", "gpt_oss"])
def test_megatron_with_a_config(vllm, cli, tmp_path, ckpt, out, family):
    config = wide(family) | {"tie_word_embeddings": family == "qwen2"}
    logits = trained.megatron(config, ckpt)
    given = config_folder(config, tmp_path / "hf")
    cli("convert", ckpt, out, "--hf-config", given, "--max-shard-size", "500KB")
    assert_logits(vllm.call("logprobs", out, TOKENS), logits)


@pytest.mark.parametrize(
    ("family", "arch"),
    [
        ("llama_bias", "llama"),
        ("mistral", "mistral"),
        ("qwen3_moe", "qwen3_moe"),
        ("deepseek_v3", "deepseek_v3"),
        ("kimi_k2", "deepseek_v3"),
    ],
)
def test_megatron_with_a_derived_config(vllm, cli, ckpt, out, family, arch):
    logits = trained.megatron(wide(family), ckpt)
    cli("convert", ckpt, out, "--arch", arch)
    assert_logits(vllm.call("logprobs", out, TOKENS), logits)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fsdp_with_experts_fused_in_memory(vllm, cli, ckpt, out, family):
    logits = trained.fully_sharded(trained.transformers_model(wide(family)), ckpt)
    cli("convert", ckpt, out)
    assert_logits(vllm.call("logprobs", out, TOKENS), logits)


# The delta net's kernel takes bfloat16 alone.
@pytest.mark.parametrize(
    ("family", "dtype", "atol"),
    [
        ("nemotron_h", "float32", 1e-3),
        ("qwen3_next", "bfloat16", 0.15),
        ("qwen3_5_moe_text", "bfloat16", 0.15),
    ],
)
def test_hybrid(vllm, cli, ckpt, out, family, dtype, atol):
    logits = trained.fully_sharded(trained.transformers_model(wide(family)), ckpt)
    cli("convert", ckpt, out)
    assert_logits(vllm.call("logprobs", out, TOKENS, dtype=dtype), logits, atol)


def test_an_image(vllm, cli, ckpt, out):
    model, processor = trained.llava()
    trained.fully_sharded(model, ckpt)
    processor.save_pretrained(ckpt / "huggingface")
    image = Image.frombytes("RGB", (8, 8), bytes(n * 37 % 256 for n in range(192)))
    logits = model(**processor(image, "w3 <image> w7", return_tensors="pt")).logits[0, -1]
    cli("convert", ckpt, out)
    assert_logits(vllm.call("image_logprobs", out, [3, 49, 7], image), logits)


def test_reward_model(vllm, cli, ckpt, out):
    values = trained.megatron(wide("qwen3"), ckpt, value_head=True, value_bias=False)
    cli("convert", ckpt, out, "--arch", "qwen3", "--head", "sequence")
    trained.tokenizer().save_pretrained(out)
    scores = vllm.call("scores", out, TOKENS, "classify")
    torch.testing.assert_close(scores, values[:, -1], atol=1e-3, rtol=0)


def test_critic(vllm, cli, ckpt, out):
    values = trained.megatron(wide("qwen2"), ckpt, value_head=True)
    cli("convert", ckpt, out, "--arch", "qwen2")
    trained.tokenizer().save_pretrained(out)
    scores = vllm.call("scores", out, TOKENS, "token_classify")
    torch.testing.assert_close(scores, values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lora", ["merge", "adapter"])
@pytest.mark.parametrize("trainer", ["megatron", "peft"])
def test_lora(vllm, cli, tmp_path, ckpt, out, trainer, lora):
    config, base = wide("qwen3"), tmp_path / "base"
    if trainer == "megatron":
        trained.megatron(config, tmp_path / "before")
        cli("convert", tmp_path / "before", base, "--arch", "qwen3")
        logits = trained.megatron(config, ckpt, lora=lora_modules.ALL_LINEARS)
        flags = "--hf-config", base, "--lora-alpha", 4
    else:
        model = trained.transformers_model(config)
        model.save_pretrained(base)
        logits, flags = trained.fully_sharded(hf_models.adapted(model), ckpt), ()
    cli("convert", ckpt, out, "--lora", lora, *flags)
    if lora == "merge":
        assert_logits(vllm.call("logprobs", out, TOKENS), logits)
    else:
        assert_logits(vllm.call("adapted_logprobs", base, out, TOKENS), logits)


def _codes(tensors):
    """How often each byte occurs in the quantised tensors, but for the zeros of padding."""
    kinds = torch.float8_e4m3fn, torch.int32, torch.uint8
    codes = [t.flatten().view(torch.uint8) for t in tensors.values() if t.dtype in kinds]
    return torch.cat(codes).bincount(minlength=256)[1:].tolist()


@pytest.mark.parametrize(
    ("scheme", "family"),
    [
        *(("fp8", f) for f in ("qwen2", "qwen2_moe", "deepseek_v3", "qwen3_next", "nemotron_h")),
        *(("int4", f) for f in ("qwen2", "qwen2_moe", "qwen3_next")),
        ("fp8", "qwen3_5_moe_text"),
        ("fp8", "mixtral"),
        ("int4", "qwen3_5_moe_text"),
        ("int4", "mixtral"),
        ("mxfp4", "gpt_oss"),
    ],
)
def test_quantised_weights_fill_the_right_modules(vllm, cli, ckpt, out, scheme, family):
    config = wide(family) | {"tie_word_embeddings": family == "qwen2"}
    # A module that vLLM fuses must be made of whole blocks.
    config |= {"num_key_value_heads": 4}
    model = trained.transformers_model(config)
    hf_models.save_alone(model.state_dict(), ckpt, model.config)
    cli("convert", ckpt, out, "--dtype", "bfloat16", "--quantize", scheme)
    assert _codes(vllm.call("quantised_parameters", out)) == _codes(read_folder(out))


def assert_probe(vllm, out, case):
    probe = load_file(folder_of(case) / "probe.safetensors")
    ids, logits = (probe[name][:1, :12] for name in ("input_ids", "logits"))
    found = vllm.call("plain_logprobs", out, ids)
    assert_logits(found, logits)


@pytest.mark.parametrize("case", packed("run-*"))
def test_a_real_run(vllm, cli, out, case):
    cli("convert", folder_of(case) / "ckpt", out, *case_args(case))
    assert_probe(vllm, out, case)


def _family(case):
    return spec_for(read_json(folder_of(case) / "expected" / "config.json"))


# The CPU build lacks their kernels, in float32 at least.
_NOT_RUN = "deepseek_v32", "glm_moe_dsa", "nemotron_h", "qwen3_next", "qwen3_5"
# Their configs do not follow from Megatron-LM's arguments alone.
_NOT_RUN += "dots1", "gemma3_text", "gpt_oss"
_ONE_OF_EACH = {
    spec.name: case
    for case in packed("text-*")
    if (spec := _family(case)).derivable and not spec.name.startswith(_NOT_RUN)
}


@pytest.mark.parametrize("family", _ONE_OF_EACH)
def test_a_derived_config_has_the_fields_that_it_reads(vllm, cli, ckpt, out, family):
    case = _ONE_OF_EACH[family]
    cli("to-megatron", folder_of(case) / "expected", ckpt, "--layout", "release")
    shutil.rmtree(next(ckpt.rglob("huggingface")))
    cli("convert", ckpt, out, "--arch", family)
    assert_probe(vllm, out, case)
