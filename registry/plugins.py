"""Loading plugins, so that a broken one costs a warning and nothing else."""

import logging
import os
import re
import threading
import warnings
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import pluggy

from unshard.arch import Spec, TrainerNames
from unshard.arch.language.rules import kinds_on_trial
from unshard.arch.names.torchtitan import TORCHTITAN
from unshard.converters.quant.scheme import Scheme
from unshard.converters.sources import FORMATS, Checkpoint
from unshard.registry.hooks import GROUP, Hooks

BUILT_IN = "unshard"
log = logging.getLogger(__name__)


class Provided(NamedTuple):
    """A spec, and the distribution that provides it."""

    spec: Spec
    provider: str


@dataclass
class Registry:
    """Everything that unshard and its plugins provide."""

    specs: list[Provided] = field(default_factory=list)
    """The plugins'. The built-in ones load when they are asked for."""
    formats: list[type[Checkpoint]] = field(default_factory=lambda: list(FORMATS))
    trainers: list[TrainerNames] = field(default_factory=lambda: [TORCHTITAN])
    schemes: tuple[type[Scheme], ...] = ()
    """The plugins' quantisation schemes. The built-in ones load when a model needs one."""

    def add(self, plugin: object, provider: str) -> None:
        """Register everything that a plugin provides, or nothing if any of it is faulty."""
        # A manager for each, since one manager's call would stop at the first plugin that fails.
        manager = pluggy.PluginManager(GROUP)
        manager.add_hookspecs(Hooks)
        manager.register(plugin, provider)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError("it implements no hook; mark its functions with @hookimpl")
        specs = _all(manager.hook.unshard_architectures())
        formats = _all(manager.hook.unshard_formats())
        trainers = _all(manager.hook.unshard_trainer_names())
        schemes = _all(manager.hook.unshard_schemes())
        if not all(isinstance(spec, Spec) for spec in specs):
            raise TypeError("unshard_architectures must return Spec objects")
        if not all(isinstance(f, type) and issubclass(f, Checkpoint) and f.format for f in formats):
            raise TypeError("unshard_formats must return subclasses of Checkpoint")
        if not all(isinstance(names, TrainerNames) for names in trainers):
            raise TypeError("unshard_trainer_names must return TrainerNames objects")
        for names in trainers:
            re.compile(names.marker)  # Every checkpoint meets this, so a bad one must fail here.
        if not all(isinstance(s, type) and issubclass(s, Scheme) and s.title for s in schemes):
            raise TypeError("unshard_schemes must return subclasses of Scheme")
        self.schemes += tuple(schemes)
        self.specs += (Provided(spec, provider) for spec in specs)
        # A plugin's format may be a special case of a built-in one, so it is asked first.
        self.formats[:0] = formats
        self.trainers[:0] = trainers


_lock = threading.RLock()
_loaded: list[Registry] = []


def registry() -> Registry:
    """Return what is registered, loading the installed plugins at the first call."""
    with _lock:
        if not _loaded:
            # Known before the plugins load, since they may ask for the spec that they derive from.
            _loaded.append(Registry())
            if not os.environ.get("UNSHARD_NO_PLUGINS"):
                _load(_loaded[0])
        return _loaded[0]


def _load(found: Registry) -> None:
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        provider = entry.dist.name if entry.dist else entry.name
        try:
            with kinds_on_trial():
                found.add(entry.load(), provider)
            log.debug("The plugin %s (from %s) is loaded.", entry.name, provider)
        except (Exception, SystemExit) as error:
            warnings.warn(
                f"The plugin {entry.name} (from {provider}) is skipped: "
                f"{type(error).__name__}: {error}",
                stacklevel=2,
            )


def _all(results: list[Any]) -> list[Any]:
    return [
        item
        for result in results
        for item in ([result] if isinstance(result, Spec | TrainerNames) else result)
    ]
