"""What `convert` may write into, and what it may replace."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from support.corpus import CORPUS, assert_converted, copy_case, edit_json, read_json, snapshot

CASE = "fsdp-v2-qwen2-tied"
SOURCE = CORPUS / CASE / "ckpt"
OTHER = CORPUS / "fsdp-v1-llama" / "ckpt"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("place", ["ckpt/dist_ckpt", "ckpt", ".", "base", "ckpt/huggingface/.."])
def test_an_output_that_holds_the_source_or_the_base_is_refused(cli, tmp_path, place, linked):
    case = copy_case("megatron-lora-dist-tp2", tmp_path)
    before, out = snapshot(case), case / place
    if linked:
        (out := tmp_path / "link").symlink_to(case / place)
    flags = "--base", case / "base", "--lora-alpha", 6, "--overwrite"
    assert "contains, the input" in cli("convert", case / "ckpt", out, *flags, status=2).err
    assert snapshot(case) == before


def test_an_output_that_the_bases_links_lead_into_is_refused(cli, tmp_path, out):
    case = copy_case("megatron-lora-dist-tp2", tmp_path)
    (case / "base").rename(out)
    (case / "base").mkdir()
    for path in out.iterdir():
        (case / "base" / path.name).symlink_to(path)
    before, flags = snapshot(out), ("--base", case / "base", "--lora-alpha", 6, "--overwrite")
    assert "contains, the input" in cli("convert", case / "ckpt", out, *flags, status=2).err
    assert snapshot(out) == before


def test_the_source_is_only_read(cli, tmp_path, out):
    ckpt = copy_case(CASE, tmp_path) / "ckpt"

    def state():
        return {p: (p.stat().st_ctime_ns, p.stat().st_nlink) for p in (ckpt, *ckpt.rglob("*"))}

    before = state()
    cli("convert", ckpt, out)
    cli("verify", out, "--source", ckpt)
    cli("prune", ckpt, "--converted", out)
    assert state() == before


def test_a_file_is_no_destination(cli, out):
    out.write_text("mine")
    assert "is a file" in cli("convert", SOURCE, out, "--overwrite", status=2).err
    assert "cannot be written" in cli("convert", SOURCE, out / "inside", status=2).err
    assert out.read_text() == "mine"


@pytest.mark.parametrize("exists", [False, True])
def test_a_linked_destination_stays_a_link(cli, tmp_path, out, exists):
    if exists:
        cli("convert", OTHER, tmp_path / "real")
    out.symlink_to("real")
    cli("convert", SOURCE, out, "--overwrite")
    assert out.is_symlink()
    assert_converted(tmp_path / "real", CASE)


def test_the_working_folder_is_written_without_being_replaced(cli, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    cli("convert", OTHER, ".")
    cli("convert", SOURCE, ".", "--overwrite")
    assert_converted(Path(), CASE)


def test_a_mounted_destination_is_staged_inside_itself(cli, out, monkeypatch):
    def within_the_mount(source, to, rename=os.rename):
        if (out in Path(source).parents) != (out in Path(to).parents) or out in (source, to):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, to)

    out.mkdir()
    monkeypatch.setattr(os, "rename", within_the_mount)
    cli("convert", OTHER, out)
    cli("convert", SOURCE, out, "--overwrite")
    assert_converted(out, CASE)
    assert not list(out.parent.rglob("*.unshard"))


def test_the_longest_name_is_a_destination(cli, tmp_path):
    cli("convert", SOURCE, tmp_path / ("é" * 127))
    assert_converted(tmp_path / ("é" * 127), CASE)


def test_a_model_is_replaced_only_with_overwrite_and_then_wholly(cli, tmp_path, out):
    out.mkdir(0o700)
    cli("convert", OTHER, out, "--max-shard-size", "8kB")
    before = snapshot(out)
    assert "--overwrite" in cli("convert", SOURCE, out, status=2).err
    assert snapshot(out) == before
    cli("convert", SOURCE, out, "--overwrite")
    cli("convert", SOURCE, tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")
    assert out.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "name",
    ["notes.txt", "train.py", "thesis.orig", "logs/a.json", "lora_adapter/run.log", ".git/HEAD"],
)
def test_overwrite_refuses_a_model_with_other_files_in_it(cli, out, name):
    cli("convert", OTHER, out)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = snapshot(out)
    assert name.split("/")[0] in cli("convert", SOURCE, out, "--overwrite", status=2).err
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["README.md", "config.json", "embeddings.safetensors"])
def test_overwrite_refuses_a_folder_that_is_no_model(cli, out, name):
    out.mkdir()
    (out / name).write_text("{}")
    assert "not part of a model" in cli("convert", SOURCE, out, "--overwrite", status=2).err
    assert snapshot(out) == {name: b"{}"}


@pytest.mark.parametrize("other", ["fsdp-world1/ckpt", "megatron-dist-qwen2-critic/ckpt/dist_ckpt"])
def test_another_checkpoint_is_never_a_destination(cli, out, other):
    shutil.copytree(CORPUS / other, out)
    cli("convert", SOURCE, out, "--overwrite", status=2)
    assert snapshot(out) == snapshot(CORPUS / other)


def test_an_output_with_copied_code_can_be_overwritten(cli, tmp_path, out):
    ckpt = copy_case(CASE, tmp_path) / "ckpt"
    edit_json(ckpt / "huggingface" / "config.json", auto_map={"AutoModel": "helpers.Model"})
    for text in ("one", "two"):
        (ckpt / "huggingface" / "helpers.py").write_text(text)
        cli("convert", ckpt, out, "--overwrite")
        assert (out / "helpers.py").read_text() == text


@pytest.mark.parametrize(
    ("case", "folder"),
    [
        ("verl-legacy-qwen2-tied-tp2", "huggingface"),
        ("megatron-dist-qwen3-verl09", "model/huggingface"),
        ("megatron-ranks-mistral-critic-tp2", "hf_config_and_tokenizer"),
        ("fsdp-critic", "huggingface"),
    ],
)
def test_weights_go_into_the_checkpoints_own_hf_folder(cli, tmp_path, case, folder):
    ckpt = copy_case(case, tmp_path) / "ckpt"
    own = ckpt / folder
    (own / "notes.txt").write_text("mine")
    (own / INDEX).write_text('{"weight_map": {"stale": "gone.safetensors"}}')
    before, inode = snapshot(ckpt), own.stat().st_ino
    for flags in ["--max-shard-size", "8kB"], ["--overwrite"]:
        cli("convert", ckpt, own, *flags)
        assert_converted(own, case)
        cli("verify", own, "--source", ckpt)
        after = snapshot(ckpt)
        for name, data in before.items():
            switched = name.endswith((f"{folder}/config.json", INDEX))
            assert after[f"{name}.orig" if switched else name] == data
    assert own.stat().st_ino == inode
    assert not (own / INDEX).exists()
    assert read_json(own / "config.json")["architectures"] == [
        read_json(CORPUS / case / "case.json")["hf_class"]
    ]
    assert "--overwrite" in cli("convert", ckpt, own, status=2).err


def test_a_linked_config_is_not_written_through(cli, tmp_path, out):
    blob = Path(shutil.copy(SOURCE / "huggingface" / "config.json", tmp_path / "blob"))
    out.mkdir()
    (out / "config.json").symlink_to("../blob")
    cli("convert", SOURCE, out, "--dtype", "float16")
    assert read_json(out / "config.json")["dtype"] == "float16"
    original = (SOURCE / "huggingface" / "config.json").read_bytes()
    assert blob.read_bytes() == (out / "config.json.orig").read_bytes() == original


def test_a_model_in_place_of_an_adapter_leaves_no_adapter_config(cli, tmp_path):
    ckpt = copy_case("fsdp-lora", tmp_path) / "ckpt"
    cli("convert", ckpt, ckpt / "huggingface", "--lora", "adapter")
    cli("convert", ckpt, ckpt / "huggingface", "--overwrite")
    assert not list((ckpt / "huggingface").glob("adapter*"))
    assert_converted(ckpt / "huggingface", "fsdp-lora")
