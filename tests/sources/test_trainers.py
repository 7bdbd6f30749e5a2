"""What DeepSpeed, torchtitan, Accelerate, NeMo AutoModel and Megatron-FSDP wrote."""

import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from random import Random

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support.corpus import (
    assert_converted,
    assert_same,
    case_args,
    copy_case,
    edit_json,
    expected,
    folder_of,
    load_tensors,
    packed,
    read_json,
    snapshot,
)
from support.damage import edit_pickle, members, text, with_another_value, zipped
from support.faults import flip

CASES = packed("trainer-*")
ZERO1 = "trainer-deepspeed-zero1-llama-bf16optimizer"
ZERO2 = "trainer-deepspeed-zero2-qwen2-tied-bf16"
ALIGNED = "trainer-deepspeed-zero2-qwen3-aligned"
ZERO3 = "trainer-deepspeed-zero3-qwen3-tied-bf16"
FROZEN = "trainer-deepspeed-zero3-llama-frozen"
LORA = "trainer-deepspeed-zero3-qwen2-lora"
PER_RANK = "trainer-accelerate-fsdp2-perrank-qwen2"
WHOLE = "trainer-hf-fsdp1-full-llama"
AUTOMODEL = "trainer-automodel-qwen3-tied"
WRITER = "trainer-hfwriter-qwen2"
TITAN_SHARDS = "trainer-titan-llama3-hf-sharded"
MEGATRON = "trainer-megatron-fsdp-llama"
WEIGHTS = re.compile(r".*(optim_states\.pt|\.distcp|fsdp.*\.bin|shard-.*\.safetensors)")
KEPT = re.compile(r"(.*/)?(.*\.json|latest.*|training_args\.bin|model\.safetensors|notes\.txt)")


@pytest.fixture
def copied(tmp_path):
    """A case's checkpoint to damage, and its flags."""

    def copy(case):
        folder = copy_case(case, tmp_path)
        return folder / "ckpt", case_args(folder)

    return copy


def one(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def swap(a, b):
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)


def without_a_spec(case, folder):
    """The flags under which nothing but the checkpoint says what the model should hold."""
    folder.mkdir()
    shutil.copy(folder_of(case) / "expected/config.json", folder)
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"])
    return "--hf-config", folder


@pytest.mark.parametrize("case", CASES)
def test_converts_inspects_verifies_and_prunes(cli, copied, out, case):
    ckpt, flags = copied(case)
    for folder in [ckpt, *(path for path in ckpt.rglob("*") if path.is_dir())]:
        (folder / "notes.txt").write_text("mine")
    facts = json.loads(cli("inspect", ckpt, *flags, "--json").out)
    assert (facts["problems"], facts["tensors"]) == ([], len(expected(case)))
    assert "Dropped" not in cli("convert", ckpt, out, *flags).out
    assert_converted(out, case)
    hf_class = read_json(folder_of(case) / "case.json")["hf_class"]
    assert read_json(out / "config.json")["architectures"] == [hf_class]

    lossy = ["--allow-lossy"] * ("--dtype" in flags or case == LORA)
    flags = flags[: flags.index("--dtype")] if "--dtype" in flags else flags
    before = snapshot(ckpt)
    flip(out / "model.safetensors", -3)
    cli("verify", out, "--source", ckpt, *flags, status=1)
    flip(out / "model.safetensors", -3)
    cli("prune", ckpt, "--converted", out, *flags, "--yes", *lossy)
    assert snapshot(ckpt) == {name: data for name, data in before.items() if KEPT.fullmatch(name)}


def test_no_reader_imports_torch(tmp_path):
    commands = [
        ["convert", str(folder_of(case) / "ckpt"), str(tmp_path / case), *case_args(case)]
        for case in CASES
    ]
    script = (
        "import json, sys; from unshard.tools.cli import main\n"
        "assert not any(map(main, json.load(sys.stdin)))\n"
        "assert not {'torch', 'deepspeed', 'transformers'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(commands), text=True, check=True
    )


