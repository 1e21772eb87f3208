"""The Ray that a sweep starts for itself when no cluster is named."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import grpc
import pytest
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc
from ray.tune import ExperimentAnalysis
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raydialog import load, load_results
from tests.distributed.running import (
    LONG,
    TUNE,
    Undisturbed,
    alive,
    descendants,
    eventually,
    listening,
    on_a_private_disk,
    saved_step,
    statuses,
    write_config,
)
from tests.tiny import run_trial, tiny_settings

TWO_SWEEPS = """
import logging, os, sys
import ray, ray.tune
import raydialog

class Pause(logging.Handler):
    def emit(self, record):
        if any(text in record.getMessage() for text in ("seed=0  epoch 1", "0.5,seed=1  epoch 3")):
            print("paused", "torch" in sys.modules, flush=True)
            input()

logging.getLogger("raydialog").addHandler(Pause())
logging.getLogger("raydialog").setLevel(logging.INFO)
raydialog.sweep("tiny.yaml", {"seed": [0], "loss.alpha": [0], "actors.samplers": 1}, "out")
print("first", raydialog.load_results("out").train_seconds.tolist())
more = {"seed": [0, 1], "loss.alpha": [0, 0.5], "train.epochs": 3}
print(raydialog.sweep("tiny.yaml", more, "out").summary)
assert not ray.is_initialized() and "RAY_AUTH_TOKEN" not in os.environ
"""
CALLABLES = """
import raydialog
from tests.test_api import ROWS, SMALL, right

def scaled(by):
    return lambda completions, answer: [by * score for score in right(completions, answer)]

for samplers in (0, 1):
    rewards, where = [right, scaled(2)], {"actors.samplers": samplers}
    raydialog.train(SMALL, where, f"out{samplers}", data=ROWS, rewards=rewards)
"""
# The API server, whose dashboard.py looks up cloud metadata and reports usage, is not among them.
EXPECTED = re.compile(r"gcs_server |raylet |log_monitor\.py|agent|local_ray\.|_worker\.py|^ray::")


def check_is_private(driver):
    processes = descendants(driver.pid)
    assert [line for line in processes.values() if not EXPECTED.search(line)] == []
    assert listening([driver, *processes]) == {"127.0.0.1"}
    address = re.search(r"--gcs-address=(127\.0\.0\.1:\d+)", " ".join(processes.values()))[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        jobs = gcs_service_pb2_grpc.JobInfoGcsServiceStub(channel)
        with pytest.raises(grpc.RpcError) as refusal:
            jobs.GetAllJobInfo(gcs_service_pb2.GetAllJobInfoRequest(), timeout=30)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert "token" in refusal.value.details().lower()
    return processes


def test_two_sweeps_in_one_process_are_private_and_the_second_extends_the_first(
    start, tmp_path, home, dialogues
):
    write_config(tmp_path, dialogues)
    script, out, started = start(sys.executable, "-c", TWO_SWEEPS), tmp_path / "out", {}
    for pause in (1, 2, 3):
        script.until(lambda pause=pause: script.output.count("paused") == pause)
        started |= check_is_private(script.process)
        actors = set(re.findall(r"ray::(\w+Actor)", " ".join(started.values())))
        if pause == 1:
            assert actors == {"LearnerActor"}, "α = 0 needs no sampler"
            assert "paused False" in script.output, "the driver starts without torch"
        os.write(script.process.stdin.fileno(), b"\n")
    output = script.finish()

    assert actors == {"LearnerActor", "SamplerActor", "ScorerActor"}
    assert alive(started) == []
    assert [path.name for path in home.iterdir() if "ray" in path.name] == []
    results = load_results(out)
    before = json.loads(re.search(r"first (.*)", output)[1])
    assert results.query("trial == 'alpha=0,seed=0'").train_seconds.tolist()[:2] == before
    for name, seed, alpha in [("alpha=0,seed=0", 0, 0), ("alpha=0.5,seed=1", 1, 0.5)]:
        same = {"seed": seed, "loss__alpha": alpha, "train__epochs": 3}
        Undisturbed(tmp_path / name, dialogues, **same).check(out, name)

    assert not list(out.rglob("*.pkl"))
    tunes = ExperimentAnalysis(str(out), default_metric="score", default_mode="max")
    assert len(tunes.trials) == 4
    for trial in tunes.trials:
        nll = results[results.trial == str(trial)].nll.tolist()
        assert tunes.trial_dataframes[trial.trial_id].nll.tolist() == nll
        events = EventAccumulator(trial.path).Reload().Scalars("nll")
        assert [event.value for event in events] == pytest.approx(nll)
        assert Path(tunes.get_best_checkpoint(trial).path) == out / str(trial) / "model"
    assert load(tunes.best_checkpoint.path)


def test_a_sweep_that_is_interrupted_then_killed_leaves_no_process_and_loses_nothing(
    start, tmp_path, dialogues, long_run
):
    command = (*TUNE, write_config(tmp_path, dialogues, actors__samplers=1, **LONG), "--out", "out")
    trial = tmp_path / "out" / "seed=0"
    for number, code in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        sweep, step = start(*command), saved_step(trial) + 30
        sweep.until(lambda step=step: saved_step(trial) > step, pause=0.01)
        started = descendants(sweep.process.pid)
        if number == signal.SIGINT:
            os.killpg(sweep.process.pid, number)  # As a terminal does.
            output = sweep.finish(code)
            assert "The same command goes on" in output and "Traceback" not in output
            assert statuses(tmp_path / "out") == {"seed=0": "waiting"}
        else:
            sweep.process.kill()
            sweep.finish(code)
        # Left to themselves, some would stay for a minute.
        eventually(lambda started=started: not alive(started), patience=30)
    start(*command, "actors.samplers=0").finish()
    long_run.check(tmp_path / "out", "seed=0")


@pytest.mark.slow
def test_a_disk_that_fills_stops_the_sweep_with_one_line(start, tmp_path, dialogues):
    small = on_a_private_disk(tmp_path / "disk", "1m")
    config = write_config(tmp_path, dialogues, loss__alpha=0)
    seeds = f"seed={','.join(map(str, range(20)))}"
    keeping = ("sh", "-c", '"$@"; status=$?; cp -r disk/out moved; exit $status', "sh")
    output = start(*small, *keeping, *TUNE, config, seeds, "--out", "disk/out").finish(1)
    assert "error: can't write to" in output.splitlines()[-1] and "No space left" in output
    assert "Traceback" not in output
    assert "finished" in (found := statuses(tmp_path / "moved").values()) and "failed" not in found

    start(*TUNE, config, seeds, "--out", "moved").finish()
    assert len(load_results(tmp_path / "moved")) == 20 * 2


KILLS_ITS_LEARNER = """import psutil

