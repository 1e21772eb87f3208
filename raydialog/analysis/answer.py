"""The text of a verdict: did the reward rise, at what price, and which setting is best?"""

import math
from collections.abc import Iterator

from raydialog.analysis.cautions import (
    ONE_SEED_REMEDY,
    UNSCORED_REMEDY,
    format_difference,
    format_scored_fractions,
    format_warning,
)
from raydialog.analysis.comparisons import MAIN_METRICS, Comparison
from raydialog.analysis.formats import (
    counted,
    decimals,
    format_pair,
    listed,
    metric_name,
    number,
    p_value,
)
from raydialog.analysis.statistics import MIN_EFFECTIVE_UNITS, MIN_UNITS, estimate
from raydialog.analysis.status import Outcome, VerdictStatus, WarningKind
from raydialog.analysis.sweeps import ALPHA, SWEEP, Setting, show
from raydialog.analysis.verdict import Analysis, Verdict, reward_metric
from raydialog.evaluation.metrics import CHECK, HELD_OUT, SECOND_OPINIONS
from raydialog.training.trial_folder import LAST

_MOST_TOLD = 8
_RESCORE = (
    "Run the sweep's own command again, which scores its saved models and repeats no training."
)
# `_format_reason` builds the reasons that name values.
_REASONS = {
    VerdictStatus.NO_USABLE_TRIAL: "no trial has a usable result",
    VerdictStatus.NO_BASELINE: "there is nothing to compare this run with",
    VerdictStatus.ONE_SEED: "with one seed, a difference between settings may be luck",
    VerdictStatus.STOPPED_EARLY: "the trials to compare were stopped early, before their test",
    VerdictStatus.MISSING_TEST_SCORES: "there are no test scores for each conversation",
    VerdictStatus.EMPTY_TEST_SPLIT: (
        "the models were trained on every conversation of the test split"
    ),
    VerdictStatus.UNGROUPED_ROWS: (
        "the data's rows are pieces of conversations that could not be regrouped, so the test "
        "split may share conversations with the training split"
    ),
    VerdictStatus.REWARD_DRIFT: "the reward's scores of fixed responses changed during the sweep",
    VerdictStatus.OUTDATED_TEST_SCORES: (
        "the reward left some responses unscored, and this sweep's test scores don't record which"
    ),
    VerdictStatus.SAME_MODEL: "the settings to compare chose the same model",
    VerdictStatus.DEGENERATE_RESPONSES: "the responses repeat words, so diversity is no gain",
}
_REMEDIES = {
    VerdictStatus.TOO_FEW_SEEDS: "Run the sweep's own command again to retry the failed trials.",
    VerdictStatus.ONE_SEED: ONE_SEED_REMEDY,
    VerdictStatus.STOPPED_EARLY: "Train them with several seeds and no early stopping.",
    VerdictStatus.MISSING_TEST_SCORES: _RESCORE,
    VerdictStatus.EMPTY_TEST_SPLIT: "Give a test split of new conversations.",
    VerdictStatus.UNGROUPED_ROWS: "Set data.columns.dialogue_id, or give explicit splits.",
    VerdictStatus.REWARD_DRIFT: "Pin the reward's version, and train again with another --out.",
    VerdictStatus.TOO_FEW_CONVERSATIONS: "Add data, or give a larger test split.",
    VerdictStatus.DOMINATED_TEST_SPLIT: "Add test conversations, or shorten the longest.",
    VerdictStatus.UNSCORED_RESPONSES: UNSCORED_REMEDY,
    VerdictStatus.OUTDATED_TEST_SCORES: _RESCORE,
}


def told(analysis: Analysis) -> list[Verdict]:
    """The verdicts that are put into words. A search over rewards can have hundreds."""
    return list(analysis.verdicts[:_MOST_TOLD])


