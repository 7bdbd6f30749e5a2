"""Element types, under their names in torch, safetensors and numpy."""

from typing import Any, NamedTuple

import numpy as np

from unshard.arch import UnshardError


class DType(NamedTuple):
    """An element type."""

    name: str
    """torch's name, without `torch.`."""
    code: str
    """safetensors' name."""
    size: int
    storage: str = ""
    """The storage class in torch's pickles."""

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        """The type in numpy, which for bfloat16 and FP8 is one of ml_dtypes'."""
        if not self.name.startswith(("bfloat", "float8")):
            return np.dtype(self.name)
        import ml_dtypes  # Takes most of a second, and converting needs only `bits`.

        scalar: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar)

    @property
    def bits(self) -> np.dtype[Any]:
        """The unsigned integer of the same width, in which values are copied untouched."""
        return np.dtype(f"u{self.size}")

    @property
    def floating(self) -> bool:
        return "float" in self.name

    @property
    def castable(self) -> bool:
        """Whether this is a plain float. An 8-bit float means nothing without its scale."""
        return self.floating and self.size > 1

    def holds(self, other: "DType") -> bool:
        """Tell whether a cast from `other` keeps every value."""
        return self == other or self.size > other.size


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", "F64", 8, "DoubleStorage"),
        DType("float32", "F32", 4, "FloatStorage"),
        DType("float16", "F16", 2, "HalfStorage"),
        DType("bfloat16", "BF16", 2, "BFloat16Storage"),
        DType("float8_e4m3fn", "F8_E4M3", 1),
        DType("float8_e5m2", "F8_E5M2", 1),
        DType("float8_e8m0fnu", "F8_E8M0", 1),
        DType("int64", "I64", 8, "LongStorage"),
        DType("int32", "I32", 4, "IntStorage"),
        DType("int16", "I16", 2, "ShortStorage"),
        DType("int8", "I8", 1, "CharStorage"),
        DType("uint64", "U64", 8),
        DType("uint32", "U32", 4),
        DType("uint16", "U16", 2),
        DType("uint8", "U8", 1, "ByteStorage"),
        DType("bool", "BOOL", 1, "BoolStorage"),
        DType("complex64", "C64", 8, "ComplexFloatStorage"),
    )
}
FLOAT32, FLOAT16, BFLOAT16 = DTYPES["float32"], DTYPES["float16"], DTYPES["bfloat16"]
E4M3, E8M0 = DTYPES["float8_e4m3fn"], DTYPES["float8_e8m0fnu"]
_SHORT = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def target_dtype(wanted: object) -> DType | None:
    """Return the dtype that a name or a torch dtype stands for, or `None` for `keep`."""
    if wanted is None or wanted == "keep":
        return None
    name = str(wanted).removeprefix("torch.")
    name = _SHORT.get(name, name)
    if name not in _SHORT.values():
        raise UnshardError(f"dtype {wanted} is not one of keep, bfloat16, float16 and float32.")
    return DTYPES[name]
