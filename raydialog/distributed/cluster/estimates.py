"""Estimates of a sweep's time and cost on any number of nodes, from a short measured one."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raydialog.analysis.results import RESULTS, read_manifest, read_table
from raydialog.config.defaults import CorpusSize, SweepDefaults
from raydialog.config.experiment import Experiment
from raydialog.config.keys import flatten
from raydialog.config.section import Trait, keys_with
from raydialog.config.settings import Settings
from raydialog.storage import Location
from raydialog.sweeps.earlier import TrialTimings, read_earlier, read_timings
from raydialog.sweeps.plan import Planner, Values, round_size
from raydialog.training.schedule import Schedule

Kind = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Workload:
    """How long the pieces of a sweep take, in seconds."""

    rounds: Sequence[Sequence[float]]
    """The time of each trial set, in rounds. A round waits for the one before it."""
    lead: float
    warm_up: float
    closing: float


@dataclass(frozen=True)
class Fleet:
    nodes: int
    trials_per_node: int = 1
    boot_seconds: float = 0
    idle_seconds: float = 0


@dataclass(frozen=True)
class Forecast:
    seconds: float
    node_seconds: float


@dataclass(frozen=True)
class MeasuredWorkload:
    workload: Workload
    trials: int
    cpus: int
    unmeasured: Sequence[str]
    """Keys with values that no measured trial had."""


def estimate(workload: Workload, fleet: Fleet) -> Forecast:
    """Simulate the sweep: each trial takes the first free place, and no idle node starts."""
    places = min(fleet.nodes * fleet.trials_per_node, max(map(len, workload.rounds)))
    free = [(workload.warm_up, place) for place in range(places)]
    for durations in workload.rounds:
        begins = max(free)[0]
        free = [(begins, place) for place in range(places)]
        for duration in durations:
            heapq.heapreplace(free, (free[0][0] + duration, free[0][1]))
    ends = {place // fleet.trials_per_node: end for end, place in sorted(free)}
    paid = sum(ends.values()) + len(ends) * (fleet.boot_seconds + fleet.idle_seconds)
    return Forecast(workload.lead + fleet.boot_seconds + max(free)[0] + workload.closing, paid)


def measure(experiment: Experiment, measured: Location) -> MeasuredWorkload:
    """Time each planned trial by the measured ones that are most like it."""
    read_manifest(measured)
    sweep, earlier = read_timings(measured), read_earlier(measured)
    rows = {row["trial"]: row for row in read_table(measured / RESULTS).to_pylist()}
    timings: dict[Kind, list[TrialTimings]] = {}
    pairs: dict[Kind, int] = {}
    corpus_sizes: dict[str, CorpusSize] = {}
    for name, settings in earlier.settings.items():
        if name in sweep.trials:
            timings.setdefault(kind := _kind(settings), []).append(sweep.trials[name])
            row = rows[name]
            pairs[kind] = round(row["step"] / row["epoch"]) * settings.train.batch_size
            # The results lack the size of the validation split, so its limit stands in.
            valid_count = settings.train.evaluate_pairs or pairs[kind]
            corpus_sizes[settings.data.path] = CorpusSize(pairs[kind], valid_count)
    experiment = replace(experiment, defaults=SweepDefaults(corpus_sizes))
    unmeasured: set[str] = set()
    opening = min(each.opening for each in sweep.trials.values())

    def seconds(settings: Settings) -> float:
        wanted, train = set(_kind(settings)), settings.train
        kind = min(timings, key=lambda kind: len(wanted.difference(kind)))
        unmeasured.update(key for key, _ in wanted.difference(kind))
        schedule = Schedule(settings, pairs[kind])
        steps, every = schedule.last_step, schedule.evaluation_interval
        step = statistics.fmean(each.step for each in timings[kind])
        step *= train.batch_size / dict(kind)["train.batch_size"]
        evaluation = statistics.fmean(each.evaluation for each in timings[kind])
        return opening + steps * step + -(-steps // every) * evaluation

    planner = Planner(experiment, {}, _at_random)
    trial_sets = list(map(planner.trial_set, planner.configs))
    durations = [
        sum(seconds(planned.settings) for planned in trial_set) for trial_set in trial_sets
    ]
    rounds = _rounds(durations) if experiment.tuner.method == "optuna" else [durations]
    warm_up = max(each.warm_up for each in sweep.trials.values())
    cpus = max(each.cpus for each in sweep.trials.values())
    workload = Workload(rounds, sweep.lead, warm_up, sweep.closing)
    return MeasuredWorkload(workload, sum(map(len, trial_sets)), cpus, sorted(unmeasured))


def _at_random(experiment: Experiment, _: object) -> list[Values]:
    """Random points also stand in for those that Optuna would choose."""
    from raydialog.distributed import searchers

    return searchers.random_points(searchers.space(experiment), experiment.tuner.draws)


def _kind(settings: Settings) -> Kind:
    flat = dict(flatten(settings.model_dump())) | {"loss.alpha": settings.loss.alpha > 0}
    free = keys_with(Trait.SAME_SPEED, settings)
    return tuple((key, value) for key, value in flat.items() if key not in free)


def _rounds(durations: Sequence[float]) -> list[Sequence[float]]:
    rounds, drawn = [], 0
    while drawn < len(durations):
        rounds.append(durations[drawn : (drawn := drawn + round_size(drawn))])
    return rounds
