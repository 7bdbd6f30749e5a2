"""`prune` deletes one save's own files, and only once the model is proven to hold its weights."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support.corpus import (
    CASES,
    CORPUS,
    assert_converted,
    case_args,
    copy_case,
    edit_json,
    snapshot,
)
from support.faults import flip
from unshard.tools import pruning

CASE = "fsdp-v1-llama"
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
        ("fsdp-critic", ["--head", "sequence"], "bias"),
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
