"""The `unshard` command. Each subcommand imports what it needs, so that `--help` is instant."""

import gc
import logging
import os
import shlex
import signal
import sys
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from unshard.tools.cli.parser import make_parser
from unshard.tools.cli.terminal import complain, say

if TYPE_CHECKING:
    from unshard.converters.runs.offers import ChoiceError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if it is done, 1 if it found a difference, and 2 if it failed."""
    args = make_parser().parse_args(argv)
    if sys.platform == "win32" or not find_spec("fcntl"):
        complain("error", "unshard does not run on Windows. Run it on Linux, or in WSL.")
        return 2
    # Our own threads already use every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    module, function = args.run
    try:
        with _as_a_command() as finish, _logging(args.verbose):
            with _loading():
                from unshard.arch import UnshardError
                from unshard.converters.runs.offers import ChoiceError
                from unshard.converters.writers.publish.stage import finish_regardless

                command = getattr(import_module(f"{__name__}.{module}"), function)

            more_to_do = any(vars(args).get(flag) for flag in ("push", "hf_upload_path", "all"))
            context = copy_context()
            if not more_to_do:
                context.run(finish_regardless.set, finish)
            try:
                status: int = context.run(command, args)
                sys.stdout.flush()
                return status
            except ChoiceError as error:
                _offer(error, args, list(sys.argv[1:] if argv is None else argv))
            except UnshardError as error:
                complain("error", *error.problems)
    except KeyboardInterrupt:
        complain("error", "interrupted.")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if os.environ.get("UNSHARD_TRACEBACK"):
            raise
        unexpected = f"unexpected {type(error).__name__}: {error}. UNSHARD_TRACEBACK=1 shows where."
        complain("error", str(error) if isinstance(error, OSError) else unexpected)
    return 2


def _offer(error: "ChoiceError", args: Namespace, words: list[str]) -> None:
    """Print the user's command once for each path that could take the ambiguous one's place."""
    at = next((n for n, word in enumerate(words) if n and error.is_about(word)), None)
    if at is None:
        complain("error", *error.problems)
        return
    commands = [[*words[:at], str(path), *words[at + 1 :]] for path in error.paths]
    if error.is_series and words[0] == "convert" and words[at] == args.src and not args.all:
        commands.append([*words, "--all"])
    complain("error", f"{error.reason} Run one of these:")
    say(*(f"  {shlex.join(['unshard', *command])}" for command in commands), file=sys.stderr)


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"debug: {record.getMessage()}", file=sys.stderr)


@contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    """Print the library's debug log during the block, if `verbose` is set."""
    logger, handler = logging.getLogger("unshard"), _ToTerminal()
    level = logger.level
    if verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _loading() -> Iterator[None]:
    """Keep the garbage collector away from imports, which live as long as the command does."""
    first = "unshard.arch" not in sys.modules and gc.isenabled()
    if first:
        gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
            gc.enable()


@contextmanager
def _as_a_command() -> Iterator[Callable[[], bool]]:
    """Print each warning on one line, and let SIGTERM and SIGHUP stop the run as Ctrl-C does.

    The block gets a function. Once that has been called, the command ignores those signals and
    runs to its end.
    """

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        complain("warning", str(message))

    def handle(stops: Iterable[signal.Signals], handler: Any) -> None:
        for stop in stops:
            signal.signal(stop, handler)

    usual = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
    }
    own_signals = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as under nohup, stays ignored.
    taken = [stop for stop in usual if own_signals and signal.getsignal(stop) == usual[stop]]
    handle(taken, signal.default_int_handler)

    def finish() -> bool:
        handle(taken, signal.SIG_IGN)
        return True

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield finish
    finally:
        for stop in taken:
            handle([stop], usual[stop])
