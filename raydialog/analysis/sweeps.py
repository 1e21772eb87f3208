"""Sweeps as the analysis sees them: trials with their histories, grouped by setting."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydialog.analysis import results
from raydialog.analysis.score_tables import ScoreRange
from raydialog.analysis.statistics import Estimate, estimate
from raydialog.config.keys import flatten
from raydialog.errors import InputError
from raydialog.evaluation.conversations import Columns, overall
from raydialog.evaluation.metrics import MINIMUM
from raydialog.storage import Location
from raydialog.training.trial_folder import CHOSEN, read_test_scores

ALPHA = "loss.alpha"
SWEEP = "sweep"

_KEYS_OF_SCALES = {
    "data": ("train.evaluate_pairs",),
    "tokens": ("data.tokens", "data.vocabulary", "data.max_response", "policy.model"),
    "reward": ("reward.",),
    "sampling": ("sampling.",),
    "checks": ("checks.",),
}

History = Mapping[str, NDArray[np.float64]]


@dataclass(frozen=True)
class SavedModel:
    """The model that an evaluation measured, where that still exists."""

    folder: Location
    step: int
    weights: str | None
    """Its fingerprint, which format 1 didn't record."""


@dataclass(frozen=True, eq=False)
class TrialHistory:
    """One seed of a setting."""

    record: results.TrialRecord
    seed: results.Scalar
    history: History
    """Each numeric column of its rows, in order of step."""
    models: Mapping[int, SavedModel]
    """The saved models, by the number of the row that measured each."""
    start: str | None
    """The fingerprint of the trained model that it began from, if there was one."""
    test_scores: Mapping[str, Columns] | None
    """Each saved model's test scores, by fingerprint. None until the trial has finished."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """The row that it is judged by: empty until selection, and if it has none that counts."""
    model: SavedModel | None = None
    """The model that it is judged by."""
    score_ranges: Mapping[str, ScoreRange] = field(default_factory=dict)
    """By score metric, the range of test scores of all trials on the same scale."""

    def column(self, name: str) -> NDArray[np.float64]:
        values = self.history.get(name)
        return np.full(len(self.history["step"]), math.nan) if values is None else values

    def score(self, metric: str) -> float:
        return self.scores.get(metric, math.nan)

    @property
    def step_before_reward(self) -> int | None:
        """The last evaluation that no reward had reached: the start, or the end of pre-training."""
        steps = self.column("step")[np.nan_to_num(self.column("sampled_tokens")) == 0]
        return int(steps[-1]) if len(steps) else None

    @property
    def is_from_pretraining(self) -> bool:
        """Whether it is judged by a model that was trained, but before any reply was sampled."""
        return self.score("step") > 0 and self.score("sampled_tokens") == 0

    @property
    def collapse_epoch(self) -> float | None:
        epochs = self.column("epoch")[self.column("collapsed") == 1]
        return float(epochs[0]) if len(epochs) else None

    def get_score_range(self, metric: str) -> ScoreRange:
        return self.score_ranges.get(metric, ScoreRange())

    def get_test_means(self, at_start: bool = False) -> dict[str, float]:
        """Return the means of `tested(at_start)` that the comparisons use; empty if it is None."""
        floors = {MINIMUM + name: np.array([low]) for name, (low, _) in self.score_ranges.items()}
        return overall(self.tested(at_start) or {}, peers=[floors])

    def get_tested_weights(self, at_start: bool = False) -> str | None:
        """Return the fingerprint of its model or, with `at_start`, of its starting model."""
        return self.start if at_start else self.model.weights if self.model else None

    def tested(self, at_start: bool = False) -> Columns | None:
        """The test scores of its model, or of the one that it began from."""
        weights = self.get_tested_weights(at_start)
        return (self.test_scores or {}).get(weights or "") if self.model else None


@dataclass(frozen=True)
class Sweep:
    out: Location
    manifest: results.Manifest
    label: str


@dataclass(frozen=True, eq=False)
class Setting:
    """The trials of one sweep that differ in nothing but their seed."""

    sweep: Sweep
    values: Mapping[str, results.Scalar]  # what tells it from the other settings
    full: Mapping[str, Any]  # every setting by its dotted key
    trials: Sequence[TrialHistory]

    @property
    def label(self) -> str:
        return _label(self.values) or self.sweep.label

    @property
    def label_without_alpha(self) -> str:
        return _label({key: value for key, value in self.values.items() if key != ALPHA})

    @property
    def is_control(self) -> bool:
        return self.full.get(ALPHA) == 0

    @property
    def was_stopped(self) -> bool:
        return any(trial.record.status == "stopped" for trial in self.trials)

    @property
    def scored(self) -> list[TrialHistory]:
        return [trial for trial in self.trials if trial.scores]

    @property
    def is_at_start(self) -> bool:
        """Whether every usable seed is judged by its starting model."""
        return all(trial.model and trial.model.step == 0 for trial in self.scored)

    def scale(self, *names: str) -> tuple[str, ...]:
        """A key that is equal for settings with the same data, tokens, reward or sampling."""
        if known := self.trials[0].record.scales:
            return tuple(known[name] for name in names)
        # Format 1 recorded none, so any setting that could change one is taken to do so.
        manifest = self.sweep.manifest
        data = manifest.corpus, manifest.fingerprints.get("data"), self.values.get("data.path")
        return tuple(
            repr((data, [item for item in self.full.items() if item[0].startswith(prefixes)]))
            for prefixes in map(_KEYS_OF_SCALES.__getitem__, names)
        )

    def estimate(self, metric: str) -> Estimate:
        return estimate([trial.score(metric) for trial in self.trials])


def _label(values: Mapping[str, results.Scalar]) -> str:
    own = ", ".join(f"{show_key(key)} = {show(values[key])}" for key in values if key != SWEEP)
    return " in ".join(filter(None, [own, show(values.get(SWEEP, ""))]))


def show(value: Any) -> str:
    """A setting's value as it would be typed."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def show_key(key: str) -> str:
    return "α" if key == ALPHA else key


