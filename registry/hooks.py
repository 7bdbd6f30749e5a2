"""The hooks that plugins implement."""

from collections.abc import Iterable

import pluggy

from unshard.arch import Spec
from unshard.converters.sources import Checkpoint

GROUP = "unshard"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Hooks:
    @hookspec
    def unshard_architectures(self) -> Iterable[Spec]:
        """Returns the specs that this plugin provides."""
        raise NotImplementedError

    @hookspec
    def unshard_formats(self) -> Iterable[type[Checkpoint]]:
        """Returns the source formats that this plugin reads."""
        raise NotImplementedError
