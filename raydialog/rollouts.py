"""Rollouts: what the policy wrote in one step and what it earned. The learner reads only this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from raydialog.sequences import Integers, Sequences


def _empty() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass(frozen=True)
class Rollouts:
    """A batch of rollouts, stored by column. A rollout is one response to one context.

    With a partner, that response holds all of the policy's replies in a conversation.
    The responses to a context are its group, and groups follow one another. In shapes, `token`
    counts all the responses' tokens, and `drawn` only those that the policy drew.
    """

    contexts: Sequences
    """The tokens that each group began from."""
    responses: Sequences
    """Each rollout's tokens after its context. They are never decoded and encoded again."""
    drawn: Bool[np.ndarray, " token"]
    """Whether the policy drew each token. It reads the others, but is not trained on them."""
    log_probs: Float[np.ndarray, " drawn"]
    """Each drawn token's log-probability when it was drawn, under the `sampling` settings."""
    finished: Bool[np.ndarray, " rollout"]
    """True if it ended with an end token, and false if it reached the length limit."""
    seed: int
    mask_keys: Int[np.ndarray, " drawn"]
    """With the seed, these give back the tokens that `sampling.mask` hid from each draw."""
    greedy: Sequences | None = None
    """The greedy response to each context, if the estimator needs it."""

    # Only conversations have these.
    turns: Int[np.ndarray, " drawn"] | None = None
    """Which of its conversation's replies each drawn token is in, from 0."""
    restarted: Bool[np.ndarray, " token"] | None = None
    """True where the policy read a new context, in place of all that came before the token."""
    restarts: Sequences | None = None
    """Those contexts, in order."""
    transcripts: Sequence[Mapping[str, Any]] = ()
    """The first group's conversations, to show the user. A checkpoint leaves them out."""

    # The scorer fills in the rest.
    rewards: Float[np.ndarray, "drawn part"] = field(default_factory=_empty)
    """What each token earned from each part of the reward. Usually only a last token earns any.

    They are float64, so that a large offset hides no difference; older checkpoints have float32.
    """
    trusted: Bool[np.ndarray, " rollout"] = field(default_factory=_empty)
    """False where the reward doubts its own score, or gave none."""
    scored: Bool[np.ndarray, " rollout"] = field(default_factory=_empty)
    """False where no part of the reward applies. Nothing at all is learned from such a rollout."""
    failures: Int[np.ndarray, "1"] = field(default_factory=lambda: np.zeros(1, np.int64))
    """How many rollouts the reward or the partner failed on, including the penalised ones."""
    greedy_rewards: Float[np.ndarray, " context"] = field(default_factory=_empty)
    """The greedy responses' scores, with NaN for those that are not trusted."""
    seconds: Float[np.ndarray, "2"] = field(default_factory=_empty)
    """The time that sampling took, and the time that scoring took."""

    def __len__(self) -> int:
        return len(self.responses)

    @property
    def group(self) -> int:
        """How many responses each context has."""
        return len(self.responses) // len(self.contexts)

    @cached_property
    def actions(self) -> Sequences:
        """Each rollout's drawn tokens. Arrays of the shape `drawn` are laid out like these."""
        lengths = np.add.reduceat(self.drawn, self.responses.starts, dtype=np.int64)
        return Sequences(self.responses.tokens[self.drawn], lengths)

    @cached_property
    def segments(self) -> "Segments":
        """The responses, cut wherever the policy read a new context."""
        if self.restarted is None or not self.restarts:
            groups = np.arange(len(self)) // self.group
            return Segments(self.contexts, self.responses, groups, groups)
        begins = self.restarted | (self.responses.positions == 0)
        starts = np.flatnonzero(begins)
        groups, is_new = self.responses.rows[starts] // self.group, self.restarted[starts]
        return Segments(
            Sequences.joined([self.contexts, self.restarts]),
            Sequences(self.responses.tokens, np.diff(starts, append=len(begins))),
            np.where(is_new, len(self.contexts) + np.cumsum(is_new) - 1, groups),
            groups,
        )

    @property
    def reply_ends(self) -> Integers:
        """Where the last token of each reply is, among the drawn ones."""
        is_last = np.zeros(len(self.log_probs), bool)
        is_last[self.actions.lasts] = True
        if self.turns is not None:
            is_last[:-1] |= self.turns[1:] != self.turns[:-1]
        return np.flatnonzero(is_last)

    @property
    def returns(self) -> Float[np.ndarray, "rollout part"]:
        """Each rollout's total reward."""
        return np.add.reduceat(self.rewards, self.actions.starts)

    @property
    def mean_return(self) -> Float[np.ndarray, " part"]:
        """The mean over the rollouts whose scores are trusted, or NaN if there are none."""
        kept = self.returns[self.trusted]
        return kept.mean(axis=0) if len(kept) else np.full(kept.shape[1], np.nan)

    def take(self, groups: Integers) -> tuple["Rollouts", Integers]:
        """These groups of a scored batch, and where their drawn tokens are in this one."""
        rows = (groups[:, None] * self.group + np.arange(self.group)).flatten()
        places = self.actions.places(rows)
        taken = replace(
            self,
            contexts=self.contexts.take(groups),
            responses=self.responses.take(rows),
            drawn=self.drawn[self.responses.places(rows)],
            **{name: getattr(self, name)[rows] for name in ("finished", "trusted", "scored")},
            **{name: getattr(self, name)[places] for name in ("log_probs", "mask_keys", "rewards")},
        )
        if self.turns is not None and self.restarted is not None and self.restarts is not None:
            tokens = self.responses.places(rows)
            numbers = (np.cumsum(self.restarted) - 1)[tokens][self.restarted[tokens]]
            restarts, restarted = self.restarts.take(numbers), self.restarted[tokens]
            taken = replace(taken, turns=self.turns[places], restarted=restarted, restarts=restarts)
        return taken, places

    def arrays(self) -> dict[str, np.ndarray]:
        """A scored batch as named arrays, for a checkpoint."""
        arrays = {"seed": np.array([self.seed])}
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, np.ndarray):
                arrays[each.name] = value
            elif isinstance(value, Sequences) and each.name != "greedy":  # Its rewards are enough.
                arrays |= {f"{each.name}.{key}": array for key, array in vars(value).items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Rollouts":
        values: dict[str, Any] = dict(arrays) | {"seed": int(arrays["seed"][0])}
        for name in (key.removesuffix(".tokens") for key in arrays if key.endswith(".tokens")):
            values[name] = Sequences(values.pop(f"{name}.tokens"), values.pop(f"{name}.lengths"))
        return cls(**values)


@dataclass(frozen=True)
class Segments:
    """Stretches of rollouts' tokens, each of which the policy wrote after reading one context."""

    contexts: Sequences
    tokens: Sequences
    rows: Integers
    """For each stretch, the number of its context."""
    groups: Integers
    """For each stretch, the number of its rollout's group."""
