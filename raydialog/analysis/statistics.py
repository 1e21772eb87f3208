"""Intervals and tests. Seeds and held-out conversations are samples; epochs and replies are not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

LEVEL = 0.05
MIN_UNITS = 6
"""With fewer units, even a difference of the same sign in all has a sign-flip p above `LEVEL`."""
MIN_EFFECTIVE_UNITS = 5
_MIN_P = 1e-30
_ROUNDING_ERROR = 1e-12
_SUBSET_BITS = 12
_MAX_FLIPPED_BLOCKS = 256


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% interval, which is NaN where there is none."""

    mean: float
    margin: float
    seeds: int


def margin(deviation: ArrayLike, seeds: ArrayLike) -> NDArray[np.float64]:
    """Half the width of Student's interval for a mean, from the sample standard deviation."""
    count = np.asarray(seeds)
    return special.stdtrit(count - 1, 1 - LEVEL / 2) * np.asarray(deviation) / np.sqrt(count)


def estimate(values: ArrayLike) -> Estimate:
    """The mean of the finite values, with its interval."""
    sample = np.asarray(values, dtype=float)
    sample = sample[np.isfinite(sample)]
    seeds = len(sample)
    return Estimate(
        mean=float(sample.mean()) if seeds else math.nan,
        margin=float(margin(sample.std(ddof=1), seeds)) if seeds > 1 else math.nan,
        seeds=seeds,
    )


