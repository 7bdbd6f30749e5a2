"""Comparing a model's tensors with what they should be, a block at a time."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import fsum, prod, sqrt

import numpy as np

from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.reader import Reader, boxes
from unshard.converters.reading.workers import Meter, Progress, run_queues
from unshard.converters.tensors.dtypes import DType
from unshard.converters.tensors.lazy import Box, LazyTensor
from unshard.converters.tensors.numpy_math import Array, all_finite

_STEP = 1 << 16


@dataclass(frozen=True)
class Tolerance:
    """How far a value may be off: `atol + rtol * |reference|`. If both are 0, bits must match."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclass
class Difference:
    """How one tensor's values differ from the reference's, or fail to be finite."""

    name: str
    elements: int
    differing: int = 0
    """How many elements are beyond the tolerance."""
    max_abs_diff: float = 0.0
    nan: int = 0
    """How many elements are NaN, in the model or in the reference."""
    inf: int = 0
    relative_change: float | None = None
    """The norm of the difference over that of the reference; `None` if that is zero."""


@dataclass
class Comparison:
    """How a model's tensors differ from a reference's."""

    compared: int = 0
    """How many tensors both sides have in one shape."""
    missing: list[str] = field(default_factory=list)
    """Tensors that only the reference has."""
    extra: list[str] = field(default_factory=list)
    """Tensors that only the model has."""
    mismatched: list[str] = field(default_factory=list)
    """Tensors of another shape or dtype."""
    findings: list[Difference] = field(default_factory=list)
    """The tensors whose values differ or are not finite, the worst first."""

    @property
    def ok(self) -> bool:
        """Whether the two sides have the same tensors, with equal and finite values."""
        flawed = any(found.differing or found.nan or found.inf for found in self.findings)
        return not (self.missing or self.extra or self.mismatched or flawed)


def compare(
    model: Mapping[str, LazyTensor],
    reference: Mapping[str, LazyTensor],
    *,
    same_dtypes: bool,
    tolerance: Tolerance,
    workers: int | None,
    progress: Progress | None = None,
    files: OpenFiles | None = None,
) -> Comparison:
    """Compare two sets of tensors by name, shape and value, and also by dtype if `same_dtypes`."""
    result = Comparison(
        missing=[name for name in reference if name not in model],
        extra=[name for name in model if name not in reference],
    )
    pairs = []
    for name in (name for name in reference if name in model):
        got, wanted = model[name], reference[name]
        if got.shape != wanted.shape or (same_dtypes and got.dtype != wanted.dtype):
            result.mismatched.append(
                f"{name} is {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}"
            )
        else:
            pairs.append((name, got, wanted))
    findings: dict[str, Difference] = {}
    squares: dict[str, float] = defaultdict(float)
    lock, meter = threading.Lock(), Meter(sum(got.nbytes for _, got, _ in pairs), progress)

    def check(reader: Reader, task: tuple[str, LazyTensor, LazyTensor, Box]) -> None:
        name, got, wanted, box = task
        expected, actual = reader.pair(wanted.crop(box), got.crop(box))
        expected, actual = expected.view(wanted.dtype.numpy), actual.view(got.dtype.numpy)
        for part, square in _findings(name, actual, expected, got.dtype, tolerance):
            with lock:
                found = findings.setdefault(name, Difference(name, prod(got.shape)))
                found.differing += part.differing
                found.max_abs_diff = max(found.max_abs_diff, part.max_abs_diff)
                squares[name] += square
                found.nan += part.nan
                found.inf += part.inf
        meter.add(actual.nbytes)

    tasks = ((name, got, wanted, box) for name, got, wanted in pairs for box in boxes(wanted))
    run_queues([tasks], check, workers, files=files)
    norms = _norms({name: reference[name] for name in findings}, workers)
    for name, found in findings.items():
        found.relative_change = sqrt(squares[name]) / norms[name] if norms[name] else None
    result.compared = len(pairs)
    result.findings = sorted(
        findings.values(), key=lambda f: (-f.nan - f.inf, -f.max_abs_diff, f.name)
    )
    return result


def _findings(
    name: str, actual: Array, expected: Array, dtype: DType, tolerance: Tolerance
) -> Iterator[tuple[Difference, float]]:
    """Yield each stretch that differs or is not finite, with its sum of squared differences."""
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    alike, bits = actual.dtype == expected.dtype, f"u{dtype.size}"
    if alike and (actual.view(bits) == expected.view(bits)).all() and all_finite(actual, dtype):
        return
    wide = np.complex128 if "complex" in dtype.name else np.float64
    for start in range(0, len(actual), _STEP):
        got, wanted = actual[start : start + _STEP], expected[start : start + _STEP]
        with np.errstate(all="ignore"):
            a, b = got.astype(wide), wanted.astype(wide)
            gaps = np.abs(a - b)
            if alike and tolerance == Tolerance():
                beyond = got.view(bits) != wanted.view(bits)
            else:
                beyond = ~np.isclose(a, b, tolerance.rtol, tolerance.atol, equal_nan=True)
        largest = float(gaps.max(initial=0.0, where=np.isfinite(gaps)))
        nan, inf = (int((test(a) | test(b)).sum()) for test in (np.isnan, np.isinf))
        counts = int(beyond.sum()), largest, nan, inf
        if any(counts):
            yield Difference(name, len(got), *counts), _sum_of_squares(gaps)


def _norms(tensors: Mapping[str, LazyTensor], workers: int | None) -> dict[str, float]:
    """Return each tensor's norm. This is a second pass, so equal tensors cost no arithmetic."""
    sums: dict[str, list[float]] = {name: [] for name in tensors}

    def add(reader: Reader, task: tuple[str, Box]) -> None:
        name, box = task
        values = reader.block(tensors[name].crop(box)).view(tensors[name].dtype.numpy)
        sums[name].append(_sum_of_squares(np.abs(values).astype(np.float64)))

    run_queues([((name, box) for name in tensors for box in boxes(tensors[name]))], add, workers)
    return {name: sqrt(fsum(parts)) for name, parts in sums.items()}


def _sum_of_squares(sizes: Array) -> float:
    return float(np.square(sizes).sum(where=np.isfinite(sizes)))
