"""The interface of a quantisation scheme, which built-in schemes and plugins both implement."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import prod
from typing import Any, ClassVar

from unshard.arch import Link, UnshardError
from unshard.arch.names.servers import ACTIVATION_SCALES
from unshard.arch.names.transformers import ATTENTION_SCALES
from unshard.converters.findings import RoundingErrors, about
from unshard.converters.tensors.lazy import LazyTensor, Shape, Tensors

Stated = Mapping[str, Any]
"""A `quantization_config`."""


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A plain matrix that is to be quantised."""

    name: str
    tensor: LazyTensor
    """`[outputs, inputs]`, or a stack of experts if the scheme takes stacks."""
    is_expert: bool
    """Whether the matrix belongs to a routed expert."""
    fused: Tensors
    """The quantised matrices that servers join with this one, including itself."""
    errors: RoundingErrors
    """Where to add each block's squared error and squared norm, for the summary."""


@dataclass(frozen=True)
class Scheme(ABC):
    """One way of storing matrices in few bits, as one `quantization_config` describes it.

    A scheme that is only read sets `title` and `methods`, and implements `groups` and `decode`.
    To be written too, a scheme implements `encode`, and gives its names in `presets`. The other
    methods have defaults. `__post_init__` may refuse a config that the scheme cannot read.
    docs/quantised.md has an example.
    """

    stated: Stated
    """The `quantization_config` that the scheme follows."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config of the whole model."""
    published: Tensors = field(default_factory=dict)
    """For `--quantize config`: the tensors of the model that `stated` is from, if at hand."""

    title: ClassVar[str]
    """What messages call the scheme."""
    methods: ClassVar[tuple[str, ...]] = ()
    """The values of `quant_method` that the scheme reads."""
    presets: ClassVar[Mapping[str, Stated]] = {}
    """Maps each name that `--quantize` takes to the `quantization_config` which it stands for."""
    lists: ClassVar[tuple[str, ...]] = ("modules_to_not_convert",)
    """The fields of the `quantization_config` that name the modules which stay plain."""

    def __str__(self) -> str:
        return self.title

    # Reading

    @abstractmethod
    def groups(self, stored: Tensors) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield each quantised matrix's plain name, with the names of its codes and scales."""

    @abstractmethod
    def decode(self, name: str, *parts: LazyTensor) -> LazyTensor:
        """Return the plain matrix, given the tensors that `groups` named for it, in that order."""

    def decoded(self, stored: Tensors) -> Tensors:
        """Return a model's tensors with each group decoded, and without calibration's scales."""
        made: Tensors = {}
        used: set[str] = set()
        for name, parts in self.groups(stored):
            with about(name):
                if absent := [part for part in parts if part not in stored]:
                    raise UnshardError(f"{absent[0]} is missing. Copy the model's folder whole.")
                if name in stored and name not in parts:
                    raise UnshardError("it is stored both plain and quantised. Remove one form.")
                made[name] = self.decode(name, *(stored[part] for part in parts))
            used.update(parts)
        used.update(_calibrated(stored, made))
        return {name: tensor for name, tensor in stored.items() if name not in used} | made

    def transformers_reads(self, stored: Tensors) -> bool:
        """Return whether transformers decodes these tensors rightly. If not, unshard does."""
        return False

    # Writing

    def encode(self, matrix: Matrix) -> Tensors:
        """Return the tensors that stand for a matrix, by name."""
        raise UnshardError(
            f"unshard reads {self}, but does not write it. Name another scheme with --quantize."
        )

    def preferred(self, projections: Mapping[str, Link]) -> Collection[str]:
        """Return which of a model's projections a preset quantises. By default, all."""
        return projections

    def misread(self, shapes: Sequence[Shape]) -> str | None:
        """Return why a preset must leave a module plain, as a clause, or `None`.

        `shapes` are those of the matrices that servers join into the module.
        """
        return None

    def takes_stack(self, name: str) -> bool:
        """Return whether loaders take this stack of experts whole. If not, it is taken apart."""
        return False

    def transformers_reads_stacks(self) -> bool:
        """Return whether transformers loads what becomes of this model's stacks of experts."""
        return True

    def remarks(self, matrices: Mapping[str, Matrix]) -> Iterable[str]:
        """Return what the user should know about loading these matrices, as sentences."""
        return ()

    def leaves(self, module: str) -> bool:
        """Return whether the `quantization_config` keeps a module plain."""
        patterns = (pattern for name in self.lists for pattern in self.stated.get(name) or ())
        return any(matches(str(pattern), module) for pattern in patterns)

    def entries_for(self, steps: str) -> list[str]:
        """Return the entries of a list that cover each module with these steps in its name."""
        return [steps, rf".*\.{steps}"]  # SGLang looks for steps, and transformers matches a regex.

    def config_fields(self) -> dict[str, Any]:
        """Return the fields to set in the model's config, outside its `quantization_config`."""
        return {}


def _calibrated(stored: Tensors, matrices: Collection[str]) -> Iterator[str]:
    """Yield the scales for activations and for the attention's cache. A plain model has none."""
    for name, tensor in stored.items():
        if name.endswith(ACTIVATION_SCALES):
            # A module's scale is `<module>.input_scale`, and a stack's is `<stack>_input_scale`.
            suffix = max(filter(name.endswith, ACTIVATION_SCALES), key=len)
            owner = name.removesuffix(suffix)[:-1]
            if owner in matrices or f"{owner}.weight" in matrices:
                yield name
        elif name.rpartition(".")[2] in ATTENTION_SCALES and prod(tensor.shape) == 1:
            yield name


def matches(pattern: str, module: str) -> bool:
    """Return whether an entry of a config's list covers a module.

    An entry is a regular expression after `re:`, or else a glob of whole steps anywhere in a name.
    """
    if not pattern.startswith("re:"):
        steps = f".{pattern.strip('.')}."
        if "*" not in pattern:
            return steps in f".{module}."
        return fnmatchcase(f".{module}.", f"*{steps}*")
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise UnshardError(
            f"the quantization_config's pattern {pattern!r} is invalid ({error}). Correct it."
        ) from None


def require_shape(what: str, tensor: LazyTensor, wanted: Shape, dtypes: Sequence[str]) -> None:
    """Refuse a stored tensor that has another shape or dtype than the config implies."""
    if tensor.shape != wanted or tensor.dtype.name not in dtypes:
        raise UnshardError(
            f"its {what} are {tensor.dtype} {list(tensor.shape)}, but the quantization_config "
            f"implies {' or '.join(dtypes)} {list(wanted)}. Check that the config is this model's."
        )


def require_published_shape(name: str, made: LazyTensor, published: Tensors) -> None:
    """Refuse to write a tensor in another shape than the release that is followed has."""
    if name in published and published[name].shape != made.shape:
        raise UnshardError(
            f"the published {name} is {list(published[name].shape)}, and unshard would write "
            f"{list(made.shape)}. Check that --hf-config is this model's, or name a scheme with "
            "--quantize."
        )


def unreadable(form: str) -> UnshardError:
    """Return the error for a model in a form that no scheme reads."""
    return UnshardError(
        f"the model is quantised with {form}, which unshard does not read. Use the unquantised "
        "model, or dequantise this one with the library that wrote it."
    )


def needs_calibration(what: str, preset: str) -> UnshardError:
    """Return the error for a config that cannot be followed without running the model."""
    return UnshardError(
        f"the quantization_config has {what}, whose scales only calibration data can give. Use "
        f"--quantize {preset}, which needs none, or calibrate the unquantised model."
    )
