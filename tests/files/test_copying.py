"""Shards that the system reads straight into their places, against numpy joining them."""

import os

import numpy as np
import pytest

from unshard.arch import UnshardError
from unshard.converters.reading.reader import Reader, boxes
from unshard.converters.storage.inputs import opened
from unshard.converters.storage.paths import place
from unshard.converters.storage.ranges import fill
from unshard.converters.tensors.lazy import LazyTensor, concat


def joined(folder, shapes, axis):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 1 << 16, shape, np.uint16) for shape in shapes]
    shards = []
    for rank, array in enumerate(arrays):
        (folder / str(rank)).write_bytes(b"abc" + array.tobytes())
        shards.append(LazyTensor.in_file(folder / str(rank), 3, array.shape, "bfloat16"))
    return concat(shards, axis), np.concatenate(arrays, axis).tobytes()


def read(tensor):
    blocks = [tensor.crop(box) for box in boxes(tensor)]
    with Reader() as reader, reader.expecting(blocks):
        return b"".join(map(bytes, reader.bytes_of(blocks)))


@pytest.mark.parametrize(
    ("shapes", "axis", "most_views"),
    [
        pytest.param([(700, 900), (650, 900)], 0, 1, id="rows"),
        pytest.param([(1500, 512)] * 2, 1, 1024, id="as many rows as one read takes"),
        pytest.param([(40, 600), (40, 513), (40, 700)], 1, 40, id="uneven columns"),
        pytest.param([(3, 2, 400), (3, 5, 400)], 1, 3, id="a middle axis"),
        pytest.param([(3, 5, 512)] * 2, 2, 15, id="the last of three"),
        pytest.param([(1500, 512), (1500, 8)], 1, 1, id="too many rows"),
        pytest.param([(40, 8)] * 2, 1, 1, id="short rows"),
    ],
)
def test_shards_are_joined_as_numpy_joins_them(tmp_path, monkeypatch, shapes, axis, most_views):
    tensor, expected = joined(tmp_path, shapes, axis)
    views, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: views.append(len(args[1])) or real(*args))
    monkeypatch.setattr("unshard.converters.reading.open_files.is_slow", lambda fd: False)
    assert read(tensor) == expected
    assert max(views) == most_views


def test_row_views_are_kept_while_whole_tensors_of_many_sizes_pass(tmp_path, monkeypatch):
    columns, expected = joined(tmp_path, [(9, 600)] * 2, 1)
    whole = [LazyTensor.in_file(tmp_path / "0", 3, (size,), "bfloat16") for size in range(1, 100)]
    blocks, lists, real = [columns, *whole, columns], [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: lists.append(args[1]) or real(*args))
    monkeypatch.setattr("unshard.converters.reading.open_files.is_slow", lambda fd: False)
    with Reader() as reader, reader.expecting(blocks):
        assert list(map(bytes, reader.bytes_of(blocks)))[-1] == expected
    assert lists[0] is lists[-2] and lists[1] is lists[-1]


@pytest.mark.parametrize("most", [700, 1200, 5000])
def test_a_read_that_stops_early_goes_on_from_there(tmp_path, monkeypatch, most):
    tensor, expected = joined(tmp_path, [(9, 600)] * 2, 1)
    real = os.preadv

    def preadv(fd, views, start):
        left, cut = most, []
        for view in views:
            cut.append(view[:left])
            left -= len(cut[-1])
        return real(fd, cut, start)

    monkeypatch.setattr(os, "preadv", preadv)
    assert read(tensor) == expected


@pytest.mark.parametrize("lost", [1, 1200, 5000])
def test_a_shard_that_shrank_is_refused(tmp_path, lost):
    tensor, _ = joined(tmp_path, [(9, 600)] * 2, 1)
    os.truncate(tmp_path / "1", (tmp_path / "1").stat().st_size - lost)
    with pytest.raises(UnshardError, match="truncated"):
        read(tensor)


def test_an_object_fills_views_in_order_and_says_when_it_is_short(tmp_path):
    stored = place(f"memory:/{tmp_path}/shard")
    stored.write_bytes(b"abcdefgh")
    out = memoryview(bytearray(b"......."))
    with opened(stored) as (fd, _):
        assert fill(fd, [out[4:], out[:3]], 1)
        assert out == b"efg.bcd"
        assert not fill(fd, [out[4:], out[:3]], 3)
