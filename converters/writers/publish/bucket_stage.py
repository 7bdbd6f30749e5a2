"""A stage in an object store, which can neither rename nor lock.

Into an empty destination, shards go straight to their names: nothing loads before the index comes.
Otherwise all is uploaded to a hidden folder, and the store copies what is replaced to `old` and
then the new files into place. A journal lets this run, or the next, take that back.
"""

import json
import threading
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, groupby
from typing import Any
from uuid import uuid4

from unshard.arch import UnshardError
from unshard.converters.storage.inputs import inside, names_in, read_bytes, read_json, reason
from unshard.converters.storage.paths import files_under, forget, place
from unshard.converters.storage.protocol import StoragePath
from unshard.converters.storage.ranges import at_once
from unshard.converters.storage.url import Url
from unshard.converters.writers.new_files import writing
from unshard.converters.writers.publish.destination import STAGE, Destination
from unshard.converters.writers.publish.stage import Stage, finish_regardless

BEAT = 4.0
"""Seconds between a run's signs of life. One that has missed three is taken for dead."""


class BucketStage(Stage):
    def __init__(self, destination: Destination) -> None:
        super().__init__(destination, destination.real / STAGE)
        self._lock, self._run = place(self._root / "lock"), uuid4().hex.encode()
        self._beating = threading.Lock()  # On HDFS, a file that is being rewritten is empty.
        self._prepared = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing(self._destination.path):
            if seen := self._holder():
                for _ in range(12):
                    time.sleep(BEAT / 4)
                    if self._holder() not in (seen, b""):
                        raise self._busy()
            self._lock.write_bytes(self._run)
        over = threading.Event()

        def beat() -> None:
            for number in count():
                if over.wait(BEAT):
                    return
                with suppress(OSError):
                    if not self._is_ours():
                        return
                    with self._beating:
                        self._lock.write_bytes(b"%s %d" % (self._run, number))

        (heart := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            heart.join()
            with suppress(OSError):
                if self._is_ours():
                    self._lock.unlink()
                    self._root.rmdir()
            forget(self._target)

    def _holder(self) -> bytes:
        with self._beating, suppress(FileNotFoundError):
            return self._lock.read_bytes()
        return b""

    def _is_ours(self) -> bool:
        return self._holder().startswith(self._run)

    def was_switching(self) -> bool:
        forget(self._target)
        return bool(self._noted().get("old"))

    def prepare(self, size: int, names: Collection[str]) -> None:
        self._prepared = True
        if self._goes_straight(names, self._noted().get("new", ())):
            self.weights = self._target
            self._note(new=list(names))
        else:
            self._destination.to_replace()

    def _goes_straight(self, names: Collection[str], ours: Iterable[str]) -> bool:
        others = set(self._destination.entries()) - {name.partition("/")[0] for name in ours}
        return bool(names) and not others and not set(names) & set(self._destination.switches)

    def commit(self) -> None:
        if not self._is_ours():
            raise self._busy()
        forget(self._target)
        arriving, leaving = _names_under(self.folder), []
        if self.weights == self._target:
            straight = self._noted()["new"]
        else:
            replaced = (self._target / name for name in self._destination.to_replace())
            straight, leaving = [], _names_under(self._target, replaced)
        old, arriving = self._sort_out(leaving, arriving)
        self._copy(self._target, self._old, old)
        if switches := [name for name in old if name in self._destination.switches]:
            self._note(old=old, leaving=True)
            self._delete(self._target, switches)
        self._note(old=old, new=[*straight, *arriving])
        self._delete(self._target, {*leaving} - {*arriving, *switches})
        finish = finish_regardless.get(lambda: False)
        try:
            self._copy(self.folder, self._target, arriving)
            finish()
        except KeyboardInterrupt:
            if not (self._holds_model() and finish()):
                raise
        self._committed = True

    def _sort_out(self, leaving: list[str], arriving: list[str]) -> tuple[list[str], list[str]]:
        """The files to set aside, and those to bring. Others in the way become `.orig`."""
        there = set(_names_under(self._target, map(self._target.joinpath, self._tops(arriving))))
        stale = set(self._destination.switches) & set(names_in(self._target))
        old, new = list(leaving), list(arriving)
        for name in sorted(((there & {*arriving}) | stale) - {*leaving}):
            if name not in stale and _same(self._target / name, self.folder / name):
                new.remove(name)
                continue
            new.append(free := self._free_name(name))
            _copy_object(self._target / name, self.folder / free)
            old.append(name)
        return old, new

    def _tops(self, names: Iterable[str]) -> set[str]:
        return {name.partition("/")[0] for name in names} & set(names_in(self._target))

    def clear(self, names: Collection[str] = ()) -> None:
        try:
            if self._is_ours():
                self._clear(() if self._committed else names)
        except (OSError, UnshardError) as error:
            if not self._prepared:
                raise
            # What stopped the run, or that it succeeded, is the news.
            warnings.warn(
                f"{self._root} could not be cleared ({reason(error)}). The next run to write "
                "there does that, and first restores any model that was being replaced.",
                stacklevel=1,
            )

    def _clear(self, names: Collection[str]) -> None:
        forget(self._target)
        noted = self._noted()
        old, new, kept = noted.get("old", []), noted.get("new", []), set()
        if noted.get("leaving"):
            self._copy(self._old, self._target, [n for n in old if not (self._target / n).exists()])
        elif noted and not self._holds_model():
            if not old and self._goes_straight(names, new):
                kept = self._finished(self._target, {*names} & {*new})
            self._delete(self._target, {*new} - {*old, *kept})
            self._copy(self._old, self._target, old)
        if kept:
            self._note(new=sorted(kept))
        elif noted:
            self._journal.unlink()
        forget(self._target)
        waiting = self._finished(self.folder, names)
        self._delete(self.folder, {*_names_under(self.folder)} - waiting)
        self._delete(self._old, _names_under(self._old))
        if not kept and not waiting:
            self._delete(self.receipts.folder, names_in(self.receipts.folder))

    def _note(self, **journal: Any) -> None:
        self._journal.write_text(json.dumps(journal))

    def _noted(self) -> dict[str, Any]:
        noted = read_json(self._journal) if self._journal.exists() else {}
        for name in (*noted.get("old", ()), *noted.get("new", ())):
            inside(self._target, name)
        return noted

    def _copy(self, source: StoragePath, to: StoragePath, names: Iterable[str]) -> None:
        def copy(name: str) -> None:
            _copy_object(source / name, to / name)

        publish_order = self._destination.publish_order
        for _, alike in groupby(sorted(names, key=publish_order), publish_order):
            at_once(copy, list(alike))

    def _delete(self, folder: StoragePath, names: Iterable[str]) -> None:
        publish_order, paths = self._destination.publish_order, []
        for _, alike in groupby(sorted(names, key=publish_order, reverse=True), publish_order):
            paths += (batch := [folder / name for name in alike])
            at_once(lambda path: path.unlink(), batch)
        emptied = {
            above for path in paths for above in path.parents if self._target in above.parents
        }
        for above in sorted(emptied - {self._root}, reverse=True):
            with suppress(OSError):
                above.rmdir()


def _names_under(folder: StoragePath, entries: Iterable[StoragePath] | None = None) -> list[str]:
    """The files in a folder, or in some of its entries, at any depth."""
    found = (
        file
        for entry in ([folder] if entries is None else entries)
        for file in ([entry] if entry.is_file() else files_under(entry))
    )
    return [str(file.relative_to(folder)) for file in found]


def _same(a: StoragePath, b: StoragePath) -> bool:
    with suppress(UnshardError):
        return a.stat().st_size == b.stat().st_size and read_bytes(a) == read_bytes(b)
    return False


def _copy_object(source: StoragePath, to: StoragePath) -> None:
    assert isinstance(source, Url) and isinstance(to, Url)
    to.copy_from(source)
