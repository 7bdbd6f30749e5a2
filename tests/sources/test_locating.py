"""Which checkpoint is meant by the folder that the user names."""

import os
import re
import shutil

import pytest

from support.corpus import CORPUS, assert_converted, edit_json, folder_of

DIST = "megatron-dist-qwen2-tied-tp2-pp2"
CRITIC = "megatron-dist-qwen2-critic"
RUN = "megatron-dist-llama-padded-run"
ZERO = "trainer-deepspeed-zero2-qwen3-aligned"
TRAINER = "trainer-deepspeed-zero2-qwen2-tied-bf16"
TRACKER = "latest_checkpointed_iteration.txt"
# A case in each of verl's layouts, the folder that holds its weights, and a file of it.
VERL = {
    "megatron 0.3": ("verl-legacy-qwen2-tied-tp2", "model", "mp_rank_01/model.pt"),
    "megatron 0.4.0": ("megatron-ranks-mistral-critic-tp2", "model", "mp_rank_00"),
    "megatron 0.4.1 to 0.8": (DIST, "dist_ckpt", ".metadata"),
    "megatron 0.9": ("megatron-dist-qwen3-verl09", "model/dist_ckpt", "__0_0.distcp"),
    "fsdp 0.4.0": ("fsdp-world1", ".", "model_world_size_1_rank_0.pt"),
    "fsdp 0.9": ("fsdp-v1-llama", ".", "model_world_size_2_rank_1.pt"),
}


def place(case, folder, part="ckpt"):
    return shutil.copytree(CORPUS / case / part, folder, dirs_exist_ok=True)


def state_without_weights(folder):
    return place("megatron-lora-ranks-tp2-pp2", folder, "ckpt/dist_ckpt")


def exported_only(folder):
    """What verl 0.7 saves through a bridge."""
    state_without_weights(folder / "dist_ckpt")
    place("megatron-lora-dist-tp2", folder / "huggingface", "base")


@pytest.fixture
def picks(cli, tmp_path):
    def run(given, case, picked, *flags):
        out = tmp_path / "picked"
        assert f"{picked} (" in cli("convert", given, out, *flags).out
        assert_converted(out, case)
        shutil.rmtree(out)

    return run


@pytest.mark.parametrize("layout", VERL)
def test_every_folder_of_a_verl_run_leads_to_its_latest_save(picks, tmp_path, layout):
    case, inner, part = VERL[layout]
    run = tmp_path / "checkpoints/project/experiment"
    actor = place(case, run / "global_step_20/actor")
    place(CRITIC, run / "global_step_5/actor")
    place(CRITIC, run / "global_step_100/actor")
    (run / TRACKER).write_text("20")
    (actor.parent / "data.pt").write_bytes(b"the data loader's state")
    if layout == "megatron 0.9":
        state_without_weights(actor / "optimizer/dist_ckpt")
        state_without_weights(actor / "extra/dist_ckpt")
    weights = actor / inner
    for given in tmp_path / "checkpoints", run, run / TRACKER, actor.parent, actor, weights:
        picks(given, case, weights)
    picks(weights / part, case, weights)


@pytest.mark.parametrize("case", [RUN, "megatron-ranks-llama-uneven-pp3"])
@pytest.mark.parametrize(
    ("save", "says"),
    [("iter_0000010", "10\n"), ("iter_0000000", "0"), ("release", "\ufeffrelease\r\n")],
)
def test_a_megatron_lm_run_is_read_at_the_tracked_iteration(picks, tmp_path, case, save, says):
    run = tmp_path / "run"
    place(case, run / save, "ckpt/iter_0000010")
    place(CRITIC, run / "iter_0000020", "ckpt/dist_ckpt")
    (run / TRACKER).write_text(says, encoding="utf-8")
    for given in run, run / save:
        picks(given, case, run / save, "--hf-config", CORPUS / case / "hf")


def test_a_megatron_bridge_run_is_found_below_its_experiment(picks, tmp_path):
    run = tmp_path / "nemo_experiments/default/checkpoints"
    save = place(DIST, run / "iter_0000300", "ckpt/dist_ckpt")
    (save / "run_config.yaml").write_text("model:\n  _target_: megatron.bridge.GPTModelProvider\n")
    (save / "tokenizer").mkdir()
    for file in save / "train_state.pt", run / "latest_train_state.pt":
        file.write_bytes(b"never read")
    (run / TRACKER).write_text("300")
    for given in tmp_path / "nemo_experiments", run, save:
        picks(given, DIST, save, "--hf-config", CORPUS / DIST / "ckpt/huggingface")


