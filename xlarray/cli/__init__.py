"""The `xlarray` command parses arguments and prints results. All logic is in the library."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings

import click

from xlarray.cli import messages
from xlarray.cli.lazy import LazyCommands
from xlarray.errors import Error

_FAILURE = 2  # 1 is for a difference or a finding
_BY_SIGNAL = 128  # as in a shell, the signal's number is added
_SIGPIPE = 13
_NAMES = "convert", "demo", "diff", "hlo", "inspect", "precompile", "shape", "split"


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        """Exit as for SIGPIPE on a closed pipe. click would exit with 1, which means a finding."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            _drop_unwritten_output()
            sys.exit(_BY_SIGNAL + _SIGPIPE)


@click.group(
    cls=_Commands,
    commands=LazyCommands(__name__, {name: name for name in _NAMES} | {"merge": "split"}),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="xlarray")
def xlarray() -> None:
    """Convert, split and compare checkpoints, and explain XLA's shapes and layouts."""


def main() -> None:
    _spare_needless_work()
    # Python has None for a stream that was closed, and our next file would take its number.
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    warnings.showwarning = messages.show_warning
    warnings.filterwarnings("always", category=RuntimeWarning, module="xlarray")
    # Leaving by an exception, rather than at once, removes a half-written file.
    for name in "SIGINT", "SIGTERM", "SIGHUP":
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    try:
        sys.exit(xlarray.main(standalone_mode=False))
    except Exception as error:
        messages.show(_describe(error))
        _drop_unwritten_output()
        sys.exit(_FAILURE)


def _spare_needless_work() -> None:
    """Cut collections and BLAS threads, which would take a quarter of a short command's time."""
    # Imports make many objects and no garbage, so collect seldom, and skip them all at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    evaluates = sys.argv[1:3] == ["hlo", "run"]
    if sys.argv[1:2] == ["hlo"] and not evaluates:
        gc.disable()  # a report keeps all that it makes until it ends
    # NumPy starts a thread for each CPU, for products of matrices, which only `hlo run` computes.
    if not evaluates:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _exit_on_signal(number: int, frame: object) -> None:
    """Exit by an exception, unless the clean-up for an earlier signal is still running."""
    handled = sys.exception()
    while handled is not None and not isinstance(handled, SystemExit):
        handled = handled.__context__
    if handled is None:
        sys.exit(_BY_SIGNAL + number)


def _describe(error: Exception) -> str:
    """Describe a refusal or a system failure in one line, and a fault of ours by its traceback."""
    match error:
        case click.ClickException():
            error.show(usage := io.StringIO())
            return usage.getvalue().rstrip()
        case Error():
            return f"xlarray: {error}"
        case MemoryError():
            return f"xlarray: {str(error) or 'there is not enough memory'}"
        case UnicodeEncodeError():
            return (
                f"xlarray: the system's encoding cannot hold "
                f"{error.object[error.start : error.end][:40]!a}; set PYTHONIOENCODING=utf-8 "
                f"and PYTHONUTF8=1"
            )
        case OSError(strerror=str(reason), filename=name):
            return f"xlarray: {name}: {reason}" if name else f"xlarray: {reason}"
        case OSError() | ImportError():  # A library may put pages of advice before the cause.
            return "xlarray: " + str(error).strip().rpartition("\n")[2]
    import traceback

    return "".join(traceback.format_exception(error)).rstrip()


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, or Python would fail on it again when it exits."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
