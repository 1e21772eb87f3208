"""Calling our own functions in another process, so that what they import ends with it."""

import logging
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from types import SimpleNamespace
from typing import Any

from raydialog.errors import InputError

_LOGGER = "raydialog"


class OtherProcess:
    """It starts at the first call. Its log and its errors come back as if they were made here.

    Unlike one of multiprocessing's, it never runs the user's script again, and ends with its input.
    """

    def __init__(self) -> None:
        self._process: Any = None

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        process: Any = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the caller to handle.
        )
        self._process = process
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            while isinstance(answer := pickle.load(process.stdout), logging.LogRecord):
                if (log := logging.getLogger(answer.name)).isEnabledFor(answer.levelno):
                    log.handle(answer)
        except EOFError, BrokenPipeError:
            status = process.wait()
            raise InputError(f"preparing the data ended with status {status}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if process := self._process:
            with suppress(BrokenPipeError), process:
                process.kill()
        self._process = None


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.

    def send(answer: object) -> None:
        answers.write(pickle.dumps(answer))
        answers.flush()

    log = logging.getLogger(_LOGGER)
    log.addHandler(QueueHandler(SimpleNamespace(put_nowait=send)))
    log.setLevel(logging.INFO)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = function(*arguments)
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = error
            send(answer)
    os._exit(0)  # The caller has gone, and there is nothing to tidy.


if __name__ == "__main__":
    _serve()