def reward(contexts, references, responses):
    for parent in psutil.Process().parents():
        if "LearnerActor" in " ".join(parent.cmdline()):
            parent.kill()
    return [0.0] * len(responses)
"""


@pytest.mark.slow
def test_a_trial_whose_learner_dies_every_time_fails(start, tmp_path, dialogues):
    (tmp_path / "killer.py").write_text(KILLS_ITS_LEARNER)
    config = write_config(tmp_path, dialogues, actors__samplers=0)
    reward = ("reward.kind=function", "reward.function=killer.py:reward")
    output = start(*TUNE, config, *reward, "--out", "out", RAY_ADDRESS="local").finish(1)
    assert output.count("goes on from its checkpoint") == 10
    assert "restarted again and again" in output
    assert statuses(tmp_path / "out") == {"seed=0": "failed"}


@pytest.mark.slow
def test_closures_from_python_give_the_same_model_on_actors(start, tmp_path):
    start(sys.executable, "-c", CALLABLES, PYTHONPATH=str(Path(__file__).parents[3])).finish()
    here, there = (tmp_path / out / "seed=0/last/model.safetensors" for out in ("out0", "out1"))
    assert here.read_bytes() == there.read_bytes()
    assert (tmp_path / "out1/seed=0/result.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "model"])
def test_conversations_give_the_same_weights_whatever_is_killed(start, tmp_path, dialogues, kind):
    (tmp_path / "own.py").write_text(
        "def user(messages, rng):\n    return rng.choice(['w1 w2', 'w3', 'w4 w5', None])\n"
    )
    partner = {"partner__function": f"{tmp_path}/own.py:user"}
    if kind == "model":
        run_trial(tiny_settings(dialogues, loss__alpha=0), tmp_path / "user")
        partner = {"partner__model": f"{tmp_path}/user/last"}
    values = LONG | partner | {"partner__max_turns": 3, "reward__kind": "repetition"}
    values |= {"train__lag": 1, "train__select": "sampled_reward"}
    config = write_config(tmp_path, dialogues, **values)
    command = (*TUNE, config, "actors.samplers=2", "actors.extra_cpus=0", "--out", "out")
    sweep, trial = start(*command), tmp_path / "out" / "seed=0"
    for title in ("SamplerActor", "ScorerActor", "LearnerActor"):
        step = saved_step(trial) + 5
        sweep.until(lambda step=step: saved_step(trial) > step, pause=0.01)
        next(iter(descendants(sweep.process.pid, f"ray::{title}"))).kill()
    sweep.finish()
    Undisturbed(tmp_path / "undisturbed", dialogues, **values).check(tmp_path / "out", "seed=0")
