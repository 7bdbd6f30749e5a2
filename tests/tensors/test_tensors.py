"""Lazy tensors against numpy doing the same to real arrays."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unshard.converters.reading import direct_reads, reader
from unshard.converters.tensors.coverage import rows_tile, tiling_fault
from unshard.converters.tensors.dtypes import FLOAT32
from unshard.converters.tensors.lazy import (
    LazyTensor,
    blocks,
    concat,
    overlay,
    slices,
    stack,
    zeros,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
shapes = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)


def a_range(data, length, steps=(1, 2, 3)):
    start = data.draw(st.integers(0, length - 1))
    return range(
        start, data.draw(st.integers(start + 1, length)), data.draw(st.sampled_from(steps))
    )


def changed(data, lazy, array):
    axis = data.draw(st.integers(0, array.ndim - 1))
    length = array.shape[axis]
    match data.draw(st.sampled_from(["take", "transpose", "concat", "restack", "interleave"])):
        case "take":
            wanted = a_range(data, length)
            return lazy.take(axis, wanted), array.take(wanted, axis)
        case "transpose":
            return lazy.transposed(), array.T
        case "concat":
            return concat([lazy, lazy], axis), np.concatenate([array, array], axis)
        case "restack":
            return stack(lazy.unstack()[::-1]), array[::-1]
    halves = [lazy.spread(axis, range(at, 2 * length, 2), 2 * length) for at in (0, 1)]
    return overlay(halves), array.repeat(2, axis)


@pytest.mark.parametrize("block", [16, reader.BLOCK])
@seeded
@given(shape=shapes, data=st.data())
def test_any_chain_of_operations_reads_what_numpy_computes(block, shape, data):
    array = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK", block)
        patch.setattr(reader, "_WORTH_SKIPPING", block)
        patch.setattr(direct_reads, "_LEAST_ROW", 1)
        Path(folder, "file").write_bytes(b"abc" + array.tobytes())
        lazy = LazyTensor.in_file(Path(folder, "file"), 3, shape, "uint32")
        for _ in range(4):
            lazy, array = changed(data, lazy, array)
        with reader.Reader() as files:
            np.testing.assert_array_equal(files.read(lazy), array, strict=True)
            parts = [lazy.crop(box) for box in reader.boxes(lazy)]
            with files.expecting(parts):
                assert b"".join(map(bytes, files.bytes_of(parts))) == array.tobytes()


@seeded
@given(shape=shapes, most=st.integers(1, 50))
def test_blocks_follow_each_other_in_row_major_order(shape, most):
    array = np.arange(np.prod(shape)).reshape(shape)
    parts = [array[slices(box)].ravel() for box in blocks(shape, most)]
    assert max(map(len, parts)) <= most
    np.testing.assert_array_equal(np.concatenate(parts), array.ravel())


@seeded
@given(shape=shapes, most=st.integers(1, 20), data=st.data())
def test_the_tiling_proof_agrees_with_counting_every_element(shape, most, data):
    boxes = list(blocks(shape, most))
    for _ in range(data.draw(st.integers(0, 2))):
        moved = tuple(a_range(data, length, steps=[1]) for length in shape)
        boxes[data.draw(st.integers(0, len(boxes) - 1))] = moved
    counts = np.zeros(shape, int)
    parts = []
    for box in boxes:
        counts[slices(box)] += 1
        corner = tuple(side.start for side in box)
        parts.append(zeros(tuple(map(len, box)), FLOAT32).at(corner, shape))
    assert (tiling_fault(overlay(parts)) is None) == (counts == 1).all()


@seeded
@given(length=st.integers(1, 5), data=st.data())
def test_the_row_proof_agrees_with_listing_every_row(length, data):
    ranges = tuple(a_range(data, length) for _ in range(data.draw(st.integers(1, 3))))
    listed = sorted(row for rows in ranges for row in rows)
    assert rows_tile(ranges, length) == (listed == list(range(length)))
