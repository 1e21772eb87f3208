"""How often the verdict reports a win where there is none, and finds one where there is.

python -m benchmarks.verdict simulated [TEXT]   # the cases whose name contains TEXT
python -m benchmarks.verdict real DIRECTORY     # resumes, if it is stopped
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

import raydialog
from raydialog.analysis.results import Manifest, TrialRecord
from raydialog.analysis.status import VerdictStatus
from raydialog.analysis.sweeps import SavedModel, Setting, Sweep, TrialHistory
from raydialog.analysis.verdict import Verdict, analyse, judge
from raydialog.evaluation.conversations import Columns
from raydialog.evaluation.metrics import MAXIMUM, MINIMUM, UNSCORED
from raydialog.storage import Location

METRIC = "sampled_reward"
CHECKPOINT_COUNT = 6
SEED_COUNTS = (1, 3, 10)
BATCH_SIZE, POWER_RUN_COUNT, MAX_STANDARD_ERROR = 250, 100, 0.0033
GAIN = 0.5
"""The true gain for power, in standard deviations of the latent normal score."""
SWEEP = Sweep(Location.of("."), Manifest(name="", corpus="", select=METRIC), "")
RECORD = TrialRecord(
    name="trial",
    status="finished",
    scales=dict.fromkeys(["data", "reward", "sampling", "tokens"], ""),
)

Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Missingness:
    """The probability that a response is unscored, given its latent standard normal score."""

    treatment: Transform = np.zeros_like
    baseline: Transform = np.zeros_like


@dataclass(frozen=True)
class Case:
    """A simulated sweep. A response's reward is `transform` of a latent standard normal score."""

    pair_counts: Sequence[int] = (1,) * 100
    """The number of pairs in each conversation."""
    transform: Transform = np.asarray
    baseline_transform: Transform | None = None
    """The baseline's transform, if it is another with the same mean."""
    missingness: Missingness | None = None
    shared_variance: float = 0.5
    """The fraction of latent variance that a checkpoint's seeds share in one conversation."""
    seed_deviation: float = 0
    alphas: Sequence[float] = (0, 1)
    is_frozen: bool = True
    """Whether the control never moves from the starting model."""
    is_greedy: bool = True
    """Whether the start has the same responses for every seed, which is the harder case."""

    @property
    def supports_one_seed(self) -> bool:
        """One seed is tested against its start, from which a seed's own effect is a real gain."""
        return not self.seed_deviation


class Rates(NamedTuple):
    win: float
    no_verdict: float


def make_binary(probability: float) -> Transform:
    return lambda latent: (latent > -special.ndtri(probability)).astype(float)


def make_random_missingness(probability: float) -> Transform:
    return lambda latent: np.full_like(latent, probability)


def to_cauchy(latent: np.ndarray) -> np.ndarray:
    return np.tan(np.pi * (special.ndtr(latent) - 0.5))


