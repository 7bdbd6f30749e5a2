"""Finding a scheme by its `quant_method` or by its name. Only quantised models import this."""

from collections.abc import Iterator, Sequence

from unshard.converters.quant.bitsandbytes import BitsAndBytes
from unshard.converters.quant.compressed_tensors import CompressedTensors
from unshard.converters.quant.fp8 import Fp8
from unshard.converters.quant.modelopt import ModelOpt
from unshard.converters.quant.mxfp4 import Mxfp4
from unshard.converters.quant.scheme import Scheme, Stated, unreadable

BUILT_IN: tuple[type[Scheme], ...] = (
    BitsAndBytes,
    Fp8,
    CompressedTensors,
    Mxfp4,
    ModelOpt,
)
Plugins = Sequence[type[Scheme]]
"""The plugins' schemes, which are asked before the built-in ones."""


def reader_of(stated: Stated, plugins: Plugins) -> type[Scheme]:
    """Return the scheme for a `quantization_config`, and refuse by name one that none reads."""
    method = str(stated.get("quant_method") or "an unnamed method")
    for kind in (*plugins, *BUILT_IN):
        if method.lower() in kind.methods:
            return kind
    raise unreadable(method)


def presets(plugins: Plugins) -> Iterator[tuple[str, type[Scheme]]]:
    """Yield each name that `--quantize` takes, with its scheme."""
    return ((name, kind) for kind in (*plugins, *BUILT_IN) for name in kind.presets)
