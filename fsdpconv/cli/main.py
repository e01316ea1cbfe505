"""The process: its streams, its errors and its exit status."""

import gc
import io
import os
import signal
import sys

import fsdpconv
from fsdpconv.cli.app import run_app
from fsdpconv.cli.output import WarningPrinter, say, say_json
from fsdpconv.codes import Code
from fsdpconv.errors import Error, UsageError
from fsdpconv.notes import LOG
from fsdpconv.parallel import ENDING_SIGNALS

_WRONG_USAGE = 2
_SIGNALLED = 128
_INTERRUPTED = 130


def run(arguments: list[str]) -> int:
    printer = WarningPrinter()
    LOG.addHandler(printer)
    try:
        return run_app(arguments) if arguments else run_app(["--help"]) or _WRONG_USAGE
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Error as error:
        _say_error(str(error), _public_class(error), error.code, arguments)
        return _WRONG_USAGE if isinstance(error, UsageError) else 1
    except Exception as error:
        if not _is_want_of_memory(error):
            raise
    finally:
        LOG.removeHandler(printer)
    gc.collect()  # Printing takes memory too, and the error's traceback held all of the job's until here.
    _say_error("Out of memory. Nothing was changed; try fewer --threads.", MemoryError, Code.MEMORY, arguments)
    return 1


def _say_error(message: str, kind: type, code: Code, arguments: list[str]) -> None:
    say(message, label="error", stream=sys.stderr)
    if "--json" in arguments:
        say_json({"error": {"type": kind.__name__, "code": code, "message": message}})


def _public_class(error: Error) -> type:
    return next(kind for kind in type(error).__mro__ if kind.__name__ in fsdpconv.__all__)


def _is_want_of_memory(error: Exception) -> bool:
    """Under a limit, it also shows in loading a library or starting a thread."""
    signs = ("failed to map segment", "can't start new thread", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _exit_on_signal(number: int, _: object) -> None:
    # A closed terminal or a scheduler can send several, and a second one would cut the cleaning up short.
    for other in ENDING_SIGNALS:
        signal.signal(other, lambda *_: None)
    sys.exit(_SIGNALLED + number)


def main() -> None:
    # Our own threads fill the cores, and starting BLAS's pool is most of the time that numpy takes to import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for number in ENDING_SIGNALS:
        # So that it cleans up, as for Ctrl-C. A signal that nohup has us ignore stays ignored.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _exit_on_signal)
    gc.set_threshold(500_000, 50, 100)  # A large checkpoint makes many objects, and they all stay in use.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = 1
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if status > _SIGNALLED:  # All is tidied up. Python would now wait for a library's threads to finish an upload.
        sys.stderr.flush()
        os._exit(status)
    if "torch" not in sys.modules:  # Its extensions complain of objects that outlive the interpreter.
        gc.freeze()  # Spares a last walk over every chunk.
    sys.exit(status)
