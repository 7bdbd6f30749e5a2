"""A stage in an object store, which cannot rename.

Each run uploads to a folder of its own, and the store then copies the files into place:

    DST/.unshard/run-<id>/new/            the new files
                          old/            copies of the files that they replace
                          journal.json    the names of both, written before DST changes
                          arriving        exists while DST may hold new files

A run that takes the lock over first deletes the other runs' `new`. If one of those runs was only
suspended, it then has nothing left to copy over the published model. The journal lets a run undo
its own unfinished switch, or a dead run's.

A deletion cannot be stopped in that way. So while the files change, the old index is hidden by
copying an empty file over it, and a switch deletes only names that the new model does not use.
"""

import json
import logging
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import inside, names_in, read_bytes, read_json, reason
from unshard.converters.storage.paths import files_under
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import at_once
from unshard.converters.storage.uploads import abort_uploads
from unshard.converters.storage.url import Url
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish.bucket_lock import BucketLock
from unshard.converters.writers.publish.destination import STAGE, Destination
from unshard.converters.writers.publish.resume import Receipts
from unshard.converters.writers.publish.stage import (
    DONE,
    JOURNAL,
    NEW,
    OLD,
    Stage,
    ignore_signals,
)

_ARRIVING, _EMPTY = "arriving", ".empty"

log = logging.getLogger(__name__)


