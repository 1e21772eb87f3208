"""Detecting that a judge or a user's function scores fixed responses differently than it did.

Fingerprints notice edits. They can't notice a server with another model under the same name, or a
score that depends on the time, and such a change would pass for learning.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import special

from raydialog import fingerprints
from raydialog.config.rewards import parts_of
from raydialog.config.section import Trait, keys_with
from raydialog.config.settings import Settings
from raydialog.data.corpus import Corpus
from raydialog.errors import InputError
from raydialog.rewards.function.probes import get_probe_inputs
from raydialog.rewards.judge import JudgeReward
from raydialog.rewards.reward import WeightedRewards
from raydialog.training.task import Task

SIGNIFICANCE_LEVEL = 0.001
"""How often a reward that is noisy, but has not changed, is reported as drifting."""
MIN_PROBE_COUNT = 8
_ROUNDING_TOLERANCE = 1e-4
"""As a fraction of the scores' range. Another processor may round differently."""
_KEY_PREFIX = "probe scores "
_EXTERNAL_KINDS = ("function", "callable", "judge")


class DriftMonitor:
    """Compares each reward's and check's probe scores with the first that the sweep stored."""

    def __init__(self, stored_fingerprints: Mapping[str, str]) -> None:
        self.baselines = {
            key: text for key, text in stored_fingerprints.items() if key.startswith(_KEY_PREFIX)
        }
        """The first scores of each part as JSON, to be stored with the sweep's fingerprints."""
        self._drift_by_key: dict[str, str | None] = {}

    def reset(self) -> None:
        """Discard the cached results, so that `detect_drift` scores the probes again."""
        self._drift_by_key.clear()

    def detect_drift(self, settings: Settings, task: Task) -> str | None:
        """Describe the first part whose scores have shifted, or return None."""
        for key, label, reward in _list_external_parts(settings, task):
            if key not in self._drift_by_key:
                scores = _score_probes(reward, task.corpus)
                if np.isfinite(scores).sum() >= MIN_PROBE_COUNT:
                    self.baselines.setdefault(key, json.dumps(scores))
                shift = describe_shift(json.loads(self.baselines.get(key, "[]")), scores)
                self._drift_by_key[key] = shift and f"the {label} {shift}"
            if drift := self._drift_by_key[key]:
                return drift
        return None


def describe_shift(baseline: Sequence[float], current: Sequence[float]) -> str | None:
    """Describe the change of the mean if a paired t-test finds one. NaN is a missing score."""
    pairs = np.array(list(zip(baseline, current, strict=False))).reshape(-1, 2)
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if (count := len(pairs)) < MIN_PROBE_COUNT:
        return None
    differences = pairs[:, 1] - pairs[:, 0]
    margin = -special.stdtrit(count - 1, SIGNIFICANCE_LEVEL / 2) * differences.std(ddof=1)
    tolerance = max(margin / math.sqrt(count), _ROUNDING_TOLERANCE * np.ptp(pairs))
    if abs(differences.mean()) <= tolerance:
        return None
    return (
        f"changed its mean score of {count} fixed responses by {differences.mean():+.3g}, "
        f"from {pairs[:, 0].mean():.3g}"
    )


def _list_external_parts(
    settings: Settings, task: Task
) -> Iterator[tuple[str, str, WeightedRewards]]:
    """Yield the storage key, label and unweighted reward of each judge and user's function."""
    sections = {
        "reward": (parts_of(settings.reward), task.reward),
        "check": (settings.checks, task.checks),
    }
    for role, (parts, rewards) in sections.items():
        for index, (name, part) in enumerate(parts.items()):
            if rewards and part.kind in _EXTERNAL_KINDS:
                identity = part.model_dump_json(exclude=set(keys_with(Trait.RESUMABLE, part)))
                key = fingerprints.of_texts(task.corpus.fingerprint, role, name, identity)
                reward = replace(rewards.only([index]), weights=(1.0,))
                yield _KEY_PREFIX + key, f"{role} {name}", reward


def _score_probes(reward: WeightedRewards, corpus: Corpus) -> list[float]:
    """Return the one part's score of each probe, with NaN where it gives none."""
    (part,) = reward.rewards
    with suppress(InputError):
        # A copy, so that the driver doesn't retain the process or state that scoring creates.
        part = part.without_cache() if isinstance(part, JudgeReward) else copy.deepcopy(part)
        scores = replace(reward, rewards=(part,)).score(*get_probe_inputs(corpus), most_missing=1)
        return np.where(scores.scored, scores.total, np.nan).tolist()
    return []
