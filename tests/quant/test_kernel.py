"""The compiled kernel, numpy and torch give the same bits."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from unshard.converters.quant import blockwise, kernel
from unshard.converters.quant.elements import FP4, FP8, INT4
from unshard.converters.tensors.dtypes import BFLOAT16, FLOAT16
from unshard.converters.tensors.numpy_math import NumpyMath

ROOT = Path(__file__).parents[2]
LIBRARY = "unshard.converters.tensors.compiled.library"
pytestmark = pytest.mark.slow
CASES = [
    *((FP8, block) for block in [(128, 128), (1, 32), (1, 608), (48, 100)]),
    *((element, block) for element in (FP4, INT4) for block in [(1, 16), (1, 32), (1, 152)]),
]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Built from today's source with the project's flags, whatever was installed."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    line = re.search("extra-compile-args = (.*)", (ROOT / "pyproject.toml").read_text())[1]
    built = tmp_path_factory.mktemp("kernel") / "kernel.so"
    sources, flags = ROOT.glob("converters/*/*.c"), re.findall('"(.*?)"', line)
    subprocess.run(["cc", *flags, "-fPIC", "-shared", *sources, "-o", built], check=True)
    return ctypes.CDLL(built)


def matrix():
    """Normal values, and every bfloat16 from 2^-12 to 2^12, which has every tie."""
    random = np.random.default_rng(0)
    values = random.normal(0, 1, (200, 608)) * 10.0 ** random.integers(-3, 3, (200, 1))
    bits = values.astype(ml_dtypes.bfloat16).view(np.uint16)
    every = np.arange(115 << 7, 139 << 7, dtype=np.uint16)
    bits.reshape(-1)[: 2 * len(every)] = np.concatenate([every, every | 0x8000])
    bits[20], bits[21, ::2] = 0, 0x8000
    return bits


def results(math, data, element, block):
    blocks = blockwise.Blocks(math, data, BFLOAT16, block)
    peaks = blocks.peaks() * 1
    found = [peaks]
    for dtype in kernel.SCALE_DTYPES:
        rule = blockwise.ScaleRule(element.peak, 2.0**-9, 256, dtype)
        found += [blocks.scales(peaks, rule, factor) for factor in (None, peaks[0, :1] * 3)]
    for scales in (peaks / 7).clip(min=1e-9), (peaks / 300).clip(min=1e-9), peaks * 0 + 1:
        codes, error, norm = blocks.encoded(element, scales)
        found += [blocks.misfits(element, scales, peaks), codes * 1, float(error) / float(norm)]
    return [np.asarray(each) for each in found]


def assert_same(got, wanted):
    for own, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(own, theirs, rtol=0 if own.ndim else 1e-3)


@pytest.mark.parametrize(("element", "block"), CASES)
def test_encoding_is_the_same_everywhere(monkeypatch, compiled, element, block):
    import torch

    from unshard.converters.live.torch_math import TorchMath

    monkeypatch.setattr(LIBRARY, lambda: None)
    wanted = results(NumpyMath(), matrix(), element, block)
    in_torch = torch.from_numpy(matrix()).view(torch.bfloat16)
    assert_same(results(TorchMath(), in_torch, element, block), wanted)
    monkeypatch.setattr(LIBRARY, lambda: compiled)
    assert_same(results(NumpyMath(), matrix(), element, block), wanted)


@pytest.mark.parametrize(("element", "block"), CASES)
def test_decoding_is_the_same_in_the_kernel(monkeypatch, compiled, element, block):
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(200, 608 * element.bits // 8), dtype=np.uint8)
    scales = np.exp(random.normal(0, 9, blockwise.grid((200, 608), block))).astype(np.float32)
    monkeypatch.setattr(LIBRARY, lambda: compiled)
    if element is FP8:
        assert kernel.decode(NumpyMath(), codes, block, element, scales) is None  # It has NaN.
        codes[codes & 0x7F == 0x7F] = 0
    got = kernel.decode(NumpyMath(), codes, block, element, scales)
    monkeypatch.setattr(LIBRARY, lambda: None)
    wanted = blockwise.decoded(NumpyMath(), codes, scales, block, element, BFLOAT16, "matrix")
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("weight", [1, 0.3])
def test_adding_and_casting_are_the_same_in_the_kernel(monkeypatch, compiled, weight):
    def summed(library):
        monkeypatch.setattr(LIBRARY, lambda: library)
        math, total = NumpyMath(), np.full(matrix().shape, -0.0, np.float32)
        for block in matrix(), matrix()[::-1]:
            math.add(total, block, BFLOAT16, weight)
        finite = math.rounded(total, BFLOAT16, "sum").tobytes()
        total[0, :2] = np.nan, np.inf
        half = math.cast(matrix(), BFLOAT16, FLOAT16, "matrix").tobytes()
        return total.tobytes(), finite, half, math.rounded(total, BFLOAT16, "sum").tobytes()

    assert summed(compiled) == summed(None)
