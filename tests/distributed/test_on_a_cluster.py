"""Sweeps on one autoscaling cluster, which these tests share."""

import re
import sys
from pathlib import Path

import psutil
import pytest
import requests

from raydialog import load_results
from raydialog.distributed.local_ray.processes import kill
from tests.distributed.running import (
    LONG,
    LONG_EPOCH,
    RAY,
    TUNE,
    Undisturbed,
    descendants,
    eventually,
    listening,
    on_a_private_disk,
    saved_step,
    statuses,
    write_config,
)


def test_a_job_scales_up_says_where_its_results_are_and_keeps_them(
    cluster, cluster_home, start, tmp_path, dialogues
):
    (project := tmp_path / "project").mkdir()
    (project / "own.jsonl").write_bytes(dialogues.read_bytes())
    write_config(project, "own.jsonl")
    submit = (*RAY, "job", "submit", "--working-dir", project, "--")
    sweep = ("python", "-m", "raydialog.tune", "tiny.yaml", "seed=0,1", "loss.alpha=0")
    output = start(*submit, *sweep, **cluster.environment).finish()

    out = Path(re.search(r"results in (.*)", output)[1])
    assert out == cluster_home / "raydialog" / "runs" / "tiny"
    assert list(statuses(out).values()) == ["finished"] * 2
    assert f"Best model: {out}" in output and "No available node types" not in output
    assert len(descendants(cluster.head.pid, "raylet/raylet ")) == 3


def test_the_cluster_is_on_loopback_and_wants_its_token(cluster, cluster_home):
    processes = descendants(cluster.head.pid)
    assert listening(processes) == {"127.0.0.1"}
    with requests.Session() as session:
        session.trust_env = False
        assert session.get(f"{cluster.jobs_address}/api/jobs/").status_code == 401
    # With this file in its home, the API server looks up no cloud metadata.
    servers = descendants(cluster.head.pid, "dashboard/dashboard.py")  # With its forks.
    (server,) = (each for each in servers if each.parent() not in servers)
    assert (Path(server.environ()["HOME"]) / "ray_bootstrap_config.yaml").exists()
    assert not (cluster_home / ".ray").exists()


def test_a_trial_that_no_node_could_hold_is_refused(cluster, start, tmp_path, dialogues):
    config = write_config(tmp_path, dialogues)
    output = start(*TUNE, config, "actors.cpus=3", **cluster.environment).finish(1)
    assert output.splitlines()[-1].startswith("error: a trial needs 3 CPU, which can never fit")


def test_a_folder_that_the_nodes_cannot_see_is_refused(cluster, start, tmp_path, dialogues):
    private = on_a_private_disk(tmp_path / "disk", "8m")
    config = write_config(tmp_path, dialogues)
    output = start(*private, *TUNE, config, "--out", "disk/out", **cluster.environment).finish(1)
    assert "must be a folder that they all mount" in output.splitlines()[-1]
    assert "  epoch " not in output  # No evaluation was logged.


@pytest.mark.slow
def test_the_number_of_samplers_changes_nothing(cluster, start, tmp_path, dialogues):
    config = write_config(tmp_path, dialogues, actors__extra_cpus=0)
    axes = "actors.samplers=0,1,2", "train.lag=0,2"
    start(*TUNE, config, *axes, "--out", "out", **cluster.environment).finish()
    for lag in (0, 2):
        alone = Undisturbed(tmp_path / f"lag-{lag}", dialogues, train__lag=lag)
        for count in (0, 1, 2):
            alone.check(tmp_path / "out", f"samplers={count},lag={lag},seed=0")
    assert load_results(tmp_path / "out").groupby("train.lag").nll.last().nunique() == 2


def wait_for(moment, sweep, trial):
    """At an epoch's end, that is between its evaluation and its checkpoint, or just after."""
    epoch = saved_step(trial) // LONG_EPOCH + 1
    if moment == "end":
        sweep.until((trial / f"events.out.tfevents.{epoch * LONG_EPOCH:010}").exists, pause=0.001)
    else:
        sweep.until(lambda: saved_step(trial) > epoch * LONG_EPOCH + 3, pause=0.001)


def processes_of(victim, cluster, sweep):
    if victim == "driver":
        return [sweep.process]
    actor = "Learner" if victim == "node" else victim.title()
    (process,) = descendants(cluster.head.pid, f"ray::{actor}Actor")
    return [process.parent(), *process.parent().children(True)] if victim == "node" else [process]


def no_actor_is_left(cluster):
    return not any("Actor" in line for line in descendants(cluster.head.pid, "ray::").values())


VICTIMS = ("sampler", "scorer", "learner", "node", "driver")
EVERY_DEATH = [
    pytest.param([(victim, "middle"), (victim, "end")], id=victim, marks=pytest.mark.slow)
    for victim in VICTIMS
]


