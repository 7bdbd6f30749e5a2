"""The lock on a destination in an object store.

A store does not notice that a process has died. So the holder keeps rewriting a heartbeat, and
another run takes the lock over when the heartbeat stands still:

    DST/.unshard/lock                  the holder's name, written once
    DST/.unshard/run-<id>/heartbeat    a counter

The holder never rewrites the lock itself, so a run that was suspended cannot win it back.
"""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from uuid import uuid4

from unshard.converters.storage.url import Url

BEAT = 4.0
"""Seconds between heartbeats. A run that has missed three is taken for dead."""
_RUN_NAME = re.compile(r"run-[0-9a-f]{32}")
_HEARTBEAT = "heartbeat"

log = logging.getLogger(__name__)


class BucketLock:
    """One run's claim on the hidden folder `root` of a destination."""

    def __init__(self, root: Url) -> None:
        self._root, self._file = root, root / "lock"
        self.run_folder = root / f"run-{uuid4().hex}"
        """The folder that only this run writes to."""
        self.heartbeat = self.run_folder / _HEARTBEAT

    def acquire(self) -> bool:
        """Take the lock, and return False if a live run holds it."""
        name = self.run_folder.name.encode()
        first = now = self._signs_of_life()
        deadline = time.monotonic() + 3 * BEAT
        while now and now == first:
            if time.monotonic() > deadline:
                log.debug("Taking %s over, since its holder's heartbeat has stopped", self._file)
                self._file.write_bytes(name)
                return self.is_held()
            time.sleep(BEAT / 4)
            now = self._signs_of_life()
        if now:
            return False
        try:
            self._file.create(name)
        except OSError:
            # Either another run was quicker, or the store has no conditional writes.
            if not self._holder():
                self._file.write_bytes(name)
        return self.is_held()

    def is_held(self) -> bool:
        """Ask the store whether this run is still the holder."""
        return self._holder() == self.run_folder.name

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Write the heartbeat during the block, and release the lock after it."""
        over = threading.Event()

        def beat() -> None:
            for number in count():
                if over.wait(BEAT):
                    return
                with suppress(OSError):
                    self.heartbeat.write_text(str(number))

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            over.set()
            heart.join()
            with suppress(OSError):
                self.heartbeat.unlink()
            with suppress(OSError):
                if self.is_held():
                    self._file.unlink()
            for folder in (self.run_folder, self._root):
                with suppress(OSError):
                    folder.rmdir()

    def other_runs(self) -> list[Url]:
        """Return the folders that earlier runs have left behind."""
        self._root.forget()
        runs = (path for path in self._root.iterdir() if _RUN_NAME.fullmatch(path.name))
        return [run for run in runs if run != self.run_folder]

    def _holder(self) -> str:
        return _text(self._file)

    def _signs_of_life(self) -> str:
        """Return text that keeps changing while the holder lives, and is empty if there is none."""
        holder = self._holder()
        if _RUN_NAME.fullmatch(holder):
            return f"{holder} {_text(self._root / holder / _HEARTBEAT)}"
        return holder


def _text(file: Url) -> str:
    """Return the file's text, which is empty if there is no such file."""
    with suppress(FileNotFoundError):
        return file.read_bytes().decode(errors="replace")
    return ""
