"""The same sweep, as a job on one local cluster after another."""

import logging
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ray.job_submission import JobStatus, JobSubmissionClient

from raydialog.config.loading import load_experiment
from raydialog.distributed.cluster.local import LocalCluster, Shape, local_cluster
from raydialog.distributed.cluster.recorder import Timelines, read_timelines
from raydialog.distributed.local_ray.processes import environment
from raydialog.distributed.resources import Capacity, Node, bundles
from raydialog.errors import InputError
from raydialog.storage import Location
from raydialog.sweeps.lock import claimed
from raydialog.training.task import Tasks

log = logging.getLogger(__name__)


def run_experiment(
    config: str, overrides: Sequence[str], shapes: Sequence[Shape], out: Location
) -> Timelines:
    settings = load_experiment(config, overrides).settings
    for shape in shapes:
        bundles(settings, Capacity([Node(shape.cpus)] * shape.workers))
    with claimed(out):
        if any(not name.startswith(".") for name in out.names()):
            raise InputError(f"{out} is not empty, and a sweep that resumed would seem fast")
        Tasks().of(settings)  # So that the first cluster isn't the one to fill the cache.
        for number, shape in enumerate(shapes, start=1):
            label = ",".join(f"{key}={value:g}" for key, value in shape)
            log.info("[%d of %d] %s", number, len(shapes), label)
            with local_cluster(shape) as cluster, _recorded(cluster, out, label, shape):
                arguments = [config, *overrides, "--out", str(out / label)]
                _run_job(cluster, [sys.executable, "-m", "raydialog.tune", *arguments])
    return read_timelines(out)


@contextmanager
def _recorded(cluster: LocalCluster, out: Location, label: str, shape: Shape) -> Iterator[None]:
    """Record the cluster from another process, as Ray allows a process only one token."""
    options = ["--out", str(out), "--label", label, "--linger", str(shape.idle_seconds + 60)]
    with subprocess.Popen(
        [sys.executable, "-m", "raydialog", "cluster", "record", str(out / label), *options],
        env=os.environ | cluster.environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as recorder:
        assert recorder.stderr
        said = ""
        try:
            for said in recorder.stderr:
                if said.startswith("Recording"):
                    break
            yield
            said += recorder.stderr.read()
            if recorder.wait():
                raise InputError(f"the recorder failed: {_last_line(said)}")
        finally:
            recorder.kill()


def _run_job(cluster: LocalCluster, command: list[str]) -> None:
    with environment(cluster.environment):
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        jobs = JobSubmissionClient(cluster.jobs_address, headers=token)
    job = jobs.submit_job(entrypoint=shlex.join(command))
    while not (status := jobs.get_job_status(job)).is_terminal():
        time.sleep(1)
    if status != JobStatus.SUCCEEDED:
        lines = jobs.get_job_logs(job).splitlines()
        errors = [line for line in lines if line.startswith("error: ") or " failed: " in line]
        raise InputError(f"the sweep failed: {(errors or lines or [status])[-1]}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
