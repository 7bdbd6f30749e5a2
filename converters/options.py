"""The options of reading and writing, each declared once.

The command line's flags, the keywords of the public functions, the command that `inspect` prints
and the options in `unshard.json` are all made from these fields.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from textwrap import fill
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

if TYPE_CHECKING:
    from unshard.arch import Spec
    from unshard.converters.storage.paths import Location

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
HeadChoice = Literal["auto", "lm", "token", "sequence"]
Quantize = str
"""`keep`, `none`, `config`, or the name of a scheme, which a plugin may provide."""
LoraMode = Literal["merge", "adapter", "base", "beside"]
"""Adapters are folded in, given alone, left out, or given beside the weights that they adapt."""
ExpertOrder = Literal["interleaved", "grouped", "interleaved-transposed", "grouped-transposed"]
Rounding = Literal["nf4", "nf4-double", "fp4", "fp4-double", "int8"]


class Flag(NamedTuple):
    """How an option appears on the command line and in the record."""

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] | None = None
    parse: Callable[[str], object] | None = None
    recorded: bool = False
    """Whether `unshard.json` stores the value, so that `verify` can repeat the conversion."""


def option(default: Any, help: str, **flag: Any) -> Any:
    """Declare a field that users can set, as a keyword and as a flag of the same name."""
    return field(default=default, metadata={"flag": Flag(help, **flag)})


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What a checkpoint's own files may not say, and which doubts about it the user accepts."""

    arch: "str | Spec | None" = option(
        None, "the architecture, by a name from `unshard archs` (default: the config's)"
    )
    hf_config: "Location | None" = option(
        None,
        "a Hugging Face folder or Hub id whose config describes the model (default: the config "
        "that was saved with the checkpoint)",
        metavar="DIR|HUB_ID",
    )
    producer: str | None = option(
        None,
        "the library that built the Megatron model, such as bridge, bridge-0.6 or swift "
        "(default: detected)",
        metavar="NAME",
        recorded=True,
    )
    base: "Location | None" = option(
        None,
        "the model that the run started from, which supplies the weights under a LoRA adapter and "
        "any frozen part that the run did not save",
        metavar="DIR|HUB_ID",
    )
    lora_alpha: float | None = option(
        None,
        "the alpha of the LoRA adapters, if no file of the run records it",
        metavar="N",
        parse=float,
        recorded=True,
    )
    lora_experts: ExpertOrder | None = option(
        None,
        "the order of the LoRA factors on stacked experts, if no file of the run shows it: "
        "`interleaved` is PEFT's, and `grouped` is that of older releases of Unsloth",
        choices=get_args(ExpertOrder),
        recorded=True,
    )
    qlora: Rounding | None = option(
        None,
        "round the base's linear layers as bitsandbytes did in a QLoRA run, and then merge; "
        "`-double` is for bnb_4bit_use_double_quant (default: merge into the base as it is)",
        choices=get_args(Rounding),
        recorded=True,
    )
    allow_mismatch: bool = option(
        False,
        "go on although the config contradicts the run, or the ranks' files contradict each other",
        recorded=True,
    )
    allow_lossy: bool = option(
        False, "go on although the result lacks weights that the checkpoint holds", recorded=True
    )
    workers: int | None = option(
        None,
        "the number of threads (default: one for each core, from 2 to 16, or 8 on slow storage)",
        metavar="N",
        parse=int,
    )


@dataclass(frozen=True, kw_only=True)
class ReadOptions(SourceOptions):
    """Which model to make of a checkpoint."""

    dtype: object = option(
        "keep",
        "cast the floating-point weights to this type (default: keep each tensor's own)",
        choices=("keep", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32"),
        recorded=True,
    )
    quantize: Quantize | None = option(
        None,
        "quantise the weights as `fp8`, `fp8-rows`, `mxfp8`, `nvfp4`, `int4`, `mxfp4` or a "
        "plugin's scheme; `config` follows the config's quantization_config, and `none` "
        "dequantises (default: leave the weights as they are)",
        metavar="SCHEME",
        recorded=True,
    )
    head: HeadChoice = option(
        "auto",
        "the head to give the model: `lm` for a language model, `token` for a critic, `sequence` "
        "for a reward model (default: the head that the checkpoint has)",
        choices=get_args(HeadChoice),
        recorded=True,
    )
    lora: LoraMode | None = option(
        None,
        "`merge` folds LoRA adapters into the weights, and `adapter` gives the adapter alone, in "
        "PEFT's format (default: merge)",
        choices=("merge", "adapter"),
        recorded=True,
    )


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How to write a model's folder."""

    max_shard_size: int | str = option(
        "2GB", "the largest size of one safetensors file (default: 2GB)", metavar="SIZE"
    )
    overwrite: bool = option(False, "replace the model at the destination, or on the Hub")
    fsync: bool = option(
        True,
        "put the files on the disk before publishing them, so that they survive a power cut "
        "(default: on)",
    )
    resume: bool = option(False, "keep the files that an interrupted run had finished")
    push: str | None = option(None, "upload the result to this Hub repository", metavar="REPO")
    public: bool = option(False, "make the upload public (default: private)")
    distributed: bool = option(False, "divide the files among the ranks that torchrun started")


def flags_of(kind: Any) -> list[tuple["Field[Any]", Flag]]:
    """Return the fields of an options class, each with its flag."""
    return [(each, each.metadata["flag"]) for each in fields(kind)]


def flag_name(keyword: str) -> str:
    """Return the flag for a keyword: `--hf-config` for `hf_config`."""
    return "--" + keyword.replace("_", "-")


def keywords_for(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `given` that are fields of an options class."""
    return {each.name: given[each.name] for each in fields(kind) if each.name in given}


def split_options(given: Mapping[str, Any]) -> tuple[ReadOptions, WriteOptions]:
    """Sort keywords into the options of reading and of writing. Any other is a `TypeError`."""
    writing = keywords_for(WriteOptions, given)
    reading = {name: value for name, value in given.items() if name not in writing}
    return ReadOptions(**reading), WriteOptions(**writing)


def takes(*kinds: Any) -> Callable[[F], F]:
    """Show the fields of options classes in a function's signature and docstring.

    The function receives them as `**options`.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Options:"]
        for kind in kinds:
            for each, flag in flags_of(kind):
                keyword = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(each.name, keyword, default=each.default))
                text = f"    {each.name}: {flag.help}."
                lines.append(fill(text, 96, subsequent_indent=" " * 8))
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
