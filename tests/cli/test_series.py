"""`convert --all` converts each save of a run once, and again only if it is no longer the same."""

import os
import shutil
import time

import pytest
from safetensors.numpy import load_file, save_file

from support.corpus import assert_converted, case_args, edit_json, folder_of, snapshot
from support.faults import flip

ACTOR, CRITIC, OTHER = "fsdp-v1-llama", "fsdp-critic", "fsdp-hsdp-qwen3"
ZERO = "trainer-deepspeed-zero2-qwen2-tied-bf16"


def place(case, to, part="ckpt"):
    return shutil.copytree(folder_of(case) / part, to)


def lines(result, word):
    return [line.split()[1].rstrip(":") for line in result.out.splitlines() if line[:5] == word]


@pytest.fixture
def run(tmp_path):
    for step, case in (5, ACTOR), (10, OTHER):
        place(case, tmp_path / f"run/global_step_{step}/actor")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("10")
    return tmp_path / "run"


def test_a_second_run_converts_only_the_new_saves(cli, run, out):
    first = cli("convert", run, out, "--all")
    assert lines(first, "Wrote") == [str(out / f"global_step_{step}") for step in (5, 10)]
    place(ACTOR, run / "global_step_100/actor")
    waiting = cli("convert", run, out, "--all")
    assert "is not finished" in waiting.out and "1 left for later" in waiting.out
    assert not (out / "global_step_100").exists()
    (run / "latest_checkpointed_iteration.txt").write_text("100")
    second = cli("convert", run, out, "--all", "--overwrite")
    assert lines(second, "Wrote") == [str(out / "global_step_100")]
    assert "1 converted, 2 skipped, 0 failed" in second.out
    for step, case in (5, ACTOR), (10, OTHER), (100, ACTOR):
        assert_converted(out / f"global_step_{step}", case)


def test_a_bad_save_sets_the_status_and_stops_no_other(cli, run, out):
    shard = run / "global_step_5/actor/model_world_size_2_rank_1.pt"
    shard.rename(run / "aside")
    (run / "global_step_7").mkdir()
    result = cli("convert", run, out, "--all", status=2)
    assert "lacks rank 1" in result.err and "global_step_7 holds no checkpoint" in result.err
    assert os.listdir(out) == ["global_step_10"]
    (run / "aside").rename(shard)
    (run / "global_step_7").rmdir()
    assert lines(cli("convert", run, out, "--all"), "Wrote") == [str(out / "global_step_5")]


def test_roles_get_folders_of_their_own(cli, run, out):
    place(CRITIC, run / "global_step_10/critic")
    cli("convert", run, out, "--all")
    made = {"5/actor": ACTOR, "10/actor": OTHER, "10/critic": CRITIC}
    for name, case in made.items():
        assert_converted(out / f"global_step_{name}", case)
    assert "3 skipped" in cli("convert", run, out, "--all").out


@pytest.mark.parametrize(
    ("case", "save", "earlier"),
    [
        (ZERO, "checkpoint-2", "checkpoint-1"),
        ("trainer-deepspeed-zero3-llama-frozen", "_actor/global_step2", "warm_up"),
        ("trainer-deepspeed-zero3-qwen2-lora", "checkpoint-2", "checkpoint-1"),
        ("trainer-titan-llama3", "checkpoint/step-2", "step-1"),
        ("trainer-automodel-qwen3-tied", "epoch_0_step_1", "epoch_0_step_0"),
        ("trainer-megatron-fsdp-llama", "iter_0000002", "iter_0000001"),
        ("megatron-dist-llama-padded-run", "iter_0000010", "iter_0000005"),
    ],
)
def test_each_trainers_run_converts_into_a_folder_inside_it(cli, tmp_path, case, save, earlier):
    run = place(case, tmp_path / "run")
    shutil.copytree(run / save, (run / save).with_name(earlier))
    (run / "best").symlink_to(run / save)
    command = "convert", run, run / "hf", "--all", *case_args(case)
    cli(*command)
    assert sorted(os.listdir(run / "hf")) == sorted([earlier, (run / save).name])
    for folder in (run / "hf").iterdir():
        assert_converted(folder, case)
    assert "0 converted, 2 skipped" in cli(*command).out


