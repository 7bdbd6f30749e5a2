"""The flags that several commands share, as the library's arguments."""

from argparse import Namespace

from unshard.arch import Spec
from unshard.registry import load_spec
from unshard.registry.opening import Options


def architecture(args: Namespace) -> str | Spec | None:
    name: str | None = args.arch
    return load_spec(args.spec) if args.spec else name


def reading(args: Namespace) -> Options:
    return Options(
        arch=architecture(args),
        hf_config=args.hf_config,
        base=args.base,
        lora_alpha=args.lora_alpha,
        allow_mismatch=args.allow_mismatch,
    )
