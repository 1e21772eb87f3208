"""Settings as flat dotted keys, and what to say when they don't validate."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from raydialog.config.trl_names import TRL_EQUIVALENTS, UNSUPPORTED_TRL_PREFIXES
from raydialog.errors import InputError

_NAMED_SECTION = re.compile(r"(reward\.parts|checks|partner\.held_out)\.[^.]+(?=\.)")
_MIN_SIMILARITY = 0.75


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in sorted(flat.items()):
        *sections, name = key.split(".")
        here = nested
        for section in sections:
            here = here.setdefault(section, {})
            if not isinstance(here, dict):
                raise InputError(f"{section} is given both a value and the setting {key}")
        here[name] = value
    return nested


def validate[Model: BaseModel](model: type[Model], flat: Mapping[str, Any]) -> Model:
    """Fill a model from dotted keys, or raise one line about the first key that is wrong."""
    try:
        return model.model_validate(nest(flat))
    except ValidationError as error:
        problems = error.errors()
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        problem = (unknown or problems)[0]
    key = _key_of(problem["loc"], flat)
    if problem["type"] == "extra_forbidden":
        key = next(given for given in flat if f"{given}.".startswith(f"{key}."))
        raise InputError(_describe_unknown_key(key, sorted(set(known_keys(model)))))
    if problem["type"] == "value_error":
        raise InputError(str(problem["ctx"]["error"]))
    if problem["type"] == "missing":
        raise InputError(f"{key}.{problem['loc'][-1]} must be set")
    if problem["type"] == "union_tag_invalid":
        given, expected = problem["ctx"]["tag"], problem["ctx"]["expected_tags"]
        raise InputError(f"{key}.kind={given}: it should be one of {expected}")
    if problem["type"] in ("model_type", "model_attributes_type"):
        example = next((known for known in known_keys(model) if known.startswith(key)), key)
        raise InputError(f"{key} is a group of settings: set one of them, such as {example}")
    reason = problem["msg"].replace("Input should", "it should").partition(", unable")[0]
    raise InputError(f"{key}={problem['input']!s}: {reason}")


def _key_of(location: tuple[int | str, ...], flat: Mapping[str, Any]) -> str:
    """The dotted key at pydantic's location, which also has the tags of unions in it."""
    key = ""
    for part in location:
        if any(f"{given}.".startswith(f"{key}{part}.") for given in flat):
            key += f"{part}."
    return key.rstrip(".")


def known_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            inner = list(known_keys(field.annotation, f"{prefix}{name}."))
            yield from inner or [f"{prefix}{name}"]
    else:
        for argument in get_args(annotation):
            yield from known_keys(argument, prefix)


def _describe_unknown_key(key: str, valid_keys: list[str]) -> str:
    """Return the error for `key`, which suggests one of `valid_keys` only if it is close."""
    section, _, name = key.rpartition(".")
    if match := _NAMED_SECTION.match(key):  # `valid_keys` lack the names that users choose.
        valid_keys = [valid.replace(match[1], match[0], 1) for valid in valid_keys]
    if key in valid_keys:
        return f"{key} is not a setting of this {section}.kind"
    message = f"there is no setting {key}"
    sibling_keys = [valid for valid in valid_keys if valid.rpartition(".")[0] == section]
    if name in TRL_EQUIVALENTS and not match:
        return f"{message}; TRL's {name} is {TRL_EQUIVALENTS[name]} here"
    if name.startswith(UNSUPPORTED_TRL_PREFIXES):
        return f"{message}; TRL's {name} is not supported"
    # Whole keys would look alike by their sections alone, so only the last names are compared.
    namesakes = [valid for valid in valid_keys if valid.rpartition(".")[2] == name]
    candidates = namesakes or _find_similar(name, sibling_keys) or _find_similar(name, valid_keys)
    nearest = difflib.get_close_matches(key, candidates, n=1, cutoff=0)
    return f"{message}; did you mean {nearest[0]}?" if nearest else message


def _find_similar(name: str, keys: list[str]) -> list[str]:
    """Return those of `keys` whose last name is close to `name`."""
    return [
        key
        for key in keys
        if difflib.SequenceMatcher(None, name, key.rpartition(".")[2]).ratio() >= _MIN_SIMILARITY
    ]
