"""`unshard prune`."""

from argparse import Namespace

from unshard.arch import UnshardError
from unshard.converters.options import SourceOptions
from unshard.converters.storage.paths import place
from unshard.converters.storage.protocol import StoragePath
from unshard.tools import prune as pruning
from unshard.tools.cli.options import keywords
from unshard.tools.cli.terminal import in_units, progress_bar, say, say_table
from unshard.tools.cli.verify import show


def prune(args: Namespace) -> int:
    """Run `unshard prune`."""
    model = place(args.converted)
    found = pruning.prunable(args.checkpoint, model)
    total = f"{len(found.files)} files, {in_units(sum(found.files.values()))}"
    say_table((path, in_units(size)) for path, size in found.files.items())
    say(
        "Verifying proves the copy, not that the architecture was understood: look at "
        f"`unshard verify {model} --logits` before deleting the only checkpoint."
    )
    if not args.yes:
        say(
            f"Nothing is deleted. --yes verifies the model and then deletes these {total}. If the "
            "model was cast, quantised or merged, that also needs --allow-lossy."
        )
        return 0
    if found.begun:
        say("An earlier run verified this model, and was stopped while it deleted these files.")
    else:
        _verify(args, found, model)
    pruning.delete(found)
    say(f"Deleted {total}.")
    return 0


def _verify(args: Namespace, found: pruning.Prunable, model: StoragePath) -> None:
    options = SourceOptions(**keywords(args, SourceOptions))
    with progress_bar("Verifying") as progress:
        result = pruning.prove(found, args.checkpoint, model, options, progress)
    show(result)
    if not result.ok:
        raise UnshardError(
            f"{model} does not pass verification, so nothing is deleted. See above for why."
        )
    if result.losses and not args.allow_lossy:
        raise UnshardError(
            f"{model} holds less than the checkpoint's weights, so nothing is deleted. "
            f"{' '.join(result.losses)} Accept that with --allow-lossy."
        )
