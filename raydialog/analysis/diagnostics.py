"""The conditions that give a verdict or an analysis its warnings. `cautions` has their text."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydialog.analysis.comparisons import (
    MAIN_METRICS,
    Comparison,
    has_repeated_words,
    on_one_scale,
)
from raydialog.analysis.selection import SATURATION, get_selection_metric, missed_better_model
from raydialog.analysis.statistics import estimate
from raydialog.analysis.status import Outcome, VerdictStatus, VerdictWarning, WarningKind
from raydialog.analysis.sweeps import Setting, TrialHistory
from raydialog.evaluation.metrics import CHECK, HELD_OUT, SECOND_OPINIONS, TRUNCATED

if TYPE_CHECKING:
    from raydialog.analysis.verdict import Analysis, Verdict

_EARLY_STEP_RATIO = 0.75
_MAX_TRUNCATED_FRACTION = 0.5
_MIN_DISTINCT_RESPONSES = 0.1


def find_verdict_warnings(verdict: "Verdict") -> list[VerdictWarning]:
    """Return the warnings about the subject of `verdict`, most serious first."""
    if not (subject := verdict.subject):
        return []
    warnings = [
        *_check_degeneration(subject),
        *_check_second_opinions(verdict),
        *_check_unscored_responses(verdict),
        *_check_truncation(subject),
    ]
    reward, reference = verdict.subject_reward, verdict.reference_reward
    if verdict.status.is_conclusive and reward <= reference:
        warnings.append(
            _create_warning(WarningKind.BELOW_REFERENCE_REWARD, reward=reward, reference=reference)
        )
    if verdict.main_tests and len(subject.scored) == 1:
        warnings.append(_create_warning(WarningKind.SINGLE_SEED))
    if verdict.reward_test and not verdict.controls and not subject.is_control:
        warnings.append(_create_warning(WarningKind.NO_CONTROL))
    return warnings


def find_analysis_warnings(analysis: "Analysis") -> list[VerdictWarning]:
    settings = analysis.settings
    is_synthetic = any(sweep.manifest.synthetic for sweep in analysis.sweeps)
    warnings = [
        *([_create_warning(WarningKind.SYNTHETIC_CORPUS)] if is_synthetic else []),
        *_check_progress(settings),
        *_check_collapses(settings),
        *_check_reward_health(settings),
        *_check_untrained_models(settings),
        *_check_scales(analysis),
        *_check_confounders(analysis),
        *_check_control_steps(analysis.verdicts[0]),
        *_check_saved_models(analysis),
        *(warning for verdict in analysis.verdicts for warning in _check_exclusions(verdict)),
    ]
    if analysis.look_count > 1:
        warnings.append(_create_warning(WarningKind.REPEATED_LOOKS, count=analysis.look_count))
    return warnings


def _create_warning(kind: WarningKind, **values: Any) -> VerdictWarning:
    return VerdictWarning(kind, values)


def _create_test_warning(kind: WarningKind, test: Comparison) -> VerdictWarning:
    return _create_warning(
        kind,
        metric=test.metric,
        rival=test.rival_label,
        verdict=test.outcome.value,
        difference=test.difference.mean,
        margin=test.difference.margin,
        p=test.p,
        corrected_p=test.corrected_p,
        scored=test.scored_fractions[0],
        rival_scored=test.scored_fractions[1],
    )


def _check_degeneration(subject: Setting) -> Iterator[VerdictWarning]:
    def has_lost_variety(trial: TrialHistory) -> bool:
        # With a partner, the right responses may be all alike.
        threshold = min(_MIN_DISTINCT_RESPONSES, trial.column("distinct_responses")[0] / 2)
        return math.isnan(trial.score("turns")) and trial.score("distinct_responses") < threshold

    conditions = {"word_repeats": has_repeated_words, "distinct_responses": has_lost_variety}
    for metric, is_degenerate in conditions.items():
        if values := [trial.score(metric) for trial in subject.scored if is_degenerate(trial)]:
            yield _create_warning(
                WarningKind.DEGENERATE_RESPONSES,
                metric=metric,
                value=estimate(values).mean,
                seeds=len(values),
                total_seeds=len(subject.scored),
            )
            return


def _check_second_opinions(verdict: "Verdict") -> Iterator[VerdictWarning]:
    if verdict.reward_test and verdict.reward_test.wins:
        for metric, test in verdict.main_tests.items():
            if metric.startswith(CHECK) and test.outcome is Outcome.WORSE:
                yield _create_test_warning(WarningKind.CHECK_FELL, test)
            if metric.startswith(HELD_OUT) and not test.wins:
                yield _create_test_warning(WarningKind.GAIN_NOT_TRANSFERRED, test)


def _check_unscored_responses(verdict: "Verdict") -> Iterator[VerdictWarning]:
    for metric, test in verdict.subject_comparisons.items():
        lowest_fraction = min(test.scored_fractions)
        is_reported = test is verdict.primary_test or metric.startswith(SECOND_OPINIONS)
        is_open = test.withheld is VerdictStatus.UNSCORED_RESPONSES
        if metric.startswith(HELD_OUT) and lowest_fraction == 0:
            yield _create_test_warning(WarningKind.PARTNER_FAILED, test)
        elif lowest_fraction < 1 and (is_reported or (is_open and verdict.primary_test)):
            yield _create_test_warning(WarningKind.UNSCORED_RESPONSES, test)


def _check_truncation(subject: Setting) -> Iterator[VerdictWarning]:
    if (fraction := subject.estimate(TRUNCATED).mean) > _MAX_TRUNCATED_FRACTION:
        max_response = subject.full.get("data.max_response")
        yield _create_warning(
            WarningKind.TRUNCATED_RESPONSES, fraction=fraction, max_response=max_response
        )


def _check_progress(settings: Sequence[Setting]) -> Iterator[VerdictWarning]:
    counts = Counter(trial.record.status for setting in settings for trial in setting.trials)
    total = counts.total()
    if count := counts["running"] + counts["waiting"]:
        are_excluded = bool(counts["finished"] + counts["stopped"])
        yield _create_warning(
            WarningKind.UNFINISHED_TRIALS, count=count, total=total, are_excluded=are_excluded
        )
    if counts["failed"]:
        yield _create_warning(WarningKind.FAILED_TRIALS, count=counts["failed"], total=total)
    if counts["stopped"]:
        yield _create_warning(WarningKind.STOPPED_TRIALS, count=counts["stopped"], total=total)


def _check_collapses(settings: Sequence[Setting]) -> Iterator[VerdictWarning]:
    entries = []
    for setting in settings:
        epochs = [trial.collapse_epoch for trial in setting.trials]
        if collapse_epochs := [epoch for epoch in epochs if epoch is not None]:
            entry = _describe_seeds(setting, len(collapse_epochs))
            entries.append(entry | {"epoch": min(collapse_epochs)})
    if entries:
        yield _create_warning(WarningKind.COLLAPSED_CHECKPOINTS, settings=entries)


def _check_reward_health(settings: Sequence[Setting]) -> Iterator[VerdictWarning]:
    trials = [trial for setting in settings for trial in setting.trials]
    if count := int(sum(np.nansum(trial.column("failed_scores")[-1:]) for trial in trials)):
        has_partner = any("turns" in trial.history for trial in trials)
        yield _create_warning(
            WarningKind.FAILED_TRAINING_SCORES, count=count, has_partner=has_partner
        )
    if drifted := [trial.record for trial in trials if trial.record.reward_drift]:
        yield _create_warning(
            WarningKind.REWARD_DRIFT, count=len(drifted), change=drifted[0].reward_drift
        )


def _check_untrained_models(settings: Sequence[Setting]) -> Iterator[VerdictWarning]:
    """Find the settings whose selected model no reward reached, except frozen controls."""
    if sum(len(setting.trials) for setting in settings) < 2:
        return  # The status and the findings cover a single trial.
    trainable = [s for s in settings if not s.is_control or s.full.get("loss.mle")]
    if entries := _count_seeds(trainable, lambda trial: trial.score("step") == 0):
        yield _create_warning(WarningKind.START_SELECTED, settings=entries)
    rewarded = [setting for setting in settings if not setting.is_control]
    if entries := _count_seeds(rewarded, lambda trial: trial.is_from_pretraining):
        yield _create_warning(WarningKind.PRETRAINING_SELECTED, settings=entries)


def _count_seeds(
    settings: Sequence[Setting], predicate: Callable[[TrialHistory], bool]
) -> list[dict[str, Any]]:
    counts = ((setting, sum(map(predicate, setting.trials))) for setting in settings)
    return [_describe_seeds(setting, count) for setting, count in counts if count]


def _describe_seeds(setting: Setting, seed_count: int) -> dict[str, Any]:
    return {"label": setting.label, "seeds": seed_count, "total_seeds": len(setting.trials)}


def _check_scales(analysis: "Analysis") -> Iterator[VerdictWarning]:
    settings = analysis.settings
    metrics = [
        metric
        for metric in dict.fromkeys((analysis.metric, *MAIN_METRICS))
        if not all(on_one_scale(settings[0], setting, metric) for setting in settings[1:])
    ]
    if metrics:
        yield _create_warning(WarningKind.DIFFERENT_SCALES, metrics=metrics)


def _check_confounders(analysis: "Analysis") -> Iterator[VerdictWarning]:
    """Find where a control, such as one from another sweep, differs in more than α."""
    prefixes = "data.", "policy.", "train.", "loss.mle"
    keys = {
        key: None
        for verdict in analysis.verdicts
        for setting, control in verdict.controls.items()
        for key in {**setting.full, **control.full}
        if key.startswith(prefixes) and setting.full.get(key) != control.full.get(key)
    }
    if keys:
        yield _create_warning(WarningKind.CONFOUNDED_CONTROL, keys=list(keys))


def _check_control_steps(verdict: "Verdict") -> Iterator[VerdictWarning]:
    """A control that was selected by a reward that it never saw may be an early, weak model."""
    test = verdict.reward_test
    if not (test and (control := test.rival) and control.full.get("loss.mle")):
        return
    if "reward" not in get_selection_metric(control, control.scored[0], verdict.metric):
        return
    step, control_step = (setting.estimate("step").mean for setting in (test.setting, control))
    if control_step < _EARLY_STEP_RATIO * step:
        yield _create_warning(
            WarningKind.EARLY_CONTROL,
            label=test.setting.label,
            metric=verdict.metric,
            step=step,
            control_step=control_step,
        )


def _check_saved_models(analysis: "Analysis") -> Iterator[VerdictWarning]:
    """Find whether the models to select from were saved for another metric."""
    metric, manifests = analysis.metric, [sweep.manifest for sweep in analysis.sweeps]
    if metric == SATURATION:
        yield _create_warning(WarningKind.RANKED_BY_SATURATION)
        return
    trials = [
        trial
        for setting in analysis.settings
        for trial in setting.scored
        if get_selection_metric(setting, trial, metric) == metric
    ]
    saved_by = {name for m in manifests for name in (m.select, *m.earlier_selects)} - {metric}
    missed_count = sum(missed_better_model(trial, metric) for trial in trials)
    if trials and (saved_by or missed_count):
        yield _create_warning(
            WarningKind.LIMITED_MODEL_CHOICE,
            metric=metric,
            saved_by=sorted(saved_by),
            trials=[
                {"name": trial.record.name, "steps": [m.step for m in trial.models.values()]}
                for trial in trials
            ],
            missed_count=missed_count,
        )


def _check_exclusions(verdict: "Verdict") -> Iterator[VerdictWarning]:
    ranked_settings = set(verdict.ranking)
    if labels := [s.label for s in verdict.settings if s.scored and s not in ranked_settings]:
        yield _create_warning(WarningKind.UNRANKED_SETTINGS, labels=labels)
    if verdict.best and verdict.best_trial is not verdict.best_seeds[0]:
        yield _create_warning(WarningKind.DAMAGED_MODEL, label=verdict.best.label)
