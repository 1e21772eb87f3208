"""What a step's rollouts and losses say about training, under the names that TRL's users know."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydialog.data.example import Example
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.rollouts import Rollouts

StepRow = dict[str, Any]
"""A step's number, and its metrics. Those that the step doesn't have are left out."""
Sample = dict[str, Any]
"""One rollout for reading: its `messages`, its `reward`, and that reward's `parts`."""
SHOWN_ROLLOUTS, SHOWN_MESSAGES, SHOWN_CHARACTERS = 4, 20, 1000
_SUMS_OVER_TOKENS = ("kl", "clip_ratio")


def rollout_metrics(rollouts: Rollouts, parts: Sequence[str]) -> dict[str, float]:
    """The metrics of a scored batch. Rollouts without a score count in all but the rewards."""
    tokens, scored = len(rollouts.log_probs), rollouts.scored
    replies = len(rollouts) if rollouts.turns is None else len(rollouts.reply_ends)
    metrics = {
        "entropy": -float(rollouts.log_probs.sum(dtype=float)) / tokens,
        "length": tokens / replies,
        "truncated": 1 - np.count_nonzero(rollouts.finished) / len(rollouts),
    }
    if not scored.any():
        return metrics
    by_part = rollouts.returns.astype(float)
    totals = by_part.sum(axis=1)
    metrics |= mean_and_spread(totals[scored])
    for number, name in enumerate(parts if len(parts) > 1 else ()):
        metrics |= mean_and_spread(by_part[scored, number], f"/{name}")
    if rollouts.group > 1:
        groups, known = totals.reshape(-1, rollouts.group), scored.reshape(-1, rollouts.group)
        highest = groups.max(axis=1, where=known, initial=-np.inf)
        lowest = groups.min(axis=1, where=known, initial=np.inf)
        metrics["frac_reward_zero_std"] = float((highest <= lowest).mean())
    return metrics


def mean_and_spread(rewards: np.ndarray, suffix: str = "") -> dict[str, float]:
    # Less one of them, so that equal rewards have a spread of exactly 0.
    spread = float((rewards - rewards[0]).std())
    return {f"reward{suffix}": float(rewards.mean()), f"reward_std{suffix}": spread}


def loss_metrics(sums: Mapping[str, float], rollouts: Rollouts | None) -> dict[str, float]:
    """The learner's metrics, with those that are sums over scored tokens turned into means."""
    metrics = {name: value for name, value in sums.items() if name not in _SUMS_OVER_TOKENS}
    if rollouts and len(metrics) < len(sums) and rollouts.scored.any():
        tokens = int(rollouts.actions.lengths[rollouts.scored].sum())
        metrics |= {name: sums[name] / tokens for name in _SUMS_OVER_TOKENS if name in sums}
    return metrics


def sample_of(
    rollouts: Rollouts, example: Example, tokenizer: Tokenizer, parts: Sequence[str]
) -> list[Sample]:
    """A few rollouts of a batch's first group, as text. `example` is what that group answers."""
    rows = np.arange(min(rollouts.group, SHOWN_ROLLOUTS))
    if rollouts.turns is not None:  # Those that came from a checkpoint have no transcripts.
        conversations = [each["messages"] for each in rollouts.transcripts[: len(rows)]]
    else:
        prompt = [{"role": turn.role, "content": turn.content} for turn in example.messages]
        replies = tokenizer.decode(rollouts.responses.take(rows))
        conversations = [[*prompt, {"role": "assistant", "content": text}] for text in replies]
    samples = []
    for messages, earned, is_scored in zip(
        conversations, rollouts.returns[rows].tolist(), rollouts.scored, strict=False
    ):
        shown = [m | {"content": _shortened(m["content"])} for m in messages[-SHOWN_MESSAGES:]]
        reward = sum(earned) if is_scored else None
        by_part = dict(zip(parts, earned, strict=True)) if is_scored else {}
        samples.append({"messages": shown, "reward": reward, "parts": by_part})
    return samples


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
