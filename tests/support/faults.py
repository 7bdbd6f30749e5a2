"""Stopping a real run at a chosen step, and damaging a finished model."""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

CHANGES = "os.rename", "os.remove", "os.rmdir"


def fork(work, hook=None):
    """Starts `work` in a child, where `hook` sees every audit event. Returns the child's id."""
    if pid := os.fork():
        return pid
    status = 70
    try:
        if hook:
            sys.addaudithook(hook)
        status = work() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait(pid):
    """The exit status, or minus the signal."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def stopped(work, step, stop=signal.SIGKILL, events=("os.rename",)):
    """Runs `work`, and before number `step` of its `events`, sends a signal or raises `stop`."""
    seen = []

    def hook(event, args):
        if event in events and (event != "os.rename" or os.path.lexists(args[0])):
            seen.append(event)
            if len(seen) == step + 1:
                if isinstance(stop, BaseException):
                    raise stop
                os.kill(os.getpid(), stop)

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for other in signal.SIGTERM, signal.SIGHUP:
            signal.signal(other, signal.SIG_DFL)
        return work()

    return wait(fork(run, hook))


def flip(path, at, bits=1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= bits
    Path(path).write_bytes(data)


def tensor_spans(path):
    """Where each tensor of a safetensors file lies."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {name: range(*(start + at for at in e["data_offsets"])) for name, e in header.items()}
