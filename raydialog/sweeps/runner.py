"""Running trials an evaluation at a time, in a Tune actor or in the driver."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raydialog.analysis.results import Status
from raydialog.config.settings import Settings
from raydialog.errors import DivergedError, InputError
from raydialog.storage import Location
from raydialog.sweeps.earlier import TrialTimings
from raydialog.sweeps.plan import PlannedTrial, Planner, TrialSet
from raydialog.sweeps.state import Row, TrialReport
from raydialog.training.pretraining import SharedPretraining
from raydialog.training.step_metrics import Sample, StepRow
from raydialog.training.task import Task, task_key
from raydialog.training.workers import LocalWorkers, Workers

if TYPE_CHECKING:
    from raydialog.training.trainer import Trainer
    from raydialog.training.trial import Trial

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10


@dataclass(frozen=True)
class SweepContext:
    """What the driver hands to every learner actor."""

    out: Location
    mark: str
    """The driver's mark, which a node can read back from `out` only if they share that folder."""
    planner: Planner
    tasks: Mapping[str, Any]
    """By task key: the tasks, or references to them in the object store."""
    rows: Mapping[str, list[Row]]
    """Each trial's rows from earlier runs."""
    ended: Collection[str]
    heartbeat: float = HEARTBEAT_SECONDS
    """The seconds between a trial's reports, unless a step or an evaluation takes longer."""

    def trial_set(self, config: Mapping[str, Any]) -> TrialSet:
        """The trials that one of Tune's configs stands for."""
        return self.planner.trial_set(config["settings"])


class Host:
    """Gives trials what they need in this process. A learner actor has a subclass."""

    passes_on: tuple[type[Exception], ...] = (OSError,)
    """Errors of the machinery, which say nothing about the trial and don't fail it."""

    def __init__(self, sweep: SweepContext, cpus: int) -> None:
        self.sweep, self.cpus = sweep, cpus

    def task(self, settings: Settings) -> Task:
        return self.sweep.tasks[task_key(settings)]

    def workers(self, settings: Settings, task: Task) -> Workers:
        return LocalWorkers(settings, task, self.cpus)

    def trainer(self, settings: Settings, task: Task, workers: Workers) -> "Trainer":
        from raydialog.training.learner import Learner
        from raydialog.training.trainer import PolicyGradientTrainer

        learner = Learner(settings, task, self.cpus)
        return PolicyGradientTrainer(settings, task.corpus.train, workers, learner)


class TrialSetRunner:
    """Runs a set of trials in turn, keeping them at the same evaluation.

    It gives out rows from the first, whether they are new or were made in an earlier run. So
    Tune's logs and schedulers see a whole history, however often the sweep was resumed.
    """

    def __init__(self, trial_set: TrialSet, host: Host) -> None:
        sweep = host.sweep
        self._runs = [
            _TrialRunner(
                planned, host, sweep.rows.get(planned.name, []), planned.name in sweep.ended
            )
            for planned in trial_set
        ]
        self.evaluations = 0

    @property
    def done(self) -> bool:
        return all(run.over and len(run.rows) <= self.evaluations for run in self._runs)

    @property
    def is_catching_up(self) -> bool:
        """Whether an earlier run went on from this evaluation."""
        return any(len(run.rows) > self.evaluations for run in self._runs)

    @property
    def histories(self) -> list[list[Row]]:
        """Each trial's rows that have been given out. One that failed has none."""
        return [[] if run.error else run.rows[: self.evaluations] for run in self._runs]

    def step(self) -> list[TrialReport]:
        """Train until every trial has its next evaluation, or a heartbeat is due."""
        behind = self._behind()
        if behind:
            behind[0].advance()
        if not self._behind() and not self.done:
            self.evaluations += 1
        return [run.report() for run in behind[:1]]

    def save_checkpoints(self) -> None:
        for run in self._runs:
            run.save_checkpoint()

    def close(self) -> None:
        for run in self._runs:
            run.close()

    def _behind(self) -> list["_TrialRunner"]:
        return [run for run in self._runs if not run.over and len(run.rows) <= self.evaluations]


class _TrialRunner:
    """Opens one trial, advances and times it, and turns its exception into a status."""

    def __init__(
        self, planned: PlannedTrial, host: Host, known_rows: list[Row], ended: bool
    ) -> None:
        self._planned, self._host, self._known_rows = planned, host, known_rows
        self._trial: Trial | None = None
        self.rows, self.over, self._step = known_rows if ended else [], ended, 0
        self.error: str | None = None
        self._news: tuple[list[StepRow], list[Sample]] = [], []
        self._warm_up = self._opening = self._training = self._evaluating = 0.0
        self._steps = self._evaluations = 0

    def advance(self) -> None:
        try:
            if self._trial:
                self._train(self._trial)
            else:
                self._trial = self._open()
            self.rows, self.over = self._trial.rows, self._trial.finished
        except self._host.passes_on:
            raise
        except Exception as error:
            self.over, self.error = True, self._explained(error)
        if self._trial:
            self._step, self._news = self._trial.totals.step, self._trial.step_log.news()
            if self.error:  # Its last steps may show why it failed.
                self._trial.step_log.write(self._trial.totals.train_seconds)
        if self.over:
            self.close()

    def report(self) -> TrialReport:
        status: Status = "failed" if self.error else "finished" if self.over else "running"
        timings = None
        if self._steps and self._evaluations:
            each = self._training / self._steps, self._evaluating / self._evaluations
            timings = TrialTimings(self._host.cpus, self._warm_up, self._opening, *each)
        name = self._planned.name
        return TrialReport(name, status, self._step, self.rows, self.error, timings, *self._news)

    def save_checkpoint(self) -> None:
        if self._trial:
            self._trial.save_progress()

    def close(self) -> None:
        if self._trial:
            self._trial.close()
        self._trial = None

    def _open(self) -> "Trial":
        settings, host, began = self._planned.settings, self._host, time.monotonic()
        task = host.task(settings)
        workers = host.workers(settings, task)
        # Only now, so that the driver needs no torch, and new actors start while it loads.
        from raydialog.training.trial import Trial

        workers.wait_until_ready()
        self._warm_up = time.monotonic() - began
        folder, trainer = host.sweep.out / self._planned.name, host.trainer(settings, task, workers)
        shared = SharedPretraining.of(settings, host.sweep.planner.searched, host.sweep.out)
        trial = Trial(settings, task, folder, trainer, workers, host.cpus, self._known_rows, shared)
        trial.step_log.is_watched = True
        self._opening = time.monotonic() - began - self._warm_up
        return trial

    def _train(self, trial: "Trial") -> None:
        began, trained = time.monotonic(), trial.totals.train_seconds
        trial.advance(self._host.sweep.heartbeat)
        trained = trial.totals.train_seconds - trained
        self._training += trained
        self._evaluating += time.monotonic() - began - trained
        self._steps += trial.totals.step - self._step
        self._evaluations += len(trial.rows) - len(self.rows)

    def _explained(self, error: Exception) -> str:
        if isinstance(error, DivergedError) and self._trial:
            return f"diverged at step {self._trial.totals.step}: the loss has blown up"
        if isinstance(error, InputError):
            return str(error)
        log.exception("%s failed", self._planned.name)
        return f"{type(error).__name__}: {error}".partition("\n")[0]
