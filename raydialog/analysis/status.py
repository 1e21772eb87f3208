"""The values that a verdict consists of. The terminal, page, JSON and model card render them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any


class VerdictStatus(StrEnum):
    """The conclusion of a verdict, or the reason why it has none."""

    IMPROVED = auto()
    WORSENED = auto()
    NO_CLEAR_CHANGE = auto()
    WINNER = auto()
    NO_CLEAR_WINNER = auto()
    START_IS_BEST = auto()

    NO_USABLE_TRIAL = auto()
    UNFINISHED = auto()
    NO_BASELINE = auto()
    TOO_FEW_SEEDS = auto()
    ONE_SEED = auto()
    STOPPED_EARLY = auto()
    MISSING_TEST_SCORES = auto()
    EMPTY_TEST_SPLIT = auto()
    DIFFERENT_SCALES = auto()
    METRIC_NOT_TESTED = auto()
    UNGROUPED_ROWS = auto()
    REWARD_DRIFT = auto()
    TOO_FEW_CONVERSATIONS = auto()
    DOMINATED_TEST_SPLIT = auto()
    UNSCORED_RESPONSES = auto()
    OUTDATED_TEST_SCORES = auto()
    SAME_MODEL = auto()
    DEGENERATE_RESPONSES = auto()

    @property
    def is_conclusive(self) -> bool:
        return self in (
            VerdictStatus.IMPROVED,
            VerdictStatus.WORSENED,
            VerdictStatus.NO_CLEAR_CHANGE,
            VerdictStatus.WINNER,
            VerdictStatus.NO_CLEAR_WINNER,
            VerdictStatus.START_IS_BEST,
        )


class Outcome(StrEnum):
    """The result of one comparison. The values are those of `report --json`."""

    BETTER = "better"
    WORSE = "worse"
    NO_CLEAR_CHANGE = "within noise"
    NOT_TESTED = "none"

    @property
    def label(self) -> str:
        """The text that users read."""
        return self.name.lower().replace("_", " ")


class WarningKind(StrEnum):
    # `Verdict.warnings`
    DEGENERATE_RESPONSES = auto()
    CHECK_FELL = auto()
    GAIN_NOT_TRANSFERRED = auto()
    PARTNER_FAILED = auto()
    UNSCORED_RESPONSES = auto()
    TRUNCATED_RESPONSES = auto()
    BELOW_REFERENCE_REWARD = auto()
    SINGLE_SEED = auto()
    NO_CONTROL = auto()

    # `Analysis.warnings`
    SYNTHETIC_CORPUS = auto()
    UNFINISHED_TRIALS = auto()
    FAILED_TRIALS = auto()
    STOPPED_TRIALS = auto()
    COLLAPSED_CHECKPOINTS = auto()
    FAILED_TRAINING_SCORES = auto()
    REWARD_DRIFT = auto()
    START_SELECTED = auto()
    PRETRAINING_SELECTED = auto()
    DIFFERENT_SCALES = auto()
    CONFOUNDED_CONTROL = auto()
    EARLY_CONTROL = auto()
    RANKED_BY_SATURATION = auto()
    LIMITED_MODEL_CHOICE = auto()
    UNRANKED_SETTINGS = auto()
    DAMAGED_MODEL = auto()
    REPEATED_LOOKS = auto()


@dataclass(frozen=True)
class VerdictWarning:
    kind: WarningKind
    values: Mapping[str, Any] = field(default_factory=dict)
    """The numbers and names that its message needs, as JSON types."""