def count_effective_units(weights: Float[np.ndarray, " unit"]) -> float:
    """Return Kish's effective sample size: the unit count if `weights` are equal, else less."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def estimate_hidden_variance(
    values: Float[np.ndarray, "seed unit"],
    rival_values: Float[np.ndarray, "seed unit"],
    weights: Float[np.ndarray, " unit"],
) -> float:
    """Return the variance that averaging over seeds removes from `values` but not from the rival.

    A rival that never trains, decoded greedily, is one draw however many seeds there are. If that
    draw lacks a skewed reward's rare scores, it looks both precise and different. Under the null
    hypothesis it is as variable as one seed of `values`, which shows those scores.
    """
    shares = weights / weights.sum()
    excess = _estimate_residual_variance(values, shares)
    excess -= _estimate_residual_variance(rival_values, shares)
    return max(excess, 0.0) * (len(values) - 1)


def crossed_test(
    differences: Float[np.ndarray, "seed unit"],
    weights: Float[np.ndarray, " unit"] | None = None,
    hidden_variance: float = 0.0,
) -> tuple[Estimate, float]:
    """Return the weighted mean of `differences` with its interval, and its two-sided p.

    The result is the more conservative of a t-test, which allows for the variance between seeds,
    and a sign-flip test over units, which needs no normality. The interval and p are NaN if
    `differences` is not finite or has fewer than `MIN_UNITS` units.
    """
    seed_count, unit_count = differences.shape
    shares = np.full(unit_count, 1 / unit_count) if weights is None else weights / weights.sum()
    unit_means = differences.mean(axis=0)
    mean = float(unit_means @ shares)
    if np.count_nonzero(shares) < MIN_UNITS or not math.isfinite(mean):
        return Estimate(mean, math.nan, seed_count), math.nan
    t_margin, t_p = run_t_test(differences, shares, hidden_variance)
    flip_margin, flip_p = run_sign_flip_test(unit_means, shares)
    return Estimate(mean, max(t_margin, flip_margin), seed_count), max(t_p, flip_p)


def run_t_test(
    differences: Float[np.ndarray, "seed unit"],
    shares: Float[np.ndarray, " unit"],
    hidden_variance: float = 0.0,
) -> tuple[float, float]:
    """Return the margin and p of the mean of `differences`, weighted by `shares` (sum 1).

    Every seed is scored on the same units, so the two are crossed random effects (Obuchowski and
    Rockette 1995). The variance of the mean has a component from each, and the critical value is
    their weighted mean of Student's (Cochran and Cox 1950), which unlike Satterthwaite's degrees of
    freedom holds its level with two or three seeds. With one seed this is a paired t-test.
    `hidden_variance` is added to the units' component.
    """
    seed_count, effective_count = len(differences), count_effective_units(shares)
    seed_means = differences @ shares
    mean = float(seed_means.mean())
    unit_variance = _sum_squared_residuals(differences.mean(axis=0) - mean, shares)
    # The variance between seeds already includes the residual noise.
    unit_variance = max(unit_variance - _estimate_residual_variance(differences, shares), 0)
    seed_variance = seed_means.var(ddof=1) / seed_count if seed_count > 1 else 0.0
    variances = np.array([seed_variance, unit_variance + hidden_variance])
    freedoms = np.array([max(seed_count - 1, 1), effective_count - 1])
    standard_error = math.sqrt(variances.sum())
    if standard_error <= _ROUNDING_ERROR * abs(mean):
        # All units agree, which bounds only the fraction that would not (Clopper and Pearson).
        return abs(mean) * (1 - (LEVEL / 2) ** (1 / effective_count)), float(mean == 0)

    def compute_margin(level: float) -> float:
        return float(variances @ -special.stdtrit(freedoms, level / 2) / standard_error)

    def compute_log_ratio(log_level: float) -> float:
        return math.log(max(compute_margin(math.exp(log_level)) / abs(mean), _MIN_P))

    # p is the level at which the interval just reaches 0.
    margin = compute_margin(LEVEL)
    if mean == 0:
        return margin, 1.0
    if compute_log_ratio(math.log(_MIN_P)) <= 0:
        return margin, _MIN_P
    return margin, math.exp(optimize.brentq(compute_log_ratio, math.log(_MIN_P), 0, xtol=1e-5))


def _sum_squared_residuals(residuals: np.ndarray, shares: Float[np.ndarray, " unit"]) -> float:
    """Return the variance of a weighted mean, summed over the leading axes of `residuals`.

    A heavy unit pulls the mean towards itself, so its residual is corrected for leverage (HC2).
    """
    return float((np.square(residuals) @ (np.square(shares) / (1 - shares))).sum())


def _estimate_residual_variance(
    values: Float[np.ndarray, "seed unit"], shares: Float[np.ndarray, " unit"]
) -> float:
    """Return the variance of the mean of `values` that is specific to a seed and a unit."""
    if (seed_count := len(values)) < 2:
        return 0.0
    deviations = values - values.mean(axis=0)
    residuals = deviations - (deviations @ shares)[:, None]
    return _sum_squared_residuals(residuals, shares) / (seed_count * (seed_count - 1))


def run_sign_flip_test(
    values: Float[np.ndarray, " unit"], shares: Float[np.ndarray, " unit"]
) -> tuple[float, float]:
    """Return the margin towards 0 and the p of the mean of `values`, weighted by `shares`.

    Flipping the signs of a subset of units gives a larger statistic exactly if the subset's mean
    has the opposite sign, so quantiles of subset means are the test's interval (Hartigan 1969).
    """
    mean = float(values @ shares)
    if mean == 0:
        return 0.0, 1.0
    blocks = np.arange(len(values)) % _MAX_FLIPPED_BLOCKS
    sums = np.bincount(blocks, math.copysign(1, mean) * values * shares)
    subsets = _get_subsets(len(sums))
    subset_shares = subsets @ np.bincount(blocks, shares)
    subset_means = np.full(len(subsets), -math.inf)
    np.divide(subsets @ sums, subset_shares, out=subset_means, where=subset_shares > 0)
    opposite_fraction = float((subset_means <= _ROUNDING_ERROR * abs(mean)).mean())
    rank = int(len(subsets) * LEVEL / 2)
    lower_bound = float(np.partition(subset_means, rank)[rank])
    # The sample of subsets may lack the rarest one: that with no nonzero unit.
    p = 2 * max(opposite_fraction, 0.5 ** int(np.count_nonzero(sums)))
    return abs(mean) - lower_bound, min(p, 1.0)


@lru_cache(maxsize=4)
def _get_subsets(unit_count: int) -> Float[np.ndarray, "subset unit"]:
    """Return indicator rows: every subset if there are few enough, else a fixed random sample."""
    if unit_count <= _SUBSET_BITS:
        return (np.arange(2**unit_count)[:, None] >> np.arange(unit_count) & 1).astype(float)
    return np.random.default_rng(0).integers(2, size=(2**_SUBSET_BITS, unit_count)).astype(float)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's (1979) adjusted p-values. NaN stands for a test that couldn't be made."""
    raw = np.asarray(p_values, dtype=float)
    order = np.argsort(raw)[: np.isfinite(raw).sum()]
    adjusted = np.full(len(raw), math.nan)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def probability_higher(these: ArrayLike, those: ArrayLike) -> float:
    """How often a run from `these` exceeds one from `those`, ties counting half."""
    return float((np.sign(np.subtract.outer(these, those)).mean() + 1) / 2)
