"""Where each read waits, there are fewer of them, and the bytes are the same."""

import os
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from support.corpus import (
    CORPUS,
    assert_same,
    case_args,
    copy_case,
    edit_json,
    folder_of,
    load_tensors,
    snapshot,
)
from unshard.converters.reading import open_files, reader
from unshard.converters.storage.inputs import opened, read_ranges
from unshard.converters.storage.paths import place
from unshard.converters.storage.ranges import is_slow, merged
from unshard.converters.writers.new_files import created

RANGES = st.lists(st.tuples(st.integers(0, 50_000), st.integers(0, 300)), max_size=30)
FILE = CORPUS / "fsdp-v2-qwen2-tied" / "ckpt" / "optim_world_size_2_rank_0.pt"


@given(RANGES, st.integers(0, 2000))
def test_merged_ranges_hold_each_range_and_never_overlap(ranges, gap):
    spans = list(merged(ranges, gap))
    for start, size in ranges:
        assert any(first <= start and start + size <= first + length for first, length in spans)
    assert all(a + size + gap < b for (a, size), (b, _) in pairwise(spans))


@given(RANGES)
def test_ranges_come_back_in_the_order_asked(ranges):
    data = FILE.read_bytes()
    with opened(FILE) as (fd, _):
        assert read_ranges(fd, ranges) == [data[start : start + size] for start, size in ranges]


def test_slow_storage_is_noticed_and_then_read_on_threads(monkeypatch):
    threads, real = set(), os.pread

    def pread(*args):
        threads.add(threading.get_ident())
        time.sleep(0.002)
        return real(*args)

    monkeypatch.setattr(os, "pread", pread)
    data, starts = FILE.read_bytes(), range(0, 50_000, 5000)
    with opened(FILE) as (fd, _):
        assert is_slow(fd)
        assert read_ranges(fd, [(at, 9) for at in starts]) == [data[at : at + 9] for at in starts]
    assert len(threads) > 1


@pytest.mark.parametrize("room", [None, 3000], ids=["all fetched", "some fetched"])
@pytest.mark.parametrize(
    "case",
    ["fsdp-lora", "fsdp-tp-mistral", "megatron-dist-qwen3moe-ep2-tp2"],
)
def test_slow_storage_gives_the_same_bytes_in_fewer_reads(cli, tmp_path, monkeypatch, case, room):
    reads, real = {False: 0, True: 0}, open_files.fill

    def fill(*args):
        reads[slow] += 1
        return real(*args)

    monkeypatch.setattr(open_files, "fill", fill)
    monkeypatch.setattr(open_files, "_MOST", 1)
    monkeypatch.setattr(reader, "_MOST_FETCHED", room or reader._MOST_FETCHED)
    for slow in reads:
        monkeypatch.setattr(open_files, "is_slow", lambda fd, slow=slow: slow)
        cli("convert", folder_of(case) / "ckpt", tmp_path / str(slow), *case_args(case))
    assert snapshot(tmp_path / "True") == snapshot(tmp_path / "False")
    assert reads[True] <= reads[False] / (1 if room else 3)


def test_a_transposed_matrix_is_read_once_in_both_directions(cli, tmp_path, monkeypatch):
    sizes, real = [], open_files.fill

    def fill(fd, views, start):
        sizes.extend(map(len, views))
        return real(fd, views, start)

    monkeypatch.setattr(open_files, "fill", fill)
    source = hf = copy_case("text-gptoss-tp2-ep2", tmp_path) / "expected"
    tensors, width, random = load_tensors(hf), 40_000, np.random.default_rng(0)
    for name, small in tensors.items():
        if ".experts." in name:  # Larger than a block, as real ones are.
            shape = [{12: width, 24: 2 * width}.get(size, size) for size in small.shape]
            tensors[name] = random.integers(0, 1 << 14, shape, np.uint16).view(small.dtype)
    save_file(tensors, hf / "model.safetensors")
    edit_json(hf / "config.json", intermediate_size=width)
    for command in "to-megatron", "convert":
        sizes.clear()
        cli(command, source, source := tmp_path / command)
        assert 1 <= sum(sizes) / sum(tensor.nbytes for tensor in tensors.values()) < 1.01
    assert_same(load_tensors(source), tensors)


def test_an_upload_takes_its_bytes_in_any_order_and_misses_none(tmp_path):
    whole, holed = (place(f"memory:/{tmp_path}/{name}") for name in "ab")
    with created(whole, False, 6) as file:
        for start in 4, 0, 2:
            file.write(b"abcdef"[start : start + 2], start)
    assert whole.read_bytes() == b"abcdef"
    with pytest.raises(Exception, match="bytes are missing"), created(holed, False, 6) as file:
        file.write(b"ef", 4)
    assert not holed.exists()