def headline(verdict: Verdict) -> str:
    best, subject, name = verdict.best, verdict.subject, metric_name(verdict.metric)
    status = verdict.status
    if not (best and subject):
        return "No trial has a usable result."
    if status is VerdictStatus.NO_BASELINE:
        return f"Only one setting was trained. Its validation {name} is {_score(best, verdict)}."
    if not status.is_conclusive:
        opening = "No verdict yet" if status is VerdictStatus.UNFINISHED else "No verdict"
        return f"{opening}: {format_reason(verdict)}. {format_remedy(verdict)}".strip()
    if status is VerdictStatus.START_IS_BEST:
        opening = f"With {subject.label}, training" if subject.values else "Training"
        return f"{opening} did not improve on the start. {format_last_score(verdict)}".strip()
    if test := verdict.primary_test:
        opening = f"With {subject.label}, the" if subject.values else "The"
        rival = "its control" if test.rival else test.rival_label
        change = _format_change(verdict, test)
        return f"{opening} {change}: {_size(test)} against {rival}, on the test split."
    if status is VerdictStatus.WINNER:
        return f"{best.label} beats {_rivals(verdict)} on {name}."
    margin = margin_of_control(verdict)
    return f"No clear winner: {best.label} has the best {name} on validation. {margin}".strip()


def format_reason(verdict: Verdict) -> str:
    """Return a clause that says why `verdict`, whose status is not conclusive, has no result."""
    test = verdict.primary_comparison or next(iter(verdict.ranking_comparisons), None)
    return _format_reason(verdict, verdict.status, test)


def format_remedy(verdict: Verdict) -> str:
    """Return what the user can do about the status of `verdict`, or an empty string."""
    return _REMEDIES.get(verdict.status, "")


def _format_reason(verdict: Verdict, status: VerdictStatus, test: Comparison | None) -> str:
    name = metric_name(test.metric if test else verdict.metric)
    match status:
        case VerdictStatus.UNFINISHED:
            return f"{counted(verdict.unfinished, 'trial')} still to finish"
        case VerdictStatus.TOO_FEW_SEEDS:
            labels = [s.label for s in verdict.required_settings if s not in verdict.ranking]
            return f"too few seeds of {listed(labels)} are usable"
        case VerdictStatus.DIFFERENT_SCALES:
            return f"the settings' {name} is not on one scale"
        case VerdictStatus.METRIC_NOT_TESTED:
            return f"the test split has no {name} to compare"
        case VerdictStatus.TOO_FEW_CONVERSATIONS if test:
            return (
                f"the test split has only {counted(test.conversations, 'scored conversation')}, "
                f"and a test needs at least {MIN_UNITS}"
            )
        case VerdictStatus.DOMINATED_TEST_SPLIT if test:
            effective_count = math.floor(10 * test.effective_conversations) / 10
            return (
                f"the longest test conversation has {test.largest_share:.0%} of the weight, so the "
                f"{test.conversations:,} count as only {effective_count:g} of equal length, and a "
                f"test needs at least {MIN_EFFECTIVE_UNITS}"
            )
        case VerdictStatus.UNSCORED_RESPONSES if test:
            fractions = format_scored_fractions(
                test.metric, *test.scored_fractions, test.rival_label
            )
            return f"{fractions}, and the result depends on the others"
        case _:
            return _REASONS[status]


def _format_change(verdict: Verdict, test: Comparison) -> str:
    if test is verdict.reward_test:
        verbs = {Outcome.BETTER: "rose", Outcome.WORSE: "fell"}
        return f"reward {verbs.get(test.outcome, 'did not clearly rise')}"
    verbs = {Outcome.BETTER: "improved", Outcome.WORSE: "got worse"}
    return f"{metric_name(test.metric)} {verbs.get(test.outcome, 'did not clearly improve')}"


def format_last_score(verdict: Verdict) -> str:
    """Return the validation score of the subject's last models against that of its start."""
    assert verdict.subject
    trials, metric = verdict.subject.scored, verdict.metric
    last, start = (estimate([t.column(metric)[row] for t in trials]).mean for row in (-1, 0))
    if not math.isfinite(last + start):
        return ""
    last_text, start_text = format_pair(last, start, decimals(metric))
    has_collapsed = any(trial.column("collapsed")[-1] == 1 for trial in trials)
    return (
        f"On validation, the last model{', which collapsed,' * has_collapsed} has "
        f"{metric_name(metric)} {last_text}, against {start_text} at the start."
    )


def margin_of_control(verdict: Verdict) -> str:
    """Where a control is the best setting, how far behind the subject is. Otherwise nothing."""
    test = verdict.main_tests.get(verdict.metric)
    if not (test and test.rival and verdict.best and verdict.best.is_control):
        return ""
    size = f"{_size(test)} against its control"
    return f"On the test split, {test.setting.label} has {size}: {_format_outcome(test)}."