@pytest.mark.parametrize("damage", ["lost", "cut", "empty"])
@pytest.mark.parametrize("case", CASES)
def test_any_damaged_file_of_weights_is_refused(refused, copied, case, damage):
    ckpt, flags = copied(case)
    files = [path for path in sorted(ckpt.rglob("*")) if WEIGHTS.fullmatch(path.name)]
    for path in (path for path in files if path.parent.name != "optim"):
        data = path.read_bytes()
        if damage == "lost":
            path.unlink()
        else:
            os.truncate(path, len(data) // 2 if damage == "cut" else 0)
        refused(ckpt, *flags, words=() if damage == "lost" else path.name)
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        (ZERO2, "*rank_2_*optim_states.pt", ["rank 2 of 3", "16-bit"]),
        (ZERO3, "*rank_0_*optim_states.pt", "rank 0 of 3"),
        (ZERO3, "*optim_states.pt", ["stage 3", "only copy"]),
        (ZERO3, "*rank_0_*model_states.pt", "rank 0's model states"),
        (FROZEN, "*rank_3_*model_states.pt", ["rank 3 of 4", "frozen"]),
        (PER_RANK, "*rank1.bin", "lacks rank 1"),
        (PER_RANK, "*rank2.bin", "no file for rank 2"),
        (AUTOMODEL, "shard-00002-*", "shard 2"),
        (AUTOMODEL, "shard-00003-*", "last rank"),
    ],
)
def test_a_lost_rank_is_named(refused, copied, case, lost, words):
    ckpt, flags = copied(case)
    for path in list(ckpt.rglob(lost)):
        path.unlink()
    refused(ckpt, *flags, words=words)


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        (AUTOMODEL, "shard-00003-*", "last rank"),
        (WRITER, "shard-00002-*", "last rank"),
        (TITAN_SHARDS, "shard-00003-*", "last rank"),
        (TITAN_SHARDS, "shard-00003-model-00001-*", "last rank"),
        (TITAN_SHARDS, "shard-00003-model-00002-*", "last rank"),
        (TITAN_SHARDS, "*-model-00002-*", "Gather"),
    ],
)
def test_lost_safetensors_are_noticed_without_a_spec(
    cli, refused, copied, tmp_path, case, lost, words
):
    ckpt, flags = copied(case)[0], without_a_spec(case, tmp_path / "config")
    cli("convert", ckpt, tmp_path / "whole", *flags)
    assert_converted(tmp_path / "whole", case)
    for path in list(ckpt.rglob(lost)):
        path.unlink()
    refused(ckpt, *flags, words=words)


def save_pieces(folder, tensors, grid):
    """As PyTorch's HF writer does, with each matrix cut on both axes and each vector on one."""
    folder.mkdir(exist_ok=True)
    for rank, place in enumerate(np.ndindex(grid)):
        pieces, info = {}, {}
        for name, tensor in tensors.items():
            steps = [-(-size // parts) for size, parts in zip(tensor.shape, grid)]
            corner = [index * step for index, step in zip(place, steps)]
            piece = tensor[tuple(slice(at, at + step) for at, step in zip(corner, steps))]
            if piece.size and not any(place[tensor.ndim :]):
                pieces[name], info[name] = piece.copy(), {"saved_offsets": corner}
        name = f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors"
        save_file(pieces, folder / name, {"DCP_SHARDING_INFO": json.dumps(info)})


@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 2), (11, 1)])
def test_safetensors_may_be_cut_on_both_axes(cli, tmp_path, out, grid):
    save_pieces(tmp_path / "model", expected(WRITER), grid)
    cli("convert", tmp_path / "model", out, *case_args(WRITER))
    assert_converted(out, WRITER)


@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize("grid", [(2, 2), (3, 2), (5, 1), (11, 1), (26, 1)])
def test_a_lost_last_rank_is_noticed_however_little_it_held(refused, tmp_path, grid, registered):
    flags = case_args(WRITER) if registered else without_a_spec(WRITER, tmp_path / "config")
    save_pieces(tmp_path / "model", expected(WRITER), grid)
    max((tmp_path / "model").iterdir()).unlink()
    refused(tmp_path / "model", *flags, words="Gather")


def test_an_adapter_in_sharded_safetensors_merges(cli, refused, tmp_path):
    adapter, base = tmp_path / "adapter", folder_of(LORA) / "base"
    cli("convert", folder_of(LORA) / "ckpt", adapter, "--lora", "adapter", "--base", base)
    save_pieces(tmp_path / "model", load_tensors(adapter), (2, 1))
    shutil.copy(adapter / "adapter_config.json", tmp_path / "model")
    cli("convert", tmp_path / "model", tmp_path / "merged", "--base", base)
    assert_converted(tmp_path / "merged", LORA)
    one(tmp_path / "model", "shard-00002-*").unlink()
    refused(tmp_path / "model", "--base", base, "--lora", "adapter", words="last rank")


