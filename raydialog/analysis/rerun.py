"""The command that trains one of a sweep's trials again."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from raydialog.analysis.results import TRIALS
from raydialog.analysis.sweeps import Sweep
from raydialog.config.defaults import CONTEXT_DEPENDENT_KEYS
from raydialog.config.keys import flatten
from raydialog.config.loading import load_experiment
from raydialog.config.resolve import unused_keys
from raydialog.config.section import Trait, keys_with
from raydialog.config.settings import Settings
from raydialog.config.stored import upgrade_settings
from raydialog.errors import InputError

_OUTPUT_DIRECTORY = "runs/again"


def read_stored_settings(sweep: Sweep, trial_name: str) -> Settings | None:
    """Return a trial's full settings, or None if `trials.json` is missing or damaged."""
    try:
        stored = json.loads((sweep.out / TRIALS).read())["trials"][trial_name]
        return Settings.model_validate(upgrade_settings(stored))
    except OSError, ValueError, KeyError, TypeError:
        return None


def format_rerun_command(settings: Settings) -> str:
    """Return a shell command that trains with `settings`, and needs no config or sweep file.

    It is a Python call if the trial was given functions, or if a value can't be an argument.
    """
    overrides = _collect_overrides(settings)
    function_sections = [
        key.removesuffix(".kind")
        for key, value in overrides.items()
        if key.endswith(".kind") and value == "callable"
    ]
    arguments = [f"{key}={_format_value(value)}" for key, value in overrides.items()]
    if function_sections or not _are_valid_arguments(arguments):
        return _format_python_call(overrides, function_sections)
    words = ["raydialog", "train", *arguments, "--out", _OUTPUT_DIRECTORY]
    return " ".join(map(quote_argument, words))


def quote_argument(text: str) -> str:
    """Quote `text` for a shell. Unprintable characters become octal escapes in `$'...'`."""
    if text.isprintable():
        return shlex.quote(text)
    escapes = (
        character
        if character.isprintable() and character not in "'\\!"
        else "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))
        for character in text
    )
    return f"$'{''.join(escapes)}'"


def _collect_overrides(settings: Settings) -> dict[str, Any]:
    """Return the values of `settings` whose defaults differ from them or depend on context."""
    pinned_keys = {"seed", *CONTEXT_DEPENDENT_KEYS}
    if settings.rllib:  # It rejects an explicit key that it does not read.
        pinned_keys -= {*keys_with(Trait.NOT_RLLIB | Trait.RLLIB_PRETRAINING, settings)}
    keys = {*pinned_keys, *_find_changed_keys(settings)}
    keys -= unused_keys(settings).keys()
    return {key: value for key, value in flatten(settings.model_dump(mode="json")) if key in keys}


def _find_changed_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the keys that differ from their fields' defaults, and those that select a section."""
    if isinstance(section, dict):
        for name, value in section.items():
            yield from _find_changed_keys(value, f"{prefix}{name}.")
    elif isinstance(section, BaseModel):
        for name, field in type(section).model_fields.items():
            value = getattr(section, name)
            is_discriminator = name in ("kind", "algorithm")
            if isinstance(value, BaseModel) or is_discriminator or value != field.default:
                yield from _find_changed_keys(value, f"{prefix}{name}.")
    else:
        yield prefix.removesuffix(".")


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _are_valid_arguments(arguments: list[str]) -> bool:
    """Return whether `raydialog train` accepts `arguments`. It reads `a,b` as a list, for one."""
    try:
        load_experiment({}, arguments, search=False)
    except InputError:
        return False
    return not any("\0" in argument for argument in arguments)


def _format_python_call(overrides: Mapping[str, Any], function_sections: list[str]) -> str:
    """Return a call of `raydialog.train`, with `...` for each of `function_sections`."""
    kind_keys = {f"{section}.kind" for section in function_sections}
    entries = [f"{key!r}: {value!r}" for key, value in overrides.items() if key not in kind_keys]
    rewards = []
    for section in function_sections:
        if section.startswith("reward."):
            rewards.append(f"{section.rpartition('.')[2]!r}: ...")
        else:
            entries.append(f"{section + '.function'!r}: ...")
    rewards_argument = f", rewards={{{', '.join(rewards)}}}" if rewards else ""
    # As overrides, the values also apply to the reward parts that `rewards` creates.
    return (
        f"raydialog.train({{}}, {{{', '.join(entries)}}}, {_OUTPUT_DIRECTORY!r}{rewards_argument})"
    )
