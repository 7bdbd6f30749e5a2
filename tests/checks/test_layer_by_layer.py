"""`verify --logits` runs transformers' modules on weights that are read only as they are used."""

import json
import shutil

import pytest

from support.corpus import expected, folder_of, read_json
from support.folders import model_folder
from support.layouts import Layout, save_rank_files
from unshard.converters.checks import logits
from unshard.converters.checks.folders import stored_model
from unshard.converters.reading.arrays import ArrayReader
from unshard.converters.reading.workers import Meter
from unshard.registry import verify

pytestmark = pytest.mark.slow
MOE = "megatron-dist-qwen3moe-ep2-tp2"


def whole_logits(folder, tokens):
    import torch
    import transformers

    kind = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    with torch.no_grad():
        return model(input_ids=tokens).logits


def deferred_logits(folder, tokens):
    problems = []
    outputs = logits._run(stored_model(folder), tokens, 1, Meter(0, None), problems)
    assert not problems
    return outputs.logits


@pytest.mark.parametrize(
    "case",
    [
        *("megatron-dist-qwen2-tied-tp2-pp2", "text-gpt2-lm-defaults-tp2", "fsdp-critic"),
        *(MOE, "megatron-dist-deepseekv3-ep2", "text-gptoss-tp2-ep2", "peer-llama4-swift"),
        *("text-nemotronh-tp2", "text-qwen3next-tp2-ep2", "text-falconh1-pp2"),
        *("vision-qwen3vlmoe-bridge-tp2-ep2", "vision-gemma3vl-bridge-tp2", "text-gemma4-moe-ep2"),
    ],
)
def test_the_logits_equal_those_of_the_whole_model(monkeypatch, case):
    import torch

    monkeypatch.setattr("unshard.converters.loading.deferred._MOST_ELEMENTS", 300)
    loads, load = [], logits._load
    monkeypatch.setattr(logits, "_load", lambda *args: loads.append(args[-1]) or load(*args))
    folder, tokens = folder_of(case) / "expected", torch.tensor([[3, 9, 27, 3, 14, 31, 5, 20]])
    torch.testing.assert_close(deferred_logits(folder, tokens), whole_logits(folder, tokens))
    assert loads == [True]


def test_transformers_itself_decodes_fp8():
    import torch

    folder = folder_of("quantised-fp8-qwen3-ue8m0") / "quantised"
    tokens = torch.tensor([[3, 9, 27, 3, 14]])
    torch.testing.assert_close(deferred_logits(folder, tokens), whole_logits(folder, tokens))


@pytest.mark.parametrize("case", ["quantised-int4-deepseekv3", "quantised-mxfp4-gptoss"])
def test_other_schemes_run_as_their_plain_values(case):
    found = verify(folder_of(case) / "quantised", against=folder_of(case) / "plain", logits=True)
    assert found.logits.max_abs_diff == 0 and "decodes" in " ".join(found.unproven)


def test_only_the_experts_that_a_token_is_sent_to_are_read(monkeypatch):
    import torch

    folder, read, filled = folder_of(MOE) / "expected", [], ArrayReader._filled
    monkeypatch.setattr(ArrayReader, "_filled", lambda r, t: read.extend(t) or filled(r, t))
    deferred_logits(folder, torch.tensor([[7]]))
    config, stored = read_json(folder / "config.json"), stored_model(folder).tensors
    experts = [name for name, tensor in stored.items() if ".experts." in name and tensor in read]
    assert len(experts) == 3 * config["num_experts_per_tok"] * config["num_hidden_layers"]
    assert stored["model.embed_tokens.weight"] not in read


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ("model.embed_tokens.weight", "model.embed_tokens"),
        ("model.layers.0.self_attn.o_proj.weight", "model.layers.0"),
        ("model.layers.1.mlp.experts.1.down_proj.weight", "model.layers.1"),
        ("model.norm.weight", None),
    ],
)
def test_the_first_layer_that_differs_from_a_checkpoint_is_named(tmp_path, changed, named):
    tensors = expected(MOE)
    model = model_folder(tmp_path / "model", tensors | {changed: -tensors[changed]}, MOE)
    found = verify(model, against=folder_of(MOE) / "ckpt", logits=True).logits
    assert found.first_differing_layer == named
    assert (named or "after the last layer") in found.problems[0]


def test_a_model_that_writes_into_its_weights_is_loaded_whole(tmp_path):
    import torch
    from transformers import RwkvConfig, RwkvForCausalLM

    config = RwkvConfig(vocab_size=40, hidden_size=8, num_hidden_layers=3, rescale_every=1)
    RwkvForCausalLM(config).save_pretrained(tmp_path)
    tokens = torch.tensor([[3, 9, 27, 3]])
    torch.testing.assert_close(deferred_logits(tmp_path, tokens), whole_logits(tmp_path, tokens))


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A trained model, in rank files that do not record their ranks."""
    from support import story

    model, run = next(story.training(steps=30)), tmp_path_factory.mktemp("run")
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    save_rank_files(run, model.config.to_dict(), tensors, Layout(stages=(1,), tp=2))
    story.tokenizer().save_pretrained(run / "huggingface")
    return run


def test_swapped_rank_files_fail_where_the_sound_checkpoint_passes(cli, trained_run, tmp_path):
    from support.story import STORY

    (tmp_path / "story.txt").write_text(STORY, encoding="utf-8-sig")
    flags = "--logits", "--text", tmp_path / "story.txt"
    sound = json.loads(cli("verify", trained_run, *flags, "--json").out)["logits"]
    assert sound["tokenized"] and sound["tokens"] == len(STORY.split()) and sound["loss"] < 0.5
    ranks = shutil.copytree(trained_run, tmp_path / "swapped") / "model"
    for old, new in ("00", "xx"), ("01", "00"), ("xx", "01"):
        (ranks / f"mp_rank_{old}").rename(ranks / f"mp_rank_{new}")
    cli("convert", ranks.parent, tmp_path / "out")
    cli("verify", tmp_path / "out", "--source", ranks.parent)
    for model in ranks.parent, tmp_path / "out":
        assert "no better than guessing" in cli("verify", model, *flags, status=1).out
    cli("verify", tmp_path / "out", *flags, "--allow-mismatch")


def test_a_text_that_cannot_be_used_is_refused(cli, tmp_path):
    model, text = folder_of(MOE) / "expected", tmp_path / "text.txt"
    for contents, word in (b" \n", "too short"), ("héron".encode("utf-16"), "UTF-8"):
        text.write_bytes(contents)
        assert word in cli("verify", model, "--logits", "--text", text, status=2).err
    text.write_text("The heron waited.")
    assert "--logits" in cli("verify", model, "--against", model, "--text", text, status=2).err


def test_a_tokenizer_with_ids_beyond_the_embedding_fails(cli, trained_run, tmp_path):
    tokenizer = shutil.copytree(trained_run, tmp_path / "run") / "huggingface/tokenizer.json"
    fields = json.loads(tokenizer.read_text())
    fields["model"]["vocab"] = {token: n + 5000 for token, n in fields["model"]["vocab"].items()}
    tokenizer.write_text(json.dumps(fields))
    assert "do not belong together" in cli("verify", tmp_path / "run", "--logits", status=1).out
