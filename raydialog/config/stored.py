"""Settings as sweeps store them, including those of formats 1 and 2, which lack the newer keys."""

from copy import deepcopy
from typing import Annotated, Any

from pydantic import BeforeValidator

from raydialog.config.keys import flatten
from raydialog.config.settings import Settings

_RELEASED_DEFAULTS = {
    "loss.alpha": 0.1,
    "loss.mle": 1.0,
    "loss.estimator": "moving_average",
    "loss.group": 1,
    "loss.kl": 0.0,
    "train.epochs": 20,
    "train.evaluate_every": None,
}
"""The defaults of formats 1 and 2 that have changed since, for some policies or rewards."""


def upgrade_settings(stored: Any) -> Any:
    """Return the nested `stored` settings, with the released behaviour for each missing key."""
    if not isinstance(stored, dict):
        return stored
    upgraded = deepcopy(stored)
    try:
        upgraded.setdefault("data", {}).setdefault("split_version", 1)
        train = upgraded.setdefault("train", {})
        train.setdefault("test_pairs", train.get("evaluate_pairs"))
        reward = upgraded.get("reward", {"kind": "none"})
        parts = reward.get("parts", {} if reward.get("kind") == "none" else {"reward": reward})
        for part in (*parts.values(), *upgraded.get("checks", {}).values()):
            part.setdefault("on_error", "skip")
    except AttributeError:  # A section is not a mapping, which validation reports.
        return stored
    return upgraded


def find_released_defaults(stored: Settings) -> set[str]:
    """Return the keys whose values in a trial of format 1 or 2 are those releases' defaults."""
    keys = {"data.split_version", "train.test_pairs"}
    for key, value in flatten(stored.model_dump()):
        if stored.rllib and key.startswith("loss."):  # RLlib refuses them once they are set.
            continue
        if (key, value) in _RELEASED_DEFAULTS.items() or (
            key.endswith(".on_error") and value == "skip"
        ):
            keys.add(key)
    return keys


StoredSettings = Annotated[Settings, BeforeValidator(upgrade_settings)]
"""The type of a trial's settings in `trials.json`, in any format."""
