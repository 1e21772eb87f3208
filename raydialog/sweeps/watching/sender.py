"""The process that talks to one tracker, so that a client that hangs or crashes harms no training.

It reads pickled `Update`s from the driver until a None, and answers each with a line of JSON.
"""

import json
import os
import pickle
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from filelock import FileLock

from raydialog.analysis.results import Status
from raydialog.evaluation.metrics import MAXIMUM, MINIMUM
from raydialog.storage import Location, cache_folder
from raydialog.sweeps.watching.gathering import read_steps
from raydialog.sweeps.watching.trackers import RUNS, Record, Run, RunInfo
from raydialog.training.schedule import Schedule
from raydialog.training.step_log import SAMPLES, step_files
from raydialog.training.step_metrics import Sample, StepRow
from raydialog.training.trial_folder import Row

PATIENCE = 120
"""The seconds that one call to a client may take, before an alarm ends this process."""
_BATCH = 500


@dataclass(frozen=True)
class Update:
    """Where a trial stands. Any number of these may be lost or repeated."""

    info: RunInfo
    folder: Location
    schedule: Schedule
    status: Status
    evaluations: Sequence[Row]
    steps: Sequence[StepRow]
    """Its newest steps, which may not be in its folder yet."""
    include_rollouts: bool = False
    """Whether to send the sampled rollouts, which contain training text."""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running")


def unsent(update: Update, sent: int) -> Iterator[Record]:
    """The records that follow step `sent`, for as long as nothing can be added to them later."""
    evaluations = {row["step"]: row for row in update.evaluations if row["step"] > sent}
    evaluated = update.evaluations[-1]["step"] if update.evaluations else 0
    before_news = update.steps[0]["step"] - 1 if update.steps else 0
    is_behind = sent < max(evaluated, before_news) or update.has_ended
    for row in chain(_stored(update.folder, sent) if is_behind else (), update.steps):
        if (step := row["step"]) <= sent:
            continue
        # Steps are written before each evaluation. So only a later gap can still be filled.
        has_gap = step > max(sent, evaluated) + 1
        is_due = update.schedule.evaluates_at(step) or step >= update.schedule.last_step
        if has_gap or (is_due and step > evaluated):
            break
        for earlier in [number for number in evaluations if number < step]:
            yield _record({"step": earlier}, evaluations.pop(earlier))
        yield _record(row, evaluations.pop(step, {}), update.include_rollouts)
        sent = step
    for step, evaluation in evaluations.items():  # Those whose steps were never recorded.
        yield _record({"step": step}, evaluation)


def _stored(folder: Location, sent: int) -> Iterator[StepRow]:
    files = list(step_files(folder))
    already = sum(before <= sent for before, _ in files)
    for _, file in files[max(already - 1, 0) :]:
        if table := read_steps(file):
            for batch in table.to_batches(_BATCH):
                yield from batch.to_pylist()


def _record(row: StepRow, evaluation: Row, include_rollouts: bool = False) -> Record:
    metrics = {
        f"{kind}/{name}": value
        for kind, values in (("train", row), ("eval", evaluation))
        for name, value in values.items()
        # The rows of earlier runs have the searched settings too.
        if isinstance(value, int | float) and name not in ("step", "seed", "best")
        if "." not in name.partition("/")[0] and not name.startswith((MINIMUM, MAXIMUM))
    }
    rollouts = json.loads(row.get(SAMPLES) or "[]") if include_rollouts else []
    samples = [_sample_row(sample) for sample in rollouts]
    return Record(row["step"], {name: float(value) for name, value in metrics.items()}, samples)


def _sample_row(sample: Sample) -> list[Any]:
    """In a conversation, the reply is the policy's last, and any answer to that follows it."""
    messages = sample["messages"]
    replies = [place for place, each in enumerate(messages) if each["role"] == "assistant"]
    last = max(replies, default=0)
    lines = [f"{each['role']}: {each['content']}" for each in messages]
    parts = lines[:last], [messages[last]["content"], *lines[last + 1 :]]
    texts = ("\n".join(part).encode(errors="backslashreplace").decode() for part in parts)
    return [*texts, sample["reward"]]


class Sender:
    """Keeps a tracker's runs in step with the trials."""

    def __init__(self, tracker: str) -> None:
        self._tracker, self._driver = tracker, os.getppid()
        self._runs: dict[str, Run] = {}
        self._sent: dict[str, int] = {}

    def send(self, update: Update) -> str:
        """Returns where the user finds the run."""
        name = update.info.trial
        if name not in self._runs:
            signal.alarm(PATIENCE)
            self._runs[name] = RUNS[self._tracker](update.info)
            self._sent[name] = self._runs[name].last_step
        run, records = self._runs[name], unsent(update, self._sent[name])
        while batch := list(islice(records, _BATCH)):
            signal.alarm(PATIENCE)
            run.log(batch)
            self._sent[name] = batch[-1].step
            if os.getppid() != self._driver:
                sys.exit()
        if update.has_ended:
            self.close_run(name, update.status)
        return run.where

    def close(self) -> None:
        """Close the runs of the trials that were interrupted."""
        for name in list(self._runs):
            self.close_run(name, "waiting")

    def close_run(self, name: str, status: Status) -> None:
        signal.alarm(PATIENCE)
        self._runs.pop(name).close(status)


def main(tracker: str, sweep_id: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Clients print.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    sender = Sender(tracker)
    # The sender of a driver that was killed may still be closing these runs.
    with FileLock(cache_folder() / "locks" / f"{tracker}-{sweep_id}"), closing(sender):
        while update := pickle.load(sys.stdin.buffer):
            try:
                answer = {"where": sender.send(update)}
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
                with suppress(Exception):  # When it is opened again, the tracker says what it has.
                    sender.close_run(update.info.trial, "waiting")
            signal.alarm(0)
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
