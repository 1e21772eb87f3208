"""Reaching a Ray cluster: the caller's, the one at RAY_ADDRESS, or one of our own."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray

from raydialog.errors import InputError


def named_cluster() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def has_cluster() -> bool:
    return ray.is_initialized() or named_cluster() is not None


@contextmanager
def connected() -> Iterator[None]:
    """Use the caller's connection, or join the cluster at RAY_ADDRESS, or start our own Ray."""
    if ray.is_initialized():  # The caller's own connection, which is the caller's to close.
        yield
    elif address := named_cluster():
        _join(address)
        try:
            yield
        finally:
            ray.shutdown()
    else:
        from raydialog.distributed.local_ray.embedded import embedded_ray

        with embedded_ray():
            yield


def _join(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} is for submitting jobs: run this with `ray job submit --`, "
            "or set it to the head's HOST:PORT on one of the cluster's nodes"
        )
    try:
        if address != "auto":  # Ray itself tries a dead address for many minutes.
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"can't join the cluster at RAY_ADDRESS={address}: {reason}") from None
