"""The count of looks at a sweep's test split: verdicts that each give noise another chance.

The driver records its own looks in the manifest. `report --by` records each of its looks as an
empty file in `LOOKS`, so it never rewrites a file that a running driver owns.
"""

import logging

from raydialog import fingerprints
from raydialog.analysis.results import LOOKS
from raydialog.analysis.sweeps import Sweep
from raydialog.storage import reason

log = logging.getLogger(__name__)

_SUFFIX = ".look"


def count_looks(sweep: Sweep, metric: str | None) -> int:
    """Return the number of looks at `sweep`, including one by `metric` even if it isn't stored."""
    names = {name for name in (sweep.out / LOOKS).names() if name.endswith(_SUFFIX)}
    if metric and (name := _get_file_name(sweep, metric)):
        names.add(name)
    return len(sweep.manifest.looks) + len(names)


def record_look(sweep: Sweep, metric: str) -> None:
    """Store a look by `metric`. A sweep that can't be written to only logs a warning."""
    if name := _get_file_name(sweep, metric):
        try:
            (sweep.out / LOOKS / name).write(b"")
        except OSError as error:
            log.warning("can't record this look in %s: %s", sweep.out / LOOKS, reason(error))


def _get_file_name(sweep: Sweep, metric: str) -> str | None:
    """Return the name for the current models ranked by `metric`; None for the driver's own look."""
    if metric == sweep.manifest.select:
        return None
    return fingerprints.of_texts(metric, *sweep.manifest.looks[-1:])[:16] + _SUFFIX
