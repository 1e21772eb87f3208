"""Tests of one setting against another, or against its starting model, on the test split."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float

from raydialog.analysis import statistics
from raydialog.analysis.score_tables import (
    get_conversation_weights,
    get_unit_values,
    get_unit_weights,
    get_unscored_fractions,
)
from raydialog.analysis.selection import sign
from raydialog.analysis.statistics import LEVEL, MIN_EFFECTIVE_UNITS, MIN_UNITS, Estimate
from raydialog.analysis.status import Outcome, VerdictStatus
from raydialog.analysis.sweeps import Setting, TrialHistory
from raydialog.analysis.unscored import hides_unscored_responses
from raydialog.evaluation.metrics import MAX_WORD_REPEATS, scales_of
from raydialog.evaluation.scores import is_score_metric

START = "the starting model"
# All are tested, so that a gain in one can't hide its price in another. Diversity never appears
# without NLL and BLEU: overfitting and noise raise it too.
MAIN_METRICS = ("nll", "bleu2", "distinct2", "reward", "sampled_reward")
_DIVERSITY_METRICS = ("distinct1", "distinct2", "distinct_responses", "unseen_bigrams")

TrialPairs = Sequence[tuple[TrialHistory, TrialHistory]]


@dataclass(frozen=True)
class Comparison:
    """A setting against a rival on one metric, over the seeds that both finished."""

    setting: Setting
    rival: Setting | None
    """None for the model that the setting's trials began from."""
    metric: str
    difference: Estimate
    """The setting's score less the rival's. An unscored response counts as the lowest score."""
    rival_score: float
    conversations: int
    """The number of test conversations in which either side has a value."""
    improvement: float
    """The probability that a run of the setting beats a run of the rival."""
    p: float = math.nan
    family: str = ""
    """The tests that answer one question, and are corrected together."""
    chances: float = 1
    """How many tests validation picked this one from. A lucky seed is lucky on both splits."""
    corrected_p: float = math.nan
    effective_conversations: float = math.nan
    largest_share: float = math.nan
    """The fraction of the total weight that the heaviest conversation has."""
    scored_fractions: tuple[float, float] = (1.0, 1.0)
    """The fractions of the setting's and the rival's responses that have a score."""
    withheld: VerdictStatus | None = None
    """The reason why no test was made, if none was."""

    @property
    def beyond_noise(self) -> bool:
        return self.corrected_p <= LEVEL

    @property
    def is_lost_to_correction(self) -> bool:
        """Whether the interval, which is uncorrected, excludes 0 without a clear change."""
        return self.p <= LEVEL and not self.beyond_noise

    @property
    def better(self) -> bool:
        return sign(self.metric) * self.difference.mean > 0

    @property
    def wins(self) -> bool:
        return self.beyond_noise and self.better

    @property
    def outcome(self) -> Outcome:
        if math.isnan(self.corrected_p):
            return Outcome.NOT_TESTED
        if not self.beyond_noise:
            return Outcome.NO_CLEAR_CHANGE
        return Outcome.BETTER if self.better else Outcome.WORSE

    @property
    def rival_label(self) -> str:
        return self.rival.label if self.rival else START


def on_one_scale(setting: Setting, other: Setting, metric: str) -> bool:
    """Whether two settings' values of the metric can be compared."""
    names = (*scales_of(metric), *["sampling"] * (metric == "sampled_reward"))
    return setting.scale(*names) == other.scale(*names)


def compare(setting: Setting, rival: Setting | None, metric: str) -> Comparison | None:
    """Test the difference, paired by seed and conversation. None if they have no such scores."""
    if rival and not on_one_scale(setting, rival, metric):
        return None
    rival_trials = {trial.seed: trial for trial in (rival or setting).trials}
    trial_pairs, tables = [], []
    for trial in setting.trials:
        rival_trial = rival_trials.get(trial.seed)
        table, rival_table = trial.tested(), rival_trial and rival_trial.tested(at_start=not rival)
        if rival_trial and table and rival_table and metric in table and metric in rival_table:
            trial_pairs.append((trial, rival_trial))
            tables.append((table, rival_table))
    if not tables:
        return None
    low, high = trial_pairs[0][0].get_score_range(metric)
    sides = list(zip(*tables, strict=True))
    values = np.array([[get_unit_values(table, metric, low) for table in side] for side in sides])
    unscored = np.array([[get_unscored_fractions(t, metric) for t in side] for side in sides])
    unit_weights = get_unit_weights(tables[0][0], metric)
    weights = get_conversation_weights(tables[0][0], metric)
    scored_weights = weights * (unscored < 1).any(axis=(0, 1))
    scored, rival_scored = np.average(1 - unscored.mean(axis=1), axis=1, weights=weights).tolist()
    means, rival_means = np.average(values, axis=2, weights=unit_weights)
    differences = _subtract_without_rounding_error(values)
    mean = float(np.average(differences.mean(axis=0), weights=unit_weights))
    higher = statistics.probability_higher(means, rival_means)
    comparison = Comparison(
        setting,
        rival,
        metric,
        difference=Estimate(mean, math.nan, len(tables)),
        rival_score=float(rival_means.mean()),
        conversations=int(np.count_nonzero(scored_weights)),
        improvement=higher if sign(metric) > 0 else 1 - higher,
        effective_conversations=statistics.count_effective_units(scored_weights),
        largest_share=float(scored_weights.max() / max(scored_weights.sum(), 1)),
        scored_fractions=(scored, rival_scored),
    )
    if reason := _find_reason_to_withhold(comparison, trial_pairs):
        return replace(comparison, withheld=reason)
    hidden_variance = statistics.estimate_hidden_variance(values[0], values[1], unit_weights)
    run_test = partial(
        statistics.crossed_test, weights=unit_weights, hidden_variance=hidden_variance
    )
    if unscored.any():
        _, fraction_p = statistics.crossed_test(unscored[0] - unscored[1], weights)
        lower, upper = _bound_differences(differences, unscored, high - low)
        return _apply_worst_case(comparison, run_test(lower), run_test(upper), fraction_p)
    difference, p = run_test(differences)
    return replace(comparison, difference=difference, p=p)