@pytest.mark.parametrize(("cwd", "given"), [("dist_ckpt", "."), ("huggingface", ".."), (".", ".")])
def test_relative_paths_find_the_config_too(cli, out, tmp_path, monkeypatch, cwd, given):
    monkeypatch.chdir(place(DIST, tmp_path / "actor") / cwd)
    cli("convert", given, out)
    assert_converted(out, DIST)


def test_adapters_named_as_the_working_folder_are_found(cli, out, monkeypatch):
    case = CORPUS / "megatron-lora-ranks-tp2-pp2"
    monkeypatch.chdir(case / "ckpt/adapter_checkpoint")
    cli("convert", ".", out, "--base", case / "base", "--lora-alpha", "6")
    assert_converted(out, case.name)


def test_an_actor_and_a_critic_are_both_listed(refused, tmp_path):
    step = tmp_path / "global_step_5"
    place(DIST, step / "actor")
    place(CRITIC, step / "critic")
    refused(step, words=["several", str(step / "actor"), str(step / "critic")])


@pytest.mark.parametrize("fault", ["exported only", "no weights", "unfinished"])
def test_a_critic_does_not_stand_in_for_an_actor_without_shards(refused, tmp_path, fault):
    step = tmp_path / "global_step_5"
    place(CRITIC, step / "critic")
    if fault == "exported only":
        exported_only(step / "actor")
    elif fault == "no weights":
        state_without_weights(step / "actor/dist_ckpt")
    else:
        (place(DIST, step / "actor") / "dist_ckpt/.metadata").unlink()
    refused(step, words=["several", str(step / "actor"), str(step / "critic")])


def test_saves_without_a_tracker_are_listed(refused, tmp_path):
    saves = [place(DIST, tmp_path / f"run/global_step_{step}/actor") for step in (1, 2, 3)]
    refused(tmp_path / "run", words=map(str, saves))


@pytest.mark.parametrize("says", ["30", "", "latest"])
def test_a_tracker_that_names_no_save_gets_the_list(refused, tmp_path, says):
    run = place(RUN, tmp_path / "run")
    (run / TRACKER).write_text(says)
    refused(run, words=[TRACKER, repr(says), str(run / "iter_0000010")])


def test_shards_are_preferred_to_exports_and_earlier_outputs(picks, tmp_path):
    actor = place(DIST, tmp_path / "global_step_5/actor")
    for folder in actor / "huggingface", actor / "merged", actor.parent / "hf":
        place(DIST, folder, "expected")
    picks(actor.parent, DIST, actor / "dist_ckpt")


def test_links_and_loops_of_links_count_once(picks, tmp_path):
    run = tmp_path / "run"
    actor = place(DIST, run / "global_step_5/actor")
    (run / "latest").symlink_to("global_step_5")
    (run / "loop").symlink_to("loop")
    (actor / "up").symlink_to(run)
    picks(run, DIST, actor / "dist_ckpt")


def test_a_folder_that_cannot_be_listed_is_named(refused, picks, tmp_path, monkeypatch):
    def listdir(folder, real=os.listdir):
        if os.path.basename(folder) in ("lost+found", "private"):
            raise PermissionError(13, "Permission denied")
        return real(folder)

    monkeypatch.setattr(os, "listdir", listdir)
    actor = place(DIST, tmp_path / "disk/actor")
    (tmp_path / "disk/lost+found").mkdir()
    picks(tmp_path / "disk", DIST, actor / "dist_ckpt")
    (tmp_path / "other/private").mkdir(parents=True)
    refused(tmp_path / "other", words=["private", "Permission denied"])


def test_an_archive_does_not_stand_for_the_checkpoint_beside_it(refused, tmp_path):
    run = place(RUN, tmp_path / "run")
    (run / "iter_0000005.tar").write_bytes(b"an earlier save")
    refused(run / "iter_0000005.tar", words=["iter_0000005.tar", "unpack"])


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent", "does not exist"), ("x" * 300, "cannot be opened"), (".", "holds no checkpoint")],
)
def test_a_path_with_no_checkpoint_is_named(refused, tmp_path, name, words):
    refused(tmp_path / name, words=[str(tmp_path / name), words])


def test_a_save_without_weights_says_where_they_are(refused, tmp_path):
    old, new = tmp_path / "old", place("megatron-dist-qwen3-verl09", tmp_path / "new")
    exported_only(old)
    refused(old / "dist_ckpt", words=str(old / "huggingface"))
    state_without_weights(new / "optimizer/dist_ckpt")
    refused(new / "optimizer", words=["no model weights", str(new / "model/dist_ckpt")])
    shutil.rmtree(old / "huggingface")
    refused(old, words=["no model weights", "save contents"])


