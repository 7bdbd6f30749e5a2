"""The command line's subcommands and flags."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, HelpFormatter
from collections.abc import Callable
from dataclasses import fields
from math import isfinite
from typing import Any, NamedTuple

from unshard.converters.options import ReadOptions, SourceOptions, WriteOptions
from unshard.tools.cli.options import add_options

_SOURCE = "a run's folder, one save, the folder with the shards, a URL or a Hub id"


class _Command(NamedTuple):
    name: str
    module: str
    """The module of this package that has a function of the command's name."""
    add_flags: Callable[[ArgumentParser], None]
    summary: str
    example: str


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("unshard", version("unshard"))
        parser.exit()


class _Formatter(HelpFormatter):
    """Wraps the help, but keeps an example on one line, so that it can be pasted."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if text.startswith("example:") else super()._fill_text(text, width, indent)


def make_parser() -> ArgumentParser:
    """Return the parser of the `unshard` command."""
    parser = ArgumentParser(
        prog="unshard",
        description="Turn sharded training checkpoints into Hugging Face models, and back.",
        epilog="The exit status is 0 if the work is done, 1 if a difference was found, and 2 if "
        "the input was refused or the work failed. `unshard COMMAND --help` shows an example.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for command in _COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  unshard {command.name} {command.example}".rstrip(),
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run=(command.module, command.name.replace("-", "_")))
        command.add_flags(subparser)
        subparser.add_argument(
            "--verbose", action="store_true", help="show what was detected and chosen, and why"
        )
    return parser


def _convert(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help=_SOURCE)
    about = "a new or empty folder or URL, or a Hugging Face folder with no weights"
    add("dst", metavar="DST", help=about)
    add("--all", action="store_true", help="convert each save of the run to a folder under DST")
    _choice_of_saves(parser)
    _reading_and_writing(parser)


def _average(parser: ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    about = "the checkpoints, oldest first; or one run's folder, with --last or --steps"
    add("srcs", metavar="SRC", nargs="+", help=about)
    add("dst", metavar="DST", help="a new or empty folder")
    either(
        "--weights",
        type=_numbers,
        metavar="W,W,...",
        help="a weight for each checkpoint; they are normalised (default: equal weights)",
    )
    either("--ema", type=float, metavar="DECAY", help="take an exponential moving average")
    _choice_of_saves(parser)
    _reading_and_writing(parser)


def _inspect(parser: ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help=_SOURCE)
    add_options(parser, ReadOptions)
    about = "list the byte ranges that fill each output tensor, or each one that matches"
    parser.add_argument("--pieces", nargs="?", const="*", metavar="GLOB", help=about)
    _json(parser)


def _verify(parser: ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("model", metavar="MODEL", help="the Hugging Face folder, or the checkpoint, to check")
    either(
        "--source",
        metavar="CKPT",
        action="append",
        help="compare every byte with this checkpoint; for an average, give it once for each",
    )
    either("--against", metavar="OTHER", help="compare values with this model or checkpoint")
    add("--logits", action="store_true", help="also run the model in transformers")
    add("--text", metavar="FILE", help="run the model on this text (default: some English)")
    add(
        "--atol",
        type=_tolerance,
        default=0.0,
        help="the absolute tolerance for values (default: 0)",
    )
    add(
        "--rtol",
        type=_tolerance,
        default=0.0,
        help="the relative tolerance for values (default: 0)",
    )
    add(
        "--logits-atol",
        type=_tolerance,
        default=1e-3,
        help="the tolerance for logits (default: 0.001)",
    )
    add_options(parser, SourceOptions)
    _json(parser)


def _prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="the checkpoint whose files are to be deleted")
    add("--converted", metavar="MODEL", required=True, help="the model that was made from CKPT")
    add("--yes", action="store_true", help="delete the files (default: only list them)")
    add_options(parser, SourceOptions)


def _to_megatron(parser: ArgumentParser) -> None:
    parser.add_argument("src", metavar="HF_DIR", help="a model's folder, or its Hub id")
    parser.add_argument("dst", metavar="DST", help="a new or empty folder")
    add_options(parser, SourceOptions, only=("arch", "producer", "allow_lossy", "workers"))
    parser.add_argument(
        "--layout",
        choices=("all", "release", "bare"),
        default="all",
        help="`release` is only for Megatron-LM and Megatron-Bridge, and `bare` only for verl and "
        "dist_checkpointing.load (default: all, which each of them loads)",
    )
    parser.add_argument(
        "--layer-keys",
        choices=("auto", "stacked", "per-layer"),
        default="auto",
        help="per-layer if the Megatron model's moe_layer_freq is a list (default: stacked if "
        "all layers are alike)",
    )
    add_options(parser, WriteOptions, only=("overwrite", "fsync"))


def _merge(parser: ArgumentParser) -> None:
    _verl(parser)
    add = parser.add_argument
    add("--target_dir", default="tmp", help="the folder to write (default: tmp)")
    add("--hf_upload_path", metavar="REPO", help="upload the result to this Hub repository")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--private", action="store_true", help="keep the upload private (default)")
    either("--public", action="store_true", help="make the upload public")
    add_options(parser, WriteOptions, only=("overwrite", "fsync"))


def _test(parser: ArgumentParser) -> None:
    _verl(parser)
    parser.add_argument("--test_hf_dir", required=True, help="the model to compare with")


def _verl(parser: ArgumentParser) -> None:
    add = parser.add_argument
    checked = "as in verl; the command fails if the checkpoint says otherwise"
    add("--backend", required=True, choices=("fsdp", "megatron"), help=checked)
    add("--local_dir", required=True, help="the checkpoint")
    add("--hf_model_path", help="the model's config, for a checkpoint that has none")
    add(
        "--lora",
        choices=("merge", "beside"),
        help="`merge` folds LoRA adapters into the weights, and `beside` gives verl's form: the "
        "base weights, with the adapter in lora_adapter/ (default: merge, or for `test` the form "
        "that the reference has)",
    )
    add("--tie-word-embedding", action="store_true", help=checked)
    add("--is-value-model", action="store_true", help=checked)
    for flag in ("--trust-remote-code", "--use_cpu_initialization"):
        add(flag, action="store_true", help="accepted and ignored, since no model is built")
    add_options(parser, SourceOptions)


def _reading_and_writing(parser: ArgumentParser) -> None:
    of_source = {field.name for field in fields(SourceOptions)}
    of_model = {field.name for field in fields(ReadOptions)} - of_source
    add_options(parser.add_argument_group("which model to make"), ReadOptions, only=of_model)
    add_options(parser.add_argument_group("how to read the checkpoint"), SourceOptions)
    add_options(parser.add_argument_group("how to write the model"), WriteOptions)


def _choice_of_saves(parser: ArgumentParser) -> None:
    parser.add_argument("--last", type=int, metavar="N", help="use only the run's last N saves")
    parser.add_argument(
        "--steps",
        metavar="FROM:TO:EVERY",
        help="use only the saves at step FROM, FROM + EVERY and so on, up to step TO; any "
        "part may be left out",
    )


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise ArgumentTypeError("give numbers with commas between them, such as 1,2,5") from None


def _tolerance(text: str) -> float:
    if not isfinite(value := float(text)) or value < 0:
        raise ArgumentTypeError("a tolerance is a number from 0 up")
    return value


_COMMANDS = (
    _Command(
        "convert",
        "convert",
        _convert,
        "Write a checkpoint as a Hugging Face model.",
        "run/checkpoint-500 model --dtype bf16",
    ),
    _Command(
        "average",
        "convert",
        _average,
        "Write the average of several checkpoints as a Hugging Face model.",
        "run model --last 5",
    ),
    _Command(
        "inspect",
        "inspect",
        _inspect,
        "Show what a checkpoint holds, and what would stop its conversion.",
        "run/global_step_100",
    ),
    _Command(
        "verify",
        "verify",
        _verify,
        "Compare a model with its checkpoint or with another model.",
        "model --source run/global_step_100 --logits",
    ),
    _Command(
        "prune",
        "prune",
        _prune,
        "Delete a checkpoint's shards, after verifying the model that was made from them.",
        "run/global_step_100 --converted model --yes",
    ),
    _Command("archs", "archs", _json, "List the architectures, and who provides each.", "--json"),
    _Command(
        "to-megatron",
        "convert",
        _to_megatron,
        "Write a Hugging Face model as a Megatron checkpoint, in the torch_dist format.",
        "Qwen/Qwen3-8B start",
    ),
    _Command(
        "merge",
        "verl",
        _merge,
        "Convert a checkpoint, with the flags of verl's model_merger.",
        "--backend fsdp --local_dir run/global_step_100/actor --target_dir model",
    ),
    _Command(
        "test",
        "verl",
        _test,
        "Compare a checkpoint with a model, with the flags of verl's model_merger.",
        "--backend fsdp --local_dir run/global_step_100/actor --test_hf_dir model",
    ),
)
