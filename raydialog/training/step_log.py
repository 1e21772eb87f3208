"""A trial's record of every training step, with a bounded sample of its rollouts.

Rows wait in memory, and are written as one more file before each checkpoint. A trial that resumes
deletes the files that are newer than its checkpoint, so every step is there exactly once.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raydialog.storage import Location, write_parquet
from raydialog.training.step_metrics import Sample, StepRow, rollout_metrics, sample_of
from raydialog.training.task import Task
from raydialog.training.trial_folder import events_file, write_events

if TYPE_CHECKING:
    from raydialog.training.schedule import Schedule
    from raydialog.training.trainer import StepResult

FOLDER = "steps"
SAMPLES = "rollouts"
"""The column that has a step's sample, as JSON, if it is one of those that keep one."""
MOST_SAMPLES = 50
_NAME = re.compile(r"after-(\d{9})\.parquet")


def step_files(trial: Location) -> Iterator[tuple[int, Location]]:
    """A trial's files of steps in order, each with the number of steps that came before it."""
    for name in (trial / FOLDER).names():
        if found := _NAME.fullmatch(name):
            yield int(found[1]), trial / FOLDER / name


def as_table(rows: Sequence[StepRow]) -> pa.Table:
    """Rows as a table. A metric that only some steps have is null in the others."""
    kinds = {"step": pa.int64(), SAMPLES: pa.string()}
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.Table.from_pylist(rows, pa.schema((n, kinds.get(n, pa.float64())) for n in names))


class StepLog:
    """Turns each step's result into a row, for the trial's folder and for whoever watches."""

    def __init__(self, folder: Location, task: Task, schedule: "Schedule") -> None:
        self._folder, self._task, self._schedule = folder, task, schedule
        self._sample_every = -(-schedule.last_step // MOST_SAMPLES)
        self._is_sample_due = False
        self._unwritten: list[StepRow] = []
        self._unreported: list[StepRow] = []
        self._latest: tuple[int, StepResult] | None = None
        self.is_watched = False
        """Whether to keep rows for `news`. It is set by whoever will call that."""

    def resume_at(self, step: int) -> None:
        """Forget the steps after this one, which are about to be made again."""
        for before, file in step_files(self._folder):
            if before >= step:
                self._events_file(before).delete()
                file.delete()

    def add(self, step: int, result: "StepResult") -> None:
        """Record a step. They count from 1, so a step's number is how many have been made."""
        row: dict[str, Any] = {"step": step}
        self._is_sample_due |= (step - 1) % self._sample_every == 0
        if result.rollouts:
            row |= rollout_metrics(result.rollouts, self._task.reward_names)
            self._latest = step, result
            if self._is_sample_due and (sample := self._sample(step, result)):
                row[SAMPLES], self._is_sample_due = json.dumps(sample), False
        row |= {**result.logged, "seconds": result.totals.train_seconds}
        self._unwritten.append(row)
        if self.is_watched:
            self._unreported.append(row)

    def news(self) -> tuple[list[StepRow], list[Sample]]:
        """The rows since the last call, and a sample of the newest rollouts among them."""
        rows, latest, self._unreported, self._latest = self._unreported, self._latest, [], None
        return rows, self._sample(*latest) if latest else []

    def write(self, train_seconds: float) -> None:
        """Write the rows that wait. `train_seconds` is the trial's total, for TensorBoard."""
        if not (rows := self._unwritten):
            return
        before, events = rows[0]["step"] - 1, []
        clock = train_seconds - sum(row["seconds"] for row in rows)
        for row in rows:
            clock += row["seconds"]
            tagged = {f"train/{name}": value for name, value in row.items() if name != "step"}
            events.append((row["step"], clock, tagged))
        write_parquet(self._folder / FOLDER / f"after-{before:09}.parquet", as_table(rows))
        write_events(self._events_file(before), events)
        self._unwritten = []

    def _events_file(self, before: int) -> Location:
        # TensorBoard reads files in the order of their names: this one lies between evaluations.
        return self._folder / f"{events_file(self._folder, before).name}.steps"

    def _sample(self, step: int, result: "StepResult") -> list[Sample]:
        assert result.rollouts
        corpus, pairs = self._task.corpus, self._schedule.at(step - 1).pairs
        (example,) = corpus.train.examples(pairs[:1])
        return sample_of(result.rollouts, example, corpus.tokenizer, self._task.reward_names)
