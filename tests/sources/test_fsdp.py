"""Checkpoints that real FSDP wrote, in layouts that the corpus lacks."""

import shutil

import pytest

from support.corpus import (
    CORPUS,
    assert_same,
    copy_case,
    expected,
    folder_of,
    load_tensors,
    read_json,
)

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def hf():
    from support import hf_models

    return hf_models


@pytest.fixture(scope="module")
def fsdp():
    from support import fsdp

    return fsdp


@slow
@pytest.mark.parametrize(
    ("writer", "layout"),
    [
        ("fsdp2", [7]),  # 8 rows over 7 ranks: the last three hold nothing
        ("fsdp2", [4, 1]),
        ("fsdp1", [3]),
        ("fsdp1", [3, False]),
        ("hsdp", [{"replicas": 2, "cut": 3}, "cut", True]),
        ("hsdp", [{"fsdp": 2, "ddp": 2}, "fsdp"]),
        ("fsdp2_tp", [3, 2]),
        ("wrapped", [2]),
    ],
    ids=str,
)
def test_every_layout_gives_the_models_own_bits(cli, fsdp, hf, tmp_path, out, writer, layout):
    model = hf.tiny("qwen2", tie_word_embeddings=True)
    state = getattr(fsdp, f"save_{writer}")(model, tmp_path / "ckpt", *layout)
    cli("convert", tmp_path / "ckpt", out)
    assert_same(load_tensors(out), hf.as_arrays(state, drop=["lm_head.weight"]))


@slow
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "deepseek_v3", "glm4_moe", "gpt_oss"])
def test_fused_experts_are_written_as_on_the_hub(cli, fsdp, hf, tmp_path, out, family):
    model = hf.tiny(family)
    model.save_pretrained(tmp_path / "hub")
    layout = (2, 1) if family == "mixtral" else (3,)
    fsdp.save_fsdp2(model, tmp_path / "ckpt", *layout)
    cli("convert", tmp_path / "ckpt", out)
    assert_same(load_tensors(out), load_tensors(tmp_path / "hub"))
    hf.assert_logits(hf.load(out), hf.logits(model))


@slow
@pytest.mark.parametrize(
    "case",
    [
        "text-qwen3next-tp2-ep2",
        "text-qwen35-tp2",
        "text-qwen35moe-ep2-mtp",
        "text-nemotronh-tp2",
        "text-nemotronh-latent-moe-mtp-tp2",
        "peer-qwen2vl-swift",
        "vision-qwen25vl-bridge-tp2",
        "vision-qwen3vl-bridge-tied-tp2",
        "vision-qwen3vlmoe-bridge-tp2-ep2",
        "vision-qwen35-bridge-tied-tp2",
        "vision-qwen35moe-bridge-tp2-ep2",
    ],
)
def test_hybrid_and_vision_models_return_to_the_hubs_form(cli, fsdp, tmp_path, out, case):
    import transformers

    base = folder_of(case) / "expected"
    hf_class = read_json(base / "config.json")["architectures"][0]
    model = getattr(transformers, hf_class).from_pretrained(base, dtype="float32")
    fsdp.save_fsdp2(model, tmp_path / "ckpt", 3)
    cli("convert", tmp_path / "ckpt", out)
    # transformers builds no multi-token-prediction layers, so FSDP saves none.
    built = {name: t for name, t in expected(case).items() if not name.startswith("mtp.")}
    assert_same(load_tensors(out), {name: t.astype("float32") for name, t in built.items()})


@slow
def test_lora_under_tensor_parallelism_merges(cli, fsdp, hf, tmp_path, out):
    model = hf.adapted(hf.tiny("llama"), r=4)
    fsdp.save_fsdp2_tp(model, tmp_path / "ckpt", 2, 2)
    cli("convert", tmp_path / "ckpt", out)
    hf.assert_logits(hf.load(out), hf.logits(model))


@slow
def test_a_partial_placement_is_refused_by_name(fsdp, hf, refused, tmp_path):
    fsdp.save_partial(hf.tiny("llama"), tmp_path / "ckpt", 2, "model.norm.weight")
    refused(tmp_path / "ckpt", words=["model.norm.weight", "Partial"])


