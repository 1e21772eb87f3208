"""The driver's side of `train.report_to`: a thread that passes trials' news to a sender process."""

import json
import logging
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from raydialog import fingerprints
from raydialog.analysis.results import Manifest
from raydialog.config.keys import flatten
from raydialog.config.redaction import redact_settings, redact_trial_name
from raydialog.errors import InputError
from raydialog.storage import Location
from raydialog.sweeps.state import SweepState, TrialReport
from raydialog.sweeps.watching import sender
from raydialog.sweeps.watching.trackers import RunInfo, quiet_environment
from raydialog.training.step_metrics import StepRow

log = logging.getLogger(__name__)

RETRY_SECONDS = 300
_MOST_IN_A_ROW = 3
MOST_WAITING = 2000
"""A trial's steps that wait in memory for a slow tracker. Older ones are read from its folder."""


class _SendingError(Exception):
    """The sender has reported an error, or has ended."""


@dataclass(frozen=True)
class _Failure:
    why: str
    retry_at: float


def installed_trackers(report_to: str | None) -> list[str]:
    names = report_to.split(",") if report_to else []
    for name in names:
        # A folder of that name, such as the one that W&B writes to, has no origin.
        if not ((spec := find_spec(name)) and spec.origin):
            raise InputError(f"train.report_to={name} needs: pip install 'raydialog[{name}]'")
    return names


class TrackerFeed:
    """Sends a sweep to one tracker. Training never waits for it, and never hears of its errors."""

    def __init__(self, tracker: str, out: Location, manifest: Manifest, state: SweepState) -> None:
        self._tracker, self._out, self._state = tracker, out, state
        self._sweep_id = fingerprints.of_texts(str(manifest.began))
        self._group = f"{manifest.name} {manifest.began:%Y-%m-%d %H:%M:%S}"
        self._lock = threading.Lock()
        # The trials of earlier runs come first, in case the tracker lacks some of their steps.
        self._waiting: dict[str, deque[StepRow]] = {name: deque() for name in state.ended()}
        self._open: set[str] = set()
        self._failures: dict[str, _Failure] = {}
        self._has_said_where = False
        self._process: subprocess.Popen[bytes] | None = None
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> "TrackerFeed":
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait until all is sent. If the sweep was stopped, its next run sends the rest."""
        try:
            if kind is None:
                self._closing.set()
                self._thread.join(5)
                if self._thread.is_alive():
                    log.info("Waiting for %s to take the last steps", self._tracker)
                    self._thread.join()
        finally:
            self._abandoned.set()
            self._closing.set()
            if process := self._process:
                process.terminate()

    def report(self, report: TrialReport) -> None:
        with self._lock:
            steps = self._waiting.get(report.name) or deque(maxlen=MOST_WAITING)
            if steps and report.steps and report.steps[0]["step"] != steps[-1]["step"] + 1:
                steps.clear()  # It has gone back to a checkpoint.
            steps.extend(report.steps)
            self._waiting[report.name] = steps

    def _work(self) -> None:
        is_last, pause = False, 0
        while not (is_last or self._abandoned.is_set()):
            is_last = self._closing.wait(pause)
            pause = 1 if self._send_news(is_last) else RETRY_SECONDS
        self._end_sender()
        if self._failures and not self._abandoned.is_set():
            self._warn(next(iter(self._failures)), "The same command sends it what it lacks")

    def _send_news(self, is_last: bool) -> bool:
        """Returns false if so many trials failed in a row that the tracker must be down."""
        records, failed_in_a_row = self._state.records, 0
        # Ray Tune ends some trials, which then make no report.
        ended = [n for n in self._open if records[n].status not in ("waiting", "running")]
        with self._lock:
            names = dict.fromkeys([*self._waiting, *ended])
        # One run may be refused, as after the user has deleted it. It must not hold up the others.
        now = math.inf if is_last else time.monotonic()
        retried = [name for name, failure in self._failures.items() if failure.retry_at <= now]
        for name in [*(name for name in names if name not in self._failures), *retried]:
            if self._abandoned.is_set() or failed_in_a_row == _MOST_IN_A_ROW:
                break
            failed_in_a_row = 0 if self._send_trial(name) else failed_in_a_row + 1
        return failed_in_a_row < _MOST_IN_A_ROW

    def _send_trial(self, name: str) -> bool:
        try:
            where = self._ask(update := self._update(name))
        except (_SendingError, OSError) as error:
            is_first = not self._failures
            self._failures[name] = _Failure(str(error), time.monotonic() + RETRY_SECONDS)
            if is_first and not self._closing.is_set():
                self._warn(name, "Training goes on, and it will be tried again")
            return False
        self._failures.pop(name, None)
        (self._open.discard if update.has_ended else self._open.add)(name)
        if not self._has_said_where:
            self._has_said_where = True
            log.info('%s has this sweep as "%s", in %s', self._tracker, self._group, where)
        return True

    def _update(self, name: str) -> sender.Update:
        state = self._state
        status = state.records[name].status  # First, so that an end never comes before its rows.
        with self._lock:
            steps = list(self._waiting.pop(name, ()))
        settings = state.settings[name]
        include_text = settings.train.report_rollouts
        values = redact_settings(dict(flatten(settings.model_dump(mode="json"))), include_text)
        run_name = redact_trial_name(name, state.records[name].values, include_text)
        info = RunInfo(self._group, self._sweep_id, name, run_name, values)
        rows, schedule = state.rows.get(name, []), state.schedules[name]
        return sender.Update(info, self._out / name, schedule, status, rows, steps, include_text)

    def _ask(self, update: sender.Update) -> str:
        """Have the sender, which is started if need be, act on an update."""
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", sender.__name__, self._tracker, self._sweep_id],
            env=quiet_environment(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # No client may ask for a key at the terminal.
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            pickle.dump(update, process.stdin)
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            self._end_sender()
            if process.returncode == -signal.SIGALRM:
                raise _SendingError(f"it gave no answer in {sender.PATIENCE} s")
            raise _SendingError(f"its client ended with the status {process.returncode}")
        answer = json.loads(line)
        if "error" in answer:
            raise _SendingError(answer["error"])
        return answer["where"]

    def _end_sender(self) -> None:
        if process := self._process:
            with suppress(OSError):
                process.communicate(pickle.dumps(None))  # A fork of ours may hold the pipe open.
        self._process = None

    def _warn(self, name: str, outlook: str) -> None:
        why = " ".join(self._failures[name].why.split()).rstrip(".")
        why = re.sub(r"(?<=://)[^/\s]*@|(?<=token=)[^&\s]+", "", why)  # An address may hold a key.
        log.warning("%s failed for %s: %.300s. %s", self._tracker, name, why, outlook)