def test_the_runs_own_config_serves_every_save(cli, tmp_path, out):
    case = "trainer-titan-llama3"
    run = place(case, tmp_path / "run")
    shutil.copy(folder_of(case) / "hf/config.json", run)
    cli("convert", run, out, "--all")
    assert_converted(out / "step-2", case)


def change_last_value(path):
    """Far from a tensor's start, where no sample looks, and with the file's time kept."""
    tensors = load_file(path)
    max(tensors.values(), key=lambda tensor: tensor.size).reshape(-1)[-1] += 1
    status = path.stat()
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change", ["source", "values", "cut", "config", "options", "tokenizer", "template"]
)
def test_an_output_that_is_not_the_saves_is_not_skipped(cli, tmp_path, out, change):
    save = place(ACTOR, tmp_path / "run/checkpoint-1", "expected")
    (save / "chat_template.jinja").write_text("{{ messages }}")
    command, model = ["convert", save.parent, out, "--all"], out / save.name
    cli(*command)
    if change == "source":
        change_last_value(save / "model.safetensors")
    elif change == "values":
        time.sleep(0.02)  # File times have the resolution of the kernel's clock.
        change_last_value(model / "model.safetensors")
    elif change == "cut":
        os.truncate(model / "model.safetensors", 5000)
    elif change == "config":
        edit_json(model / "config.json", rms_norm_eps=0.5)
    elif change == "template":
        (save / "chat_template.jinja").write_text("{{ messages[0] }}")
    elif change == "tokenizer":
        (save / "tokenizer_config.json").write_text("{}")
    else:
        command += "--dtype", "fp16"
    before = snapshot(out)
    assert "--overwrite" in cli(*command, status=2).err
    assert snapshot(out) == before
    assert "1 converted" in cli(*command, "--overwrite").out
    cli("verify", model, "--source", save)


@pytest.mark.parametrize(("case", "part"), [(ZERO, "ckpt/checkpoint-2"), (ACTOR, "ckpt")])
def test_the_model_of_a_pruned_save_is_never_replaced(cli, tmp_path, out, case, part):
    save = place(case, tmp_path / "run/checkpoint-2", part)
    cli("convert", save.parent, out, "--all")
    cli("prune", save, "--converted", out / save.name, "--yes")
    assert "shards are gone" in cli("convert", save.parent, out, "--all", "--overwrite").out
    assert_converted(out / save.name, case)


def test_masters_are_not_replaced_by_the_16_bit_weights_that_are_left(cli, tmp_path, out):
    run = place(ZERO, tmp_path / "run")
    cli("convert", run, out, "--all")
    for path in list(run.rglob("*optim_states.pt")):
        path.unlink()
    assert "1 skipped" in cli("convert", run, out, "--all", "--overwrite").out
    assert_converted(out / "checkpoint-2", ZERO)


def test_what_is_no_run_or_no_series_is_refused(cli, refused, run):
    refused(run / "global_step_5", "--all", words=["no saves", "leave out --all"])
    refused(run / "absent", "--all", words="not a folder")
    refused(run, "--all", "--push", "me/model", words="--push is for one model")
    assert "the run itself" in cli("convert", run, run, "--all", status=2).err


def test_a_current_output_is_known_by_its_digest_alone(cli, run, out, monkeypatch):
    cli("convert", run, out, "--all")
    monkeypatch.delattr("unshard.tools.convert_all.distances")
    assert "0 converted, 2 skipped" in cli("convert", run, out, "--all").out


def test_an_output_that_was_not_synced_is_compared_whole(cli, run, out):
    cli("convert", run, out, "--all", "--no-fsync")
    flip(out / "global_step_5/model.safetensors", -1)
    os.utime(
        out / "global_step_5/unshard.json"
    )  # No time shows the damage now, as after a power cut.
    assert "differs" in cli("convert", run, out, "--all", status=2).err


