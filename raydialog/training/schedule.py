"""What happens at each step: which pairs, which loss terms, and which random numbers.

All of it is a function of the settings and the step, so a resumed run has no state to recover here.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

from raydialog.config.settings import Settings
from raydialog.sequences import Integers


class Stream(IntEnum):
    """The uses of random numbers, each of which has its own."""

    ORDER = 0
    ROLLOUTS = 1
    DROPOUT = 2
    VALIDATION = 3
    CRITIC = 4
    TEST = 5
    PARTNER = 6

    def seed(self, trial_seed: int, *place: int) -> int:
        """The seed for this use at one place in a trial, such as a step."""
        return int(np.random.SeedSequence([trial_seed, self, *place]).generate_state(1)[0])


@dataclass(frozen=True)
class Step:
    """One training step. Its loss is mle x the references' NLL + alpha x the policy loss."""

    number: int
    pairs: Integers
    """Its batch, as numbers in the training split."""
    mle: float
    alpha: float
    """A step with 0 here samples nothing."""
    learning_rate: float


class Schedule:
    """The steps of a trial whose training split has so many pairs."""

    def __init__(self, settings: Settings, pairs: int) -> None:
        self._settings, self._pairs, train = settings, pairs, settings.train
        self.epoch_steps = train.count_epoch_steps(pairs)
        self.pretraining_steps = settings.loss.pretrain_epochs * self.epoch_steps
        self.last_step = train.count_steps(pairs)
        self.evaluation_interval = train.evaluate_every or self.epoch_steps

    def at(self, number: int) -> Step:
        loss, train = self._settings.loss, self._settings.train
        epoch, within = divmod(number, self.epoch_steps)
        pairs = _batches(self._pairs, self.epoch_steps, self._settings.seed, epoch)[within]
        since = number - self.pretraining_steps
        rate = train.tuning_rate if since >= 0 and train.tuning_rate else train.learning_rate
        rate *= self._share_of_rate(number)
        if since < 0 or (loss.alternate and since // loss.alternate % 2):
            return Step(number, pairs, mle=1.0, alpha=0.0, learning_rate=rate)
        return Step(number, pairs, loss.mle, loss.alpha, rate)

    def evaluates_at(self, step: int) -> bool:
        """Whether a run that goes past this step evaluates at it. Any run also does at its end."""
        return step == self.pretraining_steps or step % self.evaluation_interval == 0

    def count_evaluations(self) -> int:
        """Return the number of evaluations after step 0, including the one at the end."""
        irregular_steps = {min(self.pretraining_steps, self.last_step), self.last_step}
        irregular_count = sum(step % self.evaluation_interval > 0 for step in irregular_steps)
        return self.last_step // self.evaluation_interval + irregular_count

    def _share_of_rate(self, step: int) -> float:
        """Warm-up and decay, as transformers' schedulers of the same names have them."""
        train = self._settings.train
        if step < train.warmup_steps:
            return step / train.warmup_steps
        done = min((step - train.warmup_steps) / max(self.last_step - train.warmup_steps, 1), 1)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return shares[train.lr_schedule]


@lru_cache(maxsize=4)
def _batches(pairs: int, count: int, seed: int, epoch: int) -> list[Integers]:
    """An epoch's shuffled pairs, in batches that differ in size by at most one."""
    order = np.random.default_rng(Stream.ORDER.seed(seed, epoch)).permutation(pairs)
    return np.array_split(order, count)
