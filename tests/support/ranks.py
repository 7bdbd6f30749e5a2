"""Run a function on several forked ranks of a gloo process group."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# After one rank fails its peers fail too; wait this long so that the cause is among the reports.
GRACE_SECONDS = 0.3


class RankError(AssertionError):
    """A rank raised, died or ran out of time."""


def run_ranks(world, fn, *args, timeout=120, **kwargs):
    """Call `fn(*args, **kwargs)` on `world` ranks and return their results in rank order.

    Ranks are forks, so `fn` may be a closure and whatever the caller imported costs nothing.
    """
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        try:
            for rank in range(world):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=_rank_main,
                    args=(rank, world, Path(folder), writer, timeout, fn, args, kwargs),
                )
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            return _collect(processes, pipes, Path(folder), timeout)
        finally:
            for process in processes:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


def _rank_main(rank, world, folder, pipe, timeout, fn, args, kwargs):
    os.setpgid(0, 0)  # so that killing a rank also kills what it started
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(timeout) + 10)  # a rank must end even if its parent was killed
    stack = os.open(folder / f"stack{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, file=stack, all_threads=False)
    try:
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        limit = timedelta(seconds=timeout + 5)
        dist.distributed_c10d.default_pg_timeout = limit  # for groups made without one
        store = dist.FileStore(str(folder / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=limit)
        # Plain pickle: multiprocessing's would share tensors through this short-lived process.
        report = pickle.dumps((None, fn(*args, **kwargs)))
    except BaseException:
        report = pickle.dumps(((time.monotonic(), traceback.format_exc()), None))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    while True:  # leaving now would break the connections of peers that are still working
        signal.pause()


def _collect(processes, pipes, folder, timeout):
    results, failures = {}, []
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    deadline = time.monotonic() + timeout
    while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(1)
                failure = (0, f"died with exit code {processes[rank].exitcode}")
            if failure:
                failures.append((failure[0], f"rank {rank}: {failure[1]}"))
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if failures:
        raise RankError("\n".join(text for _, text in sorted(failures)[:2]))
    if waiting:
        stacks = _stacks({rank: processes[rank] for rank in waiting.values()}, folder)
        raise RankError(f"no result after {timeout} s\n{stacks}")
    return [results[rank] for rank in range(len(pipes))]


def _stacks(processes, folder):
    for process in processes.values():
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(GRACE_SECONDS)
    lines = []
    for rank in processes:
        path = folder / f"stack{rank}"
        lines += [f"rank {rank}:", *(path.read_text().splitlines()[:12] if path.exists() else [])]
    return "\n".join(lines)
