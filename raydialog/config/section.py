"""The base class of every group of settings, and the marks that say what a setting means."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from raydialog.endpoint.keys import URL_HINT, validate_key_variable, validate_url


class Trait(Flag):
    """Marks a field, as `Annotated[int, Trait.RESUMABLE]`. On a section, it marks every field."""

    RESUMABLE = auto()
    """It may change between runs of one sweep. A path is judged by what it holds."""
    PREPARED = auto()
    """The driver acts on it before any trial starts, so Optuna can't search it."""
    RESERVES = auto()
    """It decides which CPUs and GPUs a trial asks Ray for."""
    SAME_SPEED = auto()
    """A training step takes as long whatever its value is."""
    POLICY_GRADIENT = auto()
    """Only the policy-gradient term reads it, so it is unused when `loss.alpha` is 0."""
    NOT_RLLIB = auto()
    """An RLlib trial never reads it."""
    RLLIB_PRETRAINING = auto()
    """An RLlib trial reads it only for pre-training."""


@dataclass(frozen=True)
class Limit:
    """Marks the most that a new trial may ask for. Stored models and sweeps are not held to it."""

    most: int


class Section(BaseModel):
    """Settings that are immutable, finite, and refuse a key they don't know."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _choices_in_any_case(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return given | {
            name: choice
            for name, field in cls.model_fields.items()
            if get_origin(field.annotation) is Literal
            for choice in get_args(field.annotation)
            if str(given.get(name)).lower() == str(choice).lower()
        }


def _typed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


Untyped = Annotated[Any, BeforeValidator(_typed)]
"""A value with no declared type, whose text is read as a number or a truth value if it is one."""


def _validate_url_format(url: str) -> str:
    with suppress(ValueError):  # Its message may quote the URL.
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and "@" not in parts.netloc and not parts.query:
            return url
    raise ValueError(f"an endpoint's url must be like http://localhost:8000/v1; {URL_HINT}")


Url = Annotated[str, AfterValidator(_validate_url_format)]
"""The address of an OpenAI-compatible endpoint. `validate_endpoints` checks more for a new run."""
KeyVariable = Annotated[str, AfterValidator(validate_key_variable)]
"""The name of the environment variable that holds an endpoint's API key."""


def validate_endpoints(settings: Section) -> None:
    """Raise `InputError` if the `url` of any judge or partner in `settings` would expose a key."""
    values = {key: value for key, value, _ in marked_fields(settings)}
    for key, api_key_env in values.items():
        prefix, _, name = key.rpartition(".")
        if name == "api_key_env" and (url := values.get(f"{prefix}.url")):
            validate_url(url, api_key_env, prefix)


def marked_fields(
    settings: Any, prefix: str = "", marks: tuple[Any, ...] = ()
) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Each setting's dotted key and value, with the marks on its field and its sections."""
    if isinstance(settings, Section):
        for name, field in type(settings).model_fields.items():
            inner = (*marks, *field.metadata)
            yield from marked_fields(getattr(settings, name), f"{prefix}{name}.", inner)
    elif isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from marked_fields(value, f"{prefix}{name}.", marks)
    else:
        yield prefix.removesuffix("."), settings, marks


def keys_with(trait: Trait, settings: Section) -> list[str]:
    """The dotted keys that have the trait, or any one of several joined by `|`."""
    return [
        key
        for key, _, marks in marked_fields(settings)
        if any(isinstance(mark, Trait) and mark & trait for mark in marks)
    ]