def test_safetensors_that_lost_their_offsets_or_mix_saves_are_refused(refused, copied):
    ckpt, flags = copied(WRITER)
    path = one(ckpt, "shard-00002-*")
    stale = shutil.copy(path, ckpt / "shard-00003-model-00001-of-00002.safetensors")
    refused(ckpt, *flags, words="different saves")
    stale.unlink()
    with safe_open(one(ckpt, "shard-00001-*"), "np") as first:
        save_file(load_file(path), path, first.metadata())
    refused(ckpt, *flags, words="overlap")
    save_file(load_file(path), path)
    refused(ckpt, *flags, words=[path.name, "DCP_SHARDING_INFO"])


def test_a_save_that_automodel_marks_as_unfinished_is_refused(refused, copied):
    ckpt, _ = copied(AUTOMODEL)
    (ckpt / "epoch_0_step_1/.incomplete").touch()
    refused(ckpt, words="never finished")


@pytest.mark.parametrize("case", [ZERO1, ZERO2, ALIGNED])
def test_zero_falls_back_on_its_16_bit_weights(cli, copied, out, case):
    ckpt, flags = copied(case)
    for path in list(ckpt.rglob("*optim_states.pt")):
        path.unlink()
    assert "16-bit weights (bfloat16)" in cli("convert", ckpt, out, *flags).out
    rounded = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in expected(case).items()}
    assert_same(load_tensors(out), rounded)


def test_naming_the_trainers_export_picks_it_over_the_shards(cli, out):
    save = folder_of(ZERO2) / "ckpt/checkpoint-2"
    assert "(hf)" in cli("convert", save / "model.safetensors", out).out
    exported = load_tensors(save)
    assert_same(load_tensors(out), {name: exported[name] for name in expected(ZERO2)})


@pytest.mark.parametrize(("case", "kind"), [(ZERO2, "optim"), (ZERO3, "optim"), (FROZEN, "model")])
def test_zeros_swapped_ranks_are_refused(refused, copied, case, kind):
    ckpt, flags = copied(case)
    swap(*(one(ckpt, f"*rank_{rank}_*{kind}_states.pt") for rank in (1, 2)))
    refused(ckpt, *flags, words="swapped")


def test_the_live_weights_show_swapped_ranks_whose_files_have_no_names(refused, copied):
    ckpt, flags = copied(ALIGNED)
    files = [one(ckpt, f"*rank_{rank}_*optim_states.pt") for rank in (1, 2)]
    for path in files:
        path.write_bytes(zipped(members(path.read_bytes())))
    swap(*files)
    refused(ckpt, *flags, words="different saves")


@pytest.mark.parametrize(
    ("case", "other", "pattern"),
    [
        (ZERO2, ZERO1, "*rank_1_*optim_states.pt"),
        (ZERO2, ZERO3, "*rank_1_*optim_states.pt"),
        (ZERO2, ALIGNED, "*rank_3_*optim_states.pt"),
        (ZERO3, LORA, "*rank_1_*optim_states.pt"),
        (ZERO3, LORA, "*rank_0_*model_states.pt"),
        (ZERO2, ZERO3, "*rank_0_*model_states.pt"),
        (ZERO1, ALIGNED, "mp_rank_00_model_states.pt"),
    ],
)
def test_zeros_mixed_saves_are_refused(refused, copied, case, other, pattern):
    ckpt, flags = copied(case)
    shutil.copy(one(folder_of(other), pattern), one(ckpt, "global_step2"))
    refused(ckpt, *flags, words=" saves")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mp_rank_01_model_states.pt", "model parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
        ("zero/model.norm.weight/fp32.pt", "universal checkpoint"),
        ("offloaded_tensors/rank0/0.tensor.swp", "NVMe"),
    ],
)
def test_deepspeeds_other_layouts_are_refused_by_name(refused, copied, name, words):
    ckpt, flags = copied(ALIGNED)
    path = one(ckpt, "global_step2") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    refused(ckpt, *flags, words=[words, "does not read"])


@pytest.mark.parametrize("case", [ZERO2, ALIGNED, FROZEN, LORA])
def test_any_value_in_zeros_pickles_may_be_wrong_without_a_crash(cli, copied, tmp_path, case):
    (ckpt, flags), random, statuses = copied(case), Random(case), set()
    for trial in range(20):
        path = random.choice(sorted(ckpt.rglob("*rank_0*_states.pt")))
        sound = path.read_bytes()
        edit_pickle(path, lambda data: with_another_value(data, random))
        statuses.add(cli("convert", ckpt, tmp_path / str(trial), *flags, status=None).status)
        path.write_bytes(sound)
    assert statuses == {0, 2}