def findings(verdict: Verdict, has_table: bool = False, include_warnings: bool = True) -> list[str]:
    """The sentences that follow the headline, less those that a table of its tests replaces."""
    best, subject = verdict.best, verdict.subject
    if not (best and subject):
        return []
    sentences = [
        *_format_reference_reward(verdict),
        *(() if has_table else _checks(verdict)),
        *_carrying_over(verdict),
        *(() if has_table else _price(verdict)),
        *_winner(verdict),
        *_effects(verdict),
        *_other_settings(verdict),
        *map(format_warning, verdict.warnings if include_warnings else ()),
    ]
    if verdict.status is VerdictStatus.NO_BASELINE and not subject.is_control:
        sentences.append(
            "To learn whether the reward helped, use raydialog tune with "
            f"loss.alpha=0,{show(subject.full.get(ALPHA, 1))} seed=0,1,2."
        )
    return [*sentences, *_model(verdict)]


def _format_reference_reward(verdict: Verdict) -> Iterator[str]:
    if verdict.status.is_conclusive and verdict.subject_reward > verdict.reference_reward:
        reward, reference = format_pair(verdict.subject_reward, verdict.reference_reward, 3)
        yield (
            f"On the test split, the model's reward is {reward}, and the references' own reward "
            f"is {reference}."
        )


def _get_tests_without_warning(
    verdict: Verdict, prefix: str, kind: WarningKind
) -> list[Comparison]:
    warned = {warning.values["metric"] for warning in verdict.warnings if warning.kind is kind}
    tests = verdict.main_tests.values()
    return [test for test in tests if test.metric.startswith(prefix) and test.metric not in warned]


def _checks(verdict: Verdict) -> Iterator[str]:
    verbs = {Outcome.BETTER: "rose", Outcome.WORSE: "fell"}
    for test in _get_tests_without_warning(verdict, CHECK, WarningKind.CHECK_FELL):
        change = verbs.get(test.outcome, "did not clearly change")
        yield f"The check {test.metric.removeprefix(CHECK)} {change}: {_format_difference(test)}."


def _carrying_over(verdict: Verdict) -> Iterator[str]:
    """Whether a gain against the training partner is also one against each held-out partner."""
    gain = verdict.reward_test
    for test in _get_tests_without_warning(verdict, HELD_OUT, WarningKind.GAIN_NOT_TRANSFERRED):
        size = _format_difference(test)
        partner = f"the held-out partner {test.metric.removeprefix(HELD_OUT)}"
        if gain and gain.wins:
            fraction = test.difference.mean / gain.difference.mean
            yield f"The gain carries over to {partner}: {size}, or {fraction:.0%} of it."
        else:
            yield f"With {partner}, the reward changed by {size}: {_format_outcome(test)}."


def _price(verdict: Verdict) -> Iterator[str]:
    tests = [test for test in verdict.main_tests.values() if test is not verdict.primary_test]
    tests = [test for test in tests if not test.metric.startswith(SECOND_OPINIONS)]
    openings = {
        Outcome.WORSE: "What that cost" if verdict.primary_test else "Clearly worse",
        Outcome.BETTER: "Clearly better",
        Outcome.NO_CLEAR_CHANGE: "No clear change",
    }
    for outcome, opening in openings.items():
        if sizes := [_size(test) for test in tests if test.outcome is outcome]:
            yield f"{opening}: {', '.join(sizes)}."


def _winner(verdict: Verdict) -> Iterator[str]:
    best, name, tests = verdict.best, metric_name(verdict.metric), verdict.main_tests
    assert best
    if len(verdict.settings) > 1:
        among = (
            "" if len(verdict.ranking) == len(verdict.settings) else ", of those that are ranked"
        )
        score = f"{name} {_score(best, verdict)} over {counted(len(best.scored), 'seed')}"
        yield f"Best on validation{among}: {best.label}, with {score}."
    test = tests.get(verdict.metric)
    if test and test.rival is None:
        verbs = {Outcome.BETTER: "beats", Outcome.WORSE: "is worse than"}
        verb = verbs.get(test.outcome, "does not clearly beat")
        whose = f"The model of {test.setting.label}" if test.setting.values else "The saved model"
        evidence = "" if test.is_lost_to_correction else f" ({_p(test)})"
        yield f"{whose} {verb} the starting model: {_size(test)}{evidence}."
    if not tests or len(verdict.settings) == 1:
        return
    if verdict.winner:
        evidence = f" ({_p(test)})" if test and test.rival else ""
        yield f"Winner: {best.label} beats {_rivals(verdict)} on {name}{evidence}."
    elif not verdict.ranking_status.is_conclusive:
        withheld = next(iter(verdict.ranking_comparisons), None)
        yield f"No winner: {_format_reason(verdict, verdict.ranking_status, withheld)}."
    elif best.is_control and verdict.controls:
        yield f"No winner: the best {name} on validation is a control's."
    else:
        yield f"No winner: {best.label} does not clearly beat {_rivals(verdict)} on {name}."


