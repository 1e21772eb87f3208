"""What a sweep's log says when something in the cluster fails."""

import logging
import re
import time

import ray

from raydialog.terminal import printable

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2
_UNEXPECTED, _PRE_EMPTED = 2, 3  # Ray's reasons for a node's death. The others are scaling down.
_LOSS = re.compile(r"\bray\.exceptions\.(ActorDied|ActorUnavailable|OwnerDied|\w+Lost)Error")


def exception_in(failure: str) -> str | None:
    """The exception that ends Tune's record of a failure. None if a process died instead."""
    is_loss = _LOSS.search(failure) and "raised in its creation task" not in failure
    if is_loss or '  File "' not in failure or "ray.exceptions.OutOfMemoryError" in failure:
        return None
    return printable(failure.rpartition("\n")[2])


def cause_of(failure: str) -> str:
    """Tune's record of a failure, in a line."""
    if "running low on memory" in failure:
        return "its node ran out of memory"
    return exception_in(failure) or "the loss of one of its actors or nodes"


class LostNodes:
    """Names each node that dies while we watch, unless it was ended on purpose."""

    def __init__(self) -> None:
        self._dead = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
        self._next_look = 0.0

    def report(self) -> None:
        if time.monotonic() < self._next_look:
            return
        for node in ray.nodes():
            if not node["Alive"] and node["NodeID"] not in self._dead:
                self._dead.add(node["NodeID"])
                if node["DeathReason"] in (_UNEXPECTED, _PRE_EMPTED):
                    log.warning(
                        "The node %s was lost (%s)",
                        node["NodeManagerAddress"],
                        node["DeathReasonMessage"],
                    )
        self._next_look = time.monotonic() + _LOOK_SECONDS
