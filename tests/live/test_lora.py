"""A running model's LoRA adapters are merged, left out or given alone."""

import pytest

from support.corpus import read_json
from support.families import TINY
from unshard.registry import get_weight_saver, iter_hf_weights, load_hf, save_hf

pytestmark = pytest.mark.slow

ATTENTION = ("linear_qkv", "linear_proj")
RUNS = {
    "fused": ("qwen2", {"tp": 2, "pp": 2, "vpp": 2}, {"alpha": 6}),
    "canonical": ("qwen3", {"tp": 2, "pp": 2}, {"canonical": True}),
    "some-parts": ("llama", {"tp": 2}, {"canonical": True, "targets": ["linear_v", "*fc1_up"]}),
    "experts-etp1": ("qwen2_moe", {"tp": 2, "ep": 2, "etp": 1}, {}),
    "experts-etp2": ("qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}, {}),
    "canonical-experts": ("mixtral", {"tp": 2, "ep": 2, "etp": 2}, {"canonical": True}),
    "stacked-experts": ("gpt_oss", {"pp": 2, "ep": 2}, {}),
    "latent": ("deepseek_v3", {"tp": 2, "ep": 2, "etp": 1}, {"targets": ["*_proj", "*fc?"]}),
}


@pytest.fixture(scope="module")
def live():
    from support import live

    return live


@pytest.fixture(scope="module")
def add_lora(live):
    from support.lora_modules import add_lora

    return add_lora


@pytest.mark.parametrize("run", RUNS)
def test_merged_weights_reproduce_the_adapted_logits(live, add_lora, run, out):
    import torch

    family, layout, lora = RUNS[run]
    config = TINY[family]

    @live.on_ranks(4, **layout)
    def logits():
        models = live.random_model(config)
        base, plain = dict(iter_hf_weights(models, config)), live.mcore.logits(models, live.TOKENS)
        before = live.snapshot(add_lora(models, **lora))
        save_hf(models, config, out)
        merged = live.read_folder(out)
        streamed = dict(iter_hf_weights(models, config, bucket_size="20KB"))
        torch.testing.assert_close(streamed, merged)
        saved = get_weight_saver(family)(models, config, torch.float32)
        live.assert_equal(saved, merged if torch.distributed.get_rank() == 0 else {})
        live.assert_equal(dict(iter_hf_weights(models, config, lora="base")), base)
        live.assert_equal(live.snapshot(models), before)
        adapted = live.mcore.logits(models, live.TOKENS)
        assert (adapted - plain).abs().max() > 0.1
        return adapted

    live.assert_logits(live.from_pretrained(out), logits[0])


@pytest.mark.parametrize(
    ("family", "lora", "critic"),
    [
        ("qwen2", {}, False),
        ("qwen3", {"canonical": True}, True),
        ("qwen3_moe", {"targets": ATTENTION}, False),
    ],
)
def test_peft_loads_the_adapter_and_reproduces_the_logits(
    live, add_lora, family, lora, critic, out
):
    from peft import PeftModel

    config = TINY[family]

    @live.on_ranks(4, tp=2, pp=2)
    def logits():
        models = add_lora(live.random_model(config, value_head=critic), alpha=6, **lora)
        if models[0].post_process:
            models[0].decoder.layers[0].self_attention.linear_proj.adapter.alpha = 11
        save_hf(models, config, out / "base", lora="base")
        save_hf(models, config, out / "adapter", lora="adapter")
        streamed = dict(iter_hf_weights(models, config, lora="adapter"))
        live.assert_equal(streamed, live.read_folder(out / "adapter"))
        return live.mcore.logits(models, live.TOKENS)

    settings = read_json(out / "adapter" / "adapter_config.json")
    assert (settings["r"], settings["lora_alpha"]) == (4, 6)
    model = PeftModel.from_pretrained(live.from_pretrained(out / "base"), out / "adapter")
    live.assert_logits(model, logits[0])


def test_a_bf16_model_merges_in_fp32_even_under_autocast(live, add_lora):
    import torch

    config, name = TINY["llama"], "model.layers.3.mlp.down_proj"

    @live.on_ranks(2, tp=2)
    def _():
        models = add_lora(live.random_model(config, dtype=torch.bfloat16), rank=4, alpha=8)
        base = dict(iter_hf_weights(models, config, lora="base"))[f"{name}.weight"]
        adapter = dict(iter_hf_weights(models, config, lora="adapter"))
        a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"].float() for side in "AB")
        with torch.autocast("cpu"):
            merged = dict(iter_hf_weights(models, config))[f"{name}.weight"]
        assert torch.equal(merged, (base.float() + 2 * (b @ a)).bfloat16())


def test_the_adapter_streams_while_the_frozen_base_is_offloaded(live, add_lora):
    config = TINY["llama"]

    @live.on_ranks(2, tp=2)
    def _():
        models = add_lora(live.random_model(config))
        wanted = dict(iter_hf_weights(models, config, lora="adapter"))
        for parameter in models[0].parameters():
            if not parameter.requires_grad:
                parameter.untyped_storage().resize_(0)
        live.assert_equal(dict(iter_hf_weights(models, config, lora="adapter")), wanted)
        with live.refused("offloaded"):
            iter_hf_weights(models, config)


def test_loading_fills_the_base_and_keeps_the_adapters(live, add_lora, out):
    config = TINY["llama"]

    @live.on_ranks(2, tp=2)
    def _():
        models = live.random_model(config)
        save_hf(models, config, out)
        fresh = add_lora(live.random_model(config, seed=1))
        load_hf(fresh, config, out)
        live.assert_equal(live.snapshot(fresh), live.snapshot(add_lora(models)))
