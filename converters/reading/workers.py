"""Running queues of tasks on threads. File I/O and numpy release the interpreter's lock."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from math import inf
from typing import TypeVar

from unshard.arch import UnshardError
from unshard.converters.reading.open_files import OpenFiles
from unshard.converters.reading.reader import BLOCK, Reader
from unshard.converters.tensors.lazy import Blob

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and the total."""
MOST_WORKERS = 256
_WAITING_WORKERS = 8  # Enough to hide slow storage, and few enough for their buffers to be small.


def worker_count(asked: int | None) -> int:
    """Return the number of threads to use: the one asked for, or one for each core."""
    if asked is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(max(cores or 1, 2), 16)
    if not 0 < asked <= MOST_WORKERS:
        raise UnshardError(f"--workers is {asked}; give a number from 1 to {MOST_WORKERS}.")
    return asked


class Meter:
    """Adds up the work of several threads for one progress callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress, self._done = total, progress, 0
        self._lock = threading.Lock()

    def add(self, amount: int) -> None:
        """Count `amount` more bytes as done."""
        if self._progress:
            with self._lock:
                self._done += amount
                self._progress(self._done, self._total)


def run_queues(
    queues: Sequence[Iterator[T]],
    do: Callable[[Reader, T], None],
    workers: int | None,
    *,
    waiting: bool = False,
    files: OpenFiles | None = None,
) -> None:
    """Do every task of the queues, on threads.

    Each thread drains a queue of its own while there are any, and then helps with the others.
    With a queue for each output file, threads seldom wait for one file's inode lock. Unless
    `workers` is given, there is a thread for each core, or a fixed few if the sources prove slow or
    the tasks are `waiting` for something else.
    """
    lock, stop = threading.Lock(), threading.Event()
    helpers = dict.fromkeys(range(len(queues)), 0)

    def tasks() -> Iterator[T]:
        home = None
        while not stop.is_set():
            with lock:
                if not helpers:
                    return
                if home not in helpers:
                    home = min(helpers, key=helpers.__getitem__)
                    helpers[home] += 1
                assert home is not None
                if (task := next(queues[home], None)) is None:
                    del helpers[home]
                    continue
            yield task

    def work() -> None:
        try:
            with Reader(shared) as reader:
                for task in tasks():
                    do(reader, task)
        except BaseException:
            stop.set()
            raise

    def wanted() -> int:
        if workers is None and (waiting or shared.slow):
            return _WAITING_WORKERS
        return min(count, _WAITING_WORKERS) if workers is None and shared.slow is None else count

    shared, count = files or OpenFiles(), worker_count(workers)
    most = workers or max(count, _WAITING_WORKERS)
    with nullcontext() if files else closing(shared), ThreadPoolExecutor(most, "unshard") as pool:
        try:
            threads = [pool.submit(work) for _ in range(wanted())]
            while len(threads) < most and wait(threads, 0.02).not_done:
                threads += [pool.submit(work) for _ in range(wanted() - len(threads))]
            for thread in threads:
                thread.result()
        finally:
            stop.set()


def finish_checksums(files: OpenFiles, workers: int | None, most: float = inf) -> None:
    """Read the rest of each blob that was read in part, such as its padding, and so judge its CRC.

    A blob that lacks more than `most` bytes is left unfinished.
    """
    assert files.checksums is not None
    tasks = [
        (blob, at, min(BLOCK, end - at))
        for blob, gaps in sorted(files.checksums.unread().items())
        if sum(end - start for start, end in gaps) <= most
        for start, end in gaps
        for at in range(start, end, BLOCK)
    ]

    def read(reader: Reader, task: tuple[Blob, int, int]) -> None:
        blob, start, size = task
        reader.read_stretch(blob, start, reader.math.scratch("span", size))

    if tasks:
        run_queues([iter(tasks)], read, workers, files=files)