def _subtract_without_rounding_error(
    values: Float[np.ndarray, "side seed unit"],
) -> Float[np.ndarray, "seed unit"]:
    """Return `values[0] - values[1]`, with 0 where the difference is rounding error.

    Float32 error can have one sign in every conversation, and pass for an effect. It is measured
    against the range of `values` too, so that a large constant offset hides no real difference.
    """
    with np.errstate(invalid="ignore"):
        differences, magnitudes = values[0] - values[1], np.abs(values[1])
        tolerance = 1e-6 * np.minimum(magnitudes, np.ptp(values)) + 1e-15 * magnitudes
    return np.where(np.abs(differences) < tolerance, 0, differences)


def _find_reason_to_withhold(
    comparison: Comparison, trial_pairs: TrialPairs
) -> VerdictStatus | None:
    metric, at_start = comparison.metric, comparison.rival is None
    trials = [trial for pair in trial_pairs for trial in pair]
    if not at_start and len(trial_pairs) == 1:  # One seed can't measure the variance between runs.
        return VerdictStatus.ONE_SEED
    if any(trial.record.has_ungrouped_rows for trial in trials):
        return VerdictStatus.UNGROUPED_ROWS
    if all(a.get_tested_weights() == b.get_tested_weights(at_start) for a, b in trial_pairs):
        return VerdictStatus.SAME_MODEL
    if is_score_metric(metric):
        if "reward" in scales_of(metric) and any(trial.record.reward_drift for trial in trials):
            return VerdictStatus.REWARD_DRIFT
        if any(hides_unscored_responses(trial, metric) for trial in trials):
            return VerdictStatus.OUTDATED_TEST_SCORES
        if min(comparison.scored_fractions) == 0:
            return VerdictStatus.UNSCORED_RESPONSES
    if not math.isfinite(comparison.difference.mean):
        return VerdictStatus.METRIC_NOT_TESTED
    if comparison.conversations < MIN_UNITS:
        return VerdictStatus.TOO_FEW_CONVERSATIONS
    if comparison.effective_conversations < MIN_EFFECTIVE_UNITS:
        return VerdictStatus.DOMINATED_TEST_SPLIT
    is_diversity_gain = metric in _DIVERSITY_METRICS and comparison.better
    if is_diversity_gain and any(map(has_repeated_words, comparison.setting.scored)):
        return VerdictStatus.DEGENERATE_RESPONSES
    return None


def has_repeated_words(trial: TrialHistory) -> bool:
    """Whether the validation responses of the model of `trial` mostly repeat a word."""
    return trial.score("word_repeats") > MAX_WORD_REPEATS


def _bound_differences(
    differences: Float[np.ndarray, "seed unit"],
    unscored: Float[np.ndarray, "side seed unit"],
    score_span: float,
) -> tuple[Float[np.ndarray, "seed unit"], Float[np.ndarray, "seed unit"]]:
    """Return the lowest and highest `differences` that scoring the `unscored` fractions could give.

    `differences` has those responses at the lowest score, and `score_span` raises one to the
    highest. Responses that both sides lack count for neither.
    """
    # Equal fractions are taken to be the same responses, as for prompts that the reward never
    # applies to. Otherwise only the overlap that is certain counts.
    overlap = np.where(unscored[0] == unscored[1], unscored[0], unscored.sum(axis=0) - 1)
    setting_slack, rival_slack = score_span * (unscored - np.maximum(overlap, 0))
    return differences - rival_slack, differences + setting_slack


def _apply_worst_case(
    comparison: Comparison,
    lower_test: tuple[Estimate, float],
    upper_test: tuple[Estimate, float],
    fraction_p: float,
) -> Comparison:
    """Give `comparison` the p and interval of the bound that is least favourable to its difference.

    Without a clear change there, the test is withheld if the other bound has one, or if the scored
    fractions clearly differ (`fraction_p`): the answer then depends on the missing scores.
    """
    mean = comparison.difference.mean
    bound, p = lower_test if mean > 0 else upper_test
    p = p if bound.mean * mean > 0 else 1.0
    if p > LEVEL and min(lower_test[1], upper_test[1], fraction_p) <= LEVEL:
        return replace(comparison, withheld=VerdictStatus.UNSCORED_RESPONSES)
    margin = abs(mean - bound.mean) + bound.margin
    return replace(comparison, difference=replace(comparison.difference, margin=margin), p=p)


def corrected(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Holm's correction within each family, and Bonferroni's for a test that was picked."""
    families = defaultdict(list)
    adjusted: dict[int, float] = {}
    for index, test in enumerate(comparisons):
        families[test.family or index].append(index)
    for indices in families.values():
        # A withheld test stays in its family, as its scores may be why it was withheld.
        tests = [comparisons[index] for index in indices]
        raw = [1.0 if test.withheld else test.p * test.chances for test in tests]
        adjusted |= dict(zip(indices, statistics.holm(raw), strict=True))
    return [
        test if test.withheld else replace(test, corrected_p=adjusted[index])
        for index, test in enumerate(comparisons)
    ]
