"""Whatever a source holds is in the output, or is named as a loss."""

import json
import shutil
from argparse import Namespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CORPUS,
    assert_same,
    copy_case,
    edit_json,
    expected,
    load_tensors,
    read_json,
)
from support.folders import LLAMA, Q_PROJ, adapter_folder, model_folder, noise, write_tokenizer
from unshard.registry import UnshardError, convert, to_megatron, verify

HEAD = {"v_head.summary.weight": noise(1, 16), "v_head.summary.bias": noise(1)}
PADDED = "megatron-dist-llama-padded-run"


def fsdp_save(folder, tensors, **config):
    import torch

    model_folder(folder / "huggingface", **config).joinpath("model.safetensors").unlink()
    state = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
    torch.save(state, folder / "model_world_size_1_rank_0.pt")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("head", "lost"), [("token", "lm_head"), ("lm", "value head")])
def test_of_two_heads_the_other_is_a_loss_that_stops_prune(cli, tmp_path, out, head, lost):
    policy = {f"pretrained_model.{name}": tensor for name, tensor in expected(LLAMA).items()}
    source = fsdp_save(tmp_path / "ckpt", policy | HEAD)
    assert f"Dropped The model's {lost}" in cli("convert", source, out, "--head", head).out
    assert lost in " ".join(verify(out, source=source).losses)
    said = cli("prune", source, "--converted", out, "--yes", status=2)
    assert "--allow-lossy" in said.err
    assert (source / "model_world_size_1_rank_0.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_policy_keeps_both_of_its_heads(cli, tmp_path, out, tied):
    from transformers import AutoModelForCausalLM

    weights = {n: t for n, t in expected(LLAMA).items() if not (tied and n == "lm_head.weight")}
    policy = {f"pretrained_model.{name}": tensor for name, tensor in weights.items()}
    source = fsdp_save(tmp_path / "ckpt", policy | HEAD, tie_word_embeddings=tied)
    cli("convert", source, out)
    assert_same(load_tensors(out), weights | HEAD)
    assert read_json(out / "model.safetensors.index.json")["weight_map"].keys() == weights.keys()
    _, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    cli("convert", out, tmp_path / "again")
    assert_same(load_tensors(tmp_path / "again"), weights | HEAD)
    cli("prune", source, "--converted", out, "--yes")


def test_a_value_head_in_a_file_beside_an_adapter_is_the_models_head(tmp_path, out):
    change = adapter_folder(tmp_path / "adapter")
    save_file(HEAD, tmp_path / "adapter/value_head.safetensors")
    convert(tmp_path / "adapter", out, base=model_folder(tmp_path / "base"))
    got = load_tensors(out)
    assert_same(
        {"weight": got["score.weight"], "bias": got["score.bias"]},
        {name.rpartition(".")[2]: tensor for name, tensor in HEAD.items()},
    )
    wanted = expected(LLAMA)[f"{Q_PROJ}.weight"] + change
    np.testing.assert_allclose(got[f"{Q_PROJ}.weight"], wanted, atol=1e-5)


def test_an_unknown_file_of_weights_beside_a_model_is_a_loss(tmp_path, out):
    source = model_folder(tmp_path / "in")
    save_file({"projector.weight": noise(4, 4)}, source / "mm_projector.safetensors")
    assert "mm_projector.safetensors" in " ".join(convert(source, out, allow_lossy=True).losses)


@pytest.mark.slow
def test_nothing_is_skipped_by_a_part_of_its_name(tmp_path, out):
    import torch
    import torch.distributed.checkpoint as dcp

    names = "upscaler", "random_projection", "optimum", "loader_net", "rng_head"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in names})
    state = {"model": model.state_dict(), "reward_scale": torch.rand(3, 3)}
    with pytest.warns(UserWarning):
        dcp.save(state, checkpoint_id=tmp_path / "ckpt", no_dist=True)
    (tmp_path / "ckpt/config.json").write_text('{"model_type": "custom"}')
    report = convert(tmp_path / "ckpt", out, allow_lossy=True)
    assert_same(load_tensors(out), {n: t.numpy() for n, t in model.state_dict().items()})
    assert "reward_scale" in " ".join(report.losses)


def test_rows_that_the_tokenizer_has_ids_for_are_kept(tmp_path, out):
    case = copy_case(PADDED, tmp_path)
    write_tokenizer(case / "hf", 57)
    report = convert(case / "ckpt", out, hf_config=case / "hf")
    embedding = load_tensors(out)["model.embed_tokens.weight"]
    assert len(embedding) == read_json(out / "config.json")["vocab_size"] == 57
    assert (embedding[:50] == expected(PADDED)["model.embed_tokens.weight"]).all()
    assert "vocab_size is now 57" in " ".join(report.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("multiple", "lossy"), [(8, True), (64, False)])
def test_rows_beyond_the_runs_padding_are_a_loss(tmp_path, out, multiple, lossy):
    import torch

    case = copy_case(PADDED, tmp_path)
    args = Namespace(make_vocab_size_divisible_by=multiple, tensor_model_parallel_size=2)
    torch.save({"args": args}, case / "ckpt/iter_0000010/common.pt")
    losses = convert(case / "ckpt", out, hf_config=case / "hf", allow_lossy=lossy).losses
    assert ["Rows 50 to 127" in loss for loss in losses] == [True] * lossy


