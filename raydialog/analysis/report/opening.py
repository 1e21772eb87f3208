"""The report's first screen: a rendering of a verdict's status, warnings and tests."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from raydialog.analysis import answer
from raydialog.analysis.cautions import format_warning
from raydialog.analysis.comparisons import Comparison
from raydialog.analysis.formats import (
    Cell,
    Column,
    Table,
    counted,
    format_pair,
    metric_name,
    number,
)
from raydialog.analysis.report.terms import meaning, terms_in
from raydialog.analysis.selection import sign
from raydialog.analysis.statistics import Estimate, estimate
from raydialog.analysis.status import Outcome, VerdictStatus, WarningKind
from raydialog.analysis.sweeps import TrialHistory
from raydialog.analysis.tables import NOTE, estimate_column, get_test_scores
from raydialog.analysis.verdict import Verdict, reward_metric
from raydialog.evaluation.metrics import SECOND_OPINIONS

_CORRECTION_NOTE = (
    "An interval that leaves out 0 may still be no clear change: where several metrics or settings "
    "are tested, luck has more chances, and the verdict allows for that."
)


class Tone(StrEnum):
    """The CSS class that colours a verdict."""

    GOOD = "good"
    MIXED = "mixed"
    BAD = "bad"
    NEUTRAL = "neutral"


_TONES = {
    VerdictStatus.IMPROVED: Tone.GOOD,
    VerdictStatus.WINNER: Tone.GOOD,
    VerdictStatus.WORSENED: Tone.BAD,
    VerdictStatus.DEGENERATE_RESPONSES: Tone.BAD,
}
_REWARD_TITLES = {
    VerdictStatus.IMPROVED: "The reward rose",
    VerdictStatus.WORSENED: "The reward fell",
    VerdictStatus.NO_CLEAR_CHANGE: "The reward did not clearly rise",
}
# The warnings that are part of the title of a gain, most severe first.
_GAIN_QUALIFIERS = {
    WarningKind.DEGENERATE_RESPONSES: ("the replies collapsed", Tone.BAD),
    WarningKind.CHECK_FELL: ("a check fell: the model may be gaming the reward", Tone.BAD),
    WarningKind.GAIN_NOT_TRANSFERRED: (
        "not with every partner that training never met",
        Tone.MIXED,
    ),
}
# These warnings describe the design of the experiment, and not a defect of its result.
_DESIGN_WARNINGS = frozenset({WarningKind.SINGLE_SEED, WarningKind.NO_CONTROL})


@dataclass(frozen=True)
class Change:
    """One metric on the test split, for the verdict's subject and for its rival."""

    name: str
    meaning: str
    rival: float
    difference: Estimate
    outcome: Outcome

    @property
    def cells(self) -> list[Cell]:
        subject = self.rival + self.difference.mean
        return [self.name, self.rival, subject, self.difference, self.outcome.label]


@dataclass(frozen=True)
class Opening:
    status: VerdictStatus
    title: str
    tone: Tone
    scope: str
    """The sweeps that the verdict is about."""
    paragraphs: Sequence[str]
    warnings: Sequence[tuple[WarningKind, str]]
    changes: Sequence[Change]
    table: Table
    """A row for each of `changes`."""
    details: Sequence[str]
    terms: Mapping[str, str]


def build_opening(verdict: Verdict, table_name: str = "changes") -> Opening:
    tests = _list_tests(verdict)
    title, tone = _format_title(verdict)
    paragraphs = list(filter(None, _format_paragraphs(verdict)))
    warnings = [(warning.kind, format_warning(warning)) for warning in verdict.warnings]
    details = answer.findings(verdict, has_table=True, include_warnings=False)
    if any(test.is_lost_to_correction for test in tests):
        details.insert(0, _CORRECTION_NOTE)
    changes = [*map(_build_change, tests), *(_list_note_changes(tests[0]) if tests else ())]
    rival_title, subject_title = (
        ("control", "with reward") if tests and tests[0].rival else ("start", "trained")
    )
    columns = [
        Column("metric", "on the test split"),
        Column("rival", rival_title, 3),
        Column("subject", subject_title, 3),
        Column("difference", "difference", 3, signed=True),
        Column("verdict", "verdict"),
    ]
    table = Table(table_name, columns, [change.cells for change in changes])
    texts = [title, *paragraphs, *(text for _, text in warnings), *details, table.text()]
    return Opening(
        status=verdict.status,
        title=title,
        tone=tone,
        scope=", ".join(dict.fromkeys(setting.sweep.label for setting in verdict.settings)),
        paragraphs=paragraphs,
        warnings=warnings,
        changes=changes,
        table=table,
        details=details,
        terms=terms_in(" ".join(texts if changes else texts[:-1])),
    )


def _list_tests(verdict: Verdict) -> list[Comparison]:
    """Return the main tests and the withheld ones of the same pair, the reward's test first."""
    return sorted(
        verdict.subject_comparisons.values() if verdict.main_tests else (),
        key=lambda test: (
            test.metric != reward_metric(verdict.metric),
            not test.metric.startswith(SECOND_OPINIONS),
        ),
    )


