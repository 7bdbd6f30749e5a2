"""`prune` deletes one save's own files, and only once the model is proven to hold its weights."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    CASES,
    CORPUS,
    assert_converted,
    case_args,
    copy_case,
    edit_json,
    folder_of,
    read_json,
    snapshot,
)
from support.damage import members, zipped
from support.faults import flip
from unshard.tools import prune as pruning

CASE = "fsdp-v1-llama"
WHOLE = "trainer-hf-fsdp1-full-llama"
ZERO2 = "trainer-deepspeed-zero2-qwen2-tied-bf16"
OWN = re.compile(r".*\.pt|.*\.distcp|(.*/)?\.metadata|.*/metadata\.json")
STATE = CORPUS / "megatron-lora-ranks-tp2-pp2" / "ckpt" / "dist_ckpt"  # It holds no weights.


@pytest.fixture
def ckpt(cli, tmp_path, out):
    """A checkpoint that was converted to `out`."""
    folder = copy_case(CASE, tmp_path) / "ckpt"
    cli("convert", folder, out)
    return folder


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_shard_optimizer_and_rng_file_goes_and_nothing_else(cli, tmp_path, out, case):
    ckpt = copy_case(case, tmp_path) / "ckpt"
    for folder in [ckpt, *(path for path in ckpt.rglob("*") if path.is_dir())]:
        add(folder, "notes.txt", "model.pt.bak")
    before = snapshot(ckpt)
    cli("convert", ckpt, out, *case_args(case))
    lossy = ["--allow-lossy"] * ("lora" in case)
    cli("prune", ckpt, "--converted", out, *case_args(case), "--yes", *lossy)
    assert snapshot(ckpt) == {
        name: data for name, data in before.items() if not OWN.fullmatch(name)
    }
    assert_converted(out, case)


def test_without_yes_it_lists_the_files_and_advises_logits(cli, ckpt, out):
    before = snapshot(ckpt)
    shown = cli("prune", ckpt, "--converted", out).out
    listed = [line.split()[0] for line in shown.splitlines() if line.startswith(str(ckpt))]
    assert listed == sorted(map(str, ckpt.glob("*.pt")))
    assert "--logits" in shown and "Nothing is deleted" in shown
    assert snapshot(ckpt) == before


@pytest.mark.parametrize(
    ("case", "inner", "state"),
    [
        (
            "verl-legacy-qwen2-tied-tp2",
            "model",
            [
                "optim/optim.pt",
                "optim/distrib_optim_pp0_tp1_cp0_dp0.pt",
                "rng_states/rng_states_0.pt",
            ],
        ),
        (
            "megatron-dist-qwen3-verl09",
            "model/dist_ckpt",
            ["optimizer/dist_ckpt", "extra/dist_ckpt"],
        ),
        ("megatron-dist-qwen2-critic", "dist_ckpt", ["optimizer/dist_ckpt"]),
        ("fsdp-world1", ".", []),
    ],
)
@pytest.mark.parametrize("innermost", [False, True])
def test_verls_state_goes_and_other_roles_and_steps_stay(
    cli, tmp_path, case, inner, state, innermost
):
    run = tmp_path / "run"
    actor = run / "global_step_2" / "actor"
    shutil.copytree(CORPUS / case / "ckpt", actor)
    for name in state:
        shutil.copytree(STATE, actor / name) if "dist_ckpt" in name else add(actor, name)
    shutil.copytree(actor, actor.with_name("critic"))
    shutil.copytree(actor.parent, run / "global_step_1")
    add(actor.parent, "data.pt", "optim/optim.pt")
    model = tmp_path / "model"
    cli("convert", actor, model)
    assert "several" in cli("prune", actor.parent, "--converted", model, "--yes", status=2).err
    before = snapshot(run)
    cli("prune", actor / inner if innermost else actor, "--converted", model, "--yes")
    gone = {n for n in before if n.startswith("global_step_2/actor/") and OWN.fullmatch(n)}
    assert snapshot(run).keys() == before.keys() - gone


def test_only_the_latest_of_megatrons_iterations_goes(cli, tmp_path, out):
    case = "megatron-ranks-llama-uneven-pp3"
    run = copy_case(case, tmp_path) / "ckpt"
    add(run / "iter_0000010", "mp_rank_00_001/distrib_optim.pt")
    earlier = snapshot(shutil.copytree(run / "iter_0000010", run / "iter_0000005"))
    cli("convert", run, out, *case_args(case))
    cli("prune", run, "--converted", out, "--yes")
    assert (snapshot(run / "iter_0000010"), snapshot(run / "iter_0000005")) == ({}, earlier)


def test_state_that_is_linked_or_belongs_to_another_format_stays(cli, tmp_path, ckpt, out):
    add(tmp_path, "shared/optim.pt", f"{CASE}/optim/optim.pt")
    cli("prune", ckpt.rename(ckpt.with_name("model")), "--converted", out, "--yes")
    legacy = copy_case("verl-legacy-qwen2-tied-tp2", tmp_path) / "ckpt"
    (legacy / "optim").symlink_to(tmp_path / "shared")
    cli("convert", legacy, legacy / "huggingface")
    cli("prune", legacy, "--converted", legacy / "huggingface", "--yes")
    assert_converted(legacy / "huggingface", "verl-legacy-qwen2-tied-tp2")
    assert sorted(tmp_path.rglob("*.pt")) == [
        tmp_path / CASE / "optim" / "optim.pt",
        tmp_path / "shared" / "optim.pt",
    ]


def test_a_path_through_a_link_and_back_deletes_what_was_verified(cli, tmp_path, ckpt, out):
    decoy = shutil.copytree(ckpt, tmp_path / "ckpt")
    (tmp_path / "link").symlink_to(ckpt)
    cli("prune", tmp_path / "link" / ".." / "ckpt", "--converted", out, "--yes")
    assert not list(ckpt.glob("*.pt"))
    assert snapshot(decoy) == snapshot(CORPUS / CASE / "ckpt")


@pytest.mark.parametrize(
    "damage",
    [
        lambda out: flip(out / "model.safetensors", -3),
        lambda out: os.truncate(out / "model.safetensors", 9000),
        lambda out: (out / "config.json").unlink(),
        lambda out: edit_json(out / "config.json", rms_norm_eps=0.5),
        lambda out: edit_json(out / "config.json", drop=["hidden_size"]),
        shutil.rmtree,
    ],
    ids=["flipped", "cut", "no config", "wrong config", "partial config", "absent"],
)
def test_nothing_is_deleted_for_a_model_that_is_not_whole(cli, ckpt, out, damage):
    damage(out)
    cli("prune", ckpt, "--converted", out, "--yes", "--allow-lossy", status=2)
    assert snapshot(ckpt) == snapshot(CORPUS / CASE / "ckpt")


@pytest.mark.parametrize(
    ("case", "flags", "word"),
    [
        (CASE, ["--dtype", "float16"], "cast"),
        ("fsdp-lora", [], "merged"),
        ("fsdp-lora", ["--lora", "adapter"], "only the adapter"),
        ("fsdp-critic", ["--head", "sequence", "--allow-lossy"], "bias"),
    ],
)
@pytest.mark.parametrize("recorded", [True, False])
def test_a_model_that_holds_less_needs_allow_lossy(cli, tmp_path, out, case, flags, word, recorded):
    ckpt = copy_case(case, tmp_path) / "ckpt"
    cli("convert", ckpt, out, *flags)
    if not recorded:
        (out / "unshard.json").unlink()
    message = cli("prune", ckpt, "--converted", out, "--yes", status=2).err
    assert word in message and "--allow-lossy" in message
    assert snapshot(ckpt) == snapshot(CORPUS / case / "ckpt")
    cli("prune", ckpt, "--converted", out, "--yes", "--allow-lossy")
    assert not list(ckpt.glob("*.pt"))


def test_a_wider_dtype_loses_nothing(cli, tmp_path, out):
    ckpt = copy_case("megatron-dist-qwen2-tied-tp2-pp2", tmp_path) / "ckpt"
    cli("convert", ckpt, out, "--dtype", "float32")
    cli("prune", ckpt, "--converted", out, "--yes")
    assert not snapshot(ckpt / "dist_ckpt")


def test_the_model_is_synced_before_anything_is_deleted(cli, ckpt, out, monkeypatch):
    synced, files = set(), list(ckpt.glob("*.pt"))

    def note(fd):
        if all(map(Path.exists, files)):
            synced.add(os.fstat(fd).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    cli("prune", ckpt, "--converted", out, "--yes")
    assert synced >= {path.stat().st_ino for path in (out.parent, out, *out.iterdir())}
    assert not any(map(Path.exists, files))


def test_a_save_that_lands_during_the_verification_is_kept(cli, ckpt, out, monkeypatch):
    def verify_then_save(*args, verify=pruning.against_source):
        result = verify(*args)
        (ckpt / "model_world_size_2_rank_0.pt").write_text("newer")
        return result

    monkeypatch.setattr(pruning, "against_source", verify_then_save)
    assert "changed" in cli("prune", ckpt, "--converted", out, "--yes", status=2).err
    assert snapshot(ckpt).keys() == snapshot(CORPUS / CASE / "ckpt").keys()


def test_a_model_is_never_pruned(cli, ckpt, out):
    before = snapshot(out)
    assert "no shards" in cli("prune", out, "--converted", out, "--yes", status=2).err
    assert snapshot(out) == before


def head_beside(save):
    head = np.full((1, 24), 0.5, np.float32)
    weights = {"v_head.summary.weight": head, "v_head.summary.bias": head[0, :1]}
    save_file(weights, save / "value_head.safetensors")


def weights_beside(save):
    save_file({"shadow": np.ones(3, np.float32)}, save / "ema.safetensors")


@pytest.mark.parametrize(
    ("prepare", "flags", "word"),
    [
        (head_beside, ["--head", "lm"], "value head is left out"),
        (head_beside, ["--head", "token"], "lm_head is left out"),
        (weights_beside, ["--allow-lossy"], "ema.safetensors"),
    ],
)
def test_whatever_was_left_out_needs_allow_lossy(cli, tmp_path, out, prepare, flags, word):
    save = copy_case(WHOLE, tmp_path) / "ckpt/checkpoint-2"
    prepare(save)
    assert word in cli("convert", save, out, *flags).out
    assert_kept_for(cli, save, out, word)
    assert not (save / "pytorch_model_fsdp.bin").exists()


def assert_kept_for(cli, ckpt, out, word):
    """Until the loss is accepted."""
    before = snapshot(ckpt)
    message = cli("prune", ckpt, "--converted", out, "--yes", status=2).err
    assert word in message and "--allow-lossy" in message
    assert snapshot(ckpt) == before
    cli("prune", ckpt, "--converted", out, "--yes", "--allow-lossy")


def test_rows_beyond_the_vocabulary_need_allow_lossy(cli, tmp_path, out):
    ckpt = copy_case("megatron-dist-qwen2-tied-tp2-pp2", tmp_path) / "ckpt"
    config = ckpt / "huggingface/config.json"
    edit_json(config, vocab_size=read_json(config)["vocab_size"] - 5)
    assert "--allow-lossy" in cli("convert", ckpt, out, status=2).err
    cli("convert", ckpt, out, "--allow-lossy")
    assert_kept_for(cli, ckpt, out, "of the embedding are left out")


def test_a_quantised_model_needs_allow_lossy(cli, ckpt, tmp_path):
    cli("convert", ckpt, tmp_path / "fp8", "--quantize", "fp8")
    assert_kept_for(cli, ckpt, tmp_path / "fp8", "quantised")


def test_copies_that_drifted_apart_need_allow_lossy(cli, tmp_path, out):
    ckpt = copy_case(ZERO2, tmp_path) / "ckpt/checkpoint-2"
    path = ckpt / "global_step2/mp_rank_00_model_states.pt"
    held = members(path.read_bytes())
    path.write_bytes(zipped(held | {"data/0": bytes([held["data/0"][0] ^ 1]) + held["data/0"][1:]}))
    assert "--allow-mismatch" in cli("convert", ckpt, out, status=2).err
    cli("convert", ckpt, out, "--allow-mismatch")
    assert_kept_for(cli, ckpt, out, "the first is used")


def stop_after(count, monkeypatch):
    """As a signal does, once that many files are deleted."""
    left, unlink = iter(range(count)), Path.unlink

    def counted(path, missing_ok=False):
        if next(left, None) is None:
            raise KeyboardInterrupt
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", counted)


@pytest.mark.parametrize(
    ("case", "given"),
    [
        (CASE, "."),
        (CASE, "model_world_size_2_rank_0.pt"),
        (ZERO2, "."),
        ("trainer-automodel-qwen3-tied", "epoch_0_step_1/model"),
        ("megatron-dist-qwen2-tied-tp2-pp2", "."),
    ],
)
def test_a_second_run_finishes_one_that_was_stopped(cli, tmp_path, out, monkeypatch, case, given):
    whole = copy_case(case, tmp_path) / "ckpt"
    before = snapshot(whole)
    cli("convert", whole, out)
    cli("prune", whole / given, "--converted", out, "--yes")
    after = snapshot(whole)
    for count in range(len(before) - len(after) + 1):
        ckpt = copy_case(case, tmp_path / str(count)) / "ckpt"
        with monkeypatch.context() as patch:
            stop_after(count, patch)
            stopped = cli("prune", ckpt / given, "--converted", out, "--yes", status=2)
        assert "interrupted" in stopped.err
        assert len(before.keys() - snapshot(ckpt).keys()) == count
        assert "earlier run" in cli("prune", ckpt / given, "--converted", out, "--yes").out
        assert snapshot(ckpt) == after
    assert_converted(out, case)


@pytest.mark.parametrize("changed", ["model", "config", "checkpoint"])
def test_a_stopped_run_vouches_for_nothing_that_changed(cli, ckpt, out, monkeypatch, changed):
    with monkeypatch.context() as patch:
        stop_after(3, patch)
        cli("prune", ckpt, "--converted", out, "--yes", status=2)
    if changed == "config":
        (out / "config.json").unlink()
    else:
        path = out / "model.safetensors" if changed == "model" else max(ckpt.glob("*.pt"))
        flip(path, -3)
        os.utime(path, (1, 1))
    before = snapshot(ckpt)
    cli("prune", ckpt, "--converted", out, "--yes", status=2)
    assert snapshot(ckpt) == before


def test_finishing_a_stopped_run_touches_no_other_save(cli, tmp_path, monkeypatch):
    for step in (1, 2):
        shutil.copytree(CORPUS / CASE / "ckpt", tmp_path / f"run/global_step_{step}")
    first, out = tmp_path / "run/global_step_1", tmp_path / "out"
    cli("convert", first, out)
    with monkeypatch.context() as patch:
        stop_after(3, patch)
        cli("prune", first, "--converted", out, "--yes", status=2)
    cli("prune", tmp_path / "run", "--converted", out, "--yes")
    assert not list(first.glob("*.pt"))
    assert snapshot(tmp_path / "run/global_step_2") == snapshot(CORPUS / CASE / "ckpt")


@pytest.mark.parametrize(
    ("weights", "state"),
    [
        ("pytorch_model_fsdp_0", ["optimizer_0", "rng_state_0.pth", "scheduler.pt"]),
        ("pytorch_model_fsdp_0", ["optimizer_0_rank0.bin", "random_states_0.pkl", "scaler.pt"]),
        ("model", ["optim", "rng/rng_dp_rank_0.pt"]),
        ("weights", ["optimizer"]),
        ("weights/model", ["optimizer/optim"]),
    ],
)
def test_the_state_of_accelerate_and_nemo_goes(cli, tmp_path, out, weights, state):
    save, config = tmp_path / "run/step_5", CORPUS / "fsdp-dcp/hf_config"
    shutil.copytree(CORPUS / "fsdp-dcp/ckpt", save / weights)
    moments = folder_of("trainer-automodel-qwen3-tied") / "ckpt/epoch_0_step_1/optim"
    for name in state:
        add(save, name) if "." in name else shutil.copytree(moments, save / name)
    add(save, "config.yaml")
    other = snapshot(shutil.copytree(save, save.with_name("step_4")))
    cli("convert", save, out, "--hf-config", config)
    cli("prune", save, "--converted", out, "--yes")
    assert (list(snapshot(save)), snapshot(save.with_name("step_4"))) == (["config.yaml"], other)


def test_a_mismatch_that_the_conversion_accepted_still_stops_prune(cli, tmp_path, out):
    ckpt = copy_case("megatron-ranks-qwen3-tp4-two-kv-heads", tmp_path) / "ckpt"
    shutil.copyfile(next(ckpt.rglob("mp_rank_00/*.pt")), next(ckpt.rglob("mp_rank_03/*.pt")))
    cli("convert", ckpt, out, *case_args(ckpt.parent), "--allow-mismatch")
    assert_kept_for(cli, ckpt, out, "a copy of the other")


@pytest.mark.parametrize("flags", [[], ["--dtype", "fp32"]], ids=str)
def test_the_only_fp32_copy_is_not_replaced_by_what_pruning_left(cli, tmp_path, out, flags):
    ckpt = copy_case(ZERO2, tmp_path) / "ckpt"
    cli("convert", ckpt, out, *flags)
    cli("prune", ckpt, "--converted", out, "--yes")
    assert "for good" in cli("convert", ckpt, out, *flags, "--overwrite", status=2).err
    assert_converted(out, ZERO2)
