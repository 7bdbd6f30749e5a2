"""`unshard inspect`."""

from argparse import Namespace
from typing import Any

from unshard import registry
from unshard.converters.options import ReadOptions
from unshard.tools.cli.options import keywords
from unshard.tools.cli.terminal import in_units, say, say_json, say_table


def inspect(args: Namespace) -> int:
    """Run `unshard inspect`."""
    facts = registry.inspect(args.src, pieces=args.pieces, **keywords(args, ReadOptions))
    if args.json:
        say_json(facts)
    else:
        _show(facts)
    return 2 if facts["problems"] else 0


def _show(facts: dict[str, Any]) -> None:
    adapters, size = facts["adapters"], facts["size"]
    rows = {
        "Checkpoint": facts["path"],
        "Format": facts["format"],
        "Iteration": facts["iteration"],
        "Layout": ", ".join(f"{axis.upper()}={n}" for axis, n in facts["layout"].items()) or None,
        "Producer": facts["producer"],
        "Sizes": ", ".join(f"{name}={n}" for name, n in facts["sizes"].items()) or None,
        "Base model": facts["base_model"],
        "Families": ", ".join(facts["families"]) or None,
        "Architecture": facts["architecture"],
        "Class": facts["class"],
        "Head": facts["head"],
        "Adapters": {None: None, 0: "none"}.get(adapters, f"LoRA on {adapters} matrices"),
        "Dtypes": ", ".join(f"{name} ({n} tensors)" for name, n in facts["dtypes"].items()) or None,
        "To write": None if size is None else f"{facts['tensors']} tensors, {in_units(size)}",
        "Command": facts["command"],
    }
    say_table((name, value) for name, value in rows.items() if value is not None)
    for name, pieces in facts.get("pieces", {}).items():
        say("", name)
        say_table(map(_piece_row, pieces))
    if facts.get("pieces") == {}:
        say("No output tensor matches --pieces.")
    say(*(f"Note: {note}" for note in facts["notes"] if note not in facts["losses"]))
    say(*(f"As converted: {loss}" for loss in facts["losses"]))
    say(*(f"Problem: {problem}" for problem in facts["problems"]))
    if facts["command_to_fill_in"]:
        say(f"Fill in and run: {facts['command_to_fill_in']}")
    if not facts["problems"]:
        say("Nothing stops a conversion.")


def _piece_row(piece: dict[str, Any]) -> tuple[str, ...]:
    sides = (
        f"{start}:{stop}:{step}" if step > 1 else f"{start}:{stop}"
        for start, stop, step in piece["box"]
    )
    origin = f"{piece['file']} at byte {piece['byte']}, strides {piece['strides']}"
    return "", piece["role"], f"[{', '.join(sides)}]", origin if piece["file"] else "zeros"