def read_sweeps(outs: Sequence[results.Folder]) -> list[Sweep]:
    """Read each sweep, and label it with its folder's name or, if two share one, its path."""
    places = list({str(place): place for place in map(Location.of, outs)}.values())
    names = [place.name for place in places]
    return [
        Sweep(place, results.read_manifest(place), name if names.count(name) == 1 else place.path)
        for place, name in zip(places, names, strict=True)
    ]


def read_settings(sweeps: Sequence[Sweep]) -> list[Setting]:
    """Group the sweeps' trials by setting, in order of sweep and then of the searched values."""
    settings = []
    for sweep in sweeps:
        base = dict(flatten(sweep.manifest.settings))
        keys = [key for key in sweep.manifest.searched if key != "seed"]
        groups: dict[tuple[results.Scalar, ...], list[TrialHistory]] = {}
        for trial in _read_trials(sweep):
            groups.setdefault(tuple(map(trial.record.values.get, keys)), []).append(trial)
        for group in sorted(groups, key=lambda values: list(map(_sort_key, values))):
            values = dict(zip(keys, group, strict=True))
            named = {SWEEP: sweep.label} if len(sweeps) > 1 else {}
            settings.append(Setting(sweep, named | values, base | values, groups[group]))
    return settings


def _sort_key(value: results.Scalar) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, show(value))


def _read_trials(sweep: Sweep) -> Iterator[TrialHistory]:
    file = sweep.out / results.RESULTS
    table = results.read_table(file)
    columns = numeric_columns(table, but=sweep.manifest.searched)
    for name in ("epoch", "step", "best"):
        if name not in columns:
            raise InputError(f"{file} was not written by raydialog: it has no {name} column")
    rows: dict[str, list[int]] = {}
    names, weights, folders = (
        table[name].to_pylist() if name in table.column_names else [None] * len(table)
        for name in ("trial", "weights", "folder")
    )
    for row in np.argsort(columns["step"], kind="stable").tolist():
        rows.setdefault(names[row], []).append(row)
    for record in sweep.manifest.trials:
        own, folder, models = rows.get(record.name, []), sweep.out / record.name, {}
        for place, row in enumerate(own):
            # Format 1 saved only the best row's model.
            if saved := folders[row] or (CHOSEN if columns["best"][row] == 1 else None):
                models[place] = SavedModel(folder / saved, int(columns["step"][row]), weights[row])
        yield TrialHistory(
            record,
            seed=record.values.get("seed", sweep.manifest.settings.get("seed", 0)),
            history={name: column[np.array(own, int)] for name, column in columns.items()},
            models=models,
            start=weights[own[0]] if own and columns["step"][own[0]] == 0 else None,
            test_scores=read_test_scores(folder) if record.status == "finished" else None,
        )


def numeric_columns(table: pa.Table, but: Sequence[str]) -> History:
    """The table's numeric columns as floats, with NaN for null and 1 for true."""
    kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return {
        name: table[name].cast(pa.float64(), safe=False).to_numpy()
        for name in table.column_names
        if name not in but and any(kind(table[name].type) for kind in kinds)
    }
