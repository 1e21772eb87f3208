"""Everything that uses Ray: actors, Tune, resources, clusters and RLlib."""

import os

# What Ray prints when a node is lost, which `notices.py` says in a line. The nodes' own logs keep
# all of it, and its warnings about memory and disks still reach ours.
_NOISE = (
    r"^Task \S+ failed\. There are \S+ retries remaining",
    r"^The node with node id: \w+ .* has been marked dead",
    r"^\[[\d :,-]+ [WEC] \d+ \d+\] (?!.*(memory|% full))",  # A line from its C++ logger.
    r"^\*\*\* StackTrace Information",
    r"\) \[0x[0-9a-f]+\]",  # A frame of that trace.
    r"^\s*$",  # The lines around it.
)

# Ray reads these when it is imported. Without the first, a full cluster says every second, of every
# waiting trial, that it can never run.
os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "|".join(_NOISE))
