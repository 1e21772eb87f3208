"""The text of each warning. `diagnostics` decides which apply."""

from collections.abc import Mapping, Sequence
from typing import Any, assert_never

from raydialog.analysis.formats import (
    counted,
    decimals,
    format_pair,
    listed,
    metric_name,
    number,
    p_value,
)
from raydialog.analysis.statistics import LEVEL, Estimate
from raydialog.analysis.status import Outcome, VerdictWarning, WarningKind
from raydialog.analysis.verdict import Analysis
from raydialog.evaluation.metrics import CHECK, HELD_OUT

SYNTHETIC = "The corpus is synthetic: these numbers show that the pipeline works, and no more."
ONE_SEED_REMEDY = "To compare settings, add seeds, as in seed=0,1,2,3,4."
UNSCORED_REMEDY = "Give such responses a score, such as the lowest, instead of None or an error."


def cautions(analysis: Analysis) -> list[str]:
    return list(map(format_warning, analysis.warnings))


def format_difference(metric: str, difference: Estimate, p: float, corrected_p: float) -> str:
    """Format `difference`, adding `corrected_p` if its uncorrected interval alone looks clear."""
    text = number(difference, decimals(metric), signed=True)
    if p <= LEVEL < corrected_p:
        return f"{text} (p = {p_value(corrected_p)} after correction for multiple tests)"
    return text


def format_scored_fractions(metric: str, scored: float, rival_scored: float, rival: str) -> str:
    def format_fraction(fraction: float) -> str:
        # Rounding must not show a few unscored responses as none, nor a few scored ones.
        return f"{fraction:.2%}" if 0 < min(fraction, 1 - fraction) < 0.01 else f"{fraction:.0%}"

    return (
        f"{format_fraction(scored)} of the trained model's test responses have a score for "
        f"{metric_name(metric)}, against {format_fraction(rival_scored)} for {rival}"
    )


def format_warning(warning: VerdictWarning) -> str:
    values = warning.values
    match warning.kind:
        case WarningKind.DEGENERATE_RESPONSES:
            return _format_degeneration(values)
        case WarningKind.CHECK_FELL:
            return (
                f"The reward rose, but the check {values['metric'].removeprefix(CHECK)} fell: "
                f"{_format_test(values)}. The model may be gaming the reward, so read its replies."
            )
        case WarningKind.GAIN_NOT_TRANSFERRED:
            change = (
                "clearly fell" if values["verdict"] == Outcome.WORSE else "did not clearly rise"
            )
            return (
                "The gain does not carry over to the held-out partner "
                f"{values['metric'].removeprefix(HELD_OUT)}, with whom the reward {change}: "
                f"{_format_test(values)}. "
                "The model may only have learned to exploit its training partner."
            )
        case WarningKind.PARTNER_FAILED:
            return (
                f"The held-out partner {values['metric'].removeprefix(HELD_OUT)} failed, so it was "
                f"not tested: {_format_fractions(values)}. The log has its errors."
            )
        case WarningKind.UNSCORED_RESPONSES:
            if values["verdict"] == Outcome.NOT_TESTED:
                return f"Not tested: {_format_fractions(values)}. {UNSCORED_REMEDY}"
            return (
                f"Some responses are unscored: {_format_fractions(values)}. The means count them "
                f"as the lowest score, and the test assumes the worst case. {UNSCORED_REMEDY}"
            )
        case WarningKind.TRUNCATED_RESPONSES:
            return (
                f"{values['fraction']:.0%} of the model's sampled responses were truncated at "
                f"data.max_response={values['max_response']}, so the reward scored unfinished "
                "text. Increase data.max_response, or reward shorter responses."
            )
        case WarningKind.BELOW_REFERENCE_REWARD:
            reward, reference = format_pair(values["reward"], values["reference"], 3)
            return (
                f"On the test split, the model's reward of {reward} does not exceed the "
                f"references' own reward of {reference}."
            )
        case WarningKind.SINGLE_SEED:
            return f"This is one seed, and another may differ. {ONE_SEED_REMEDY}"
        case WarningKind.NO_CONTROL:
            return "There is no α = 0 control, so a change may not be the reward's doing."
        case WarningKind.SYNTHETIC_CORPUS:
            return SYNTHETIC
        case WarningKind.UNFINISHED_TRIALS:
            use = "are left out" if values["are_excluded"] else "count so far"
            return (
                f"Provisional: {_format_count(values)} have not finished, and their scores {use}."
            )
        case WarningKind.FAILED_TRIALS:
            return f"{_format_count(values)} failed. Failed trials are left out of every score."
        case WarningKind.STOPPED_TRIALS:
            return (
                f"{_format_count(values)} were stopped early. "
                "They count in the means but not in the tests."
            )
        case WarningKind.COLLAPSED_CHECKPOINTS:
            settings = _format_settings(values["settings"])
            return f"Responses collapsed under {settings}. No collapsed checkpoint is ever chosen."
        case WarningKind.FAILED_TRAINING_SCORES:
            samples = counted(values["count"], "training sample")
            source = "The reward or the partner" if values["has_partner"] else "The reward"
            return f"{source} failed on {samples}."
        case WarningKind.REWARD_DRIFT:
            return (
                "The reward's scores of fixed responses changed during "
                f"{counted(values['count'], 'trial')}: {values['change'].removesuffix('.')}."
            )
        case WarningKind.START_SELECTED:
            settings = _format_settings(values["settings"])
            return f"The chosen model is the starting model, at step 0, under {settings}."
        case WarningKind.PRETRAINING_SELECTED:
            settings = _format_settings(values["settings"])
            return f"The chosen model is from pre-training, before any reward, under {settings}."
        case WarningKind.DIFFERENT_SCALES:
            metrics = ", ".join(map(metric_name, values["metrics"]))
            return (
                "The settings differ in their data, tokens, reward or sampling, so these are not "
                f"on one scale, and get no winner across it: {metrics}."
            )
        case WarningKind.CONFOUNDED_CONTROL:
            return (
                f"Some settings differ from their control in {', '.join(values['keys'])} as well "
                "as in α, so a difference is not the reward's alone."
            )
        case WarningKind.EARLY_CONTROL:
            return (
                f"The control's models are from step {values['control_step']:,.0f} on average, and "
                f"those of {values['label']} from step {values['step']:,.0f}, as both were chosen "
                f"by {metric_name(values['metric'])}. Longer training may hide a cost, so see the "
                "curves."
            )
        case WarningKind.RANKED_BY_SATURATION:
            return (
                "Settings are ranked by where distinct-2 saturates, which only validation "
                "measures. The tests are of the saved models."
            )
        case WarningKind.LIMITED_MODEL_CHOICE:
            return _format_model_choice(values)
        case WarningKind.UNRANKED_SETTINGS:
            return f"Not ranked, for too few usable seeds: {listed(values['labels'])}."
        case WarningKind.DAMAGED_MODEL:
            return (
                f"The best model of {values['label']} is missing, damaged or not the one that was "
                "measured. The sweep's own command restores what it can."
            )
        case WarningKind.REPEATED_LOOKS:
            return (
                f"This is look {values['count']} at the same test split, as the sweep or the "
                "metric that ranks it has changed since its first verdict. Each look is another "
                "chance for noise to pass for a gain."
            )
        case _:
            assert_never(warning.kind)


