"""`unshard verify`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from unshard import registry
from unshard.arch import UnshardError
from unshard.arch.errors import listing
from unshard.converters.checks.compare import Comparison, Difference
from unshard.converters.checks.logits import LogitCheck
from unshard.converters.options import SourceOptions
from unshard.registry import Verification
from unshard.tools.cli.options import keywords
from unshard.tools.cli.terminal import progress_bar, say, say_json, say_table

_WORST = 10
_MOVED = 1000
"""With `--against`, the differences are what the user asked to see, so more are shown."""


def verify(args: Namespace) -> int:
    """Run `unshard verify`."""
    names = "source", "against", "logits", "atol", "rtol", "logits_atol"
    text = _read_text(args.text) if args.text else None
    with progress_bar("Verifying") as progress:
        flags = {name: getattr(args, name) for name in names} | keywords(args, SourceOptions)
        result = registry.verify(args.model, **flags, text=text, progress=progress)
    if args.json:
        say_json({"ok": result.ok, **asdict(result)})
    else:
        show(result, _MOVED if args.against else _WORST)
    return 0 if result.ok else 1


def _read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnshardError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def show(result: Verification, most: int = _WORST) -> None:
    """Print a verification, with a table of the `most` tensors that differ most."""
    if result.tensors:
        _show_tensors(result.tensors, most)
    if result.logits:
        _show_logits(result.logits)
    say(*(f"Problem: {problem}." for problem in result.problems))
    say(*(f"Note: {note}" for note in result.notes))
    say(*(f"As converted: {loss}" for loss in result.losses))
    say(*(f"Not proven: {text}" for text in result.unproven))
    say("Verified." if result.ok else "Not verified.")


def _show_tensors(tensors: Comparison, most: int) -> None:
    differing = sum(bool(found.differing) for found in tensors.findings)
    say(f"Compared {tensors.compared} tensors: {differing or 'none'} differ.")
    for title, names in (
        ("Missing", tensors.missing),
        ("Extra", tensors.extra),
        ("Unlike", tensors.mismatched),
    ):
        if names:
            say(f"{title}: {listing(names, _WORST)}")
    if flawed := sum(bool(found.nan or found.inf) for found in tensors.findings):
        say(f"{flawed} tensors hold NaN or inf.")
    if tensors.findings:
        header = "Tensor", "Values that differ", "Largest difference", "Relative change"
        flaws = ("NaN", "inf") if flawed else ("", "")
        say_table([(*header, *flaws), *map(_row, tensors.findings[:most])])
    if len(tensors.findings) > most:
        say(f"Those are the worst of {len(tensors.findings)}; --json lists all.")


def _row(found: Difference) -> tuple[object, ...]:
    change = "" if found.relative_change is None else f"{found.relative_change:.3g}"
    share, largest = f"{found.differing} of {found.elements}", f"{found.max_abs_diff:.3g}"
    return found.name, share, largest, change, found.nan or "", found.inf or ""


def _show_logits(logits: LogitCheck) -> None:
    if not logits.problems:
        say("transformers loads and runs it, with no missing or unexpected key.")
    if logits.loss is not None:
        measured = f"{logits.loss:.3f} (guessing: {logits.chance_loss:.3f})"
        say(f"Loss on {logits.tokens} tokens of text: {measured}.")
        if not logits.tokenized:
            say(
                "That loss was not judged, since the model has no usable tokenizer. Copy the "
                "tokenizer's files into the model's folder, and run this again."
            )
    if logits.max_abs_diff is not None:
        say(f"Largest difference from the reference's logits: {logits.max_abs_diff:.3g}.")
    if logits.first_differing_layer:
        say(f"The first output that differs is that of {logits.first_differing_layer}.")
    say(*(f"Problem: {problem}." for problem in logits.problems))