def test_quantised_frozen_weights_are_refused_by_name(refused, copied):
    ckpt, flags = copied(FROZEN)
    for path in ckpt.rglob("*model_states.pt"):
        edit_pickle(path, lambda data: data.replace(b"BFloat16Storage", b"CharStorage"))
    refused(ckpt, *flags, words=["frozen", "quantised (int8)"])


def test_a_zero_adapter_needs_its_base_or_goes_alone(cli, refused, tmp_path):
    ckpt = shutil.copytree(folder_of(LORA) / "ckpt", tmp_path / "ckpt")
    base = folder_of(LORA) / "base"
    refused(ckpt, "--hf-config", base, words="--base")
    cli("convert", ckpt, tmp_path / "adapter", "--lora", "adapter", "--hf-config", base)
    cli("convert", tmp_path / "adapter", tmp_path / "merged", "--base", base)
    assert_converted(tmp_path / "merged", LORA)


def test_local_state_dicts_are_refused_by_name(refused, copied):
    ckpt, flags = copied(PER_RANK)
    for path in list(ckpt.iterdir()):
        path.rename(path.with_name(path.name.replace("_0_", "_")))
    refused(ckpt, *flags, words="LOCAL_STATE_DICT")


def test_one_of_accelerates_models_is_picked_by_its_file(cli, refused, copied, out):
    save = copied(WHOLE)[0] / "checkpoint-2"
    second = (save / "pytorch_model_fsdp.bin").rename(save / "pytorch_model_fsdp_1.bin")
    (save / "pytorch_model_fsdp.bin").write_text("another model")
    refused(save, words=["several models", str(second)])
    cli("convert", second, out)
    assert_converted(out, WHOLE)
    before = snapshot(save)
    cli("prune", second, "--converted", out, "--yes")
    assert before.keys() - snapshot(save).keys() == {second.name}


def rename_keys(folder, old, new):
    """In a DCP's metadata, in a way that leaves its pickle's lengths right."""
    assert len(old) == len(new)
    edit_pickle(one(folder, ".metadata"), lambda data: data.replace(old.encode(), new.encode()))


def edit_args(folder, old, new):
    """Replaces bytes of the run's pickled arguments, and mends the archive's checksum."""
    for path in folder.rglob("*.distcp"):
        data = path.read_bytes()
        if (at := data.find(old)) >= 0:
            start, end = data.rfind(b"\x80\x02c", 0, at), data.find(b"PK\x07\x08", at)
            crc, edited = data[end + 4 : end + 8], data[start:end].replace(old, new)
            data = data[:start] + edited + data[end:]
            path.write_bytes(data.replace(crc, zlib.crc32(edited).to_bytes(4, "little")))
            return
    raise AssertionError(old)


def set_arg(folder, name, value):
    """One that is a small number."""
    data = b"".join(path.read_bytes() for path in folder.rglob("*.distcp"))
    (old,) = re.findall(re.escape(text(name)) + rb"(?:q.|r....)K.", data, re.DOTALL)
    edit_args(folder, old, old[:-1] + bytes([value]))


def test_megatron_fsdp_with_pipeline_stages_is_refused_by_name(refused, copied):
    ckpt, flags = copied(MEGATRON)
    set_arg(ckpt, "pipeline_model_parallel_size", 2)
    refused(ckpt, *flags, words=["fsdp_dtensor", "pipeline", "torch_dist"])


def test_megatrons_torch_dcp_is_refused_by_name(refused, copied):
    ckpt, flags = copied(MEGATRON)
    rename_keys(ckpt, "model.module.", "model.Module.")
    edit_args(ckpt, b"fsdp_dtensor", b"fsdp_Dtensor")
    refused(ckpt, *flags, words="torch_dcp format")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama.nemo", "NeMo 1"),
        ("consolidated.00.pth", "Meta's"),
        ("epoch_0/meta_model_0.pt", "torchtune"),
        ("model.gguf", "GGUF"),
        ("100/_CHECKPOINT_METADATA", "Orbax"),
    ],
)
def test_formats_with_no_reader_are_named(refused, tmp_path, name, words):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.touch()
    for given in tmp_path / "run", path:
        refused(given, words=[str(path), words, "does not read"])


@pytest.mark.slow
def test_an_adapter_in_accelerates_file_merges_as_peft_merges_it(cli, copied, out):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    save = copied(WHOLE)[0] / "checkpoint-2"
    base = AutoModelForCausalLM.from_pretrained(folder_of(WHOLE) / "expected", dtype=torch.float32)
    config = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(base, config)
    torch.save(model.state_dict(), save / "pytorch_model_fsdp.bin")
    config.save_pretrained(save)
    cli("convert", save, out)
    merged = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())
