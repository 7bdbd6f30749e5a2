"""The refusal that asks the user to choose among several saves."""

from collections.abc import Sequence
from contextlib import suppress

from unshard.arch import UnshardError
from unshard.converters.storage.paths import place
from unshard.converters.storage.protocol import StoragePath


class ChoiceError(UnshardError):
    """A path leads to no single save. The command line shows each choice as a whole command."""

    given: StoragePath | None = None
    """The path that the user gave."""
    reason = ""
    """What is wrong with the path, as a sentence."""
    paths: Sequence[StoragePath] = ()
    """The paths that can be given in its place."""
    is_series = False
    """Whether the paths are different steps, which `convert --all` would convert together."""

    @classmethod
    def among(cls, reason: str, paths: Sequence[StoragePath], is_series: bool) -> "ChoiceError":
        """Return the error, with a message that lists the paths."""
        every = ", or convert them all with `convert --all`" if is_series else ""
        error = cls(f"{reason} Name one{every}: {', '.join(map(str, paths))}")
        error.reason, error.paths, error.is_series = reason, paths, is_series
        return error

    def is_about(self, word: str) -> bool:
        """Return whether a word of a command is the path that was given."""
        with suppress(UnshardError):
            return place(word) == self.given
        return False
