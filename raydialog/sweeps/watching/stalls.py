"""Noticing that a trial can't be learning from its reward."""

from collections import deque
from collections.abc import Iterable, Sequence

from raydialog.config.settings import LossSettings
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.training.step_metrics import StepRow

PATIENCE = 10
"""How many steps in a row must teach nothing before that is said."""
EVIDENCE = ("reward", "reward_std", "frac_reward_zero_std", "grad_norm")
"""The metrics that `why_stalled` reads."""


def why_stalled(rows: Sequence[StepRow], loss: LossSettings) -> str | None:
    """Why none of these steps, which all have rewards, could learn from them; or else None.

    It asks only whether a metric always has one value. So two rows, of the least and the greatest
    values, can stand for any number.
    """

    def always(metric: str, value: float) -> bool:
        return all(row.get(metric) == value for row in rows)

    if always("reward_std", 0) and always("reward", reward := rows[0]["reward"]):
        return f"every reply got the reward {reward:g}; see whether the reward can give another"
    if ESTIMATORS[loss.estimator].least_group > 1 and always("frac_reward_zero_std", 1):
        return (
            "the replies to each prompt all got the same reward, so none was preferred; "
            "try a higher sampling.temperature, a larger loss.group or a finer reward"
        )
    if always("grad_norm", 0):
        return "the gradient was 0"
    return None


class StallWatch:
    """Follows one trial's steps, and speaks once."""

    def __init__(self, loss: LossSettings) -> None:
        self._loss, self._has_spoken = loss, False
        self._recent: deque[StepRow] = deque(maxlen=PATIENCE)

    def notice(self, rows: Iterable[StepRow]) -> str | None:
        """What to tell the user, given the trial's newest steps."""
        for row in () if self._has_spoken else (row for row in rows if "reward" in row):
            if self._recent and row["step"] <= self._recent[-1]["step"]:
                self._recent.clear()  # It has gone back to a checkpoint.
            self._recent.append(row)
            if len(self._recent) == PATIENCE and (why := why_stalled(self._recent, self._loss)):
                self._has_spoken = True
                return f"from step {self._recent[0]['step']:,} to {row['step']:,}, {why}"
        return None
