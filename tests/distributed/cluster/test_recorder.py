import pytest

from raydialog.distributed.cluster.recorder import (
    FIGURE,
    TIMELINE,
    ClusterUse,
    Snapshot,
    read_timelines,
    save_timelines,
)
from raydialog.errors import InputError
from raydialog.storage import Location

SAMPLES = [
    Snapshot(0, nodes=0, cpus=0, reserved_cpus=0, running=0, waiting=0, driver=False),
    Snapshot(1, nodes=0, cpus=0, reserved_cpus=0, running=0, waiting=3, driver=True),
    Snapshot(5, nodes=2, cpus=4, reserved_cpus=4, running=2, waiting=1, driver=True),
    Snapshot(15, nodes=1, cpus=2, reserved_cpus=0, running=0, waiting=0, driver=False),
    Snapshot(20, nodes=0, cpus=0, reserved_cpus=0, running=0, waiting=0, driver=False),
]


def test_a_worked_summary():
    # The sweep ran from 1 to 15. 2 x 10 + 1 x 5 node-seconds; 4 x 10 of 4 x 10 + 2 x 5 CPU-seconds.
    assert ClusterUse.of("a", SAMPLES) == ClusterUse("a", 2, 14, 25, 0.8)


def test_timelines_are_saved_drawn_and_read_again(tmp_path):
    out, timelines = Location.of(tmp_path), {r"$\costly$": SAMPLES, "short": SAMPLES[:1]}
    save_timelines(out, timelines)
    assert read_timelines(out) == timelines
    assert (out / FIGURE).read().startswith(b"\x89PNG")
    (out / TIMELINE).write(b"something else")
    with pytest.raises(InputError, match="damaged"):
        read_timelines(out)
