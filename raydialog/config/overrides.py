"""Merging overrides into a config's values, with a record of each value that no longer applies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydialog.config.policies import PretrainedSettings
from raydialog.errors import InputError

_PART_KEY = re.compile(r"(reward\.parts|checks)\.([^.]+)\.")
_OPTIMISER_KEYS = ("train.learning_rate", "train.tuning_rate", "train.batch_size")


@dataclass(frozen=True)
class MergedValues:
    """A config with its overrides, by dotted key."""

    values: dict[str, Any]
    dropped: dict[str, str]
    """The reason for each of the config's keys that an override made inapplicable."""
    formerly_dropped_keys: frozenset[str]
    """The config's keys that apply now, but not in a sweep of format 1 or 2."""


def merge_overrides(
    config: Mapping[str, Any], overrides: Mapping[str, Any], is_shipped: bool
) -> MergedValues:
    """Apply `overrides` to `config`. A user's config loses only the values that can't apply."""
    dropped = _find_replaced_rewards(config, overrides, is_shipped)
    dropped |= _find_replaced_policy(config, overrides, is_shipped)
    retained = {key: value for key, value in config.items() if key not in dropped}
    values = retained | dict(overrides)
    if _get_kind(values, "reward") == "sum":
        values.setdefault("reward.kind", "sum")
    _check_parts_have_kinds(values)

    dropped = {key: reason for key, reason in dropped.items() if key not in overrides}
    kind = _get_kind(config, "reward")
    if _has_callable_reward(overrides) and kind not in (None, "sum"):
        dropped[f"reward.kind={kind}"] = "rewards= replaces it; put it under reward.parts to add it"
    formerly_dropped = {key for key in retained if _was_dropped(key, config, overrides)}
    if is_shipped and "train.test_pairs" in retained:
        formerly_dropped.add("train.test_pairs")
    return MergedValues(values, dropped, frozenset(formerly_dropped - overrides.keys()))


def find_paper_keys(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> frozenset[str]:
    """Return the keys of a shipped config that hold the semantic-loss paper's LSTM recipe."""
    if any(key in config for key in ("policy.model", "reward.kind", "partner.kind")):
        return frozenset()
    prefixes: tuple[str, ...] = ("data.max_", "loss.", "train.epochs")
    if not any(key.startswith("reward.") for key in overrides):
        prefixes += ("reward.",)
    return frozenset(key for key in config if key.startswith(prefixes) and key not in overrides)


def _get_kind(values: Mapping[str, Any], section: str) -> Any:
    """Return the kind of reward that `values` state or imply for `section`, or None."""
    if (kind := values.get(f"{section}.kind")) is not None:
        return kind.lower() if isinstance(kind, str) else kind
    implied = {"parts.": "sum", "function": "function", "vectors": "semantic"}
    for prefix, kind in implied.items():
        if any(key.startswith(f"{section}.{prefix}") for key in values):
            return kind
    return None


def _has_callable_reward(overrides: Mapping[str, Any]) -> bool:
    return any(
        key.startswith("reward.") and value == "callable" for key, value in overrides.items()
    )


def _find_unnamed_parts(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """Return the reward keys of `config`, but for the weights of the parts in `overrides`."""
    reward_keys = (key for key in config if key.startswith("reward."))
    return [key for key in reward_keys if f"{key.removesuffix('.weight')}.kind" not in overrides]


def _find_replaced_rewards(
    config: Mapping[str, Any], overrides: Mapping[str, Any], is_shipped: bool
) -> dict[str, str]:
    """Return the reason for each key of `config` that belongs to a replaced kind of reward."""
    dropped = {}
    part_sections = {match[0].rstrip(".") for match in map(_PART_KEY.match, overrides) if match}
    for section in ("reward", *sorted(part_sections)):
        old_kind, new_kind = _get_kind(config, section), _get_kind(overrides, section)
        # An implied kind could be meant as an addition, so that conflict is left to validation.
        has_new_function = new_kind == "function" and old_kind != "sum"
        is_replaced = f"{section}.kind" in overrides or has_new_function
        if not is_replaced or old_kind in (None, new_kind):
            continue
        retained_prefixes: tuple[str, ...] = ("reward.parts.",) * (new_kind == "sum")
        if section != "reward":
            retained_prefixes = (f"{section}.weight", f"{section}.on_error")
        for key in config:
            if key.startswith(f"{section}.") and not key.startswith(retained_prefixes):
                dropped[key] = f"{section}.kind is now {new_kind}"
    if is_shipped and _has_callable_reward(overrides):
        dropped |= dict.fromkeys(_find_unnamed_parts(config, overrides), "rewards= replaces it")
    return dropped


def _find_replaced_policy(
    config: Mapping[str, Any], overrides: Mapping[str, Any], is_shipped: bool
) -> dict[str, str]:
    """Return the reason for each key of `config` that `policy.model` makes inapplicable."""
    if "policy.model" not in overrides or "policy.model" in config:
        return {}
    keys = [
        key
        for key, value in config.items()
        if key.startswith("policy.")
        and (
            key.split(".")[1] not in PretrainedSettings.model_fields
            or (key == "policy.kind" and str(value).lower() != "pretrained")
        )
    ]
    if keys or is_shipped:
        keys += [key for key in _OPTIMISER_KEYS if key in config]
    return dict.fromkeys(keys, "the config sets it for a recurrent policy, not for policy.model")


def _was_dropped(key: str, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Whether the releases that wrote formats 1 and 2 dropped this key of `config`."""
    if not key.startswith("reward."):
        has_new_model = "policy.model" in overrides and "policy.model" not in config
        return has_new_model and key.startswith(("policy.", *_OPTIMISER_KEYS))
    if _has_callable_reward(overrides):
        return key in _find_unnamed_parts(config, overrides)
    kind = config.get("reward.kind", "semantic")
    return overrides.get("reward.kind", kind) != kind


def _check_parts_have_kinds(values: Mapping[str, Any]) -> None:
    """Refuse a part or check with no kind, which is usually a misspelt name."""
    matches = [match for match in map(_PART_KEY.match, values) if match]
    undefined = [
        match
        for match in matches
        if match[2] != "semantic" and _get_kind(values, match[0].rstrip(".")) is None
    ]
    for match in undefined:
        defined = {other[2] for other in matches if other[1] == match[1] and other not in undefined}
        names = f"; {match[1]} has {', '.join(sorted(defined))}" if defined else ""
        raise InputError(
            f"{match.string}: {match[2]} is not defined{names}; "
            f"correct the name, or set {match[0]}kind"
        )