@pytest.mark.parametrize(
    "deaths",
    [
        pytest.param([("sampler", "middle"), ("scorer", "end"), ("learner", "end")], id="quick"),
        *EVERY_DEATH,
    ],
)
def test_whatever_is_killed_the_numbers_are_the_same(
    cluster, start, tmp_path, dialogues, long_run, deaths
):
    eventually(lambda: no_actor_is_left(cluster))
    command = (*TUNE, write_config(tmp_path, dialogues, **LONG), "--out", "out")
    sweep, trial = start(*command, **cluster.environment), tmp_path / "out" / "seed=0"
    step = 0
    for victim, moment in deaths:
        sweep.until(lambda step=step: saved_step(trial) > step + 4, pause=0.01)
        doomed = processes_of(victim, cluster, sweep)
        wait_for(moment, sweep, trial)
        kill(doomed)
        step = saved_step(trial)
        assert step < LONG["train__epochs"] * LONG_EPOCH - 8, "it was killed too late to matter"
        if victim == "driver":
            psutil.wait_procs(doomed)
            sweep = start(*command, **cluster.environment)
    output = sweep.finish()

    long_run.check(tmp_path / "out", "seed=0")
    assert len((trial / "result.json").read_text().splitlines()) == LONG["train__epochs"]
    assert "(raylet)" not in sweep.printed
    restarts = sum(victim in ("learner", "node") for victim, _ in deaths)
    assert output.count("goes on from its checkpoint") == restarts


@pytest.mark.slow
def test_a_stopped_job_can_be_resumed(cluster, start, tmp_path, dialogues):
    out, config = tmp_path / "out", write_config(tmp_path, dialogues, loss__alpha=0)
    submit = (*RAY, "job", "submit", "--submission-id", "endless", "--")
    job = start(*submit, *TUNE, config, "train.epochs=9999", "--out", out, **cluster.environment)
    job.until(lambda: saved_step(out / "seed=0") > 7)
    second = start(*TUNE, config, "--out", out, **cluster.environment).finish(1)
    assert (
        second == f"error: another sweep is running in {out}; wait for it, or give another --out\n"
    )

    start(*RAY, "job", "stop", "endless", **cluster.environment).finish()
    job.process.wait()
    assert statuses(out) == {"seed=0": "waiting"}
    eventually(lambda: no_actor_is_left(cluster))
    epochs = saved_step(out / "seed=0") // 7 + 2
    start(*TUNE, config, f"train.epochs={epochs}", "actors.samplers=0", "--out", out).finish()
    assert load_results(out).epoch.tolist() == list(range(1, epochs + 1))


def test_a_diverged_trial_fails_alone_and_the_next_inherits_nothing(
    cluster, start, tmp_path, dialogues
):
    config = write_config(tmp_path, dialogues, actors__samplers=0)
    rates = "train.learning_rate=1e30,1e31,0.004"
    output = start(*TUNE, config, rates, "--out", "out", **cluster.environment).finish(1)
    assert list(statuses(tmp_path / "out").values()) == ["failed", "failed", "finished"]
    assert "diverged at step" in output.rpartition("epoch 2")[2].partition("trials on")[2]
    Undisturbed(tmp_path / "alone", dialogues).check(tmp_path / "out", "learning_rate=0.004,seed=0")


@pytest.mark.slow
def test_a_callers_own_connection_is_left_open_and_free_after_ctrl_c(
    cluster, start, tmp_path, dialogues
):
    write_config(tmp_path, dialogues, loss__alpha=0)
    script = """
import logging, signal, ray, raydialog
ray.init()
stop = logging.Handler()
stop.emit = lambda record: "epoch 1 " in record.getMessage() and signal.raise_signal(signal.SIGINT)
logging.getLogger("raydialog").addHandler(stop)
logging.getLogger("raydialog").setLevel(logging.INFO)
try:
    raydialog.sweep("tiny.yaml", ["seed=0,1,2", "train.epochs=9999"], "out")
except KeyboardInterrupt:
    print("states:", {group["state"] for group in ray.util.placement_group_table().values()})
"""
    output = start(sys.executable, "-c", script, **cluster.environment).finish()
    assert "states: {'REMOVED'}" in output


@pytest.mark.slow
def test_workers_that_cannot_import_raydialog_stop_the_sweep(cluster, start, tmp_path, dialogues):
    write_config(tmp_path, dialogues)
    (broken := tmp_path / "broken" / "raydialog").mkdir(parents=True)
    (broken / "__init__.py").write_text("raise ImportError('it is not installed here')")
    script = f"""
import ray, raydialog
ray.init(runtime_env={{"working_dir": {str(broken.parent)!r}}})
raydialog.sweep("tiny.yaml", ["seed=0,1"], "out")
"""
    output = start(sys.executable, "-c", script, **cluster.environment).finish(1)
    assert re.search("InputError: a learner can't start on its node: .*not installed here", output)


@pytest.mark.slow
def test_optuna_with_asha_stops_whole_settings(cluster, start, tmp_path, dialogues):
    config = write_config(tmp_path, dialogues, loss__alpha=0, train__epochs=3)
    search = "seed=0,1", "train.learning_rate=1e-5..0.05:log", "tuner.method=optuna"
    command = (*TUNE, config, *search, "tuner.draws=7", "tuner.asha=true", "--out", "out")
    start(*command, **cluster.environment).finish()
    epochs = load_results(tmp_path / "out").groupby(["train.learning_rate", "seed"]).epoch.max()
    by_seed = epochs.unstack()
    assert by_seed.shape == (7, 2) and by_seed[0].tolist() == by_seed[1].tolist()
    assert set(statuses(tmp_path / "out").values()) == {"finished", "stopped"}
    assert by_seed[0].min() < 3
