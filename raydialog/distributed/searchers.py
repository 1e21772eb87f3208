"""Searches beyond a grid, with Tune's own spaces, searchers and schedulers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

import numpy as np
from ray import tune

from raydialog.config.experiment import Experiment, Range
from raydialog.config.keys import flatten
from raydialog.config.section import Trait, keys_with
from raydialog.errors import InputError
from raydialog.sweeps.plan import Values, distinct, round_size

FIRST_ROUND = round_size(0)
Space = Mapping[str, Any]
Describe = Callable[[Values], dict[str, Any]]


def space(experiment: Experiment) -> Space:
    """Tune's domain for each searched key but the seed."""
    typed = dict(flatten(experiment.settings.model_dump()))
    domains = {}
    for key, axis in sorted(experiment.search.items()):
        if isinstance(axis, Range) and isinstance(typed[key], int):
            whole = tune.lograndint if axis.log else tune.randint
            domains[key] = whole(int(axis.low), int(axis.high) + 1)
        elif isinstance(axis, Range):
            domains[key] = (tune.loguniform if axis.log else tune.uniform)(axis.low, axis.high)
        elif key != "seed":
            domains[key] = tune.choice(list(axis))
    return domains


def random_points(domains: Space, count: int) -> list[Values]:
    """Draw points, the same ones every time, so that a sweep resumes and more draws extend it.

    A small space may not have as many as that.
    """
    generator = np.random.default_rng(0)
    draws = (
        {key: domain.sample(random_state=generator) for key, domain in domains.items()}
        for _ in range(20 * count)
    )
    return list(islice(distinct(_plain(domains, draws)), count))


def _plain(domains: Space, draws: Iterable[Mapping[str, Any]]) -> Iterator[Values]:
    """Round draws to three digits and Python's own types, since they name a folder."""

    def plain(domain: Any, value: Any) -> Any:
        if isinstance(domain, tune.search.sample.Float):
            return float(min(max(float(f"{value:.3g}"), domain.lower), domain.upper))
        return value.item() if isinstance(value, np.generic) else value

    return ({key: plain(domain, draw[key]) for key, domain in domains.items()} for draw in draws)


def first_optuna_points(experiment: Experiment, earlier: Sequence[Values]) -> list[Values]:
    """The points that earlier runs chose, and Optuna's first round, which is random."""
    settings = experiment.settings
    fixed = keys_with(Trait.PREPARED | Trait.RESERVES, settings)
    fixed += ["policy.embedding"] if settings.policy.vectors else []  # They are projected to it.
    for key in (key for key in experiment.search if key in fixed):
        raise InputError(f"Optuna can't search {key}; a grid or a random search can")
    if find_spec("optuna") is None:
        raise InputError('tuner.method=optuna needs Optuna: pip install ".[optuna]"')
    domains = space(experiment)
    kept = [p for p in earlier if all(domains[key].is_valid(value) for key, value in p.items())]
    count = max(len(kept), min(FIRST_ROUND, experiment.tuner.draws))
    return list(islice(distinct(chain(kept, random_points(domains, FIRST_ROUND))), count))


class InOrder(tune.search.Searcher):
    """Suggests a list of points in order. Tune's `grid_search` would copy it for every trial."""

    def __init__(self, points: Sequence[Values], describe: Describe) -> None:
        super().__init__("score", "max")
        self._points, self._describe = list(points), describe
        self._scores: dict[str, float | None] = {}  # By Tune's id, in the order of the points.

    def suggest(self, trial_id: str) -> Any:
        if (drawn := len(self._scores)) >= len(self._points):
            return self.FINISHED
        self._scores[trial_id] = None
        return self._describe(self._points[drawn])

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._scores[trial_id] = (result or {}).get("score", math.nan)

    def save_to_dir(self, *_: Any, **__: Any) -> None:
        """Save nothing, as the sweep's own record is all that the next run needs."""


class OptunaRounds(InOrder):
    """Tune's Optuna searcher, asked in rounds, each after all the settings before it have ended.

    So its choices depend on their scores alone, and not on which ended first or what was resumed.
    """

    def __init__(self, first: Sequence[Values], describe: Describe, domains: Space) -> None:
        super().__init__(first, describe)
        self._domains, self._round_end = domains, 0

    def suggest(self, trial_id: str) -> Any:
        drawn = len(self._scores)
        if drawn == self._round_end:
            if None in self._scores.values():
                return None
            self._round_end += round_size(drawn)
            if drawn and len(self._points) < self._round_end:
                points = chain(self._points, self._proposals(self._round_end - drawn))
                self._points = list(islice(distinct(points), self._round_end))
        return super().suggest(trial_id)

    def _proposals(self, wanted: int) -> Iterator[Values]:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        scores = np.array(list(self._scores.values()), dtype=float)
        worst = min(scores[~np.isnan(scores)], default=0.0) - 1
        searcher = OptunaSearch(
            dict(self._domains),
            metric="score",
            mode="max",
            sampler=optuna.samplers.TPESampler(seed=len(scores), n_startup_trials=FIRST_ROUND),
            points_to_evaluate=self._points[: len(scores)],
            evaluated_rewards=np.nan_to_num(scores, nan=worst).tolist(),
        )
        yield from _plain(self._domains, (searcher.suggest(str(n)) for n in range(5 * wanted)))
        yield from random_points(self._domains, self._round_end)  # If it only repeats itself.


class Asha(tune.schedulers.ASHAScheduler):
    """Halves the field after evaluations 1, 2, 4, 8 and so on.

    That of a starting model doesn't count: there the settings differ by rounding alone.
    """

    def __init__(self) -> None:
        super().__init__("trained_evaluations", "score", "max", max_t=1 << 20, reduction_factor=2)

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, _with_a_score(result))
        # Against a control that was cut short, anything would seem to help.
        is_control = trial.config["settings"].get("loss.alpha") == 0
        return self.CONTINUE if is_control or result.get("catching_up") else decision

    def on_trial_complete(self, controller: Any, trial: Any, result: dict[str, Any]) -> None:
        super().on_trial_complete(controller, trial, _with_a_score(result))


def _with_a_score(result: dict[str, Any]) -> dict[str, Any]:
    """Give the worst score to a setting that has none, as ASHA would never stop it."""
    return result | {"score": -1e30} if math.isnan(result["score"]) else result
