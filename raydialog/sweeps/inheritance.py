"""The stored values that a resumed sweep keeps in place of today's defaults."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from raydialog.config.experiment import Experiment, InheritedValues, get_search_point
from raydialog.config.keys import flatten
from raydialog.config.settings import Settings
from raydialog.config.stored import find_released_defaults
from raydialog.errors import InputError
from raydialog.sweeps.earlier import Earlier

_LIMIT_KEYS = ("data.max_context", "data.max_response")


def inherit_stored_values(experiment: Experiment, earlier: Earlier) -> Experiment:
    """Return `experiment`, with the stored value for each default that the user never set.

    A trial that is added takes the values of a stored control if it is one, else of a treatment.
    """
    if earlier.manifest is None:
        return experiment
    experiment = replace(experiment, inherited=InheritedValues())
    by_point: dict[frozenset[Any], Mapping[str, Any]] = {}
    by_role: dict[bool, Mapping[str, Any]] = {}
    for record in earlier.manifest.trials:
        stored = earlier.settings[record.name]
        stored_values = dict(flatten(stored.model_dump())) | record.values
        values = {key: stored_values.get(key) for key in experiment.search}
        if (point := get_search_point(values)) not in by_point:
            by_point[point] = _find_inherited(experiment, values, stored, earlier)
            by_role.setdefault(bool(stored.loss.alpha), by_point[point])
    control = by_role.get(False, by_role.get(True, {}))
    return replace(
        experiment, inherited=InheritedValues(by_point, control, by_role.get(True, control))
    )


def _find_inherited(
    experiment: Experiment, values: Mapping[str, Any], stored: Settings, earlier: Earlier
) -> dict[str, Any]:
    """Return what the trial with the searched `values` inherits from its `stored` settings.

    It is empty if the command contradicts them, which `Planner.check_extends` then reports.
    """
    try:
        current_values = dict(flatten(experiment.settings_for(values).model_dump()))
        stored_values = {
            key: value
            for key, value in flatten(stored.model_dump())
            if key in current_values and key not in experiment.explicit_keys
        }
        changed_keys = {key for key, value in stored_values.items() if value != current_values[key]}
        keys = changed_keys.intersection(_get_persistent_keys(stored))
        if earlier.explicit_keys is None:
            keys |= {"train.select", *find_released_defaults(stored), *experiment.paper_keys}
        else:
            keys |= _find_stored_defaults(changed_keys, earlier.explicit_keys, earlier.is_rebuilt)
            if current_values["train.max_steps"] != stored.train.max_steps:
                keys.discard("train.epochs")  # Its default follows train.max_steps.
        inherited = {key: value for key, value in stored_values.items() if key in keys}
        experiment.settings_for({**inherited, **values})
    except InputError:
        return {}
    return inherited


def _get_persistent_keys(stored: Settings) -> tuple[str, ...]:
    """Return the keys that keep their stored values even if an earlier command set them."""
    has_model = stored.policy.model or stored.train.start_from
    return ("train.select", *(_LIMIT_KEYS if has_model else ()))


def _find_stored_defaults(
    changed_keys: set[str], explicit_keys: Collection[str], is_rebuilt: bool
) -> set[str]:
    """Return those of `changed_keys` whose stored values were defaults."""
    # A kind decides which other keys exist, so another kind is another experiment.
    keys = {key for key in changed_keys.difference(explicit_keys) if not key.endswith(".kind")}
    # Rebuilt settings have the first trial's defaults, which may be wrong for another trial.
    return keys & {"train.evaluate_every", "data.split_version"} if is_rebuilt else keys