SMALL = (1,) * 24
MULTI_TURN = (2, 3, 5, 8) * 6
CASES = {
    "Frozen control, sampled": Case(is_greedy=False),
    "Frozen control, greedy": Case(),
    "Seeds nearly alike": Case(shared_variance=0.96),
    "Seeds differ much": Case(seed_deviation=0.7, is_greedy=False),
    "A control that trains": Case(seed_deviation=0.2, is_frozen=False),
    "Five other values of α": Case(seed_deviation=0.2, alphas=range(6)),
    "Two settings and no control": Case(seed_deviation=0.2, alphas=(1, 2)),
    "6 conversations": Case((1,) * 6),
    "24 conversations of 2 to 8 pairs": Case(MULTI_TURN),
    "One of 31 has 25% of the pairs": Case((10,) + (1,) * 30),
    "One of 31 has 40% of the pairs": Case((20,) + (1,) * 30),
    "One of 11 has 95% of the pairs": Case((190,) + (1,) * 10),
    "Binary, 50%, 24 conversations": Case(SMALL, make_binary(0.5)),
    "Binary, 50%, 10 conversations": Case((1,) * 10, make_binary(0.5)),
    "Binary, 5%, 100 conversations": Case(transform=make_binary(0.05)),
    "Binary, 10%, 24 conversations": Case(SMALL, make_binary(0.1)),
    "Cauchy, 24 conversations": Case(SMALL, to_cauchy),
    "Log-normal, 24 conversations": Case(SMALL, np.exp),
    "Log-normal with σ = 2, 24 conversations": Case(SMALL, lambda latent: np.exp(2 * latent)),
    "Negated log-normal, 24 conversations": Case(SMALL, lambda latent: -np.exp(-latent)),
    "Unscored: 5% of the model's, at random": Case(
        missingness=Missingness(treatment=make_random_missingness(0.05))
    ),
    "Unscored: 5% of the baseline's, at random": Case(
        missingness=Missingness(baseline=make_random_missingness(0.05))
    ),
    "Unscored: the model's lowest 2%": Case(
        missingness=Missingness(treatment=lambda latent: latent < special.ndtri(0.02))
    ),
    "Unscored: the model's lowest 30%": Case(
        missingness=Missingness(treatment=lambda latent: latent < special.ndtri(0.3))
    ),
    "Unscored: the baseline's highest 30%": Case(
        missingness=Missingness(baseline=lambda latent: latent > special.ndtri(0.7))
    ),
    "Unscored: the model's lowest 30%, and 20% of the baseline's": Case(
        MULTI_TURN,
        missingness=Missingness(
            lambda latent: latent < special.ndtri(0.3), make_random_missingness(0.2)
        ),
    ),
    "Unscored: half of the model's binary zeros": Case(
        transform=make_binary(0.5), missingness=Missingness(lambda latent: 0.5 * (latent < 0))
    ),
}
UNEQUAL_SHAPE_CASES = {
    "Log-normal baseline and normal model, 24 conversations": Case(
        SMALL, lambda latent: latent + np.exp(0.5), np.exp
    ),
}
"""Equal means with different tails: a sample that lacks the baseline's outliers can't show that."""


