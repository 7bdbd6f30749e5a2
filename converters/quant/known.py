"""The schemes by name. Most models have none, so this is imported where one does."""

from collections.abc import Mapping
from typing import Any

from unshard.arch import UnshardError
from unshard.converters.quant.fp8 import Fp8
from unshard.converters.quant.int4 import Int4
from unshard.converters.quant.mxfp4 import Mxfp4
from unshard.converters.quant.scheme import Scheme

BY_FLAG: dict[str, type[Scheme]] = {"fp8": Fp8, "mxfp4": Mxfp4, "int4": Int4}
BUILT_IN: tuple[type[Scheme], ...] = (
    Fp8,
    Int4,
    Mxfp4,
)
_BY_METHOD = {method: kind for kind in BUILT_IN for method in kind.methods}


def scheme_of(stated: Mapping[str, Any]) -> Scheme:
    """The scheme of a `quantization_config`. One that unshard lacks is refused by its name."""
    method = str(stated.get("quant_method") or "an unnamed method")
    try:
        if method not in _BY_METHOD:
            algorithm = stated.get("quant_algo") or stated.get("bnb_4bit_quant_type")
            raise UnshardError(f"{method} ({algorithm})" if algorithm else method)
        return _BY_METHOD[method](stated)
    except UnshardError as name:
        raise UnshardError(
            f"the model is quantised with {name}, and unshard knows only block FP8, MXFP4 and "
            "compressed-tensors' symmetric INT4. Use the unquantised model, or dequantise it with "
            "the library that wrote it."
        ) from None
