"""The driver's part in Tune's loop, without starting Ray."""

import signal
from types import SimpleNamespace

import pytest

from raydialog.distributed.tuning import SweepStopper, _delete_unused_pickles
from raydialog.storage import Location


def test_only_tunes_unused_pickles_are_deleted(tmp_path):
    unused = ["tuner.pkl", "trainable.pkl", "seed=0/params.pkl", "seed=0/error.pkl"]
    unused += [
        "searcher-state-2026-01-02_03-04-05.pkl",
        "search_gen_state-2026-01-02_03-04-05.json",
    ]
    expected = {"experiment_state-2026-01-02_03-04-05.json", "seed=0/result.json"}
    expected |= {"notes.pkl", "other/params.pkl"}
    out = Location.of(tmp_path)
    for name in (*unused, *expected):
        (out / name).write(b"")
    _delete_unused_pickles(SimpleNamespace(out=out), SimpleNamespace(records={"seed=0": None}))
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")} == expected


def test_a_second_interrupt_forces_the_stop_and_a_third_raises():
    stopper = SweepStopper()
    with stopper.on_signals():
        signal.raise_signal(signal.SIGINT)
        assert stopper.stop_all() and not stopper.is_forced
        signal.raise_signal(signal.SIGINT)
        assert stopper.is_forced
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
