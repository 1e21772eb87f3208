"""Validation chooses the best setting, and the test split says whether it is more than noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raydialog.analysis import diagnostics, looks, sweeps
from raydialog.analysis.comparisons import (
    MAIN_METRICS,
    Comparison,
    compare,
    corrected,
    on_one_scale,
)
from raydialog.analysis.results import Folder, Scalar
from raydialog.analysis.selection import get_sort_key, ranked, select
from raydialog.analysis.statistics import estimate
from raydialog.analysis.status import Outcome, VerdictStatus, VerdictWarning, WarningKind
from raydialog.analysis.sweeps import ALPHA, SavedModel, Setting, Sweep, TrialHistory
from raydialog.evaluation.metrics import REFERENCE_REWARD, SECOND_OPINIONS, UNSCORED, scales_of
from raydialog.training.trial_folder import whole_model

_STATUS_BY_OUTCOME = {
    Outcome.BETTER: VerdictStatus.IMPROVED,
    Outcome.WORSE: VerdictStatus.WORSENED,
    Outcome.NO_CLEAR_CHANGE: VerdictStatus.NO_CLEAR_CHANGE,
}


def main_metrics(settings: Sequence[Setting]) -> list[str]:
    """The metrics that are tested, with those of any checks and held-out partners."""
    columns = {name for setting in settings for trial in setting.trials for name in trial.history}
    return [*MAIN_METRICS, *sorted(name for name in columns if name.startswith(SECOND_OPINIONS))]


def reward_metric(metric: str) -> str:
    """The metric that says whether the reward rose: the sampled one, unless `reward` ranks."""
    return metric if metric == "reward" else "sampled_reward"


@dataclass(frozen=True)
class Verdict:
    """The ranking and tests of some settings whose ranking metric is on one scale."""

    metric: str
    settings: Sequence[Setting]
    ranking: Sequence[Setting]
    """The settings that have enough usable seeds, best first."""
    controls: Mapping[Setting, Setting]
    comparisons: Sequence[Comparison] = ()
    """At most one for a pair of settings and a metric."""

    @property
    def best(self) -> Setting | None:
        return self.ranking[0] if self.ranking else None

    @property
    def subject(self) -> Setting | None:
        """What the answer is about: the best setting that has a control, or else the best."""
        return next((setting for setting in self.ranking if setting in self.controls), self.best)

    @property
    def featured(self) -> list[Setting]:
        control = self.controls.get(self.subject) if self.subject else None
        return list(filter(None, dict.fromkeys([self.best, self.subject, control])))

    @property
    def unfinished(self) -> int:
        trials = (trial for setting in self.settings for trial in setting.trials)
        return sum(trial.record.status in ("waiting", "running") for trial in trials)

    def between(self, setting: Setting, rival: Setting | None) -> dict[str, Comparison]:
        """The tests between two settings, by metric. None stands for the starting model."""
        return {c.metric: c for c in self.comparisons if {c.setting, c.rival} == {setting, rival}}

    @cached_property
    def subject_comparisons(self) -> dict[str, Comparison]:
        """The subject against its control or, failing that, its start, by metric."""
        if (subject := self.subject) and not subject.is_at_start:
            for rival in (self.controls.get(subject), None):
                tests = self.between(subject, rival)
                if any(test.withheld is not VerdictStatus.ONE_SEED for test in tests.values()):
                    return tests
        return {}

    @property
    def main_tests(self) -> dict[str, Comparison]:
        """Those of `subject_comparisons` that were tested."""
        return {name: test for name, test in self.subject_comparisons.items() if not test.withheld}

    @property
    def reward_test(self) -> Comparison | None:
        """The test that says whether the reward rose."""
        return self.main_tests.get(reward_metric(self.metric))

    @property
    def primary_comparison(self) -> Comparison | None:
        """The comparison that decides `status`: the reward's, or a lone setting's on `metric`."""
        tests = self.subject_comparisons
        fallback = tests.get(self.metric) if len(self.settings) == 1 else None
        return tests.get(reward_metric(self.metric), fallback)

    @property
    def primary_test(self) -> Comparison | None:
        """`primary_comparison`, unless it was withheld."""
        test = self.primary_comparison
        return None if test is None or test.withheld else test

    @property
    def costs(self) -> list[Comparison]:
        """The main tests, other than the primary one, on which the subject is clearly worse."""
        tests = (test for test in self.main_tests.values() if test is not self.primary_test)
        return [test for test in tests if test.outcome is Outcome.WORSE]

    @cached_property
    def status(self) -> VerdictStatus:
        if not (subject := self.subject):
            return VerdictStatus.NO_USABLE_TRIAL
        if self.unfinished:
            return VerdictStatus.UNFINISHED
        records = [trial.record for setting in self.featured for trial in setting.scored]
        if any(record.has_ungrouped_rows for record in records):
            return VerdictStatus.UNGROUPED_ROWS
        if any(record.reward_drift for record in records):
            return VerdictStatus.REWARD_DRIFT
        if subject.is_at_start:
            return VerdictStatus.START_IS_BEST
        if test := self.primary_comparison:
            return test.withheld or _STATUS_BY_OUTCOME[test.outcome]
        if len(self.settings) == 1 and not any(t.column("step")[0] == 0 for t in subject.scored):
            return VerdictStatus.NO_BASELINE
        return self.ranking_status

    @property
    def required_settings(self) -> list[Setting]:
        """The settings without whose test scores there can be no winner."""
        control = self.controls.get(self.subject) if self.subject else None
        return [control] if control else [s for s in self.settings if not s.was_stopped]

    @property
    def ranking_comparisons(self) -> list[Comparison]:
        """The comparisons between settings on `metric`."""
        return [test for test in self.comparisons if test.metric == self.metric and test.rival]

    @cached_property
    def ranking_status(self) -> VerdictStatus:
        """WINNER, NO_CLEAR_WINNER, or the reason why the settings can't be tested on `metric`."""
        if not (subject := self.subject):
            return VerdictStatus.NO_USABLE_TRIAL
        if self.winner:
            return VerdictStatus.WINNER
        rivals = [setting for setting in self.required_settings if setting is not subject]
        if any(setting not in self.ranking for setting in self.required_settings):
            return VerdictStatus.TOO_FEW_SEEDS
        trials = [trial for setting in (subject, *rivals) for trial in setting.scored]
        if any(trial.test_scores is None and trial.record.status == "finished" for trial in trials):
            return VerdictStatus.MISSING_TEST_SCORES
        if any(trial.test_scores == {} for trial in trials):
            return VerdictStatus.EMPTY_TEST_SPLIT
        if not all(on_one_scale(subject, setting, self.metric) for setting in rivals):
            return VerdictStatus.DIFFERENT_SCALES
        if tests := self.ranking_comparisons:
            reason = tests[0].withheld if all(test.withheld for test in tests) else None
            return reason or VerdictStatus.NO_CLEAR_WINNER
        if any(setting.was_stopped for setting in self.settings):
            return VerdictStatus.STOPPED_EARLY
        return VerdictStatus.METRIC_NOT_TESTED

    @cached_property
    def warnings(self) -> list[VerdictWarning]:
        return diagnostics.find_verdict_warnings(self)

    def has_warning(self, kind: WarningKind) -> bool:
        return any(warning.kind is kind for warning in self.warnings)

    @cached_property
    def subject_test_means(self) -> dict[str, float]:
        """The subject's test scores, averaged over seeds."""
        rows = [trial.get_test_means() for trial in self.subject.scored] if self.subject else []
        names = {name for row in rows for name in row}
        return {name: estimate([row.get(name, math.nan) for row in rows]).mean for name in names}

    @property
    def subject_reward(self) -> float:
        """The subject's reward on the test split, or NaN."""
        return self.subject_test_means.get(reward_metric(self.metric), math.nan)

    @property
    def reference_reward(self) -> float:
        """The reward of the test split's own references, or NaN."""
        return self.subject_test_means.get(REFERENCE_REWARD, math.nan)

    @cached_property
    def winner(self) -> Setting | None:
        """The best setting, if it beats its control.

        Where no setting has a control it must beat all the others, or if alone, its start.
        """
        if (best := self.best) is None or (self.controls and best not in self.controls):
            return None
        if best.is_at_start:
            return None
        rivals: list[Setting | None] = [
            s for s in self.settings if s is not best and not s.was_stopped
        ]
        if self.controls or len(self.settings) == 1:
            rivals = [self.controls.get(best)]
        tests = [self.between(best, rival).get(self.metric) for rival in rivals]
        return best if tests and all(test and test.wins for test in tests) else None

    def seeds_of(self, setting: Setting) -> list[TrialHistory]:
        """A setting's usable trials, best on validation first."""
        metric = self.metric
        return sorted(
            setting.scored,
            key=lambda t: get_sort_key(metric, t.score(metric), t.score(UNSCORED + metric)),
        )

    def trial_of(self, setting: Setting) -> TrialHistory | None:
        """The trial that stands for a setting where only one can be shown: its best."""
        is_named = setting in (self.best, self.subject)
        whole = self.whole_trial_of(setting) if is_named else None
        return whole or next(iter(self.seeds_of(setting)), None)

    def whole_trial_of(self, setting: Setting) -> TrialHistory | None:
        """A setting's best trial whose model is still the one that was measured."""
        if setting not in self._whole:
            whole = (trial for trial in self.seeds_of(setting) if _is_as_measured(trial.model))
            self._whole[setting] = next(whole, None)
        return self._whole[setting]

    @cached_property
    def _whole(self) -> dict[Setting, TrialHistory | None]:
        """Remembered, as a model's files are read to check them."""
        return {}

    @property
    def best_seeds(self) -> list[TrialHistory]:
        return self.seeds_of(self.best) if self.best else []

    @property
    def best_trial(self) -> TrialHistory | None:
        return self.whole_trial_of(self.best) if self.best else None

    @property
    def model(self) -> SavedModel | None:
        return self.best_trial.model if self.best_trial else None


