"""The command line's flags."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError
from math import isfinite
from typing import Any

_DTYPES = "keep", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32"


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("unshard", version("unshard"))
        parser.exit()


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="unshard",
        description="Sharded training checkpoints to Hugging Face folders, and back.",
        epilog="Exit status: 0 done, 1 a difference was found, 2 input refused or work failed.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module, flags, summary in (
        ("convert", "convert", _convert, "write a checkpoint as a Hugging Face folder"),
        (
            "inspect",
            "inspect",
            _inspect,
            "show what a checkpoint holds, and what stops it converting",
        ),
        ("verify", "verify", _verify, "compare a model with its checkpoint, or with another model"),
        ("prune", "prune", _prune, "delete a checkpoint's shards once its model is verified"),
        ("archs", "archs", _json, "list the architectures, and who provides them"),
        (
            "to-megatron",
            "convert",
            _to_megatron,
            "write a Hugging Face model as a torch_dist checkpoint",
        ),
        ("merge", "verl", _merge, "convert, with the flags of verl's model_merger"),
        ("test", "verl", _test, "compare, with the flags of verl's model_merger"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=(module, name.replace("-", "_")))
        flags(command)
    return parser


def _convert(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="the run's folder, one save, or the folder with the shards")
    add(
        "dst", metavar="DST", help="a new or empty folder, or a Hugging Face folder with no weights"
    )
    _reading(parser)
    _choices(parser)
    add("--max-shard-size", default="2GB", metavar="SIZE", help="the most in a file (default: 2GB)")
    _writing(parser)
    add("--resume", action="store_true", help="keep the files that a stopped run had finished")
    add("--all", action="store_true", help="convert each save of the run to a folder under DST")
    add("--push", metavar="REPO", help="upload the result to this Hub repository")
    add("--public", action="store_true", help="let the upload be public")
    add("--distributed", action="store_true", help="divide the files among torchrun's ranks")


def _inspect(parser: ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC")
    _reading(parser)
    _choices(parser)
    about = "list the source pieces of the output tensors, or of those that match"
    parser.add_argument("--pieces", nargs="?", const="*", metavar="GLOB", help=about)
    _json(parser)


def _verify(parser: ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("model", metavar="MODEL")
    either("--source", metavar="CKPT", help="compare every byte with this checkpoint")
    either("--against", metavar="OTHER", help="compare values with this model or checkpoint")
    add("--logits", action="store_true", help="also load and run the model in transformers")
    add("--atol", type=_tolerance, default=0.0, help="the absolute tolerance for values")
    add("--rtol", type=_tolerance, default=0.0, help="the relative tolerance for values")
    add(
        "--logits-atol",
        type=_tolerance,
        default=1e-3,
        help="the tolerance for logits (default: 0.001)",
    )
    _reading(parser)
    _workers(parser)
    _json(parser)


def _prune(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT")
    add("--converted", metavar="MODEL", required=True, help="the model that was made from it")
    add("--yes", action="store_true", help="delete; without this, only list")
    add(
        "--allow-lossy",
        action="store_true",
        help="also if the model holds less than the checkpoint",
    )
    _reading(parser)
    _workers(parser)


def _to_megatron(parser: ArgumentParser) -> None:
    parser.add_argument("src", metavar="HF_DIR", help="a model's folder, or its Hub id")
    parser.add_argument("dst", metavar="DST")
    _architecture(parser)
    about = "release is a run folder, for Megatron-LM's --load and for Bridge (default: bare)"
    parser.add_argument("--layout", choices=("bare", "release"), default="bare", help=about)
    parser.add_argument(
        "--layer-keys",
        choices=("auto", "stacked", "per-layer"),
        default="auto",
        help="per-layer if the Megatron model's moe_layer_freq is a list (default: stacked if "
        "all layers are alike)",
    )
    _writing(parser)


def _merge(parser: ArgumentParser) -> None:
    _verl(parser)
    add = parser.add_argument
    add("--target_dir", default="tmp", help="where to write (default: tmp)")
    add("--hf_upload_path", metavar="REPO", help="upload the result to this Hub repository")
    add(
        "--private",
        action="store_true",
        help="keep the upload private; as in verl, it is public otherwise",
    )
    _writing(parser)


def _test(parser: ArgumentParser) -> None:
    _verl(parser)
    parser.add_argument("--test_hf_dir", required=True, help="the model to compare with")
    _workers(parser)


def _verl(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", required=True, choices=("fsdp", "megatron"), help="checked against the files")
    add("--local_dir", required=True, help="the checkpoint")
    add("--hf_model_path", help="the model's config, for a checkpoint that has none")
    add("--tie-word-embedding", action="store_true", help="checked against the checkpoint")
    add("--is-value-model", action="store_true", help="checked against the checkpoint")
    for flag in ("--trust-remote-code", "--use_cpu_initialization"):
        add(flag, action="store_true", help="accepted; no model is built, and no code is run")
    _reading(parser)


def _architecture(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either("--arch", help="a name from `unshard archs` (default: the config's)")
    either("--spec", metavar="FILE", help="an architecture's spec, as JSON or YAML")
    about = "who builds the Megatron model: bridge, megatron-lm, mbridge, swift, slime or hybrid"
    parser.add_argument("--producer", metavar="NAME", help=about)


def _reading(parser: ArgumentParser) -> None:
    _architecture(parser)
    add = parser.add_argument
    add(
        "--hf-config",
        metavar="DIR|HUB_ID",
        help="the config and tokenizer (default: the checkpoint's)",
    )
    add("--base", metavar="DIR|HUB_ID", help="the base model, for adapters and frozen parts")
    add(
        "--lora-alpha",
        type=float,
        metavar="N",
        help="the adapters' alpha, where no file records it",
    )
    add(
        "--allow-mismatch",
        action="store_true",
        help="go on although the config contradicts the run",
    )


def _choices(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", choices=_DTYPES, default="keep", help="cast floating weights (default: keep)")
    about = "config follows its quantization_config; none dequantises (default: as it is)"
    add("--quantize", choices=("fp8", "mxfp4", "int4", "config", "none"), help=about)
    about = "token is a critic, sequence a reward model (default: by the head's shape)"
    add("--head", choices=("auto", "lm", "token", "sequence"), default="auto", help=about)
    add(
        "--lora",
        choices=("merge", "adapter"),
        help="fold adapters in (default), or write them for PEFT",
    )


def _writing(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is there")
    parser.add_argument("--fsync", action="store_true", help="make the result survive power loss")
    _workers(parser)


def _workers(parser: ArgumentParser) -> None:
    about = "threads (default: one a core, from 2 to 16; 8 on slow storage)"
    parser.add_argument("--workers", type=int, metavar="N", help=about)


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _tolerance(text: str) -> float:
    if not isfinite(value := float(text)) or value < 0:
        raise ArgumentTypeError("a tolerance is a number from 0 up")
    return value
