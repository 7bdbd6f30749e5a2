"""`unshard verify`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from unshard.arch import UnshardError
from unshard.arch.language.errors import listing
from unshard.converters.checks.compare import Comparison, Tolerance
from unshard.converters.checks.logits import LogitCheck, check_logits
from unshard.registry.verifying import Verification, against_model, against_source, stored_outputs
from unshard.tools.cli.options import reading
from unshard.tools.cli.terminal import progress_bar, say, say_json, say_table

_WORST = 10


def verify(args: Namespace) -> int:
    if not (args.source or args.against or args.logits):
        raise UnshardError(
            "there is nothing to verify it by. Give --source, --against or --logits."
        )
    model, tolerance = Path(args.model), Tolerance(args.atol, args.rtol)
    reference = Path(args.against) if args.against else None
    with progress_bar("Verifying") as progress:
        if args.source:
            options = reading(args)
            result, _ = against_source(
                model, args.source, options, tolerance, args.workers, progress
            )
        elif reference:
            result = against_model(model, reference, tolerance, args.workers, progress)
        else:
            stored_outputs(model)
            result = Verification()
    if args.logits:
        result.logits = check_logits(model, reference, args.logits_atol)
    if args.json:
        say_json({"ok": result.ok, **asdict(result)})
    else:
        show(result)
    return 0 if result.ok else 1


def show(result: Verification) -> None:
    if result.tensors:
        _show_tensors(result.tensors)
    if result.logits:
        _show_logits(result.logits)
    say(*(f"Problem: {problem}." for problem in result.problems))
    say(*(f"Note: {note}" for note in result.notes))
    say("Verified." if result.ok else "Not verified.")


def _show_tensors(tensors: Comparison) -> None:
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
        rows = [
            (
                f.name,
                f"{f.differing} of {f.elements}",
                f"{f.max_abs_diff:.3g}",
                f.nan or "",
                f.inf or "",
            )
            for f in tensors.findings[:_WORST]
        ]
        flaws = ("NaN", "inf") if flawed else ("", "")
        say_table([("Worst tensors", "Values that differ", "Largest difference", *flaws), *rows])


def _show_logits(logits: LogitCheck) -> None:
    if not logits.problems:
        say("transformers loads and runs it, with no missing or unexpected key.")
    if logits.loss is not None:
        say(
            f"Loss on a short English text: {logits.loss:.3f} (guessing: {logits.chance_loss:.3f})."
        )
        if not logits.tokenized:
            say("With no usable tokenizer, bytes stood in for tokens: that loss says little.")
    if logits.max_abs_diff is not None:
        say(f"Largest difference from the reference's logits: {logits.max_abs_diff:.3g}.")
    say(*(f"Problem: {problem}." for problem in logits.problems))
