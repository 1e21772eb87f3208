import pytest

import raydialog
from raydialog.config.loading import load_experiment
from raydialog.distributed.cluster.estimates import Fleet, Forecast, Workload, estimate, measure
from raydialog.storage import Location
from raydialog.sweeps.earlier import TIMINGS, SweepTimings, TrialTimings, read_timings
from tests.distributed.running import write_config

WORK = Workload([[10, 30, 10, 10]], lead=5, warm_up=2, closing=1)


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        (Fleet(1), Forecast(5 + 62 + 1, 62)),
        # One node runs 10, 10 and 10, and the other 30.
        (Fleet(2), Forecast(5 + 32 + 1, 32 + 32)),
        (Fleet(1, trials_per_node=2), Forecast(5 + 32 + 1, 32)),
        # Only four nodes are started, each paid for while it boots and idles.
        (Fleet(99, boot_seconds=60, idle_seconds=40), Forecast(5 + 60 + 32 + 1, 68 + 4 * 100)),
    ],
)
def test_worked_estimates(fleet, expected):
    assert estimate(WORK, fleet) == expected


def test_a_round_waits_for_the_slowest_of_the_one_before():
    assert estimate(Workload([[1, 9], [1, 1]], 0, 0, 0), Fleet(2)).seconds == 9 + 1


def test_thousands_of_trials_go_at_the_measured_pace(tmp_path, dialogues, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    config, out = (
        write_config(tmp_path, dialogues, actors__samplers=0),
        Location.of(tmp_path / "out"),
    )
    raydialog.train(config, ["train.max_steps=3"], str(out))
    assert read_timings(out).trials["seed=0"].step > 0
    trials = {"seed=0": TrialTimings(cpus=2, warm_up=4, opening=1, step=0.5, evaluation=3)}
    (out / TIMINGS).write(SweepTimings(lead=9, closing=2, trials=trials).model_dump_json().encode())

    more = {"seed": range(1000), "loss.alpha": [0.1, 1], "train.epochs": 10}
    found = measure(load_experiment(config, more), out)
    # An epoch in batches of 16 is 8 steps: 1 + 10 x (8 x 0.5 + 3) = 71 s, 20 times on each node.
    assert (found.trials, found.unmeasured) == (2000, [])
    assert estimate(found.workload, Fleet(100)) == Forecast(9 + 4 + 1420 + 2, 100 * 1424)
    wider = measure(load_experiment(config, ["policy.width=16,32", "loss.alpha=0,1"]), out)
    assert wider.unmeasured == ["loss.alpha", "policy.width"]
