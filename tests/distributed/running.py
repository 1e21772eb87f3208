"""Running sweeps as users do, in processes of their own, and looking at what they leave."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import yaml

from raydialog.analysis.results import load_results
from tests.tiny import run_trial, tiny_settings, tiny_values, untimed

PATIENCE = 240
TUNE = (sys.executable, "-m", "raydialog.tune")
RAYDIALOG = (sys.executable, "-m", "raydialog")
RAY = (sys.executable, "-m", "ray.scripts.scripts")
# Long enough to be disturbed, with every kind of state that a checkpoint must hold.
LONG = {
    "train__epochs": 8,
    "train__batch_size": 4,
    "train__lag": 2,
    "train__checkpoint_seconds": 0.05,
    "policy__dropout": 0.1,
    "loss__estimator": "actor_critic",
    "loss__kl": 0.01,
}
LONG_EPOCH = 29  # 113 pairs in batches of 4


def write_config(folder, dialogues, **overrides):
    (folder / "tiny.yaml").write_text(yaml.safe_dump(tiny_values(dialogues, **overrides)))
    return folder / "tiny.yaml"


def plain_environment(home):
    """A user's who has set up nothing for Ray, so that the product's own start-up is tested."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return kept | {"HOME": str(home)}


class Command:
    def __init__(self, arguments, folder, environment):
        self._logs = [folder / f"{time.monotonic_ns()}.{name}" for name in ("err", "out")]
        with self._logs[0].open("w") as errors, self._logs[1].open("w") as printed:
            self.process = psutil.Popen(
                list(map(str, arguments)),
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=printed,
                stderr=errors,
                start_new_session=True,
            )

    @property
    def output(self):
        """Standard error, and then standard output."""
        return "".join(log.read_text() for log in self._logs)

    @property
    def printed(self):
        return self._logs[1].read_text()

    def until(self, condition, pause=0.1):
        def met():
            ended, found = self.process.poll() is not None, condition()
            assert found or not ended, self.output
            return found

        return eventually(met, pause)

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.output
        return self.output


def eventually(condition, pause=0.1, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def descendants(pid, title=""):
    """With their command lines."""
    found = {}
    for process in alive(psutil.Process(pid).children(recursive=True)):
        with suppress(psutil.Error):
            if title in (line := " ".join(process.cmdline())):
                found[process] = line
    return found


def listening(processes):
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            hosts |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return {host.removeprefix("::ffff:") for host in hosts}


def on_a_private_disk(folder, size):
    """The start of a command that alone sees a new, empty disk in `folder`."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
        return prefix
    pytest.skip("this system gives users no mount namespaces")


def statuses(out):
    trials = json.loads((out / "sweep.json").read_text())["trials"]
    return {trial["name"]: trial["status"] for trial in trials}


def saved_step(trial):
    names = " ".join(file.name for file in (trial / "checkpoints").glob("step-*"))
    return max(map(int, re.findall(r"step-(\d+)", names)), default=0)


def state_of(trial):
    """The last checkpoint's weights, optimiser, baseline and critics, and the best model."""
    from raydialog.storage import Location
    from raydialog.training.checkpoints import load_checkpoint

    trial = Location.of(trial)
    arrays = load_checkpoint(trial / "checkpoints").arrays
    learner = {name: array.tobytes() for name, array in arrays.items() if "learner/" in name}
    return learner, (trial / "model" / "model.safetensors").read()


class Undisturbed:
    """The same trial, run from start to end in this process."""

    def __init__(self, folder, dialogues, **overrides):
        self._rows = untimed(run_trial(tiny_settings(dialogues, **overrides), folder).rows)
        self._state = state_of(folder)

    def check(self, out, trial, but=()):
        from raydialog.storage import Location

        table = load_results(out).query("trial == @trial").astype(object)
        names = [name for name in self._rows[0] if name not in but]
        rows = table.where(table.notna(), None)[names].to_dict("records")
        assert rows == [{k: v for k, v in row.items() if k not in but} for row in self._rows]
        assert state_of(Location.of(out) / trial) == self._state
