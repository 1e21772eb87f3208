"""Imputation of unscored responses, so that losing a score can never raise a mean."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from raydialog.analysis.score_tables import ScoreRange
from raydialog.analysis.sweeps import Setting, TrialHistory
from raydialog.evaluation.metrics import MAXIMUM, MINIMUM, UNSCORED, scales_of
from raydialog.evaluation.scores import is_score_metric


def rebase_scores(settings: Sequence[Setting]) -> list[Setting]:
    """Count unscored responses as the lowest score of any trial in `settings` on the same scale.

    A trial stores its means with its own lowest score, which would favour a trial whose low scores
    are the missing ones. Validation and test have separate floors: selection sees no test score.
    """
    metrics = {setting: _get_score_metrics(setting) for setting in settings}
    groups: dict[tuple[str, ...], list[TrialHistory]] = defaultdict(list)
    for setting in settings:
        for metric in metrics[setting]:
            groups[metric, *setting.scale(*scales_of(metric))] += setting.trials
    floors = {key: _find_validation_floor(trials, key[0]) for key, trials in groups.items()}
    ranges = {key: _find_test_range(trials, key[0]) for key, trials in groups.items()}
    rebased = []
    for setting in settings:
        keys = [(metric, *setting.scale(*scales_of(metric))) for metric in metrics[setting]]
        trials = [
            replace(
                trial,
                history=_rebase_history(trial, {key[0]: floors[key] for key in keys}),
                score_ranges={key[0]: ranges[key] for key in keys},
            )
            for trial in setting.trials
        ]
        rebased.append(replace(setting, trials=trials))
    return rebased


def hides_unscored_responses(trial: TrialHistory, metric: str) -> bool:
    """Whether `trial` had unscored responses, and a test table (format 2) that omits them."""
    if UNSCORED + metric in (trial.tested() or {}):
        return False
    return bool((trial.column("scored") < 1).any() or (trial.column("failed_scores") > 0).any())


def _get_score_metrics(setting: Setting) -> set[str]:
    tables = [table for trial in setting.trials for table in (trial.test_scores or {}).values()]
    names = set[str]().union(*(trial.history for trial in setting.trials), *tables)
    return set(filter(is_score_metric, names))


def _find_validation_floor(trials: Sequence[TrialHistory], metric: str) -> float:
    return _find_range(trial.history.get(MINIMUM + metric, ()) for trial in trials).low


def _find_test_range(trials: Sequence[TrialHistory], metric: str) -> ScoreRange:
    tables = [table for trial in trials for table in (trial.test_scores or {}).values()]
    names = metric, MINIMUM + metric, MAXIMUM + metric
    return _find_range(table[name] for table in tables for name in names if name in table)


def _find_range(columns: Iterable[Sequence[float] | np.ndarray]) -> ScoreRange:
    values = np.concatenate([[math.nan], *columns])
    return ScoreRange(float(np.fmin.reduce(values)), float(np.fmax.reduce(values)))


def _rebase_history(trial: TrialHistory, floors: Mapping[str, float]) -> dict[str, np.ndarray]:
    history = dict(trial.history)
    for metric, floor in floors.items():
        if UNSCORED + metric in history and math.isfinite(floor):
            fraction, means = history[UNSCORED + metric], trial.column(metric)
            shifted = means + fraction * (floor - trial.column(MINIMUM + metric))
            history[metric] = np.where(fraction == 1, floor, np.where(fraction > 0, shifted, means))
            history[MINIMUM + metric] = np.full(len(means), floor)
    return history
