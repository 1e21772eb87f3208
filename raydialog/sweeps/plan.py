"""Which trials a sweep runs, under what names, and whether they may join those already there."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydialog.config.experiment import Experiment, Value
from raydialog.config.keys import flatten
from raydialog.config.resolve import resumable_keys, unused_keys
from raydialog.config.settings import Settings
from raydialog.errors import InputError
from raydialog.storage import Location

Values = Mapping[str, Value]
Draw = Callable[[Experiment, Sequence[Values]], list[Values]]
"""Chooses the points of a random or Optuna search, given those of earlier runs."""


@dataclass(frozen=True)
class PlannedTrial:
    """A trial before it runs. Its name is also that of its folder."""

    name: str
    values: Values
    """The values of the seed and of each searched key."""
    settings: Settings


TrialSet = tuple[PlannedTrial, ...]
"""What Tune runs and judges as one: a trial or, in an adaptive search, a setting's seeds."""


def distinct(points: Iterable[Values]) -> Iterator[Values]:
    seen = set()
    for point in points:
        if (key := frozenset(point.items())) not in seen:
            seen.add(key)
            yield point


def round_size(drawn: int) -> int:
    """How many settings Optuna chooses at once, when it has the scores of so many."""
    return max(4, drawn // 4)


class Planner:
    """Turns searched values into named trials. Learner actors get a copy, and need no files."""

    def __init__(self, experiment: Experiment, earlier: Mapping[str, Settings], draw: Draw) -> None:
        """`earlier` has the settings of the trials that the sweep's folder holds, by name."""
        self.experiment, self.searched = experiment, list(experiment.search)
        seeds, tuner = experiment.search.get("seed"), experiment.tuner
        main_settings = experiment.main_settings
        self.select = main_settings.train.select
        """The metric that ranks the trials. A control may select its own model by another."""
        self.seeds = seeds if isinstance(seeds, tuple) else (main_settings.seed,)
        self._earlier = {
            name: self._identity(_drop_removed_partners(settings, main_settings))
            for name, settings in earlier.items()
        }
        self._names = {repr(identity): name for name, identity in self._earlier.items()}
        known = experiment.grid() if tuner.method == "grid" else self._earlier.values()
        keys = [key for key in self.searched if key != "seed"]
        points = list(distinct({key: each.get(key) for key in keys} for each in known))
        self.configs = points if tuner.method == "grid" else draw(experiment, points)
        """The searched values of each trial set. Optuna's are those that are known so far."""
        if not tuner.asha and tuner.method != "optuna":
            # Every setting's first seed goes first, so that an unfinished sweep already compares.
            self.configs = [{"seed": seed, **each} for seed in self.seeds for each in self.configs]

    def trial_set(self, config: Values) -> TrialSet:
        seeds = [config["seed"]] if "seed" in config else self.seeds
        return tuple(self._planned({"seed": seed, **config}) for seed in seeds)

    def check_extends(self, planned_trials: Sequence[PlannedTrial], out: Location) -> None:
        """Refuse a plan that drops a trial of the folder: a sweep may grow but not change."""
        dropped = self._earlier.keys() - {planned.name for planned in planned_trials}
        if not dropped:
            return
        before = self._earlier[min(dropped)]
        # The trial that was meant to be the same has its searched values, if any does.
        nearest = min(
            (self._identity(each.settings) for each in planned_trials),
            key=lambda now: sum(before.get(key) != now.get(key) for key in self.searched),
        )
        changes = ", ".join(_differences(before, nearest)[:4])
        raise InputError(
            f"{out} holds a sweep with other settings ({changes}); "
            "give another --out, or extend it with lists that keep the earlier values"
        )

    def _planned(self, values: Values) -> PlannedTrial:
        settings = self.experiment.settings_for(values)
        name = self._names.get(repr(self._identity(settings)))
        if name is None:
            name = _name(values)
            while name in self._earlier:  # Other settings, which must not get its checkpoints.
                name += "+"
        return PlannedTrial(name, values, settings)

    def _identity(self, settings: Settings) -> dict[str, Any]:
        """The values that must stay the same for a trial to be the one that a folder holds."""
        free = {*resumable_keys(settings), *unused_keys(settings)}
        flat = flatten(settings.model_dump())
        return {key: value for key, value in flat if key in self.searched or key not in free}


def _drop_removed_partners(stored: Settings, current: Settings) -> Settings:
    """Return `stored` without the held-out partners that `current` lacks: none was trained with."""
    if stored.partner is None or current.partner is None:
        return stored
    names = current.partner.held_out
    held_out = {name: partner for name, partner in stored.partner.held_out.items() if name in names}
    partner = stored.partner.model_copy(update={"held_out": held_out})
    return stored.model_copy(update={"partner": partner})


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [key for key in before if key in now and before[key] != now[key]]
    added = [key for key in [*before, *now] if (key in before) != (key in now)]
    return [f"{key} was {before.get(key)}, now {now.get(key)}" for key in changed or added]


def _name(values: Values) -> str:
    """A folder's name, such as alpha=0.1,seed=2. If anything must be cut, a hash is added."""
    keys = sorted(values, key=lambda key: key == "seed")
    lasts = [key.rpartition(".")[2] for key in keys]
    labels = lasts if len(set(lasts)) == len(lasts) else keys
    shown = (str(values[key]).removesuffix(".0") for key in keys)
    exact = [f"{label}={value}" for label, value in zip(labels, shown, strict=True)]
    safe = [re.sub(r"[^\w.=+-]", "_", part, flags=re.ASCII)[:40] for part in exact]
    name = ",".join(safe)
    if safe == exact and len(name) <= 120 and name == name.lower():
        return name
    return f"{name[:120]}-{hashlib.sha256(repr(exact).encode()).hexdigest()[:8]}"
