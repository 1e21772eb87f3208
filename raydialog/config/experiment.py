"""An experiment: the lists and ranges of values that a sweep searches, and its other settings."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import PositiveInt

from raydialog.config.defaults import SweepDefaults, validate_trial
from raydialog.config.resolve import Resolver
from raydialog.config.section import Section
from raydialog.config.settings import Settings
from raydialog.errors import InputError

Value = bool | int | float | str | None

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(:log)?", re.IGNORECASE)


class TunerSettings(Section):
    """How a sweep chooses among the searched values."""

    method: Literal["grid", "random", "optuna"] = "grid"
    draws: PositiveInt = 10
    """How many settings a random or Optuna search tries. Each runs with every seed."""
    asha: bool = False
    """Stop the settings whose mean over seeds falls behind."""


@dataclass(frozen=True)
class Range:
    """`low..high`, or `low..high:log` to draw evenly on a log scale."""

    low: float
    high: float
    log: bool

    @classmethod
    def parse(cls, key: str, text: object) -> "Range | None":
        match = _RANGE.fullmatch(text) if isinstance(text, str) else None
        if not match:
            return None
        found = cls(float(match[1]), float(match[2]), bool(match[3]))
        if found.low >= found.high or (found.log and found.low == 0):
            raise InputError(f"{key}={text}: a range runs upwards, and on a log scale from above 0")
        return found


Axis = tuple[Value, ...] | Range


def get_search_point(values: Mapping[str, Any]) -> frozenset[Any]:
    """Return a hashable form of a trial's searched `values` that all its seeds share."""
    return frozenset((key, value) for key, value in values.items() if key != "seed")


@dataclass(frozen=True)
class InheritedValues:
    """The stored values, by dotted key, that replace defaults when a sweep is resumed."""

    by_point: Mapping[frozenset[Any], Mapping[str, Any]] = field(default_factory=dict)
    """For the stored trials, by `get_search_point`."""
    control: Mapping[str, Any] = field(default_factory=dict)
    """For an added trial with `loss.alpha=0`."""
    treatment: Mapping[str, Any] = field(default_factory=dict)
    """For any other added trial."""

    def get_values(self, searched_values: Mapping[str, Value]) -> Mapping[str, Any]:
        fallback = self.control if searched_values.get("loss.alpha") == 0 else self.treatment
        return self.by_point.get(get_search_point(searched_values), fallback)


@dataclass(frozen=True)
class Experiment:
    """A config with its overrides: the values that all trials share, and those to search."""

    name: str
    given: Mapping[str, Any]
    """The value of each key that is set and not searched."""
    search: Mapping[str, Axis]
    tuner: TunerSettings
    unread: Mapping[str, str] = field(default_factory=dict)
    """The keys that were set and can have no effect, each with the reason."""
    description: str = ""
    paper_keys: frozenset[str] = frozenset()
    """The keys of a shipped config that don't apply to a pretrained policy."""
    formerly_dropped_keys: frozenset[str] = frozenset()
    """The config's keys that don't apply to a sweep that was begun in format 1 or 2."""
    resolve: Resolver = field(default_factory=Resolver, compare=False)
    defaults: SweepDefaults = field(default_factory=SweepDefaults)
    inherited: InheritedValues = field(default_factory=InheritedValues)

    @property
    def explicit_keys(self) -> set[str]:
        """The keys that the config or the overrides set."""
        return {*self.given, *self.search}

    @property
    def main_settings(self) -> Settings:
        """The settings that describe the sweep: the first with `loss.alpha` above 0, if any."""
        trials = self.extremes()
        return next((settings for settings in trials if settings.loss.alpha), trials[0])

    @property
    def settings(self) -> Settings:
        """The settings of the first trial."""
        firsts = {
            key: axis.low if isinstance(axis, Range) else axis[0]
            for key, axis in self.search.items()
        }
        return self.settings_for(firsts)

    def settings_for(self, values: Mapping[str, Value]) -> Settings:
        """The final settings of the trial that has these searched values."""
        settings = validate_trial({**self.inherited.get_values(values), **self.given, **values})
        return self.defaults.apply(self.resolve(settings))

    def drop_keys(self, keys: Collection[str]) -> "Experiment":
        """Return a copy in which `keys` are neither set nor searched."""
        values = {key: value for key, value in self.given.items() if key not in keys}
        search = {key: axis for key, axis in self.search.items() if key not in keys}
        return replace(self, given=values, search=search)

    def grid(self) -> list[dict[str, Value]]:
        """Every combination of the lists' values. Seeds go round last, so early results compare."""
        lists = {key: axis for key, axis in self.search.items() if not isinstance(axis, Range)}
        keys = sorted(lists, key=lambda key: key != "seed")
        combinations = itertools.product(*(lists[key] for key in keys))
        return [dict(zip(keys, values, strict=True)) for values in combinations]

    def extremes(self) -> list[Settings]:
        """The settings of one seed at every point of the grid, and at both ends of the ranges."""
        seeds = self.search.get("seed")
        first = {"seed": seeds[:1]} if isinstance(seeds, tuple) else {}
        points = replace(self, search={**self.search, **first}).grid()
        return [self.settings_for(point | ends) for point in points for ends in self.ends()]

    def ends(self) -> list[dict[str, Value]]:
        """The values at the low end of every range, and those at the high end."""
        ranges = {key: axis for key, axis in self.search.items() if isinstance(axis, Range)}
        lows: dict[str, Value] = {key: axis.low for key, axis in ranges.items()}
        return [lows, {key: axis.high for key, axis in ranges.items()}] if ranges else [{}]
