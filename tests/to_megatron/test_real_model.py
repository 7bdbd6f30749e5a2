"""A published model through Megatron and back, by the functions of the manual's example."""

import runpy
from pathlib import Path

import pytest

from support.corpus import assert_same, load_tensors
from unshard.converters.storage import hub
from unshard.registry import UnshardError, iter_hf_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "round_trip.py"
pytestmark = pytest.mark.slow


def load_at(example, work, tokens, **layout):
    from support import megatron

    megatron.init_parallel(**layout)
    model = example["load"](work / "start")
    model.unpadded_vocab_size = model.vocab_size
    return model, megatron.logits([model], tokens)


def train(example, work, tokens):
    import torch
    from safetensors.torch import save_file

    model, logits = load_at(example, work, tokens, pp=2)
    example["train_and_save"](model, work / "start", work / "global_step_1")
    live = dict(iter_hf_weights(model, work / "start" / "huggingface", ranks=0))
    if torch.distributed.get_rank() == 0:
        (work / "live").mkdir()
        save_file(live, work / "live" / "model.safetensors")
    return logits


def test_smollm2_goes_to_megatron_trains_and_comes_back(cli, tmp_path):
    try:
        original = hub.local_path(MODEL, "the model", weights=True)
    except UnshardError as error:
        pytest.skip(f"cannot download it: {error}")
    import torch
    import transformers

    import support.megatron  # noqa: F401
    from support.ranks import run_ranks

    example = runpy.run_path(str(EXAMPLE))
    cli("to-megatron", original, tmp_path / "start")
    cli("convert", tmp_path / "start", tmp_path / "unchanged")
    cli("verify", tmp_path / "unchanged", "--against", original)

    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    tokens = tokenizer("The quick brown fox jumps over", return_tensors="pt").input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    wanted = reference(tokens).logits.detach()
    at_tp3 = run_ranks(3, lambda: load_at(example, tmp_path, tokens, tp=3)[1], timeout=400)
    at_pp2 = run_ranks(2, train, example, tmp_path, tokens, timeout=400)
    for logits in (*at_tp3, *at_pp2):
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)

    cli("convert", tmp_path / "global_step_1", tmp_path / "trained")
    trained = load_tensors(tmp_path / "trained")
    assert_same(trained, load_tensors(tmp_path / "live"))
    assert all((trained[name] != before).any() for name, before in load_tensors(original).items())
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (tmp_path / "trained" / name).read_bytes() == (original / name).read_bytes()
    assert "Paris" in example["chat"](tmp_path / "trained", "What is the capital of France?")