@pytest.mark.parametrize(
    ("case", "save", "newest", "last"),
    [
        (ZERO, "checkpoint-2", "checkpoint-3", "trainer_state.json"),
        ("trainer-titan-llama3", "checkpoint/step-2", "step-3", ".metadata"),
    ],
)
def test_a_save_without_its_last_file_is_left_for_later(
    cli, tmp_path, out, case, save, newest, last
):
    run = place(case, tmp_path / "run")
    (run / save / last).touch()
    (shutil.copytree(run / save, (run / save).with_name(newest)) / last).unlink()
    assert f"no {last} yet" in cli("convert", run, out, "--all", *case_args(case)).out
    assert os.listdir(out) == [(run / save).name]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (["--last", "2"], [30, 100]),
        (["--last", "9"], [10, 20, 30, 100]),
        (["--steps", "20:30"], [20, 30]),
        (["--steps", "10::20"], [10, 30]),
        (["--steps", "::20"], [20, 100]),
        (["--steps", ":30", "--last", "1"], [30]),
    ],
)
def test_last_and_steps_choose_among_the_finished_saves(cli, tmp_path, out, flags, steps):
    for step in 10, 20, 30, 100, 200:
        place(ACTOR, tmp_path / f"run/global_step_{step}/actor")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("100")
    cli("convert", tmp_path / "run", out, "--all", *flags)
    assert sorted(os.listdir(out)) == sorted(f"global_step_{step}" for step in steps)


def test_a_bad_choice_of_saves_is_refused(refused, run):
    refused(run, "--all", "--steps", "6:9", words=["selects no save", "5, 10"])
    refused(run, "--all", "--steps", "5", words="FROM:TO")
    refused(run, "--all", "--steps", "::0", words="FROM:TO")
    refused(run, "--all", "--last", "0", words="from 1 up")
    refused(run, "--last", "1", words="--all")


def test_overwrite_keeps_the_only_full_precision_copy_of_a_pruned_save(cli, tmp_path, out):
    save = place(ZERO, tmp_path / "run") / "checkpoint-2"
    cli("convert", save, out)
    cli("prune", save, "--converted", out, "--yes")
    assert "--allow-lossy" in cli("convert", save, out, "--overwrite", status=2).err
    assert_converted(out, ZERO)
    cli("convert", save, out, "--overwrite", "--allow-lossy")


def test_the_config_of_an_output_that_is_replaced_is_not_taken_for_the_saves(cli, tmp_path, out):
    case = "trainer-titan-llama3"
    run = place(case, tmp_path / "run")
    cli("convert", run, out, "--all", *case_args(case))
    assert "--hf-config" in cli("convert", run, out, "--all", "--overwrite", status=2).err


def test_verls_first_save_waits_for_its_adapters_and_config(cli, tmp_path, out):
    case = "megatron-dist-qwen2-tied-tp2-pp2"
    place(case, tmp_path / "run/global_step_5/actor/dist_ckpt", "ckpt/dist_ckpt")
    config = "--hf-config", folder_of(case) / "expected"
    assert "1 left for later" in cli("convert", tmp_path / "run", out, "--all", *config).out
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("5")
    cli("convert", tmp_path / "run", out, "--all", *config)
    assert_converted(out / "global_step_5", case)


def test_a_side_file_that_the_save_has_lost_leaves_the_output(cli, run, out):
    template = run / "global_step_5/actor/huggingface/chat_template.jinja"
    template.write_text("{{ messages }}")
    cli("convert", run, out, "--all")
    (out / "global_step_10/tokenizer.model").write_text("added by the user")
    template.unlink()
    again = cli("convert", run, out, "--all", "--overwrite")
    assert lines(again, "Wrote") == [str(out / "global_step_5")]
    assert not (out / "global_step_5/chat_template.jinja").exists()