def simulate_verdict(case: Case, seed_count: int, gain: float, rng: np.random.Generator) -> Verdict:
    """Each trial chooses among its checkpoints on validation. Only α = 1 has the true `gain`.

    One seed is a single run, which is tested against its start with no correction.
    """
    starts = _draw_scores(case, (1 if case.is_greedy else seed_count, 2, 1), 0, rng, True)
    start_tables = _build_tables(case, starts[:, 1, 0]) * (seed_count // len(starts))
    settings = []
    for alpha in case.alphas if seed_count > 1 else [1]:
        if alpha == 0 and case.is_frozen:
            scores = np.broadcast_to(starts, (seed_count, *starts.shape[1:]))
        else:
            shape = seed_count, 2, CHECKPOINT_COUNT
            scores = _draw_scores(case, shape, gain * (alpha == 1), rng, is_baseline=alpha == 0)
        trials = _build_trials(case, alpha, scores, start_tables)
        settings.append(Setting(SWEEP, {"loss.alpha": alpha}, {"loss.alpha": alpha}, trials))
    return judge(settings, METRIC)[0]


def _draw_scores(
    case: Case,
    shape: tuple[int, int, int],
    gain: float,
    rng: np.random.Generator,
    is_baseline: bool,
) -> np.ndarray:
    """Return scores by seed, split (validation, test), checkpoint and pair; NaN if unscored."""
    shared = rng.normal(0, np.sqrt(case.shared_variance), (*shape[1:], len(case.pair_counts)))
    latent = rng.normal(gain, np.sqrt(1 - case.shared_variance), (*shape, sum(case.pair_counts)))
    latent += shared.repeat(case.pair_counts, axis=-1)
    if shape[2] > 1:  # The starting model has one checkpoint, and no seed.
        latent += rng.normal(0, case.seed_deviation, (shape[0], 1, 1, 1))
    scores = ((is_baseline and case.baseline_transform) or case.transform)(latent)
    if missingness := case.missingness:
        probabilities = (missingness.baseline if is_baseline else missingness.treatment)(latent)
        scores = np.where(rng.random(latent.shape) < probabilities, np.nan, scores)
    return scores


def _build_tables(case: Case, scores: np.ndarray) -> list[Columns]:
    """Return each seed's stored test table, from `scores` by seed and pair."""
    pair_counts, is_scored = np.array(case.pair_counts), ~np.isnan(scores)
    starts = pair_counts.cumsum() - pair_counts
    scored_counts = np.add.reduceat(is_scored, starts, axis=1, dtype=int)
    sums = np.add.reduceat(np.where(is_scored, scores, 0), starts, axis=1)
    columns = {METRIC: np.where(scored_counts, sums / np.maximum(scored_counts, 1), np.nan)}
    if case.missingness:
        columns[UNSCORED + METRIC] = 1 - scored_counts / pair_counts
        columns[MINIMUM + METRIC] = np.fmin.reduceat(scores, starts, axis=1)
        columns[MAXIMUM + METRIC] = np.fmax.reduceat(scores, starts, axis=1)
    keys = {"conversation": np.arange(len(starts)), "pairs": pair_counts}
    return [
        keys | {name: column[seed] for name, column in columns.items()}
        for seed in range(len(scores))
    ]


def _build_trials(
    case: Case, alpha: float, scores: np.ndarray, start_tables: Sequence[Columns]
) -> list[TrialHistory]:
    """The start is not among a trained model's checkpoints: choosing it would avoid false wins."""
    validation, seeds = scores[:, 0], np.arange(len(scores))
    is_unscored, floors = np.isnan(validation), np.fmin.reduce(validation, (1, 2), keepdims=True)
    means = np.where(is_unscored, floors, validation).mean(axis=2)
    best_rows, is_frozen = means.argmax(axis=1), means.shape[1] == 1
    rows = np.broadcast_to(np.arange(means.shape[1], dtype=float), means.shape)
    columns = {
        "step": rows + (not is_frozen),
        "best": rows == best_rows[:, None],
        "collapsed": np.zeros(means.shape),
        METRIC: means,
    }
    if case.missingness:
        columns[UNSCORED + METRIC] = is_unscored.mean(axis=2)
        columns[MINIMUM + METRIC] = np.broadcast_to(floors[:, 0], means.shape)
    tables = start_tables if is_frozen else _build_tables(case, scores[seeds, 1, best_rows])
    trials = []
    for seed, row in enumerate(best_rows.tolist()):
        weights = "start" if is_frozen else f"{alpha} {seed}"
        history = {name: column[seed] for name, column in columns.items()}
        models = {row: SavedModel(SWEEP.out, row + (not is_frozen), weights)}
        test_scores = {"start": start_tables[seed], weights: tables[seed]}
        trials.append(TrialHistory(RECORD, seed, history, models, "start", test_scores))
    return trials


def measure_rates(case: Case, seed_count: int, gain: float, run_count: int, seed: int = 0) -> Rates:
    """Return the fractions of `run_count` sweeps that report a win, and that give no verdict."""
    rng, win_count, no_verdict_count = np.random.default_rng(seed), 0, 0
    for _ in range(run_count):
        verdict = simulate_verdict(case, seed_count, gain, rng)
        winner = verdict.winner
        if verdict.status is VerdictStatus.IMPROVED and verdict.controls:
            winner = verdict.subject
        # Without a gain any win is false, and with one only that of α = 1 is right.
        win_count += bool(winner and (not gain or winner.values["loss.alpha"] == 1))
        no_verdict_count += not verdict.status.is_conclusive
    return Rates(win_count / run_count, no_verdict_count / run_count)


def measure_null_rates(case: Case, seed_count: int) -> Rates:
    """Add batches of runs until the false win rate has a standard error of `MAX_STANDARD_ERROR`."""
    batches: list[Rates] = []
    while True:
        batches.append(measure_rates(case, seed_count, 0, BATCH_SIZE, seed=len(batches)))
        rates, run_count = Rates(*np.mean(batches, axis=0)), BATCH_SIZE * len(batches)
        # Two added wins keep a lucky first batch from ending the measurement.
        rate = rates.win + 2 / run_count
        if rate * (1 - rate) / run_count <= MAX_STANDARD_ERROR**2:
            return rates


def print_simulated_rates(name_filter: str = "") -> None:
    """Print a Markdown table of the cases whose name contains `name_filter`."""
    titles = [f"{title}, {n}" for title in ("False wins", "Power") for n in SEED_COUNTS]
    print("| Case", *titles[:3], "No verdict", *titles[3:], sep=" | ", end=" |\n")
    for name, case in (CASES | UNEQUAL_SHAPE_CASES).items():
        if name_filter not in name:
            continue
        seed_counts = SEED_COUNTS if case.supports_one_seed else SEED_COUNTS[1:]
        padding = ["–"] * (len(SEED_COUNTS) - len(seed_counts))
        null = [measure_null_rates(case, count) for count in seed_counts]
        power = [measure_rates(case, count, GAIN, POWER_RUN_COUNT) for count in seed_counts]
        cells = [
            *(*padding, *(f"{rates.win:.1%}" for rates in null)),
            f"{np.mean([rates.no_verdict for rates in null]):.0%}",
            *(*padding, *(f"{rates.win:.0%}" for rates in power)),
        ]
        print(f"| {name}", *cells, sep=" | ", end=" |\n", flush=True)


NOISE_REWARD = """import hashlib

def reward(contexts, references, responses):
    texts = (repr(({salt}, context, response)) for context, response in zip(contexts, responses))
    return [hashlib.sha256(text.encode()).digest()[0] / 255 for text in texts]
"""
REAL_REWARD = """def reward(contexts, references, responses):
    return [float("?" in response) for response in responses]
"""


def real_verdicts(folder: Path, name: str, code: str, seeds: Sequence[int]) -> Iterator[Verdict]:
    """Pure RL from a tiny saved model: ten steps, with six evaluations on 100 pairs."""
    (folder / f"{name}.py").write_text(code)
    shared = {"reward.kind": "function", "reward.function": f"{folder / name}.py:reward"}
    shared |= {"actors.samplers": 0, "actors.cpus": 1}
    if not (start := folder / "start" / "seed=0" / "last").exists():
        tiny = {"policy.width": 16, "policy.embedding": 16, "loss.alpha": 0}
        raydialog.train("demo", shared | tiny, folder / "start")
    tuning = {"train.start_from": str(start), "loss.mle": 0, "loss.alpha": [0, 1]}
    tuning |= {"train.max_steps": 10, "train.evaluate_every": 2, "train.evaluate_pairs": 100}
    tuning |= {"train.test_pairs": 100}
    for count in seeds:
        out = folder / f"{name}-{count}-seeds"
        raydialog.sweep("demo", shared | tuning | {"seed": list(range(count))}, out)
        yield analyse([out]).verdicts[0]


def real(folder: Path) -> None:
    from raydialog.distributed.connection import connected

    folder.mkdir(parents=True, exist_ok=True)
    with connected():
        (verdict,) = real_verdicts(folder, "question", REAL_REWARD, [3])
        print("A question mark, 3 seeds:", verdict.winner and verdict.winner.label, flush=True)
        won = []
        for salt in range(40):
            verdicts = real_verdicts(
                folder, f"salt_{salt}", NOISE_REWARD.format(salt=salt), [3, 10]
            )
            won.append([verdict.winner is not None for verdict in verdicts])
            three, ten = np.sum(won, axis=0)
            print(
                f"False winners in {len(won)} salts: {three} with 3 seeds, {ten} with 10",
                flush=True,
            )


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:]
    if mode == "simulated":
        print_simulated_rates(*arguments)
    else:
        real(Path(arguments[0]).resolve())
