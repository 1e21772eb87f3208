"""Which API key an endpoint receives, and checks that keep keys out of stored settings."""

import ipaddress
import os
import re
from urllib.parse import unquote, urlsplit

from raydialog.errors import InputError

OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
URL_HINT = "it is shown in logs and reports, so put any key in the variable that api_key_env names"
_OPENAI_HOST = re.compile(r"([a-z]+\.)?api\.openai\.com")
"""Includes the regional hosts, such as eu.api.openai.com."""
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_KEY_IN_PATH = re.compile(
    r"(?<![\w-])(sk-[\w-]{7}|((gsk|hf|xai|pplx|nvapi)[-_]|AIza)[\w-]*[^\W_]{20})|(?i:key|token)="
)
"""The key formats of common providers, and key parameters."""
_MIN_KEY_LENGTH_IN_PATH, _MIN_KEY_LENGTH_IN_HOST = 8, 16
"""Shorter values are placeholders, such as `ollama`, which a URL may contain by coincidence."""


def is_openai_url(url: str) -> bool:
    """Return whether `url` is https on OpenAI's own API host."""
    parts = urlsplit(url)
    return parts.scheme == "https" and bool(_OPENAI_HOST.fullmatch(parts.hostname or ""))


def is_loopback_url(url: str) -> bool:
    """Return whether the host of `url` is `localhost` or a loopback address, without using DNS."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def validate_key_variable(name: str) -> str:
    """Return `name`, or raise `ValueError` without echoing it if it may be a key itself."""
    is_random = any(len(word) >= 16 and not word.isalpha() for word in name.split("_"))
    if is_random or not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError(
            "api_key_env must be the upper-case name of an environment variable, such as "
            "JUDGE_API_KEY, and not the key itself"
        )
    return name


def validate_url(url: str, api_key_env: str | None, label: str) -> None:
    """Raise `InputError` if `url` contains a key, or the key in `api_key_env` would be unencrypted.

    It applies to new runs only, as a stored sweep must open whatever its URL and the environment.
    """
    parts = urlsplit(url)
    path, host = unquote(parts.path), parts.netloc.lower()
    secrets = [
        value.strip()
        for name, value in os.environ.items()
        if name == api_key_env or _SECRET_VARIABLE.search(name)
    ]
    if _KEY_IN_PATH.search(path) or any(
        (len(secret) >= _MIN_KEY_LENGTH_IN_PATH and secret in path)
        or (len(secret) >= _MIN_KEY_LENGTH_IN_HOST and secret.lower() in host)
        for secret in secrets
    ):
        raise InputError(f"{label}: url contains an API key; {URL_HINT}")
    # URL parsers disagree about the host of a URL that has whitespace or a backslash.
    if re.search(r"[#\\\s]", url) or not url.isprintable():
        raise InputError(f"{label}: url must have no fragment, backslash or whitespace; {URL_HINT}")
    try:
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{label}: url has an invalid host or port; {URL_HINT}")
    if api_key_env and parts.scheme != "https" and not is_loopback_url(url):
        raise InputError(
            f"{label}: api_key_env is set, and {url} would receive the key unencrypted; "
            "use https or a tunnel to localhost, or remove api_key_env"
        )


def read_api_key(url: str, api_key_env: str | None, label: str) -> str | None:
    """Return the key to send to `url`, from this process's environment, or None to send none."""
    variable = api_key_env or (OPENAI_KEY_VARIABLE if is_openai_url(url) else None)
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not key:
        # With `api_key_env=$NAME`, the shell has replaced the name with the key.
        displayed = "that api_key_env names" if variable in os.environ.values() else variable
        raise InputError(
            f"{label}: the environment variable {displayed} is unset or empty; "
            "export the API key in it, or change api_key_env"
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{label}: {variable} must contain only printable ASCII characters")
    return key
