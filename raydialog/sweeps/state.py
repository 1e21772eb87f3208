"""The driver's record of a running sweep, kept current in its folder."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata

from raydialog import fingerprints
from raydialog.analysis import results
from raydialog.config.settings import Settings
from raydialog.data.corpus import Corpus
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.errors import InputError
from raydialog.evaluation.conversations import overall
from raydialog.evaluation.scores import has_unscored_training_samples, lacks_score_statistics
from raydialog.policies.families import family_of
from raydialog.policies.huggingface.family import HuggingFaceFamily
from raydialog.storage import Location, reason
from raydialog.sweeps.drift import DriftMonitor
from raydialog.sweeps.earlier import Earlier, Row, TrialTimings, copy_start, write_trials
from raydialog.sweeps.plan import PlannedTrial
from raydialog.sweeps.watching.gathering import gather_steps
from raydialog.sweeps.watching.stalls import why_stalled
from raydialog.training import trial_folder
from raydialog.training.checkpoints import has_checkpoint
from raydialog.training.schedule import Schedule
from raydialog.training.step_metrics import Sample, StepRow
from raydialog.training.task import Tasks

_GATHER_SECONDS = 60


@dataclass(frozen=True)
class TrialReport:
    """Where a trial has got to."""

    name: str
    status: results.Status
    step: int
    rows: list[Row]
    error: str | None = None
    timings: TrialTimings | None = None
    steps: Sequence[StepRow] = ()
    """The steps that it has made since its last report."""
    sample: Sequence[Sample] = ()
    """A few rollouts from the newest of those steps that had any."""


def versions() -> dict[str, str]:
    wanted = {"raydialog", "ray", "torch", "transformers", "numpy"}
    found = (each for name in sorted(wanted) for each in metadata.distributions(name=name))
    return {each.name: each.version for each in found}


def unwritable(out: Location, error: OSError) -> InputError:
    return InputError(f"can't write to {out}: {reason(error)}; what was saved there is unharmed")


class SweepState:
    """Each trial's status and rows. The driver keeps them here, and writes them to the folder."""

    def __init__(
        self, out: Location, manifest: results.Manifest, earlier: Earlier, tasks: Tasks
    ) -> None:
        self._out, self._manifest, self._tasks, self._earlier = out, manifest, tasks, earlier
        before = earlier.manifest
        self._statuses = {record.name: record.status for record in before.trials} if before else {}
        self._earlier_fingerprints = before.fingerprints if before else {}
        self._drift_monitor = DriftMonitor(self._earlier_fingerprints)
        self._previous_drift = {r.name: r.reward_drift for r in before.trials} if before else {}
        self._has_unscored_samples = any(map(has_unscored_training_samples, earlier.rows.values()))
        self._monitored_names: list[str] = []
        self.records: dict[str, results.TrialRecord] = {}
        self.rows: dict[str, list[Row]] = dict(earlier.rows)
        self.settings: dict[str, Settings] = {}
        self.schedules: dict[str, Schedule] = {}
        self.timings: dict[str, TrialTimings] = {}
        self.stalled: dict[str, str] = {}
        """Why a trial has learned nothing from its reward at any step, for those that haven't."""
        self._changed, self._next_write = False, 0.0
        self._has_new_steps, self._next_gathering = False, time.monotonic() + _GATHER_SECONDS

    def enter(self, trials: Iterable[PlannedTrial]) -> None:
        """Add trials, refusing any that would go on with other data or end before it has."""
        for planned in trials:
            if planned.name not in self.records:
                self._enter(planned)
                self._check_drift(planned)
        self._manifest.fingerprints |= self._drift_monitor.baselines

    def ended(self) -> set[str]:
        return {r.name for r in self.records.values() if r.status in ("finished", "stopped")}

    def record(self, report: TrialReport) -> None:
        record = self.records[report.name]
        self._changed |= (record.status, record.error) != (report.status, report.error)
        if report.rows:
            self._changed |= report.rows != self.rows.get(report.name)
            self.rows[report.name] = report.rows
        record.status, record.error = report.status, report.error
        self._has_new_steps |= bool(report.steps) or self._changed
        if report.timings:
            self.timings[report.name] = report.timings

    def conclude(
        self, names: Iterable[str], status: results.Status, error: str | None = None
    ) -> None:
        """Give this status to those of the trials that have not ended by themselves."""
        for name in names:
            if self.records[name].status in ("waiting", "running"):
                self.records[name].status, self.records[name].error = status, error
                self._changed = True

    def write_if_due(self) -> None:
        if self._changed and time.monotonic() >= self._next_write:
            self.write()
        if self._has_new_steps and time.monotonic() >= self._next_gathering:
            self._gather_steps()

    def write(self) -> None:
        began, self._changed = time.monotonic(), False
        rows = [
            {"trial": name, **record.values} | row | record.values
            for name, record in self.records.items()
            for row in self.rows.get(name, [])
        ]
        has_grown = len(self._manifest.trials) < len(self.records)
        self._manifest.trials = list(self.records.values())
        try:
            if not (self._out / results.MANIFEST).exists():  # It is what makes the folder ours.
                (self._out / results.MANIFEST).write(self._manifest.model_dump_json().encode())
            if has_grown and not (self._out / results.TEST_RESULTS).exists():  # To hold the name.
                results.write_table(self._out / results.TEST_RESULTS, [])
            if has_grown:
                write_trials(self._out, self.settings, self._manifest)
            results.write_sweep(self._out, self._manifest, rows)
        except OSError as error:
            raise unwritable(self._out, error) from None
        # A sweep of thousands of trials spends no more than a fiftieth of its time on this.
        self._next_write = time.monotonic() + 50 * (time.monotonic() - began)

    def _gather_steps(self) -> None:
        began, self._has_new_steps = time.monotonic(), False
        try:
            extremes = gather_steps(self._out, list(self.records))
        except OSError as error:
            raise unwritable(self._out, error) from None
        found = {n: why_stalled(rows, self.settings[n].loss) for n, rows in extremes.items()}
        self.stalled = {name: why for name, why in found.items() if why}
        now = time.monotonic()
        self._next_gathering = now + max(_GATHER_SECONDS, 200 * (now - began))

    def copy_starts(self) -> None:
        for settings in {s.train.start_from: s for s in self.settings.values()}.values():
            if model := self._tasks.saved(settings):
                copy_start(self._out, model)

    def finish(self) -> None:
        """Gather the chosen models' test scores, and count this look at the test split."""
        self._drift_monitor.reset()
        for name in self._monitored_names:
            settings, record = self.settings[name], self.records[name]
            drift = self._drift_monitor.detect_drift(settings, self._tasks.of(settings))
            record.reward_drift = record.reward_drift or drift
        rows, chosen = [], []
        for name, record in self.records.items():
            best = next((row for row in self.rows.get(name, []) if row["best"]), None)
            scores = (
                trial_folder.read_test_scores(self._out / name)
                if record.status == "finished"
                else None
            )
            if best and scores and (table := scores.get(best["weights"])):
                means = overall(table, scores.values())
                rows.append({"trial": name, "step": best["step"], **means})
                chosen.append(f"{name} {best['weights']}".encode())
        look = fingerprints.of_parts(sorted(chosen))[:16]
        if chosen and look not in self._manifest.looks:
            self._manifest.looks.append(look)
        results.write_table(self._out / results.TEST_RESULTS, rows)
        self.write()
        self._gather_steps()
        write_trials(self._out, self.settings, self._manifest)

    def save_interrupted(self) -> None:
        """Mark the running trials as waiting, and write the results and the steps so far."""
        self.conclude(self.records, "waiting")
        self.write()
        self._gather_steps()

    def _check_drift(self, planned: PlannedTrial) -> None:
        """Refuse a reward that has drifted. An ended trial's is not asked, unless it has moved."""
        name, settings = planned.name, planned.settings
        stored = self._earlier.settings.get(name)
        has_moved = stored and (stored.reward, stored.checks) != (settings.reward, settings.checks)
        if self.records[name].status == "waiting" or has_moved:
            if drift := self._drift_monitor.detect_drift(settings, self._tasks.of(settings)):
                raise self._changed_since("reward", min(self._statuses), f" ({drift})")
            self._monitored_names.append(name)

    def _enter(self, planned: PlannedTrial) -> None:
        name, settings, task = planned.name, planned.settings, self._tasks.of(planned.settings)
        accepted = settings.train.accept_edit
        for part, fingerprint in task.fingerprints.items():
            key = f"{part} of {name}"
            stored = self._earlier_fingerprints.get(key, fingerprint)
            if not (
                fingerprints.matches(stored, fingerprint, accepted)
                or (part == "data" and self._has_data(stored, task.corpus))
                or (part == "starting model" and self._has_start(stored, settings, task.corpus))
            ):
                how = fingerprints.how_changed(stored, fingerprint, accepted)
                raise self._changed_since(part, name, how)
            self._manifest.fingerprints[key] = fingerprints.carry_over(stored, fingerprint)
        if settings.train.start_from:
            self._manifest.starts[settings.train.start_from] = task.start.fingerprint
        self.schedules[name] = Schedule(settings, len(task.corpus.train))
        self.settings[name] = settings
        self.records[name] = results.TrialRecord(
            name=name,
            values=dict(planned.values),
            status=self._status(name) if name in self._statuses else "waiting",
            scales=task.scales(settings),
            select=settings.train.select,
            has_ungrouped_rows=task.corpus.has_ungrouped_rows,
            reward_drift=self._previous_drift.get(name),
        )
        self._changed = True

    def _has_data(self, stored: str, corpus: Corpus) -> bool:
        """Whether a fingerprint is this corpus's, with its tokeniser as format 1 stored it."""
        if not isinstance(tokenizer := corpus.tokenizer, SubwordTokenizer):
            return False
        models = (
            trial_folder.whole_model(self._out / n / trial_folder.CHOSEN) for n in self._statuses
        )
        return any(
            tokenizer.writes_as(files := {n: model.files[n] for n in tokenizer.files()})
            and corpus.fingerprint_with(files) == stored
            for model in filter(None, models)
        )

    def _has_start(self, stored: str, settings: Settings, corpus: Corpus) -> bool:
        """Whether a fingerprint is this pretrained model's, as format 1 took it."""
        family, earlier = family_of(settings.policy), self._earlier.manifest
        if not (earlier and earlier.format == 1 and isinstance(family, HuggingFaceFamily)):
            return False
        return family.released_fingerprint(corpus.tokenizer) == stored

    def _changed_since(self, part: str, name: str, how: str) -> InputError:
        is_old = self._earlier.manifest and self._earlier.manifest.format == 1
        cause = (
            " (or is now read otherwise: rows are split so as not to leak, roles and labels are "
            "kept, and a chat model's prompts follow its template and are cut by whole turns)"
        )
        return InputError(
            f"{self._out} holds a sweep whose {part} has changed since"
            f"{cause if is_old and part == 'data' else how}; restore it, or give another --out, "
            f"and train.start_from={self._out / name / trial_folder.CHOSEN} to go on from its model"
        )

    def _status(self, name: str) -> results.Status:
        """The status of an earlier run's trial. One whose files need any work is opened again."""
        folder, rows = self._out / name, self.rows.get(name, [])
        last = self.schedules[name].last_step
        found = {
            kind: trial_folder.whole_model(folder / kind)
            for kind in (trial_folder.CHOSEN, trial_folder.LAST)
        }
        models = {kind: model.card for kind, model in found.items() if model}
        reached = max([self.step_of(name), *(card.step or 0 for card in models.values())])
        if reached > last:
            raise InputError(
                f"{self._out} holds {name} at step {reached}, and train.epochs and train.max_steps "
                f"now end it at {last}; a sweep can be made longer but not shorter"
            )
        has_trained = any(card.step != 0 for card in models.values())
        if has_trained and self.step_of(name) < last and not has_checkpoint(folder / "checkpoints"):
            raise trial_folder.cannot_go_on(folder)
        if self._statuses[name] == "stopped" and rows:
            return "stopped"
        if self._statuses[name] != "finished" or self.step_of(name) < last:
            return "waiting"
        best = next((row for row in rows if row["best"]), rows[-1])
        wanted = {
            trial_folder.CHOSEN: best.get("weights"),
            trial_folder.LAST: rows[-1].get("weights"),
        }
        is_whole = (
            all(wanted.values())
            and wanted == {kind: card.weights for kind, card in models.items()}
            and (scores := trial_folder.read_test_scores(folder)) is not None
            and (not scores or scores.keys() >= set(wanted.values()))
            and not (
                self._has_unscored_samples and any(map(lacks_score_statistics, scores.values()))
            )
        )
        is_chosen = (
            self._earlier.settings[name].train.selection == self.settings[name].train.selection
        )
        return "finished" if is_whole and is_chosen else "waiting"

    def step_of(self, name: str) -> int:
        rows = self.rows.get(name)
        return rows[-1]["step"] if rows else 0
