"""What a second scorer gains with a costly reward, beside what one's time shares predict.

    python -m benchmarks.actors

Each actor is given one thread, and the learner little to do, so that two cores leave one free.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.machine import hardware, watch
from raydialog import load_results
from raydialog.analysis.timing import Seconds, predicted_seconds

LAG, STEPS = 3, 24
# A uniform policy that hardly learns never repeats itself, so the encoder has work at every step.
SETTINGS = f"""demo reward.kind=contextual policy.width=16 policy.embedding=16 policy.uniform=true
    data.max_response=16 train.batch_size=24 train.learning_rate=1e-6 train.lag={LAG} actors.cpus=1
    train.max_steps={2 * STEPS} train.evaluate_every={STEPS} train.evaluate_pairs=2
    train.test_pairs=2"""


def spent(scorers: int, out: Path) -> Seconds:
    """In the steps after those that warm up."""
    words = [*SETTINGS.split(), f"actors.scorers={scorers}"]
    usage = watch([sys.executable, "-m", "raydialog", "train", *words, "--out", str(out)])
    stages = [f"{stage}_seconds" for stage in ("train", "sample", "score", "learn", "wait")]
    found = Seconds(*load_results(out)[[*stages, "train_pairs"]].diff().iloc[-1])
    shares = f"sampling {found.sample / found.train:.0%}, scoring {found.score / found.train:.0%}"
    print(
        f"{words[-1]}: {found.pairs / found.train:.0f} pairs/s; {shares}, "
        f"learning {found.learn / found.train:.0%}; peak {usage.peak_gb:.2f} GB",
        flush=True,
    )
    return found


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        one, two = (spent(scorers, Path(scratch, str(scorers))) for scorers in (1, 2))
    predicted = one.train / predicted_seconds(one, samplers=1, scorers=2, lag=LAG)
    print(f"a second scorer: predicted {predicted:.2f}x, measured {one.train / two.train:.2f}x")


if __name__ == "__main__":
    main()
