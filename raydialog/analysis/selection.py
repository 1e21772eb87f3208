"""Which saved model each trial is judged by, and which setting is best. Validation only."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from raydialog.analysis.statistics import estimate
from raydialog.analysis.sweeps import Setting, TrialHistory
from raydialog.analysis.unscored import rebase_scores
from raydialog.errors import InputError
from raydialog.evaluation.metrics import UNSCORED, direction
from raydialog.evaluation.scores import is_score_metric

SATURATION = "saturation"
SATURATED_SHARE = 0.9


def sign(metric: str) -> int:
    """1 if higher is better. Saturation is an epoch, so it is better when lower."""
    return -1 if metric == SATURATION else direction(metric)


def select(settings: Sequence[Setting], by: str) -> list[Setting]:
    """Choose the model that each trial is judged by, and give the settings with those scores."""
    sign(by)  # refuses what has no better and worse
    settings = rebase_scores(settings)
    trials = [trial for setting in settings for trial in setting.trials]
    column = "distinct2" if by == SATURATION else by
    if any(len(t.column("step")) for t in trials) and not any(column in t.history for t in trials):
        raise InputError(f"can't rank by {by!r}: the results have no {column} column")
    # A running trial's score would pull its setting down, so it counts only while none has ended.
    ended = {"finished", "stopped"}
    counted = ended if any(trial.record.status in ended for trial in trials) else {"running"}
    level, last = _saturation_bounds(settings) if by == SATURATION else (0.0, 0.0)

    def judged(trial: TrialHistory, setting: Setting) -> TrialHistory:
        if trial.record.status not in counted:
            return trial
        saved_by = trial.record.select or setting.sweep.manifest.select
        metric = get_selection_metric(setting, trial, by)
        rows = [row for row in _usable_rows(trial, metric).tolist() if row in trial.models]
        if metric == saved_by:
            rows = [row for row in rows if trial.column("best")[row] == 1] or rows
        if not rows:
            return trial
        values, unscored = trial.column(metric).tolist(), trial.column(UNSCORED + metric).tolist()
        row = min(rows, key=lambda index: get_sort_key(metric, values[index], unscored[index]))
        scores = (
            _saturation_scores(trial, level, last + 1) if by == SATURATION else _row(trial, row)
        )
        return replace(trial, scores=scores, model=trial.models[row])

    return [
        replace(setting, trials=[judged(trial, setting) for trial in setting.trials])
        for setting in settings
    ]


def get_selection_metric(setting: Setting, trial: TrialHistory, by: str) -> str:
    """Return the metric that chooses the model of `trial` when settings are ranked by `by`.

    A control that was saved by NLL keeps that model. A reward that it never trained on could
    choose an early checkpoint, whose poor NLL would hide the cost of the other settings.
    """
    if by == SATURATION:
        return trial.record.select or setting.sweep.manifest.select
    if setting.is_control and trial.record.select == "nll" and is_score_metric(by):
        return "nll"
    return by


def get_sort_key(metric: str, value: float, unscored_fraction: float) -> tuple[float, float]:
    """Return a key that sorts the best `value` first and NaN last. Fewer unscored wins a tie."""
    return (
        math.inf if math.isnan(value) else -sign(metric) * value,
        0.0 if math.isnan(unscored_fraction) else unscored_fraction,
    )


def ranked(settings: Sequence[Setting], by: str) -> list[Setting]:
    """Sort by the mean over seeds, best first. Fewer unscored, then a control, wins a tie.

    A setting with at most half the seeds of the fullest one is left out: what remains of it after
    failures is its luckiest seeds. One that was stopped early comes after those that were not.
    """
    most = max((len(setting.scored) for setting in settings), default=0)
    eligible = [setting for setting in settings if 2 * len(setting.scored) > most]
    return sorted(
        eligible,
        key=lambda setting: (
            setting.was_stopped,
            get_sort_key(by, setting.estimate(by).mean, setting.estimate(UNSCORED + by).mean),
            not setting.is_control,
        ),
    )


def missed_better_model(trial: TrialHistory, metric: str) -> bool:
    """Whether an evaluation whose model wasn't saved beats the one that the trial is judged by."""
    unsaved = [row for row in _usable_rows(trial, metric).tolist() if row not in trial.models]
    return bool((sign(metric) * (trial.column(metric)[unsaved] - trial.score(metric)) > 0).any())


def _usable_rows(trial: TrialHistory, metric: str) -> NDArray[np.intp]:
    return np.flatnonzero(np.isfinite(trial.column(metric)) & (trial.column("collapsed") != 1))


def _row(trial: TrialHistory, index: int) -> dict[str, float]:
    return {name: float(column[index]) for name, column in trial.history.items()}


def _saturation_bounds(settings: Sequence[Setting]) -> tuple[float, float]:
    """The distinct-2 that counts as saturated, and the last epoch that any trial reached.

    One level serves all settings: against its own peak, a model stuck on one reply would win.
    """
    level = last = 0.0
    for setting in settings:
        trials = [trial for trial in setting.trials if trial.record.status != "failed"]
        curves = [trial.column("distinct2")[_usable_rows(trial, "distinct2")] for trial in trials]
        if peaks := [curve.max() for curve in curves if len(curve)]:
            level = max(level, SATURATED_SHARE * estimate(peaks).mean)
            last = max(last, *(trial.column("epoch").max(initial=0) for trial in trials))
    return level, last


def _saturation_scores(trial: TrialHistory, level: float, never: float) -> dict[str, float]:
    rows = _usable_rows(trial, "distinct2")
    if not len(rows):
        return {}
    curve, epochs = trial.column("distinct2")[rows], trial.column("epoch")[rows]
    if curve.max() < level:
        return _row(trial, rows[curve.argmax()]) | {SATURATION: never}
    first = int(np.argmax(curve >= level))
    around = slice(max(first - 1, 0), first + 1)
    crossing = float(np.interp(level, curve[around], epochs[around]))
    return _row(trial, rows[first]) | {SATURATION: crossing}
