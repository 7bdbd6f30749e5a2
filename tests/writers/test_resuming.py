"""`--resume` keeps a finished file only if it would be written again just so."""

import os
import shutil
import signal

import pytest

from support.buckets import server
from support.corpus import copy_case, edit_json, snapshot
from support.faults import flip, fork, wait
from unshard.registry import convert

OPTIONS = {"max_shard_size": "6kB", "workers": 1}


@pytest.fixture
def ckpt(tmp_path):
    return copy_case("fsdp-v2-qwen2-tied", tmp_path) / "ckpt"


def kill(source, out, **options):
    def die(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    run = fork(lambda: convert(source, out, progress=die, **OPTIONS | options))
    assert wait(run) == -signal.SIGKILL
    return sorted((out.with_name(".out.unshard") / "new").glob("*.safetensors"))


def resume(source, out, **options):
    """Requires what a fresh run gives. Returns how many files were kept."""
    report = convert(source, out, **OPTIONS | {"resume": True} | options)
    convert(source, fresh := out.with_name("fresh"), **OPTIONS | options)
    assert snapshot(out) == snapshot(fresh)
    assert not out.with_name(".out.unshard").exists()
    return sum(int(note.split()[0]) for note in report.notes if "were kept" in note)


@pytest.mark.parametrize("first", [{}, {"resume": True}], ids=["unprepared", "prepared"])
def test_finished_files_are_kept_untouched(ckpt, out, first):
    finished = {path.name: path.stat().st_mtime_ns for path in kill(ckpt, out, **first)}
    assert resume(ckpt, out) == len(finished) > 1
    assert finished == {name: (out / name).stat().st_mtime_ns for name in finished}


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "fp8"}], ids=str)
def test_computed_files_are_kept_too(ckpt, out, options):
    finished = kill(ckpt, out, **options)
    assert resume(ckpt, out, **options) == len(finished) > 0


def test_nothing_is_kept_without_the_flag(ckpt, out):
    kill(ckpt, out, resume=True)
    assert resume(ckpt, out, resume=False) == 0


def test_an_interrupted_run_keeps_its_files_only_if_it_is_to_be_resumed(cli, ckpt, out):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    for wanted in False, True:
        with pytest.raises(KeyboardInterrupt):
            convert(ckpt, out, progress=interrupt, resume=wanted, **OPTIONS)
        assert (out.exists(), out.with_name(".out.unshard").exists()) == (False, wanted)
    said = cli("convert", ckpt, out, "--resume", "--max-shard-size", "6kB")
    assert "were kept" in said.out + said.err


def test_a_source_that_was_rewritten_with_its_old_size_and_time_is_read_again(ckpt, out):
    kill(ckpt, out)
    shard = ckpt / "model_world_size_2_rank_1.pt"
    before = shard.stat()
    shard.write_bytes(shard.read_bytes())
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resume(ckpt, out) == 0


def test_another_save_with_the_same_headers_is_not_taken_for_it(ckpt, tmp_path, out):
    kill(ckpt, out)
    assert resume(shutil.copytree(ckpt, tmp_path / "next step"), out) == 0


def test_a_changed_config_is_written_though_the_weights_stay(ckpt, out):
    finished = kill(ckpt, out)
    edit_json(ckpt / "huggingface" / "config.json", rms_norm_eps=0.5)
    assert resume(ckpt, out) == len(finished)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"max_shard_size": "9kB"}], ids=str)
def test_other_options_start_again(ckpt, out, options):
    kill(ckpt, out, dtype="bfloat16")
    assert resume(ckpt, out, **{"dtype": "bfloat16"} | options) == 0


def test_another_alpha_changes_no_header_but_is_noticed(tmp_path, out):
    ckpt = copy_case("fsdp-lora", tmp_path) / "ckpt"
    finished = kill(ckpt, out)
    edit_json(ckpt / "lora_train_meta.json", lora_alpha=77)
    assert resume(ckpt, out) < len(finished)


def test_a_file_that_was_touched_since_or_never_finished_is_written_again(ckpt, out):
    first, *_, last = finished = kill(ckpt, out)
    flip(first, -1)
    (last.parent.with_name("done") / f"{last.name}.json").write_text('{"recipe": "')
    assert resume(ckpt, out) == len(finished) - 2


@pytest.mark.parametrize("synced", [False, True])
def test_only_synced_files_outlive_their_machine(ckpt, out, monkeypatch, synced):
    finished = kill(ckpt, out, resume=synced, fsync=False)
    monkeypatch.setattr(
        "unshard.converters.writers.publish.resume._boot", lambda: "after a power cut"
    )
    assert resume(ckpt, out) == (len(finished) if synced else 0)


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_uploads_resume(ckpt, out, replacing):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    s3, options = server(), {"max_shard_size": "12kB", "workers": 1, "overwrite": True}
    old = {"config.json": b"{}", "model.safetensors": b"old"} if replacing else {}
    model = s3.put(f"{s3.bucket()}/model", old)
    with pytest.raises(KeyboardInterrupt):
        convert(ckpt, model, progress=interrupt, resume=True, **options)
    left = s3.snapshot(model)
    assert old.items() <= left.items() and "model.safetensors.index.json" not in left
    s3.reset()
    convert(ckpt, model, resume=True, **options)
    convert(ckpt, out, **options)
    assert s3.snapshot(model) == snapshot(out)
    sent = [r for r in s3.requests if r.kind == "PUT" and r.path.endswith(".safetensors")]
    assert 0 < len(sent) < len(list(out.glob("*.safetensors")))
