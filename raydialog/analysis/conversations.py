"""Whole conversations from before and after training, to be read side by side."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raydialog.analysis.formats import number
from raydialog.analysis.sweeps import Setting, TrialHistory, show
from raydialog.analysis.verdict import Verdict
from raydialog.training.trial_folder import played_file


@dataclass(frozen=True)
class Played:
    """One validation conversation, and the model that played it."""

    label: str
    """The model's stage of training."""
    detail: str
    """The model's setting, seed and step."""
    messages: Sequence[Mapping[str, Any]]
    reward: float
    """NaN if the conversation is unscored."""

    @property
    def caption(self) -> str:
        result = "has no score" if math.isnan(self.reward) else f"earned {number(self.reward, 3)}"
        return f"{self.label} ({self.detail}), a conversation that {result}"


def get_baseline_label(step: int) -> str:
    """Return the label of the model at `step`, the last evaluation before any policy gradient."""
    return "After pre-training, before the reward" if step else "Before training"


def describe_checkpoint(setting: Setting, trial: TrialHistory, step: int) -> str:
    """Return the setting, seed and step that identify a model, as "α = 1, seed 0, step 270"."""
    prefix = f"{setting.label}, " if setting.values else ""
    return f"{prefix}seed {show(trial.seed)}, step {step:,}"


def before_and_after(verdict: Verdict) -> list[tuple[Played, Played]]:
    """Return pairs of conversations with the same opening, from the best seed of `verdict.subject`.

    The first of a pair is from the last evaluation before any policy gradient, and the second is
    from the selected model.
    """
    setting = verdict.subject
    trial = verdict.trial_of(setting) if setting else None
    if not (setting and trial and trial.model):
        return []
    baseline_step = 0 if setting.is_control else trial.step_before_reward
    if baseline_step is None or baseline_step >= trial.model.step:
        return []
    try:
        before = _read_conversations(
            setting, trial, baseline_step, get_baseline_label(baseline_step)
        )
        after = _read_conversations(setting, trial, trial.model.step, "After training")
    except OSError, ValueError, KeyError, TypeError:
        return []
    return list(zip(before, after, strict=False))


def _read_conversations(
    setting: Setting, trial: TrialHistory, step: int, label: str
) -> list[Played]:
    rows = json.loads(played_file(setting.sweep.out / trial.record.name, step).read())
    detail = describe_checkpoint(setting, trial, step)
    rewards = [math.nan if row["reward"] is None else float(row["reward"]) for row in rows]
    return [
        Played(label, detail, row["messages"], reward)
        for row, reward in zip(rows, rewards, strict=True)
    ]
