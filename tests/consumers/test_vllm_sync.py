"""The recipes of docs/weight-sync.md update a vLLM that has already served."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from consumers import trained
from support import fsdp, hf_models, live
from support.ranks import run_ranks
from support.upstream import unpacked
from unshard.registry import WeightDeltas, iter_hf_weights, list_hf_weights, save_hf

PAGE = Path(__file__).parents[2] / "docs" / "weight-sync.md"


def recipe(word):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


def run_recipe(word, vllm, models, config, served):
    """Run a recipe with a server on rank 0. Return that server's answers before and after."""
    answers = []

    def collective_rpc(method, kwargs):
        stream = kwargs.pop("weights_iterator", None)
        if dist.get_rank():
            return list(stream)
        paths = {name: str(Path(path).absolute()) for name, path in kwargs.items()}
        arguments = served, live.TOKENS, method, paths
        return answers.extend(vllm.call("updated_logprobs", *arguments, stream=stream))

    llm = SimpleNamespace(collective_rpc=collective_rpc, reset_prefix_cache=lambda: None)
    drives = word == "weights_iterator" or dist.get_rank() == 0
    exec(recipe(word), {"models": models, "config": config, "llm": llm if drives else None})
    return answers


def assert_updated(answers, logits):
    before, after = answers
    torch.testing.assert_close(after, logits.log_softmax(-1), atol=1e-3, rtol=0)
    assert (before - after).abs().max() > 0.1


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "qwen3_moe", "deepseek_v3"])
def test_megatron_streams_into_a_server_that_has_served(vllm, out, family):
    config = trained.wide(family) | {"tie_word_embeddings": family == "qwen2"}

    @live.on_ranks(2, **trained.layout_of(config))
    def results():
        save_hf(live.random_model(config, seed=1), config, out)
        models = live.random_model(config)
        logits = live.mcore.logits(models, live.TOKENS)
        return run_recipe("weights_iterator", vllm, models, config, out), logits

    assert_updated(*results[0])


@pytest.mark.parametrize("word", ["weights_iterator", "weights_path"])
def test_fsdp2_updates_a_server_that_has_served(vllm, out, word, monkeypatch):
    model = trained.transformers_model(trained.wide("qwen3_moe"))
    save_hf(model, model.config, out)
    monkeypatch.chdir(out.parent)
    logits = hf_models.logits(
        hf_models.scramble(model, lambda name, _: "proj" in name), live.TOKENS
    )
    answers = run_ranks(2, lambda: run_recipe(word, vllm, fsdp.sharded(model), model.config, out))
    assert_updated(answers[0], logits)


@pytest.fixture(scope="module")
def newer(vllm):
    """Calls a function that has the weight-transfer modules of vLLM 0.36."""
    consumer, folder = replace(vllm, module="consumers.in_vllm_transfer"), unpacked("vllm==0.36.0")
    return lambda name, *args, **options: consumer.call(name, folder, *args, **options)


def test_the_weight_source_is_one_that_vllm_accepts(newer):
    model = hf_models.tiny("mixtral")
    listed = [tuple(info) for info in list_hf_weights(model, model.config, dtype="bfloat16")]
    stream = iter_hf_weights(model, model.config, dtype="bfloat16")
    metadata, pairs = newer("through_the_source", recipe("WeightSource"), listed, stream=stream)
    assert metadata == [(name, t.dtype, tuple(t.shape)) for name, t in pairs] == listed


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "fp8"}])
def test_vllms_reader_applies_the_patches(newer, options, out):
    def rank():
        model = fsdp.sharded(hf_models.tiny("deepseek_v3").train())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        first = dict(iter_hf_weights(model, model.config, **options))
        deltas = WeightDeltas(model, model.config, **options)
        for version in (1, 2, 3):
            if version != 2:  # That patch is empty.
                model(hf_models.IDS, labels=hf_models.IDS).loss.backward()
                optimizer.step()
            deltas.write(out, version)
            deltas.commit()
        last = dict(iter_hf_weights(model, model.config, **options))
        if dist.get_rank() == 0:
            assert not first["lm_head.weight"].equal(last["lm_head.weight"])
            live.assert_same_bits(newer("patched", first, out, 3), last)

    run_ranks(2, rank)