@slow
def test_plain_dcp_converts_without_its_optimizer_state(cli, fsdp, hf, tmp_path, out):
    model = hf.tiny("llama")
    model.config.save_pretrained(tmp_path / "config")
    state = fsdp.save_dcp(model, tmp_path / "ckpt", 3, "state.model")
    said = cli("convert", tmp_path / "ckpt", out, "--hf-config", tmp_path / "config").out
    assert_same(load_tensors(out), hf.as_arrays(state))
    assert "Left out" not in said


NESTINGS = {
    "none": lambda weights, rest: weights | rest,
    "app": lambda weights, rest: {"app": {"model": weights, **rest}},
    "train_state": lambda weights, rest: {"train_state": {"net": weights, **rest}},
    "joined": lambda weights, rest: {f"model.{k}": v for k, v in weights.items()} | rest,
    "lightning": lambda weights, rest: {"state_dict": {f"a.{k}": v for k, v in weights.items()}},
    "ddp": lambda weights, rest: {"model": {f"module.{k}": v for k, v in weights.items()}},
}


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_plain_dcp_converts_under_any_prefix(cli, hf, tmp_path, out, family, nesting):
    import torch
    from torch.distributed.checkpoint import save

    model = hf.tiny(family, tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path / "config")
    state = model.state_dict()
    moments = {name: {"exp_avg": tensor + 1} for name, tensor in state.items()}
    rest = {"optimizer": {"state": moments}, "epoch": torch.tensor(3), "note": "text"}
    save(NESTINGS[nesting](state, rest), checkpoint_id=tmp_path / "ckpt")
    cli("convert", tmp_path / "ckpt", out, "--hf-config", tmp_path / "config")
    assert_same(load_tensors(out), hf.as_arrays(state))


@slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_models_in_one_dcp_are_refused(hf, refused, tmp_path):
    from torch.distributed.checkpoint import save

    model = hf.tiny("llama")
    model.config.save_pretrained(tmp_path / "ckpt")
    save({"policy": model.state_dict(), "ema": model.state_dict()}, checkpoint_id=tmp_path / "ckpt")
    refused(tmp_path / "ckpt", words=["'policy'", "'ema'"])


@slow
def test_plain_copies_may_differ_only_in_buffers(cli, hf, refused, tmp_path, out):
    import torch

    model, ckpt = hf.tiny("deepseek_v3"), tmp_path / "ckpt"
    model.config.save_pretrained(ckpt)
    state, buffer = model.state_dict(), "model.layers.1.mlp.gate.e_score_correction_bias"
    first, second = (ckpt / f"model_world_size_2_rank_{rank}.pt" for rank in (0, 1))
    torch.save(state, first)
    torch.save(state | {"model.norm.weight": state["model.norm.weight"] + 1}, second)
    refused(ckpt, words="model.norm.weight")
    torch.save(state | {buffer: state[buffer] + 1}, second)
    assert buffer in cli("convert", ckpt, out).out
    assert load_tensors(out)[buffer].tolist() == state[buffer].tolist()


@slow
def test_a_registered_architecture_must_be_complete(hf, refused, tmp_path):
    model, name = hf.tiny("qwen3"), "model.layers.1.self_attn.k_norm.weight"
    state = model.state_dict()
    state["model.surprise.weight"] = state.pop(name)
    refused(hf.save_alone(state, tmp_path / "ckpt", model.config), words=[name, "model.surprise"])


@pytest.fixture
def shards(tmp_path):
    ckpt = copy_case("fsdp-lora", tmp_path) / "ckpt"
    return sorted(ckpt.glob("model_world_size_2_*"))


def test_a_missing_rank_is_named(refused, shards):
    shards[1].unlink()
    refused(shards[0].parent, words="model_world_size_2_rank_1.pt")


def test_two_world_sizes_are_refused(refused, shards):
    (other,) = (CORPUS / "fsdp-world1").rglob("model_world_size_1_rank_0.pt")
    shutil.copy(other, shards[0].parent)
    refused(shards[0].parent, words="world sizes 1")


def test_a_rank_copied_over_another_is_refused(refused, shards):
    shutil.copy(*shards)
    refused(shards[0].parent, words="copy of another's")


def test_shards_are_placed_by_their_metadata_not_their_file_names(cli, shards, tmp_path, out):
    cli("convert", shards[0].parent, tmp_path / "before")
    first, second = (shard.read_bytes() for shard in shards)
    shards[0].write_bytes(second)
    shards[1].write_bytes(first)
    cli("convert", shards[0].parent, out)
    assert_same(load_tensors(out), load_tensors(tmp_path / "before"))