@dataclass(frozen=True)
class Analysis:
    """The verdicts on one or more sweeps."""

    sweeps: Sequence[Sweep]
    metric: str
    verdicts: Sequence[Verdict]
    """One, unless the settings differ in the scale of the metric."""

    @property
    def settings(self) -> list[Setting]:
        return [setting for verdict in self.verdicts for setting in verdict.settings]

    @property
    def uses_test_split(self) -> bool:
        return any(not test.withheld for verdict in self.verdicts for test in verdict.comparisons)

    @cached_property
    def look_count(self) -> int:
        """The number of different verdicts that the test split has given, including this one."""
        metric = self.metric if self.uses_test_split else None
        return max(looks.count_looks(sweep, metric) for sweep in self.sweeps)

    def record_look(self) -> None:
        """Store that the test split was used with `metric`, for later values of `look_count`."""
        if self.uses_test_split:
            for sweep in self.sweeps:
                looks.record_look(sweep, self.metric)

    @cached_property
    def warnings(self) -> list[VerdictWarning]:
        """The warnings about the sweeps as a whole. Each verdict also has its own."""
        return diagnostics.find_analysis_warnings(self)


def _is_as_measured(model: SavedModel | None) -> bool:
    found = whole_model(model.folder) if model else None
    return bool(model and found and model.weights in (None, found.fingerprint))


