"""`inspect` tells what a checkpoint is, from its metadata."""

import json
import os
import shlex

import numpy as np
import pytest

from support.corpus import (
    CASES,
    CORPUS,
    assert_same,
    case_args,
    copy_case,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    packed,
    read_json,
)
from unshard.converters.reading.open_files import OpenFiles
from unshard.registry import inspect


def facts(cli, case, *flags, status=0):
    args = "inspect", CORPUS / case / "ckpt", *case_args(case), *flags, "--json"
    return json.loads(cli(*args, status=status).out)


@pytest.mark.parametrize("case", CASES)
def test_it_foretells_the_output_without_reading_a_tensor(cli, monkeypatch, case):
    monkeypatch.delattr(OpenFiles, "scatter")
    found, tensors = facts(cli, case), expected(case)
    assert found["class"] == read_json(CORPUS / case / "case.json")["hf_class"]
    assert found["head"] == ("token" if "critic" in case else "lm")
    assert bool(found["adapters"]) == ("lora" in case)
    assert (found["tensors"], found["problems"]) == (len(tensors), [])
    assert found["size"] == sum(tensor.nbytes for tensor in tensors.values())


def test_it_shows_every_fact(cli):
    case = "megatron-ranks-mixtral-tp2-ep2"
    shown = cli("inspect", CORPUS / case / "ckpt", *case_args(case), "--dtype", "float32").out
    rows = {line[:14].strip(): line[14:] for line in shown.splitlines()}
    tensors = expected(case)
    size = 4 * sum(tensor.size for tensor in tensors.values()) / 1000
    assert rows["Checkpoint"] == str(CORPUS / case / "ckpt" / "iter_0000010")
    assert (rows["Format"], rows["Iteration"], rows["Head"]) == ("mp_rank", "10", "lm")
    assert "TP=2" in rows["Layout"] and "EP=2" in rows["Layout"]
    assert (rows["Architecture"], rows["Adapters"]) == ("mixtral", "none")
    assert rows["Dtypes"].startswith(f"{tensors['lm_head.weight'].dtype} (")
    assert rows["To write"] == f"{len(tensors)} tensors, {size:.3g} kB"
    assert shown.endswith("Nothing stops a conversion.\n")


@pytest.mark.parametrize("case", ["megatron-dist-qwen2-tied-tp2-pp2", "fsdp-tp-mistral"])
def test_the_pieces_rebuild_every_tensor_from_the_files(cli, case):
    pieces, tensors = facts(cli, case, "--pieces")["pieces"], expected(case)
    assert pieces.keys() == tensors.keys()
    for name, tensor in tensors.items():
        built = np.zeros_like(tensor)
        for piece in pieces[name]:
            part = built[tuple(slice(*side) for side in piece["box"])]
            stored = np.fromfile(piece["file"], np.uint8)
            strides = [stride * tensor.itemsize for stride in piece["strides"]]
            part[...] = np.ndarray(part.shape, tensor.dtype, stored, piece["byte"], strides)
        assert built.tobytes() == tensor.tobytes(), name


def test_pieces_are_chosen_by_a_glob_and_include_the_adapters(cli):
    args = "inspect", CORPUS / "fsdp-lora" / "ckpt", "--pieces"
    shown = cli(*args, "*.0.mlp.up_proj.*").out
    assert [line for line in shown.splitlines() if line.startswith("model.")] == [
        "model.layers.0.mlp.up_proj.weight"
    ]
    assert all(word in shown for word in ("values", "lora_left", "lora_right", "rank_1.pt at byte"))
    assert "No output tensor matches" in cli(*args, "absent").out


def test_all_problems_are_shown_at_once(cli, tmp_path):
    case = copy_case("megatron-lora-dist-tp2", tmp_path)
    own = case / "ckpt" / "huggingface"
    edit_json(own / "config.json", intermediate_size=1000)
    (own / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    shown = cli("inspect", case / "ckpt", "--base", case / "base", status=2).out
    assert all(word in shown for word in ("1000", "Git LFS", "torch_dist"))
    assert "Nothing stops" not in shown


def test_damage_shows_beside_a_missing_config(cli, tmp_path):
    ckpt = copy_case("fsdp-v1-shardedtensor", tmp_path) / "ckpt"
    (ckpt / "huggingface" / "config.json").unlink()
    for rank in 0, 2:
        os.truncate(ckpt / f"model_world_size_3_rank_{rank}.pt", 500)
    found = json.loads(cli("inspect", ckpt, "--json", status=2).out)
    assert (found["format"], found["size"], len(found["problems"])) == ("fsdp", None, 3)
    for word, problem in zip(("--hf-config", "rank_0", "rank_2"), found["problems"]):
        assert word in problem


def test_a_folder_with_no_checkpoint_gets_the_same_fields(cli, tmp_path):
    found = json.loads(cli("inspect", tmp_path, "--json", status=2).out)
    assert found.keys() == facts(cli, "fsdp-world1").keys()
    assert "holds no checkpoint" in found["problems"][0]


def test_a_model_is_described_too(cli):
    base = CORPUS / "megatron-lora-dist-tp2" / "base"
    found = json.loads(cli("inspect", base, "--json").out)
    assert (found["format"], [found["class"]]) == (
        "hf",
        read_json(base / "config.json")["architectures"],
    )


@pytest.mark.parametrize("case", packed("run-*"))
def test_a_run_with_no_config_gets_a_command_that_converts_it(cli, out, case):
    source = folder_of(case) / "ckpt"
    found = json.loads(cli("inspect", source, "--json").out)
    assert found == inspect(source)
    assert found["families"][0] == read_json(folder_of(case) / "expected/config.json")["model_type"]
    cli(*(out if word == "DST" else word for word in shlex.split(found["command"])[1:]))
    wanted = expected(case)
    vocabulary = len(wanted["model.embed_tokens.weight"])
    padded = "model.embed_tokens.weight", "lm_head.weight"
    got = {n: t[:vocabulary] if n in padded else t for n, t in load_tensors(out).items()}
    assert_same(got, wanted)


def test_it_shows_such_a_runs_sizes_layout_and_producer(cli, refused):
    source = folder_of("run-lm-qwen3moe-ep2") / "ckpt"
    rows = {line[:14].strip(): line[14:] for line in cli("inspect", source).out.splitlines()}
    assert all(axis in rows["Layout"] for axis in ("TP=", "PP=", "CP=", "EP=2", "ETP=", "DP="))
    assert "num_moe_experts=" in rows["Sizes"] and "hidden_size=" in rows["Sizes"]
    assert rows["Producer"] == "megatron-lm"
    assert rows["Command"].endswith("DST --arch qwen3_moe")
    refused(source, words=["These fit: qwen3_moe", "--hf-config"])


def test_verbose_shows_what_was_detected_and_chosen(cli, out):
    source = CORPUS / "megatron-dist-qwen2-tied-tp2-pp2/ckpt"
    assert "debug" not in cli("inspect", source).err
    said = cli("convert", source, out, "--verbose").err
    assert "in the torch_dist format" in said and "The architecture is qwen2" in said
