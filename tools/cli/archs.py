"""`unshard archs`."""

from argparse import Namespace
from typing import Any

from unshard.arch.language.spec import CLASS_ENDINGS
from unshard.registry.lookup import all_specs, claims_on, names_of
from unshard.registry.plugins import BUILT_IN, Provided
from unshard.tools.cli.terminal import say_json, say_table


def archs(args: Namespace) -> int:
    """Run `unshard archs`."""
    found = [_described(provided) for provided in all_specs()]
    if args.json:
        say_json(found)
        return 0
    rows = [
        (a["name"], a["model_type"], a["classes"][0], a["provider"], a["remark"] or "")
        for a in sorted(found, key=lambda a: (a["provider"] != BUILT_IN, a["name"]))
    ]
    say_table([("NAME", "MODEL TYPE", "CLASS", "PROVIDER", ""), *rows])
    return 0


def _described(provided: Provided) -> dict[str, Any]:
    spec, remark = provided.spec, None
    for name in names_of(spec):
        claims = claims_on(name)
        if others := [claim.provider for claim in claims if claim != provided]:
            verb = "conflicts with" if len(others) < len(claims) else "is overridden by"
            remark = remark or f"{name} {verb} {', '.join(others)}"
    return {
        "name": spec.name,
        "model_type": spec.hf_model_type,
        "classes": [spec.hf_class(head) for head in CLASS_ENDINGS],
        "provider": provided.provider,
        "remark": remark,
    }
