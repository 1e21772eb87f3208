"""The `raydialog` command."""

import atexit
import io
import logging
import os
import sys
from collections.abc import Buffer, Iterator
from contextlib import contextmanager

import typer

from raydialog.cli import audit, cluster, data, models, results, rewards, sweeps
from raydialog.errors import InputError
from raydialog.terminal import escaped, printable

app = typer.Typer(
    help="Train dialogue models on rewards that have no gradient, and learn whether it helped.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(sweeps.tune)
app.command()(sweeps.train)
app.command()(sweeps.configs)
app.command()(models.evaluate)
app.command()(models.generate)
app.command()(models.chat)
app.command()(models.export)
app.command()(results.report)
app.add_typer(cluster.app, name="cluster")
app.add_typer(results.study_app, name="study")
app.add_typer(rewards.reward_model_app, name="reward-model")
app.add_typer(rewards.adem_app, name="adem")
app.command()(audit.audit)
app.command()(data.data)
app.command()(data.fetch)


class _Escaping(logging.Formatter):
    """Escapes log lines, as they hold users' text that a terminal must not act on."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(escaped, super().format(record).split("\n")))


class _StdoutFile(io.FileIO):
    """Standard output, whose write errors become `InputError`s. A closed pipe stays as it is."""

    error: Exception | None = None

    def write(self, content: Buffer, /) -> int:
        if self.error:  # The flush at exit must not fail again.
            return memoryview(content).nbytes
        try:
            return super().write(content)
        except BrokenPipeError as error:
            self.error = error
        except OSError as error:
            self.error = InputError(f"can't write to standard output: {error.strerror}")
        raise self.error


@contextmanager
def _check_stdout() -> Iterator[None]:
    """Flush standard output at the end, and raise the error of any write to it that failed."""
    stdout = sys.__stdout__
    if stdout is None or stdout is not sys.stdout or stdout.isatty():
        yield
        return
    file = _StdoutFile(stdout.fileno(), "w", closefd=False)
    # Buffered even under `python -u`, because only a BufferedWriter completes a short write.
    sys.stdout = stream = io.TextIOWrapper(
        io.BufferedWriter(file), stdout.encoding, stdout.errors, line_buffering=stdout.write_through
    )
    try:
        yield
    except SystemExit as system_exit:  # typer ends every command with this.
        stream.flush()
        if file.error and not system_exit.code:
            raise file.error from None
        raise


def _silence_teardown() -> None:
    """triton, which torch brings, lists its leaks over dozens of lines as Python is taken down."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    atexit.register(_silence_teardown)  # Those that are registered later run before it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("raydialog")
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(_Escaping())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with _check_stdout():
            app(prog_name="raydialog")
    except BrokenPipeError:
        sys.exit(1)
    except InputError as error:
        sys.exit(f"error: {printable(str(error))}")