def test_the_way_back_keeps_the_adapter_that_merge_left_beside_the_model(cli, tmp_path, out):
    flags = "--backend", "fsdp", "--local_dir", CORPUS / "fsdp-lora/ckpt"
    cli("merge", *flags, "--lora", "beside", "--target_dir", tmp_path / "merged")
    assert (tmp_path / "merged/lora_adapter").is_dir()
    to_megatron(tmp_path / "merged", tmp_path / "megatron")
    convert(tmp_path / "megatron", out)
    got, base = load_tensors(out), load_tensors(tmp_path / "merged")
    name = "model.layers.0.mlp.up_proj.weight"
    gaps = [np.abs(t[name].astype("f4") - expected("fsdp-lora")[name]).max() for t in (got, base)]
    assert gaps[0] < gaps[1] / 10  # `merge` rounds to bfloat16.


def test_a_folder_that_still_has_pefts_names_merges(tmp_path, out):
    plain, a, b = expected(LLAMA), noise(2, 16), noise(16, 2)
    wrapped = {name.replace(Q_PROJ, f"{Q_PROJ}.base_layer"): t for name, t in plain.items()}
    wrapped |= {f"{Q_PROJ}.lora_A.default.weight": a, f"{Q_PROJ}.lora_B.default.weight": b}
    source = model_folder(tmp_path / "in", {f"base_model.model.{n}": t for n, t in wrapped.items()})
    convert(source, out, lora_alpha=6)
    plain[f"{Q_PROJ}.weight"] = plain[f"{Q_PROJ}.weight"] + 3 * b @ a
    assert_same(load_tensors(out), plain, atol=1e-5)


@pytest.mark.slow
def test_pefts_default_save_with_added_tokens_merges(tmp_path, out):
    import torch

    from support import hf_models

    model = hf_models.tiny("qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    model.config.name_or_path = model.name_or_path = str(tmp_path / "base")
    model.resize_token_embeddings(model.config.vocab_size + 4, mean_resizing=False)
    model = hf_models.adapted(model, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.warns(UserWarning, match="resized"):
        model.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", out, base=tmp_path / "base")
    ids = torch.tensor([[3, model.config.vocab_size - 1, 7]])
    hf_models.assert_logits(hf_models.load(out), hf_models.logits(model, ids), ids)


def test_shards_under_names_that_no_class_has_are_refused(tmp_path, out):
    case = copy_case("trainer-titan-llama3", tmp_path)
    edit_json(case / "hf/config.json", model_type="own_model", architectures=["OwnForCausalLM"])
    with pytest.raises(UnshardError, match="torchtitan"):
        convert(case / "ckpt", out, hf_config=case / "hf")


def test_a_stack_with_fewer_experts_than_the_config_is_refused(tmp_path, out):
    source = tmp_path / "in"
    source.mkdir()
    save_file({"layers.0.mlp.experts.up_proj": noise(4, 6, 8)}, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"model_type": "own", "num_experts": 8}))
    with pytest.raises(UnshardError, match="holds 4 experts, but the config has 8"):
        convert(source, out)


def test_a_source_that_is_saved_over_while_it_is_read_gives_no_model(tmp_path, out):
    source = copy_case("fsdp-v2-qwen2-tied", tmp_path) / "ckpt"
    shard = next(source.glob("model*rank_1.pt"))

    def save_over(done, total):
        shutil.copyfile(shard, tmp_path / "next")
        (tmp_path / "next").replace(shard)

    with pytest.raises(UnshardError, match="changed while it was read"):
        convert(source, out, progress=save_over, workers=1)
    assert not out.exists()


def test_verify_says_what_it_did_not_prove(cli, tmp_path, out):
    source = model_folder(tmp_path / "in", model_type="own", architectures=["OwnForCausalLM"])
    cli("convert", source, out)
    said = cli("verify", out, "--source", source).out
    assert "Not proven: OwnForCausalLM is not a registered architecture" in said
    assert "Not proven: That the source's bytes are as they were saved" in said


@pytest.mark.parametrize("bias", ["e_score_correction_bias", "expert_bias", "moe_statics.offset"])
def test_a_cast_keeps_a_routers_bias_under_any_name(tmp_path, out, bias):
    tensors = {f"layers.0.mlp.{bias}": noise(6), "layers.0.norm.weight": noise(6, seed=1)}
    source = model_folder(tmp_path / "in", tensors)
    (source / "config.json").write_text(json.dumps({"model_type": "own", "moe_num_experts": 6}))
    convert(source, out, dtype="bf16")
    got = load_tensors(out)
    assert got.pop("layers.0.norm.weight").dtype.name == "bfloat16"
    assert_same(got, {name: tensors[name] for name in got})


@pytest.mark.slow
def test_a_policy_keeps_its_heads_if_the_trainers_state_is_cut_off(cli, tmp_path, out):
    policy = {f"pretrained_model.{name}": tensor for name, tensor in expected(LLAMA).items()}
    source = fsdp_save(tmp_path / "ckpt", policy | HEAD)
    (source / "trainer_state.json").write_text('{"log_history": [{"objective/kl"')
    cli("convert", source, out)
    assert (out / "value_head.safetensors").exists()
    assert "value head" in cli("to-megatron", out, tmp_path / "megatron", status=2).err
