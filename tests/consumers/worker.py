"""Runs in a consumer's environment: imports it once, then forks for each call.

A fork gives every model a clean engine, and a crash in a kernel fails one test only.
"""

import gc
import importlib
import io
import os
import signal
import sys
import traceback
from multiprocessing.connection import Listener

import torch


def send(connection, value):
    """By value: a connection's own pickler would pass tensors as shared memory."""
    torch.save(value, data := io.BytesIO())
    connection.send_bytes(data.getvalue())


def receive(connection):
    return torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)


def _answer(connection):
    module, name, args, options, streams = receive(connection)
    stream = iter(lambda: receive(connection), None) if streams else iter(())
    try:
        job = getattr(importlib.import_module(module), name)
        answer = None, job(*args, **options, **({"stream": stream} if streams else {}))
    except Exception:
        answer = traceback.format_exc(), None
    for _ in stream:  # The caller listens only once it has sent everything.
        pass
    send(connection, answer)


def serve(address, *modules):
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that it inherited.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(address) as listener:
        while True:
            with listener.accept() as connection:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        _answer(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    serve(*sys.argv[1:])
