"""`convert` uses what the files can show: checksums, shards that are equal, copies that differ."""

import random
import shutil
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.corpus import (
    assert_converted,
    assert_same,
    case_args,
    case_options,
    copy_case,
    expected,
    load_tensors,
)
from support.faults import flip
from support.folders import LLAMA, adapter_folder, model_folder
from unshard.converters.reading.checksums import Checksums
from unshard.converters.tensors.lazy import Blob
from unshard.registry import UnshardError, convert, inspect, open_checkpoint

CHECKSUMMED = [
    "fsdp-v1-llama",
    "fsdp-v2-qwen2-tied",
    "fsdp-lora",
    "megatron-dist-qwen2-tied-tp2-pp2",
    "megatron-ranks-mixtral-tp2-ep2",
    "text-gptoss-tp2-ep2",
    "trainer-deepspeed-zero3-qwen3-tied-bf16",
    "trainer-hf-fsdp1-full-llama",
    "trainer-titan-llama3",
]


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_a_flipped_bit_in_any_tensor_is_refused(tmp_path, out, name):
    case = copy_case(name, tmp_path)
    source, options = case / "ckpt", case_options(case)
    pieces = inspect(source, pieces="*", **options)["pieces"]
    places = sorted({(p["file"], p["byte"]) for own in pieces.values() for p in own if p["file"]})
    for file, byte in random.Random(0).sample(places, 5):
        flip(tmp_path / file, byte)
        with pytest.raises(UnshardError, match=r"checksum|copies"):
            convert(source, out, **options)
        with pytest.raises(UnshardError, match=r"checksum|copies"):
            dict(iter(open_checkpoint(source, "np", **options)))
        assert not out.exists()
        flip(tmp_path / file, byte)
    convert(source, out, **options)
    assert_converted(out, name)


def test_a_resumed_run_does_not_publish_what_failed_its_checksum(tmp_path, out):
    """The rank's one checksum spans several output files, so it is judged after they are whole."""
    source = copy_case("trainer-deepspeed-zero3-qwen3-tied-bf16", tmp_path) / "ckpt"
    ((piece, *_),) = inspect(source, pieces="*embed*")["pieces"].values()
    flip(tmp_path / piece["file"], piece["byte"])
    for _ in range(3):
        with pytest.raises(UnshardError, match="checksum"):
            convert(source, out, resume=True, max_shard_size=4000, workers=1)


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_blob_may_be_read_in_any_order_and_twice(seed):
    rng = random.Random(seed)
    data = memoryview(rng.randbytes(1000))
    for recorded in zlib.crc32(data), zlib.crc32(data) ^ 1:
        blob, checksums = Blob("file", 50, 1000, recorded), Checksums()
        for _ in range(12):
            width, count, start = rng.randint(1, 40), rng.randint(1, 5), rng.randrange(800)
            views = [data[at : at + width] for at in range(start, start + width * count, width)]
            checksums.add(blob, 50 + start, views)
        for start, end in checksums.unread()[blob]:
            checksums.add(blob, start, [data[start - 50 : end - 50]])
        assert not checksums.unfinished
        assert bool(checksums.failed) == (recorded != zlib.crc32(data))


@pytest.mark.parametrize(
    ("name", "original", "replaced"),
    [
        ("megatron-ranks-qwen3-tp4-two-kv-heads", "mp_rank_00/*.pt", "mp_rank_03/*.pt"),
        ("megatron-ranks-qwen3-tp4-two-kv-heads", "mp_rank_02/*.pt", "mp_rank_00/*.pt"),
        ("megatron-ranks-mixtral-tp2-ep2", "mp_rank_01*000/*.pt", "mp_rank_01*001/*.pt"),
    ],
)
def test_a_rank_file_that_is_a_copy_of_another_is_refused(
    refused, tmp_path, name, original, replaced
):
    case = copy_case(name, tmp_path)
    shutil.copyfile(next(case.rglob(original)), next(case.rglob(replaced)))
    refused(case / "ckpt", *case_args(case), words=["copy of the other", "--allow-mismatch"])


def test_a_lora_run_that_diverged_is_converted_with_a_note(tmp_path, out):
    adapter_folder(tmp_path / "run")
    factors = {name: t * np.float32("nan") for name, t in load_tensors(tmp_path / "run").items()}
    save_file(factors, tmp_path / "run/adapter_model.safetensors")
    report = convert(tmp_path / "run", out, base=model_folder(tmp_path / "base"))
    assert "diverged" in " ".join(report.notes)


def test_a_run_that_diverged_is_converted_with_a_note(tmp_path, out):
    tensors = {name: tensor * np.float32("nan") for name, tensor in expected(LLAMA).items()}
    report = convert(model_folder(tmp_path / "in", tensors), out)
    assert "diverged" in " ".join(report.notes)
    assert_same(load_tensors(out), tensors)


@pytest.mark.slow
def test_a_copied_rank_file_is_noticed_without_checksums(cli, refused, tmp_path):
    import torch
    from torch.utils.serialization import config

    ranks = copy_case("megatron-ranks-qwen2-tied-tp2-pp2-vpp2", tmp_path) / "ckpt/model"
    with config.patch({"save.compute_crc32": False}):
        for path in ranks.glob("*/model.pt"):
            torch.save(torch.load(path, "cpu", weights_only=False), path)
    cli("convert", ranks.parent, tmp_path / "sound")
    shutil.copyfile(ranks / "mp_rank_00_001/model.pt", ranks / "mp_rank_01_001/model.pt")
    refused(ranks.parent, words="copy of the other")


def test_a_lora_run_whose_adapters_are_absent_is_not_taken_for_a_whole_model(refused, tmp_path):
    save = copy_case(LLAMA, tmp_path) / "ckpt"
    (save / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 8}')
    refused(save, words=["holds no adapters", "untrained base"])