def test_a_scripts_own_metadata_json_does_not_make_it_megatron(cli, out, tmp_path):
    folder = place("fsdp-dcp", tmp_path / "step_7")
    (folder / "metadata.json").write_text('{"step": 7}')
    cli("convert", folder, out, "--hf-config", CORPUS / "fsdp-dcp/hf_config")
    assert_converted(out, "fsdp-dcp")


def test_zarr_is_refused_by_name(refused, tmp_path):
    folder = place(DIST, tmp_path / "actor") / "dist_ckpt"
    edit_json(folder / "metadata.json", sharded_backend="zarr")
    for file in folder / ".metadata", *folder.glob("*.distcp"):
        file.unlink()
    refused(folder, words=["zarr", "--ckpt-format torch_dist"])


def test_a_long_run_lists_its_latest_saves_in_step_order(refused, tmp_path):
    steps = range(5, 130, 5)
    for step in steps:
        (tmp_path / f"run/step-{step}").mkdir(parents=True)
        for file in (CORPUS / "fsdp-dcp/ckpt").iterdir():
            shutil.copy(file, tmp_path / f"run/step-{step}")
    message = refused(tmp_path / "run", words="--all")
    assert [int(step) for step in re.findall(r"/step-(\d+)", message)] == list(steps[-10:])


@pytest.mark.parametrize(
    ("pointer", "says"),
    [
        ("latest", "warm_up"),
        ("latest", "\ufeffwarm_up\r\n"),
        ("LATEST.txt", "/an/earlier/place/warm_up/"),
        ("LATEST", None),
    ],
)
def test_a_run_is_read_at_the_save_that_its_pointer_names(picks, tmp_path, pointer, says):
    run, ckpt = tmp_path / "run", folder_of(ZERO) / "ckpt/_actor"
    save = shutil.copytree(ckpt / "global_step2", run / "warm_up")
    place("fsdp-dcp", run / "global_step9")
    shutil.copy(folder_of(ZERO) / "hf/config.json", run)
    if says:
        (run / pointer).write_text(says, encoding="utf-8")
    else:
        (run / pointer).symlink_to(save.name)
    for given in run, *[run / pointer] * bool(says), *[save] * (pointer == "latest"):
        picks(given, ZERO, save)


@pytest.mark.parametrize("linked", [False, True])
def test_a_pointer_to_a_deleted_save_gets_the_list(refused, tmp_path, linked):
    run = shutil.copytree(folder_of(ZERO) / "ckpt/_actor", tmp_path / "run")
    (run / "latest").unlink()
    (run / "latest").symlink_to("global_step3") if linked else (run / "latest").write_text(
        "global_step3"
    )
    refused(run, words=["'global_step3'", str(run / "global_step2")])


def test_a_trainers_save_whose_shards_were_deleted_is_read_from_its_export(cli, tmp_path, out):
    ignore = shutil.ignore_patterns("global_step2")
    save = shutil.copytree(
        folder_of(TRAINER) / "ckpt/checkpoint-2", tmp_path / "save", ignore=ignore
    )
    assert f"{save} (hf)" in cli("convert", save, out).out


def test_an_earlier_step_does_not_stand_in_for_one_that_was_only_exported(refused, tmp_path):
    run = shutil.copytree(folder_of(TRAINER) / "ckpt", tmp_path / "run")
    shutil.copytree(folder_of(TRAINER) / "expected", run / "checkpoint-10")
    refused(run, words=["several", str(run / "checkpoint-2"), str(run / "checkpoint-10")])


def test_megatron_swifts_saves_of_hf_weights_are_read(cli, tmp_path, out):
    run = tmp_path / "run"
    for name in "checkpoint-3", "checkpoint-7", "checkpoint-7-merged":
        save = place(DIST, run / name, "expected")
        (save / "iter_0000007").mkdir()
        (save / "iter_0000007/common.pt").write_bytes(b"never read")
        (save / TRACKER).write_text("7")
    (run / "last-checkpoint").symlink_to(run / "checkpoint-7")
    assert f"{run / 'checkpoint-7'} (hf)" in cli("convert", run, out).out
    assert_converted(out, DIST)
    assert "2 converted, 0 skipped, 0 failed" in cli("convert", run, run / "all", "--all").out