def _format_test(values: Mapping[str, Any]) -> str:
    difference = Estimate(values["difference"], values["margin"], seeds=0)
    return format_difference(values["metric"], difference, values["p"], values["corrected_p"])


def _format_fractions(values: Mapping[str, Any]) -> str:
    return format_scored_fractions(
        values["metric"], values["scored"], values["rival_scored"], values["rival"]
    )


def _format_count(values: Mapping[str, Any]) -> str:
    return f"{values['count']:,} of {counted(values['total'], 'trial')}"


def _format_seeds(values: Mapping[str, Any]) -> str:
    return f"{values['seeds']} of {counted(values['total_seeds'], 'seed')}"


def _format_settings(entries: Sequence[Mapping[str, Any]]) -> str:
    def format_entry(entry: Mapping[str, Any]) -> str:
        epoch = f", from epoch {entry['epoch']:.3g}" if "epoch" in entry else ""
        return f"{entry['label']} ({_format_seeds(entry)}{epoch})"

    return listed(list(map(format_entry, entries)))


def _format_degeneration(values: Mapping[str, Any]) -> str:
    seeds = f" in {_format_seeds(values)}" if values["total_seeds"] > 1 else ""
    evidence = f"only {values['value']:.1%} of its validation responses are distinct"
    if values["metric"] == "word_repeats":
        evidence = (
            f"{values['value']:.0%} of its validation bigrams are one word twice, so a rise in "
            "diversity is no gain"
        )
    return f"The model's responses have collapsed{seeds}: {evidence}. Read its replies."


def _format_model_choice(values: Mapping[str, Any]) -> str:
    steps = [
        f"{trial['name']}: {', '.join(f'{step:,}' for step in trial['steps'])}"
        for trial in values["trials"]
    ]
    text = f"The choice by {metric_name(values['metric'])} is among the models that exist"
    if values["saved_by"]:
        text += f", as they were saved by {', '.join(map(metric_name, values['saved_by']))}"
    text += f". Their steps are {listed(steps)}."
    if values["missed_count"]:
        text += f" In {counted(values['missed_count'], 'trial')} a better one was not saved."
    return text