class BucketStage(Stage):
    """A run's own folder under `DST/.unshard`."""

    _target: Url
    _root: Url
    folder: Url

    def __init__(self, destination: Destination, target: Url) -> None:
        self._lock = BucketLock(target / STAGE)
        super().__init__(destination, self._lock.run_folder)
        self._prepared = self._switching = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self._destination.path):
            if not self._lock.acquire():
                raise self._busy()
        with self._lock.kept_alive():
            yield

    def was_switching(self) -> bool:
        return any((run / JOURNAL).exists() for run in self._lock.other_runs())

    def prepare(self, size: int) -> None:
        self._prepared = True
        self._destination.to_replace()

    def commit(self) -> None:
        try:
            self._switch()
        except OSError:
            self._require_lock()  # A run that took over has deleted the files to be copied.
            raise
        ignore_signals()
        self._committed = True

    def _switch(self) -> None:
        self._require_lock()
        self._target.forget()
        leaving = _sizes(self._target, self._destination.to_replace())
        old, new = self._keep_originals(leaving, _sizes(self.folder))
        self._copy(self._target, self._root / OLD, old)
        (self.folder / _EMPTY).write_bytes(b"")
        self._require_lock()
        (self._root / JOURNAL).write_text(json.dumps({"old": list(old), "new": list(new)}))
        self._require_lock()
        self._switching = True
        switches = old.keys() & self._destination.switches
        for name in sorted(switches, key=self._destination.publish_order, reverse=True):
            self._require_lock()
            if name in new:
                (self._target / name).copy_from(self.folder / _EMPTY, 0)
            else:
                (self._target / name).unlink()
        (self._root / _ARRIVING).write_text(_ARRIVING)
        self._delete(self._target, leaving.keys() - new.keys() - switches)
        self._copy(self.folder, self._target, new)

    def _keep_originals(
        self, leaving: dict[str, int], staged: dict[str, int]
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Stage a `.orig` copy of each file that is in the way but is not to be replaced.

        Return the sizes of the files to set aside, and of the files to publish.
        """
        switches = set(self._destination.switches)
        there = _sizes(self._target, {name.partition("/")[0] for name in (*staged, *switches)})
        old, new = dict(leaving), dict(staged)
        for name in sorted((there.keys() & {*staged, *switches}) - leaving.keys()):
            if name not in switches and _same_bytes(self._target / name, self.folder / name):
                del new[name]
                continue
            original = self._free_name(name)
            (self.folder / original).copy_from(self._target / name, there[name])
            old[name] = new[original] = there[name]
        return old, new

    def clear(self, names: Collection[str] = ()) -> None:
        try:
            self._clear(() if self._committed else names)
        except (OSError, UnshardError) as error:
            if not self._prepared:
                raise
            # The caller has more important news: the run's success, or what stopped the run.
            warnings.warn(
                f"{self._root} could not be cleared ({reason(error)}). The next run to write "
                "there will clear it, and will first restore any model that was being replaced.",
                stacklevel=1,
            )

    def _clear(self, names: Collection[str]) -> None:
        # Listing comes first: if the lock is still ours afterwards, no listed run can hold it.
        others = self._lock.other_runs()
        held = self._lock.is_held()
        if held:
            for run in others:
                self._clear_after(run, names)
        if self._switching and not self._committed:
            if not held:
                return  # The new holder undoes the switch, from this run's folder.
            self._undo_switch(self._root)
            self._switching = False
        kept = self._finished(self.folder, self.receipts, names)
        staying = [self.folder / name for name in kept] + [self.receipts.path(n) for n in kept]
        self._empty(self._root, but=[self._lock.heartbeat, *staying])

    def _clear_after(self, run: Url, names: Collection[str]) -> None:
        """Stop another run from publishing, undo its unfinished switch, and delete its folder."""
        log.debug("Clearing %s, which an earlier run left", run)
        self._adopt_finished_files(run, names)
        old, new = self._journal_of(run)
        # S3 copies a large file in parts, and completing the parts needs no source any more.
        unfinished = [run, *(self._target / name for name in (*old, *new))]
        self._delete(run / NEW, _sizes(run / NEW))
        abort_uploads(self._target, unfinished)
        if not ((run / _ARRIVING).exists() and self._holds_model()):
            self._undo_switch(run)
        self._empty(run)
        abort_uploads(self._target, unfinished)

    def _adopt_finished_files(self, run: Url, names: Collection[str]) -> None:
        """Copy the files that another run finished into this run's folder, to resume from them."""
        receipts = Receipts(run / DONE)
        sizes = _sizes(run / NEW)

        def adopt(name: str) -> None:
            # A file that cannot be copied is simply written again.
            with suppress(OSError):
                recipe = receipts.recipe(name)
                (self.folder / name).copy_from(run / NEW / name, sizes[name])
                if recipe and recipe == receipts.recipe(name):
                    self.receipts.give(self.folder, name, recipe, synced=True)

        at_once(adopt, sorted(self._finished(run / NEW, receipts, sizes.keys() & names)))

    def _undo_switch(self, run: Url) -> None:
        """Take the steps of `_switch` backwards, so that another run can go on from any of them."""
        self._target.forget()
        old, new = self._journal_of(run)
        saved = {name: size for name, size in _sizes(run / OLD).items() if name in old}
        switches = set(self._destination.switches)
        if (run / _ARRIVING).exists():
            self._delete(self._target, new - (old - switches))
            self._copy(run / OLD, self._target, {n: saved[n] for n in saved.keys() - switches})
            (run / _ARRIVING).unlink()
        present = _sizes(self._target, switches)
        missing = {n: saved[n] for n in saved.keys() & switches if present.get(n) != saved[n]}
        self._copy(run / OLD, self._target, missing)

    def _journal_of(self, run: Url) -> tuple[set[str], set[str]]:
        """Return the names of the files that a run was replacing, and of those it was bringing."""
        journal = read_json(run / JOURNAL) if (run / JOURNAL).exists() else {}
        old, new = journal.get("old", ()), journal.get("new", ())
        for name in (*old, *new):
            inside(self._target, name)
        return set(old), set(new)

    def _holds_model(self) -> bool:
        """Return whether a loader would see a model. An empty index or weights file is none."""
        self._target.forget()
        return any(_sizes(self._target, self._destination.switches).values())

    def _empty(self, run: Url, but: Collection[StoragePath] = ()) -> None:
        """Delete a run's files. The journal goes first, since it vouches for `old`."""
        run.forget()
        names = {name for name in _sizes(run) if run / name not in but}
        self._delete(run, names & {JOURNAL})
        self._delete(run, names - {JOURNAL})

    def _require_lock(self) -> None:
        if not self._lock.is_held():
            raise UnshardError(
                f"another run took {self._destination.path} over while this one was suspended or "
                "cut off, so this one has published nothing. Run it again, or choose another "
                "folder."
            )

    def _copy(self, source: Url, to: Url, sizes: Mapping[str, int]) -> None:
        def copy(name: str) -> None:
            (to / name).copy_from(source / name, sizes[name])

        self._in_order(copy, to, sizes, reverse=False)

    def _delete(self, folder: Url, names: Collection[str]) -> None:
        self._in_order(lambda name: (folder / name).unlink(), folder, names, reverse=True)
        parents = {parent for name in names for parent in (folder / name).parents}
        for parent in sorted(parents - {self._root, self._root.parent}, reverse=True):
            if self._target in parent.parents:
                with suppress(OSError):
                    parent.rmdir()

    def _in_order(
        self, change: Callable[[str], None], folder: Url, names: Iterable[str], reverse: bool
    ) -> None:
        """Change files in publishing order, checking the lock before each one that is published."""

        def checked(name: str) -> None:
            if folder == self._target:
                self._require_lock()
            change(name)

        order = self._destination.publish_order
        for _, together in groupby(sorted(names, key=order, reverse=reverse), order):
            at_once(checked, list(together))


def _sizes(folder: Url, entries: Iterable[str] | None = None) -> dict[str, int]:
    """Return the size of each file in a folder, or in some of its entries, at any depth."""
    listed, sizes = names_in(folder), {}
    for entry in listed if entries is None else entries:
        path = folder / entry
        for file in [path] if path.is_file() else files_under(path):
            sizes[str(file.relative_to(folder))] = file.stat().st_size
    return sizes


def _same_bytes(a: Url, b: Url) -> bool:
    with suppress(UnshardError):
        return a.stat().st_size == b.stat().st_size and read_bytes(a) == read_bytes(b)
    return False
