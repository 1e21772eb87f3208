"""Where the trials' time went, and which actor would shorten it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from raydialog.analysis.sweeps import Setting

_NEW_LAG = ". Another lag is another experiment"
# Below this share, what another actor could save is less than it costs to start.
WORTH_AN_ACTOR = 0.1


@dataclass(frozen=True)
class Seconds:
    """Seconds spent in each stage, over all trials. Stages overlap, so they can exceed `train`."""

    train: float
    sample: float
    score: float
    learn: float
    wait: float
    pairs: float


def seconds(settings: Sequence[Setting]) -> Seconds:
    def total(column: str) -> float:
        histories = (trial.column(column) for setting in settings for trial in setting.trials)
        return float(np.nansum([history[-1] for history in histories if len(history)]))

    stages = ("train", "sample", "score", "learn", "wait")
    return Seconds(*map(total, [*(f"{stage}_seconds" for stage in stages), "train_pairs"]))


def time_spent(settings: Sequence[Setting]) -> list[str]:
    """Sentences on where the time went, for the closing summary and the report."""
    everything = seconds(settings)
    if not everything.train:
        return []
    rate = everything.pairs / everything.train
    pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    said = [
        f"Training took {duration(everything.train)} over all trials, at {pace} pairs a second."
    ]
    sampling = [setting for setting in settings if seconds([setting]).sample]
    if not sampling:
        return [*said, "Nothing was sampled, so more actors would not help."]
    spent = seconds(sampling)
    parts = {"sampling": spent.sample, "scoring": spent.score, "learning": spent.learn}
    parts["waiting for rollouts"] = spent.wait
    shares = ", ".join(f"{name} {part / spent.train:.0%}" for name, part in parts.items())
    return [*said, f"In trials that sample, the stages overlap: {shares}.", _advice(sampling)]


def _advice(settings: Sequence[Setting]) -> str:
    if any(setting.full.get("rllib.algorithm") for setting in settings):
        return "RLlib samples, scores and learns in one process, so more actors would not help."
    keys = ("actors.samplers", "actors.scorers", "train.lag")
    layouts = {tuple(setting.full.get(key, 1) for key in keys) for setting in settings}
    if len(layouts) > 1:
        return "The settings differ in their actors or lag, so no one change suits them all."
    (samplers, scorers, lag), spent = layouts.pop(), seconds(settings)
    idle = spent.wait if samplers else spent.sample + spent.score
    if samplers <= 1 and all(setting.full.get("policy.model") for setting in settings):
        # Its sampler has the learner's cores or GPU, so only scoring can overlap with learning.
        spent, idle = replace(spent, sample=0, learn=spent.learn + spent.sample), spent.score
        if idle < WORTH_AN_ACTOR * spent.train or (lag and spent.score < scorers * spent.learn):
            return "The model's own work is the limit, so more cores or a faster GPU would help."
    if idle < WORTH_AN_ACTOR * spent.train:
        return "The learner is the limit, so more samplers or scorers would not help."

    def gain(samplers: int, scorers: int, lag: int) -> str:
        saved = 1 - predicted_seconds(spent, samplers, scorers, lag) / spent.train
        return f"could save about {max(saved, 0):.0%} of the time"

    if not (samplers and lag):
        change = f"{'' if samplers else 'actors.samplers=1 with '}train.lag=1 {gain(1, 1, 1)}"
        return f"The learner waits for every rollout. Given a free core, {change}{_NEW_LAG}."
    if spent.score / scorers > spent.sample / samplers:
        stage, key, count, layout = "Scoring", "scorers", scorers, (samplers, scorers + 1)
    else:
        stage, key, count, layout = "Sampling", "samplers", samplers, (samplers + 1, scorers)
    # Only lag + 1 rollouts are under way at once, so actors beyond that number would sit idle.
    deeper = f" with train.lag={count}" if count > lag else ""
    change = f"actors.{key}={count + 1}{deeper} {gain(*layout, max(lag, count))}"
    return f"{stage} is the limit: given a free core, {change}{deeper and _NEW_LAG}."


def predicted_seconds(spent: Seconds, samplers: int, scorers: int, lag: int) -> float:
    """The time with a core for each actor: that of the slowest stage, or of the whole round
    from weights to update, of which lag + 1 are under way at once."""
    whole_round = spent.sample + spent.score + spent.learn
    stages = spent.sample / samplers, spent.score / scorers, spent.learn
    return max(*stages, whole_round / (lag + 1))


def duration(total: float) -> str:
    if total < 120:
        return f"{total:.0f} s"
    return f"{total / 60:.0f} min" if total < 7200 else f"{total / 3600:.1f} h"
