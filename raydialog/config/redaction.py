"""Settings without local paths and endpoint URLs, for model cards and trackers."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from raydialog import fingerprints
from raydialog.config.data import HUB_PREFIX

OMITTED = "(omitted)"
_MODEL_FIELDS = ("model", "encoder", "vectors")
_PATH_FIELDS = ("path", "function", "start_from", *_MODEL_FIELDS)
_TEXT_FIELDS = ("rubric", "instructions")
_URI = r"\b[a-zA-Z][\w+.-]*://[^\s,)]*[^\s,).]"
_ABSOLUTE_PATH = r"(?<![^\s=(])~?/[^\s/]+/[^\s,)]+"


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form of a Hugging Face repository, and is no local path."""
    has_hub_form = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    return bool(has_hub_form) and not os.path.exists(name)  # noqa: PTH110 (never raises)


def get_base_name(location: str) -> str:
    """Return the last component of a path, or of a URI without its query."""
    path = location.partition("?")[0] if "://" in location else location
    return posixpath.basename(path.replace("\\", "/").rstrip("/"))


def redact_settings(settings: Mapping[str, Any], include_text: bool) -> dict[str, Any]:
    """Shorten the paths in dotted `settings` to their base names, and omit endpoint URLs.

    Free text, such as a judge's rubric, is also omitted unless `include_text` is true.
    """
    return {key: _redact_value(key, value, include_text) for key, value in settings.items()}


def _redact_value(key: str, value: Any, include_text: bool) -> Any:
    if not isinstance(value, str):
        return value
    field = key.rpartition(".")[2]
    if field == "url":
        return OMITTED
    if field in _PATH_FIELDS:
        is_public = value.startswith(HUB_PREFIX) or (field in _MODEL_FIELDS and is_hub_name(value))
        return value if is_public else get_base_name(value)
    if not include_text and (field in _TEXT_FIELDS or len(value.split()) > 1):
        return OMITTED
    return redact_text(value)


def redact_trial_name(name: str, values: Mapping[str, Any], include_text: bool) -> str:
    """Return `name`, or another unique name if the searched `values` in it need redaction."""
    redacted = redact_settings(values, include_text)
    if redacted == values:
        return name
    labels = (f"{key.rpartition('.')[2]}={value!s:.40}" for key, value in redacted.items())
    return f"{','.join(labels)}-{fingerprints.of_texts(name)[:8]}"


def redact_text(text: str, replacements: Iterable[tuple[str, str]] = ()) -> str:
    """Apply `replacements`, longest first, and then redact any other URI or absolute path."""
    for original, replacement in sorted(replacements, key=lambda pair: -len(pair[0])):
        text = text.replace(original, replacement)
    return re.sub(_ABSOLUTE_PATH, lambda path: get_base_name(path[0]), re.sub(_URI, OMITTED, text))
