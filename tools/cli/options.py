"""The flags that several commands share, as the library's arguments."""

from argparse import Namespace
from typing import Any

from unshard import registry
from unshard.arch import Spec
from unshard.registry.api.open import Options, strictness


def architecture(args: Namespace) -> str | Spec | None:
    name: str | None = args.arch
    return registry.load_spec(args.spec) if args.spec else name


def reading(args: Namespace) -> dict[str, Any]:
    """The keywords that say how to read a checkpoint."""
    names = "hf_config", "producer", "base", "lora_alpha", "allow_mismatch"
    return {"arch": architecture(args), **{name: getattr(args, name) for name in names}}


def options(args: Namespace) -> Options:
    given = reading(args)
    return Options(strictness=strictness(given.pop("allow_mismatch")), **given)
