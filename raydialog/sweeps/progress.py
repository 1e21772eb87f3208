"""The log of a running sweep: its trials' evaluations, warnings and the time remaining."""

import logging
import time
from collections.abc import Callable

from raydialog.analysis.timing import duration
from raydialog.sweeps.state import SweepState, TrialReport
from raydialog.sweeps.watching.stalls import StallWatch

log = logging.getLogger(__name__)

_SHOWN = ("nll", "bleu2", "distinct2", "reward")
_SHOWN_FOR_PROMPTS = ("length", "distinct2", "reward", "sampled_reward")
_QUIET_SECONDS = 15


class Progress:
    """Passes trials' reports to the sweep's state, and says what is new."""

    def __init__(self, state: SweepState, expected_trials: int, is_live: bool = False) -> None:
        """With `is_live`, a live view shows the steps between evaluations, so the log doesn't."""
        self.state, self._expected, self._is_live = state, expected_trials, is_live
        self.watchers: list[Callable[[TrialReport], None]] = []
        """Each is given every report, once the state has it."""
        self._steps = {name: state.step_of(name) for name in state.records}
        self._trained = 0
        self._heard_from: set[str] = set()
        self._stalls: dict[str, StallWatch] = {}
        self._spoke = time.monotonic()
        self.began: float | None = None
        self.last_heard = self._spoke

    def started(self) -> None:
        self.began = self.began or time.monotonic()

    def report(self, report: TrialReport) -> None:
        name, evaluated = report.name, self.state.step_of(report.name)
        had_rows = bool(self.state.rows.get(name))
        self.state.record(report)
        self.last_heard = time.monotonic()
        if name in self._heard_from:  # A first report only says where the checkpoint was.
            self._trained += max(0, report.step - self._steps[name])
        self._heard_from.add(name)
        self._steps[name] = report.step
        row = report.rows[-1] if report.rows else None
        if report.error:
            log.error("%s failed: %s", name, report.error)
        elif row and (row["step"] > evaluated or not had_rows):
            shown: tuple[str, ...] = _SHOWN if row.get("nll") is not None else _SHOWN_FOR_PROMPTS
            if row.get("turns") is not None:
                shown = ("turns", "sampled_reward", *(n for n in row if n.startswith("partner/")))
            metrics = "  ".join(f"{metric} {row[metric]:.3f}" for metric in shown if metric in row)
            self._say(f"{name}  epoch {row['epoch']:.3g}  {metrics}")
            if row.get("scored") == 0:
                log.warning(
                    "%s: the reward applied to none of its replies, so taught nothing", name
                )
            if row["collapsed"]:
                log.warning("%s has collapsed, and is not kept: %s", name, row["collapse"])
        elif report.step and not self._is_live and time.monotonic() - self._spoke > _QUIET_SECONDS:
            self._say(f"{name}  step {report.step:,} of {self.state.schedules[name].last_step:,}")
        self._watch_for_a_stall(report)
        for watcher in self.watchers:
            watcher(report)

    def waiting(self) -> None:
        """Say now and then that no trial is running yet."""
        if time.monotonic() - max(self._spoke, self.last_heard) > 2 * _QUIET_SECONDS:
            self._say("waiting for the cluster to start a trial")

    def _watch_for_a_stall(self, report: TrialReport) -> None:
        watch = self._stalls.pop(report.name, None) or StallWatch(
            self.state.settings[report.name].loss
        )
        if notice := watch.notice(report.steps):
            log.warning("%s is learning nothing from its reward: %s", report.name, notice)
        if report.status == "running":
            self._stalls[report.name] = watch

    def estimate(self) -> tuple[float, float | None]:
        """The share of the sweep's steps that are done, and the seconds left, if known."""
        records, schedules = list(self.state.records.items()), self.state.schedules
        total = done = 0.0
        for name, record in records:
            total += (last := schedules[name].last_step)
            done += self._steps.get(name, 0) if record.status in ("waiting", "running") else last
        total *= max(1.0, self._expected / max(len(records), 1))
        left = None
        # The first steps say more about starting up than about the pace.
        if self.began and self._trained >= min(20, total / 10) and done < total:
            left = (total - done) * (self.last_heard - self.began) / self._trained
        return done / max(total, 1), left

    def _say(self, text: str) -> None:
        self._spoke, (share, seconds) = time.monotonic(), self.estimate()
        left = "" if seconds is None else f", about {duration(seconds)} left"
        log.info("[%3.0f%%%s] %s", 100 * share, left, text)
