"""A trial: training steps, with the evaluations, saved models and checkpoints between them."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from raydialog.config.settings import Settings
from raydialog.errors import InputError
from raydialog.evaluation.scores import apply_common_minimum
from raydialog.policies.policy import Policy
from raydialog.storage import Location
from raydialog.training.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from raydialog.training.evaluator import Evaluator, Row
from raydialog.training.interrupts import ForcedInterrupt, defer_interrupts
from raydialog.training.migration import migrate_arrays, migrate_rows, rescore_rows
from raydialog.training.pretraining import SharedPretraining
from raydialog.training.saved_models import SavedModels
from raydialog.training.step_log import StepLog
from raydialog.training.task import Task
from raydialog.training.trainer import Totals, Trainer
from raydialog.training.trial_folder import (
    CHECKPOINTS,
    RESPONSES_BEFORE,
    cannot_go_on,
    events_file,
    played_file,
    write_events,
)
from raydialog.training.workers import Workers


class Trial:
    """One run of one seed and setting. It goes on from the checkpoint in its folder, if any."""

    def __init__(
        self,
        settings: Settings,
        task: Task,
        folder: Location,
        trainer: Trainer,
        workers: Workers,
        cpus: int,
        known_rows: Sequence[Row] = (),
        pretraining: SharedPretraining | None = None,
    ) -> None:
        """`known_rows` are the sweep's record of it, for when its checkpoints have been deleted."""
        self._settings, self._task, self._folder = settings, task, folder
        self.trainer, self._workers, self._pretraining = trainer, workers, pretraining
        if pretraining and not known_rows:
            pretraining.take(folder)
        self._evaluator = Evaluator(settings, task, workers, cpus)
        self._schedule = self._evaluator.schedule
        self._models = SavedModels(settings, task, folder, self._evaluator, trainer.policy)
        self.step_log = StepLog(folder, task, self._schedule)
        self.totals = Totals()
        self.rows: list[Row] = []
        self._since_evaluation: defaultdict[str, list[float]] = defaultdict(list)
        self.finished, self._saved_at = False, time.monotonic()
        try:
            self._resume(known_rows)
            self.step_log.resume_at(self.totals.step)
        except BaseException:
            self.close()
            raise
        self._saved_step = self.totals.step

    def advance(self, seconds: float = math.inf) -> None:
        """Train until the next evaluation has been made and saved, or the time is up."""
        self._workers.wait_until_ready()
        try:
            self._advance(time.monotonic() + seconds)
        except ForcedInterrupt:  # The weights may be half updated.
            raise
        except InputError, KeyboardInterrupt, SystemExit:
            if not self._settings.rllib:
                self.save_progress()
            raise

    def save_progress(self) -> None:
        """Write the step log and a checkpoint, if any step has been made since the last."""
        if self.totals.step > self._saved_step:
            self._save()

    def _advance(self, deadline: float) -> None:
        last_step = self._schedule.last_step
        while self.totals.step < last_step and not self._evaluation_is_due():
            if time.monotonic() - self._saved_at > self._settings.train.checkpoint_seconds:
                self._save()
            with defer_interrupts(lambda: self.trainer.is_updating):
                result = self.trainer.step(self.totals)
                self.totals += result.totals
                self.step_log.add(self.totals.step, result)
                for name, values in result.metrics.items():
                    self._since_evaluation[name] += values
            if time.monotonic() > deadline:
                return
        if self._evaluation_is_due():
            self._evaluate()
        if self.totals.step >= last_step:
            self._models.score_on_test_split(self.rows)
            self.finished = True

    def close(self) -> None:
        self.trainer.close()
        self._workers.close()

    def _evaluation_is_due(self) -> bool:
        step = self.totals.step
        if self.rows and self.rows[-1]["step"] == step:
            return False
        if step == 0:
            return self._task.start.trained
        return self._schedule.evaluates_at(step) or step >= self._schedule.last_step

    def _evaluate(self) -> None:
        step, means = self.totals.step, self._since_evaluation
        self.step_log.write(self.totals.train_seconds)
        row = {"epoch": step / self._schedule.epoch_steps, **asdict(self.totals)}
        row |= {name: math.fsum(values) / len(values) for name, values in means.items() if values}
        row |= self._evaluator.validate(self.trainer.policy, step, self._reference())
        row |= self._evaluator.collapse(row, self.rows) | {"weights": None}
        write_events(events_file(self._folder, step), [(step, row["train_seconds"], row)])
        if self._evaluator.played:
            played_file(self._folder, step).write(json.dumps(self._evaluator.played).encode())
        if step <= self._schedule.pretraining_steps:
            self._models.write_responses(row, RESPONSES_BEFORE)
        self.rows = apply_common_minimum([*self.rows, row])
        if self._schedule.evaluates_at(step):
            means.clear()
        # The checkpoint goes first: if a kill comes between the two, the models are made from it.
        self._save()
        self.rows = self._models.update(self.rows, self.trainer.policy)
        if self._pretraining and step == self._schedule.pretraining_steps:
            self._pretraining.give(self._folder, step)

    def _reference(self) -> Policy | None:
        """The policy that `reply_kl` is measured from: the one that pre-training left."""
        if not self._settings.checks or self.totals.step < self._schedule.pretraining_steps:
            return None
        if self.totals.step == self._schedule.pretraining_steps:
            self.trainer.learner.set_reference()
        return self.trainer.learner.ref_policy

    def _save(self) -> None:
        self.step_log.write(self.totals.train_seconds)
        facts = {"totals": asdict(self.totals), "rows": self.rows, "means": self._since_evaluation}
        facts["selection"] = self._settings.train.selection
        checkpoint = Checkpoint(self.totals.step, self.trainer.state_dict(), facts)
        save_checkpoint(self._folder / CHECKPOINTS, checkpoint)
        self._saved_at, self._saved_step = time.monotonic(), self.totals.step

    def _resume(self, known_rows: Sequence[Row]) -> None:
        """Take up the checkpoint, and bring the saved models into line with it and the settings."""
        last_step = self._schedule.last_step
        if checkpoint := load_checkpoint(self._folder / CHECKPOINTS):
            self._restore(checkpoint)
        elif self._models.has_trained:
            if not known_rows or known_rows[-1]["step"] != last_step:
                raise cannot_go_on(self._folder)
            self.rows, self.totals = [dict(row) for row in known_rows], Totals(last_step)
        if (step := self.totals.step) > last_step:
            raise InputError(f"its checkpoint is at step {step}, past its end, {last_step}")
        if self.rows:
            policy = self.trainer.policy if checkpoint and self.rows[-1]["step"] == step else None
            if "weights" not in self.rows[0]:
                self.rows = migrate_rows(self.rows, policy, self._models, self._evaluator)
            self.rows = rescore_rows(self.rows, self._models, self._evaluator)
            for place, row in enumerate(self.rows):  # `train.watch_collapse` may have changed.
                row |= self._evaluator.collapse(row, self.rows[:place])
            rule = checkpoint.facts.get("selection") if checkpoint else None
            has_new_rule = rule != self._settings.train.selection
            self.rows = self._models.update(self.rows, policy, has_new_rule)

    def _restore(self, checkpoint: Checkpoint) -> None:
        split, ends = self._task.corpus.train, self.trainer.policy.ends
        self.trainer.load_state_dict(migrate_arrays(checkpoint.arrays, self._settings, split, ends))
        self.totals, self.rows = Totals(**checkpoint.facts["totals"]), checkpoint.facts["rows"]
        self._since_evaluation.update(checkpoint.facts["means"])
