"""The scorer, which turns what the policy wrote into rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from raydialog.data.example import Example
from raydialog.rewards.reward import Scores
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.conversations import Conversation
from raydialog.training.penalties import assign_minimum_rewards
from raydialog.training.task import Task

MAX_CONSECUTIVE_REFUSALS = 20
"""Bounds batches that are so small that `play` tolerates the refusal of all their conversations."""


@dataclass(frozen=True)
class Unscored:
    """What a sampler hands to a scorer."""

    rollouts: Rollouts
    conversations: Sequence[Conversation] = ()
    """With a partner, that of each rollout."""
    greedy_conversations: Sequence[Conversation] = ()


class Scorer:
    """Decodes responses into text, and asks the reward what they are worth."""

    def __init__(self, task: Task, per_token: bool = False) -> None:
        self._tokenizer, self._reward = task.corpus.tokenizer, task.reward
        self._parts, self._per_token = len(task.reward_names), per_token
        self._consecutive_refusal_count = 0

    def score(self, examples: Sequence[Example], responses: Sequences) -> Scores:
        """Score each response as a reply to its example."""
        return self._reward.score(examples, self._tokenizer.decode(responses), responses)

    def score_conversations(self, conversations: Sequence[Conversation]) -> Scores:
        """Return each conversation's total. One that `is_refused` is failed and unscored."""
        return _totals(self._score_replies(conversations), conversations)

    def add_rewards(self, examples: Sequence[Example], sampled: Unscored) -> Rollouts:
        """The sampled rollouts with their rewards. There is an example for each group."""
        began, rollouts, actions = perf_counter(), sampled.rollouts, sampled.rollouts.actions
        rewards = np.zeros((len(actions.tokens), self._parts))
        if sampled.conversations:
            self._count_refusals(sampled.conversations)
            by_reply = self._score_replies(sampled.conversations)
            rewards[rollouts.reply_ends] = by_reply.parts
            scores = _totals(by_reply, sampled.conversations)
        elif self._per_token:
            rewards, scores = self._score_tokens(examples, rollouts)
        else:
            scores = self.score([each for each in examples for _ in range(rollouts.group)], actions)
            rewards[actions.lasts] = scores.parts
        rollouts = replace(
            rollouts,
            rewards=rewards,
            scored=scores.scored,
            failures=scores.failed.sum(keepdims=True),
            trusted=scores.scored & scores.trusted,
            greedy_rewards=self._greedy_rewards(examples, sampled),
            seconds=np.array([rollouts.seconds.sum(), perf_counter() - began]),
        )
        is_per_token = self._per_token and not sampled.conversations
        return assign_minimum_rewards(rollouts, scores.penalised, is_per_token)

    def _count_refusals(self, conversations: Sequence[Conversation]) -> None:
        """Raise the partner's error once it has refused every conversation of several batches."""
        errors = [conversation.error for conversation in conversations if conversation.error]
        if len(errors) < len(conversations):
            self._consecutive_refusal_count = 0
            return
        self._consecutive_refusal_count += len(errors)
        if self._consecutive_refusal_count > max(MAX_CONSECUTIVE_REFUSALS, 2 * len(errors)):
            self._consecutive_refusal_count = 0  # An actor goes on to serve other trials.
            raise errors[0]

    def _score_tokens(
        self, examples: Sequence[Example], rollouts: Rollouts
    ) -> tuple[np.ndarray, Scores]:
        """Return what each token adds to its prefix's score, and the whole responses' scores."""
        actions, rows = rollouts.actions, rollouts.actions.rows
        prefixes = Sequences.slices(actions.tokens, actions.starts[rows], actions.positions + 1)
        scores = self.score([examples[row // rollouts.group] for row in rows], prefixes)
        # A prefix that the reward failed on keeps the score of the one before it.
        is_own_score = ~scores.failed | (actions.positions == 0)
        prefix_scores = scores.parts[np.maximum.accumulate(np.arange(len(rows)) * is_own_score)]
        previous_scores = np.roll(prefix_scores, 1, axis=0)
        previous_scores[actions.starts] = 0
        response_scores = Scores(*(array[actions.lasts] for array in vars(scores).values()))
        return prefix_scores - previous_scores, response_scores

    def _greedy_rewards(self, examples: Sequence[Example], sampled: Unscored) -> np.ndarray:
        if sampled.greedy_conversations:
            scores = self.score_conversations(sampled.greedy_conversations)
        elif sampled.rollouts.greedy is not None:
            scores = self.score(examples, sampled.rollouts.greedy)
        else:
            return sampled.rollouts.greedy_rewards
        return np.where(scores.scored & scores.trusted, scores.total, np.nan)

    def _score_replies(self, conversations: Sequence[Conversation]) -> Scores:
        """What each reply of each conversation earned. A whole conversation's goes to its last."""
        reward, counts = self._reward, [len(each.replies) for each in conversations]
        parts = np.zeros((sum(counts), self._parts))
        applies, trusted = np.zeros(parts.shape, bool), np.ones(len(parts), bool)
        is_refused = np.array([conversation.is_refused for conversation in conversations])
        failed, penalised = np.repeat(is_refused, counts), np.zeros(len(parts), bool)
        reply_rows, last_rows = np.flatnonzero(~failed), (np.cumsum(counts) - 1)[~is_refused]
        completed = [conversation for conversation in conversations if not conversation.is_refused]

        def add(rows: np.ndarray, columns: list[int], scores: Scores) -> None:
            cells = np.ix_(rows, np.array(columns))
            parts[cells], applies[cells] = scores.parts, scores.applies
            trusted[rows] &= scores.trusted
            failed[rows] |= scores.failed
            penalised[rows] |= scores.penalised

        if completed and (whole := sorted(reward.whole)):
            examples = [replace(c.opening, later=c.later, is_text=False) for c in completed]
            texts = [each.later[2 * len(each.replies) - 2].content for each in completed]
            tokens = Sequences.of([t for r in c.replies for t in r.tokens] for c in completed)
            add(last_rows, whole, reward.only(whole).score(examples, texts, tokens))
        by_reply = [part for part in range(len(reward.names)) if part not in reward.whole]
        if completed and by_reply:
            turns = [(each, 2 * n) for each in completed for n in range(len(each.replies))]
            examples = [
                Example([*each.opening.messages, *each.later[:index]], None, each.opening.columns)
                for each, index in turns
            ]
            texts = [each.later[index].content for each, index in turns]
            add(reply_rows, by_reply, reward.only(by_reply).score(examples, texts))
        if self._parts > len(reward.names):
            parts[:, -1] = [earned for each in conversations for earned in each.rewards]
            # A partner that gives nothing doesn't make a score out of another reward's None.
            applies[:, -1] = (parts[:, -1] != 0) | applies.any(axis=1) | (not reward.names)
        return Scores(parts, applies, trusted, failed, penalised)


def _totals(by_reply: Scores, conversations: Sequence[Conversation]) -> Scores:
    starts = np.cumsum([0, *(len(each.replies) for each in conversations[:-1])])
    failed = np.logical_or.reduceat(by_reply.failed, starts)
    applies = np.logical_or.reduceat(by_reply.applies, starts) & ~failed[:, None]
    trusted = np.logical_and.reduceat(by_reply.trusted, starts)
    penalised = np.logical_or.reduceat(by_reply.penalised, starts)
    totals = np.add.reduceat(by_reply.parts, starts) * applies
    return Scores(totals, applies, trusted, failed, penalised)
