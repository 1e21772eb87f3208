"""How well scores agree with held-out feedback, with intervals over conversations."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from raydialog.rewards.audit import outranks


@dataclass(frozen=True)
class Agreement:
    """How well a predictor agrees with one file. NaN where either side is constant."""

    file: str
    rows: int
    predictor: str
    measure: Literal["Pearson", "accuracy"]
    value: float
    margin: float
    """Half the width of the value's 95% interval."""
    spearman: float = math.nan


@dataclass(frozen=True)
class HeldOut:
    """What a fit does on the conversations that it never saw."""

    agreements: list[Agreement]
    wins: dict[str, float]
    """For each kind of corruption, how often the real reply scores higher."""
    wins_as_reference: dict[str, float] | None = None
    """ADEM's when the real reply is also the reference, as in an audit."""

    def means(self) -> Iterator[list[Agreement]]:
        """For each measure that several files have, every predictor's mean over those files."""
        for measure in dict.fromkeys(each.measure for each in self.agreements):
            by_predictor = defaultdict(list)
            for each in self.agreements:
                if each.measure == measure:
                    by_predictor[each.predictor].append(each)
            if all(len(files) > 1 for files in by_predictor.values()):
                yield [_mean(files) for files in by_predictor.values()]

    def as_plain_data(self) -> dict[str, Any]:
        """The figures for JSON, which has null in place of NaN."""

        def plain(agreement: Agreement) -> dict[str, Any]:
            return {key: None if v != v else v for key, v in vars(agreement).items()}

        return {
            "files": list(map(plain, self.agreements)),
            "means": [plain(mean) for means in self.means() for mean in means],
            "wins": self.wins,
        }


def _mean(files: list[Agreement]) -> Agreement:
    return replace(
        files[0],
        file="",
        rows=sum(each.rows for each in files),
        value=fmean(each.value for each in files),
        margin=math.hypot(*(each.margin for each in files)) / len(files),
        spearman=fmean(each.spearman for each in files),
    )


def correlation(
    file: str,
    predictor: str,
    scores: Float[np.ndarray, " row"],
    ratings: Float[np.ndarray, " row"],
    conversations: Int[np.ndarray, " row"],
) -> Agreement:
    if not (np.ptp(scores) and np.ptp(ratings)):
        return Agreement(file, len(scores), predictor, "Pearson", math.nan, math.nan)
    x, y = (stats.zscore(values.astype(float)) for values in (scores, ratings))
    value, margin = _jackknife(_pearson, [x, y, x * x, y * y, x * y], conversations)
    spearman = float(stats.spearmanr(scores, ratings).statistic)
    return Agreement(file, len(scores), predictor, "Pearson", value, margin, spearman)


def accuracy(
    file: str,
    predictor: str,
    chosen: Float[np.ndarray, " row"],
    rejected: Float[np.ndarray, " row"],
    conversations: Int[np.ndarray, " row"],
) -> Agreement:
    """How often the chosen reply scores higher. A tie counts half, as a coin would settle it."""
    credit = (1.0 + outranks(chosen, rejected) - outranks(rejected, chosen)) / 2
    value, margin = _jackknife(lambda mean: mean, [credit], conversations)
    return Agreement(file, len(chosen), predictor, "accuracy", value, margin)


def _pearson(x: np.ndarray, y: np.ndarray, xx: np.ndarray, yy: np.ndarray, xy: np.ndarray) -> float:
    return (xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))


def _jackknife(
    statistic: Callable[..., float], terms: list[np.ndarray], conversations: np.ndarray
) -> tuple[float, float]:
    """A statistic of the terms' means, and its margin from leaving out each conversation."""
    _, units, sizes = np.unique(conversations, return_inverse=True, return_counts=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        rest = ((term.sum() - np.bincount(units, term)) / (len(units) - sizes) for term in terms)
        error = math.sqrt((len(sizes) - 1) * np.var(statistic(*rest)))
    value = statistic(*(term.mean() for term in terms))
    return float(value), float(stats.t.ppf(0.975, len(sizes) - 1) * error)