def _format_title(verdict: Verdict) -> tuple[str, Tone]:
    status, tone = verdict.status, _TONES.get(verdict.status, Tone.NEUTRAL)
    kinds = {warning.kind for warning in verdict.warnings}
    worse_names = [metric_name(test.metric) for test in verdict.costs]
    if WarningKind.DEGENERATE_RESPONSES in kinds:
        tone = Tone.BAD
    elif tone is Tone.GOOD and (worse_names or kinds - _DESIGN_WARNINGS):
        tone = Tone.MIXED
    if status in (VerdictStatus.NO_USABLE_TRIAL, VerdictStatus.UNFINISHED):
        return answer.headline(verdict), tone
    if not status.is_conclusive:
        return f"No verdict: {answer.format_reason(verdict)}.", tone
    if status is VerdictStatus.START_IS_BEST:
        return "Training did not improve on the start.", tone
    if not (verdict.reward_test and status in _REWARD_TITLES):
        return answer.headline(verdict), tone
    title = _REWARD_TITLES[status]
    costs = " and ".join(filter(None, [", ".join(worse_names[:-1]), *worse_names[-1:]]))
    if status is VerdictStatus.IMPROVED:
        for kind, (qualifier, qualified_tone) in _GAIN_QUALIFIERS.items():
            if kind in kinds:
                return f"{title}, but {qualifier}.", qualified_tone
        return f"{title}, but {costs} got worse." if costs else f"{title}.", tone
    if status is VerdictStatus.NO_CLEAR_CHANGE and costs:
        return f"{title}, and {costs} got worse.", Tone.BAD
    return f"{title}.", tone


def _format_paragraphs(verdict: Verdict) -> Iterator[str]:
    yield answer.format_remedy(verdict)
    if verdict.status is VerdictStatus.NO_BASELINE:
        yield " ".join([answer.headline(verdict), *_describe_validation_reward(verdict)])
    if verdict.status is VerdictStatus.START_IS_BEST:
        yield answer.format_last_score(verdict)
    if verdict.status.is_conclusive and (reward := verdict.reward_test):
        yield " ".join(_describe_reward_test(verdict, reward))
        if margin := answer.margin_of_control(verdict):
            name = metric_name(verdict.metric)
            yield f"The settings are ranked by {name}, and a control came first. {margin}"
    if not verdict.main_tests:
        yield from _describe_validation_notes(verdict)


def _get_baseline_row(trial: TrialHistory) -> dict[str, float]:
    """Return the last validation row before any policy gradient, or else the first row."""
    index = list(trial.column("step")).index(trial.step_before_reward or trial.column("step")[0])
    return {name: float(column[index]) for name, column in trial.history.items()}


def _describe_validation_reward(verdict: Verdict) -> Iterator[str]:
    """Describe how the reward changed in a run that has no baseline to test against."""
    trial, metric = verdict.best_seeds[0], reward_metric(verdict.metric)
    baseline, step = _get_baseline_row(trial), trial.score("step")
    rewards = baseline.get(metric, math.nan), trial.score(metric)
    if baseline["step"] < step and math.isfinite(sum(rewards)):
        before, after = format_pair(*rewards, 3)
        yield (
            f"On validation, the best model earned a mean reward of {after} at step {step:,.0f}, "
            f"against {before} at step {baseline['step']:,.0f}. Validation also chose that model, "
            "so this is no test."
        )


def _describe_validation_notes(verdict: Verdict) -> Iterator[str]:
    """Describe the means of the partner's notes, for a verdict that has no table of tests."""
    if not (verdict.subject and (trial := verdict.trial_of(verdict.subject))):
        return
    baseline, step = _get_baseline_row(trial), trial.score("step")
    descriptions = []
    for metric, value in trial.scores.items():
        if metric.startswith(NOTE) and math.isfinite(value):
            before, after = format_pair(baseline[metric], value, 3)
            comparison = f" ({before} at step {baseline['step']:,.0f})" * (baseline["step"] < step)
            descriptions.append(f"{metric.removeprefix(NOTE)} {after}{comparison}")
    if descriptions:
        yield f"The partner's notes, on validation at step {step:,.0f}: {', '.join(descriptions)}."


def _describe_reward_test(verdict: Verdict, test: Comparison) -> Iterator[str]:
    seed_count = test.difference.seeds
    rival, subject = format_pair(test.rival_score, test.rival_score + test.difference.mean, 3)
    prefix = f"With {test.setting.label}, the" if test.setting.values else "The"
    rival_clause = (
        "the control, trained without the reward," if test.rival else "before training it"
    )
    yield f"{prefix} trained model earned a mean reward of {subject};"
    yield f"{rival_clause} earned {rival}."
    significance = "more than luck would give" if test.beyond_noise else "which could be luck"
    if len(verdict.ranking) > 2:
        significance += f" with {len(verdict.ranking):,} settings to pick from"
    yield f"That is a difference of {number(test.difference, 3, signed=True)}, {significance}."
    seeds = f" over {counted(seed_count, 'seed')}," if seed_count > 1 else ""
    yield (
        f"It was measured{seeds} on {counted(test.conversations, 'test conversation')} that "
        "played no part in training or in choosing the model."
    )
    if seed_count > 1 and not test.beyond_noise:
        yield "More seeds would narrow the interval."


def _build_change(test: Comparison) -> Change:
    direction = "Higher" if sign(test.metric) > 0 else "Lower"
    description = f"{meaning(test.metric)}. {direction} is better."
    name = metric_name(test.metric)
    return Change(name, description, test.rival_score, test.difference, test.outcome)


def _list_note_changes(test: Comparison) -> Iterator[Change]:
    """Yield the means of the partner's notes for the two sides of `test`. They are not tested."""
    subject_scores = get_test_scores(test.setting)
    rival_scores = get_test_scores(test.rival or test.setting, at_start=not test.rival)
    metrics = {metric for scores in subject_scores for metric in scores if metric.startswith(NOTE)}
    for metric in sorted(metrics):
        rival = estimate_column(rival_scores, metric).mean
        difference = estimate([estimate_column(subject_scores, metric).mean - rival])
        if difference.seeds:
            yield Change(metric, f"{meaning(metric)}.", rival, difference, Outcome.NOT_TESTED)
