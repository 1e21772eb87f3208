"""The task as a Gymnasium environment: an episode is a response, and an action is a token."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jaxtyping import Int

from raydialog.config.settings import Settings
from raydialog.errors import InputError
from raydialog.sequences import Integers, Sequences
from raydialog.training.scoring import Scorer
from raydialog.training.task import Task

ENVIRONMENT = "raydialog/Dialogue-v0"
PADDING = -1
Grid = Int[np.ndarray, "row slot"]
"""Sequences of tokens, padded on the right."""


@dataclass(frozen=True, eq=False)
class Problem:
    """What the environment and the module are built from."""

    settings: Settings
    task: Task

    def __deepcopy__(self, _: Any) -> Self:
        return self  # RLlib copies its config at every turn, and a task may hold gigabytes.

    def halves(self, observations: Grid) -> list[Grid]:
        """Views of the contexts, and of the responses so far."""
        return np.split(observations, [self.task.corpus.train.longest_prompt], axis=1)


def unpadded(grid: Grid) -> Sequences:
    real = grid != PADDING
    return Sequences(grid[real].astype(np.int64), real.sum(axis=1))


class DialogueEnvs(VectorEnv):
    """Several episodes side by side, so that the reward is called once for all of them."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012 (Gymnasium's)

    def __init__(self, problem: Problem, num_envs: int = 1) -> None:
        self._problem, self.num_envs = problem, num_envs
        corpus = self._corpus = problem.task.corpus
        self._scorer = Scorer(problem.task)
        tokens = corpus.tokenizer.size
        slots = corpus.train.longest_prompt + problem.settings.data.max_response
        self.single_observation_space = gymnasium.spaces.Box(PADDING, tokens - 1, [slots], np.int32)
        self.single_action_space = gymnasium.spaces.Discrete(tokens)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._observations = np.full((num_envs, slots), PADDING, np.int32)
        self._pairs, self._written = np.zeros((2, num_envs), np.int64)
        self._paid, self._ended = np.zeros(num_envs), np.zeros(num_envs, bool)
        self._deck = self._shuffled_pairs()
        self.score_seconds = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Grid, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._deck = self._shuffled_pairs()
        self._begin(np.arange(self.num_envs))
        return self._observations.copy(), {}

    def step(self, actions: Integers) -> tuple[Grid, np.ndarray, np.ndarray, np.ndarray, dict]:
        responses, rows = self._problem.halves(self._observations)[1], np.flatnonzero(~self._ended)
        if self._ended.any():
            self._begin(np.flatnonzero(self._ended))
        tokens = np.asarray(actions)[rows]
        responses[rows, self._written[rows]] = tokens
        self._written[rows] += 1
        # The limit terminates and doesn't truncate, as there is no more reward to be had.
        full = self._written[rows] == responses.shape[1]
        self._ended[rows] = full | (tokens == self._corpus.tokenizer.end)
        due = rows if self._problem.settings.loss.per_token else np.flatnonzero(self._ended)
        rewards = np.zeros(self.num_envs)
        if len(due):
            rewards[due] = self._score(self._pairs[due], responses[due]) - self._paid[due]
            self._paid += rewards
        ended = self._ended.copy()
        return self._observations.copy(), rewards, ended, np.zeros_like(ended), {}

    def _shuffled_pairs(self) -> Iterator[int]:
        while True:
            yield from self.np_random.permutation(len(self._corpus.train))

    def _begin(self, rows: Integers) -> None:
        self._pairs[rows] = list(islice(self._deck, len(rows)))
        contexts = self._corpus.train.batch(self._pairs[rows]).contexts
        self._observations[rows] = PADDING
        self._observations[rows[contexts.rows], contexts.positions] = contexts.tokens
        self._written[rows], self._paid[rows], self._ended[rows] = 0, 0, False

    def _score(self, pairs: Integers, responses: Grid) -> np.ndarray:
        began = time.perf_counter()
        scores = self._scorer.score(self._corpus.train.examples(pairs), unpadded(responses))
        self.score_seconds += time.perf_counter() - began
        if not scores.scored.all():
            raise InputError("the reward gave None for a reply, and RLlib can't leave one out")
        if not scores.trusted.all():
            raise InputError(
                "the reward doubts one of its scores, and RLlib has no MLE term to fall back on; "
                "to train on every score of ADEM's, give it a large max_disagreement"
            )
        return scores.total


class DialogueEnv(gymnasium.Env):
    """One episode at a time."""

    def __init__(self, problem: Problem) -> None:
        self._envs = DialogueEnvs(problem)
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        observations, _ = self._envs.reset(seed=seed)
        self.np_random = self._envs.np_random
        return observations[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        observations, rewards, ended, _, _ = self._envs.step(np.array([action]))
        return observations[0], float(rewards[0]), bool(ended[0]), False, {}


gymnasium.register(
    ENVIRONMENT, f"{__name__}:DialogueEnv", vector_entry_point=f"{__name__}:DialogueEnvs"
)