def analyse(outs: Sequence[Folder], by: str | None = None) -> Analysis:
    """Rank by a metric or "saturation"; by default, by what chose the first sweep's checkpoints."""
    found = sweeps.read_sweeps(outs)
    metric = by or found[0].manifest.select
    return Analysis(found, metric, judge(sweeps.read_settings(found), metric))


def judge(settings: Sequence[Setting], metric: str) -> list[Verdict]:
    """A verdict for each scale of the metric. Their tests are corrected together."""
    groups: dict[tuple[str, ...], list[Setting]] = {}
    for setting in settings:
        groups.setdefault(setting.scale(*scales_of(metric)), []).append(setting)
    verdicts = []
    for group in list(groups.values()) or [[]]:
        scored = select(group, metric)
        verdicts.append(Verdict(metric, scored, ranked(scored, metric), _controls(scored)))
    tests = corrected([test for verdict in verdicts for test in _comparisons(verdict)])
    return [
        replace(verdict, comparisons=[test for test in tests if test.setting in members])
        for verdict, members in zip(verdicts, (set(v.settings) for v in verdicts), strict=True)
    ]


def _comparisons(verdict: Verdict) -> Iterator[Comparison]:
    """Make the tests, but only when all trials have ended: each peek would give noise a chance."""
    best, subject, ranking, metric = verdict.best, verdict.subject, verdict.ranking, verdict.metric
    if verdict.unfinished or not (best and subject):
        return
    count, is_ranked = len(ranking), set(ranking).issuperset
    with_controls = [pair for pair in verdict.controls.items() if is_ranked(pair)]
    rivals: list[tuple[Setting, Setting | None]] = list(with_controls)
    needs_start = not verdict.controls or (subject in verdict.controls and len(subject.scored) == 1)
    if needs_start and not subject.is_at_start:
        rivals.append((subject, None))
    for name in dict.fromkeys((metric, *main_metrics(verdict.settings))):
        question = name if name in (metric, reward_metric(metric)) else "price"
        question = name.partition("/")[0] if name.startswith(SECOND_OPINIONS) else question
        for setting, rival in rivals:
            if test := compare(setting, rival, name):
                family = f"{question}, against {'controls' if rival else 'the start'}"
                yield replace(test, family=family, chances=1 if rival else count)
    for rival in ranking[1:]:
        is_done = (best, rival) in with_controls or (rival, best) in with_controls
        if not is_done and (test := compare(best, rival, metric)):
            # Any pair could have been tested, and either of two could have come first.
            yield replace(test, chances=max(2, count * (count - 1) / 2))


def _controls(settings: Sequence[Setting]) -> dict[Setting, Setting]:
    """For each setting, the same one with α = 0, or else the only setting that has α = 0."""

    def rest(setting: Setting) -> tuple[tuple[str, Scalar], ...]:
        return tuple(item for item in setting.values.items() if item[0] != ALPHA)

    controls = {rest(setting): setting for setting in settings if setting.is_control}
    only = next(iter(controls.values())) if len(controls) == 1 else None
    found = {s: controls.get(rest(s), only) for s in settings if not s.is_control}
    return {setting: control for setting, control in found.items() if control}
