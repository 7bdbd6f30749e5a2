"""The hooks that plugins implement."""

from collections.abc import Iterable

import pluggy

from unshard.arch import Spec, TrainerNames
from unshard.converters.quant.scheme import Scheme
from unshard.converters.sources import Checkpoint

GROUP = "unshard"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Hooks:
    """What a plugin can provide. It marks a function of the same name with `@hookimpl`."""

    @hookspec
    def unshard_architectures(self) -> Iterable[Spec]:
        """Return the specs that this plugin provides."""
        raise NotImplementedError

    @hookspec
    def unshard_formats(self) -> Iterable[type[Checkpoint]]:
        """Return the source formats that this plugin reads."""
        raise NotImplementedError

    @hookspec
    def unshard_trainer_names(self) -> Iterable[TrainerNames]:
        """Return the names that trainers with their own model code give to tensors."""
        raise NotImplementedError

    @hookspec
    def unshard_schemes(self) -> Iterable[type[Scheme]]:
        """Return the quantisation schemes that this plugin reads or writes."""
        raise NotImplementedError