def _effects(verdict: Verdict) -> Iterator[str]:
    """For each searched key, the best setting against the best that differs in that key alone."""
    best, controls = verdict.best, verdict.controls
    assert best
    nearest: dict[str, Comparison] = {}
    for rival in verdict.ranking[1:]:
        test = verdict.between(best, rival).get(verdict.metric)
        keys = [key for key in best.values if best.values[key] != rival.values.get(key)]
        is_told = controls.get(best) is rival or controls.get(rival) is best
        if test and not is_told and not test.withheld:
            nearest.setdefault(keys[0] if len(keys) == 1 and keys != [SWEEP] else "", test)
    for key, test in nearest.items():
        if key or len(nearest) == 1:
            which = f"Changing only {'α' if key == ALPHA else key}" if key else "The runner-up"
            outcome = _format_outcome(test)
            yield f"{which}: against {test.rival_label}, the best has {_size(test)}, {outcome}."


def _other_settings(verdict: Verdict) -> Iterator[str]:
    """What else differs clearly from its control."""
    tests = [
        test
        for test in verdict.comparisons
        if test.setting is not verdict.subject and test.rival
        if verdict.controls.get(test.setting) is test.rival
    ]
    for metric in dict.fromkeys((reward_metric(verdict.metric), verdict.metric, *MAIN_METRICS)):
        for outcome in (Outcome.BETTER, Outcome.WORSE):
            clear = [test for test in tests if (test.metric, test.outcome) == (metric, outcome)]
            sizes = [
                f"{c.setting.label} ({number(c.difference.mean, decimals(metric), signed=True)})"
                for c in sorted(clear, key=lambda c: -abs(c.difference.mean))
            ]
            if sizes:
                how = f"clearly {outcome.label} than their control on {metric_name(metric)}"
                yield f"Other settings {how}: {listed(sizes)}."


def _model(verdict: Verdict) -> Iterator[str]:
    trial, model = verdict.best_trial, verdict.model
    if not (trial and model):
        return
    last = int(trial.column("step")[-1])
    whose = f"seed {show(trial.seed)}'s, " if len(verdict.best_seeds) > 1 else ""
    if model.step:
        yield f"The best model is {whose}from step {model.step:,} of {last:,}."
        if trial.is_from_pretraining and verdict.best and not verdict.best.is_control:
            yield "That is in pre-training, so the reward had no part in that model."
        return
    trained = [each.folder for each in trial.models.values() if each.folder.name == LAST]
    yield (
        f"The best model is the starting model, from step 0 of {last:,}: no later one had a "
        f"better {metric_name(verdict.metric)} on validation without collapsing."
        + (f" The last is in {trial.record.name}/{LAST}." if trained else "")
    )


def _rivals(verdict: Verdict) -> str:
    return "its control" if verdict.controls else "the other settings"


def _score(setting: Setting, verdict: Verdict) -> str:
    return number(setting.estimate(verdict.metric), decimals(verdict.metric))


def _size(test: Comparison) -> str:
    return f"{metric_name(test.metric)} {_format_difference(test)}"


def _format_difference(test: Comparison) -> str:
    return format_difference(test.metric, test.difference, test.p, test.corrected_p)


def _format_outcome(test: Comparison) -> str:
    return f"clearly {test.outcome.label}" if test.beyond_noise else test.outcome.label


def _p(test: Comparison) -> str:
    p = test.corrected_p
    return f"corrected p {p_value(p)}" if p < 0.001 else f"corrected p = {p_value(p)}"
