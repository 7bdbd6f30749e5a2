"""Turning the library's options into flags, and parsed flags back into options."""

from argparse import BooleanOptionalAction, Namespace, _ActionsContainer
from collections.abc import Collection
from typing import Any

from unshard.converters.options import flag_name, flags_of, keywords_for


def add_options(parser: _ActionsContainer, kind: Any, only: Collection[str] | None = None) -> None:
    """Add a flag for each field of an options class, or for the fields that `only` names."""
    for field, flag in flags_of(kind):
        name = flag_name(field.name)
        if only is not None and field.name not in only:
            continue
        if field.name == "arch":
            either = parser.add_mutually_exclusive_group()
            either.add_argument(name, help=flag.help)
            either.add_argument("--spec", metavar="FILE", help="a spec file, in JSON or YAML")
        elif field.default is True:
            parser.add_argument(name, action=BooleanOptionalAction, default=True, help=flag.help)
        elif field.default is False:
            parser.add_argument(name, action="store_true", help=flag.help)
        else:
            parser.add_argument(
                name,
                default=field.default,
                type=flag.parse or str,
                choices=flag.choices,
                metavar=flag.metavar,
                help=flag.help,
            )


def keywords(args: Namespace, *kinds: Any) -> dict[str, Any]:
    """Return the parsed flags that are fields of these options classes, with `--spec` loaded."""
    found: dict[str, Any] = {}
    for kind in kinds:
        found |= keywords_for(kind, vars(args))
    if "arch" in found and args.spec:
        from unshard.registry import load_spec  # The parser imports this module, and must be quick.

        found["arch"] = load_spec(args.spec)
    return found
