"""A job on hosts that share nothing but a network."""

import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import ray

from raydialog.distributed.notices import cause_of
from tests.distributed.hosts import BUCKET, HEAD, WORKERS, Hosts
from tests.distributed.running import LONG, RAY, Undisturbed, statuses, write_config

MAKE_BUCKET = f"""
import boto3
boto3.client("s3", "us-east-1", endpoint_url="http://{HEAD}:9000").create_bucket(Bucket="ours")
"""
DOWNLOAD = f"""
import pathlib, pyarrow.fs as fs
store, path = fs.FileSystem.from_uri({BUCKET!r})
for found in store.get_file_info(fs.FileSelector(path, recursive=True)):
    if found.is_file:
        pathlib.Path(found.path).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(found.path).write_bytes(store.open_input_stream(found.path).read())
"""
SETTINGS = LONG | {"train__epochs": 4, "train__checkpoint_seconds": 2}


ROOT = Path(__file__).parents[2]
OLDEST_RAY = re.search(r'"ray\[.*\]>=([\d.]+),', (ROOT / "pyproject.toml").read_text())[1] + ".0"


@pytest.fixture(params=[ray.__version__, OLDEST_RAY], ids=["installed", "oldest"])
def hosts(request, tmp_path, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    if request.param != ray.__version__:
        install = (sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site)
        subprocess.run([*install, f"ray=={request.param}"], check=True)
    with closing(Hosts(tmp_path, PYTHONPATH=f"{site}:{ROOT}")) as hosts:
        assert request.param in hosts.run(*RAY, "--version").finish()
        assert hosts.run("ip", "route").finish().split()[::9] == ["10.77.0.0/24"]
        for group in ([HEAD], WORKERS):
            for host in list(map(hosts.boot, group)):
                host.until(lambda host=host: "Ray runtime started" in host.output)
        yield hosts


def epochs(job):
    return len(re.findall(r"seed=\d  epoch", job.output))


@pytest.mark.slow
def test_a_job_outlasts_a_lost_worker_and_a_partition(hosts, tmp_path, dialogues):
    (project := tmp_path / "project").mkdir()
    (project / "own.jsonl").write_bytes(dialogues.read_bytes())
    write_config(project, "own.jsonl", **SETTINGS)
    hosts.run(sys.executable, "-c", MAKE_BUCKET).finish()
    submit = (*RAY, "job", "submit", "--address", f"http://{HEAD}:8265", "--working-dir", project)
    # With a second sampler, a trial takes the one CPU of each worker.
    sweep = ("tiny.yaml", "seed=0,1", "actors.samplers=2", "--out", BUCKET)
    job = hosts.run(*submit, "--", "python", "-m", "raydialog.tune", *sweep)

    job.until(lambda: epochs(job))
    (killed,) = set(WORKERS) - {hosts.host_of("ray::LearnerActor")}
    hosts.kill(killed)
    hosts.boot(killed)
    job.until(lambda: f"{killed} was lost" in job.output)
    reached = epochs(job)
    job.until(lambda: epochs(job) > reached)

    hosts.link(cut_off := hosts.host_of("ray::LearnerActor"), "down")
    time.sleep(40)
    job.until(lambda: f"{cut_off} was lost" in job.output)  # Ray may be patient for longer.
    hosts.link(cut_off, "up")
    for reached in range(epochs(job), 2 * SETTINGS["train__epochs"] - 1):
        job.until(lambda reached=reached: epochs(job) > reached)
    log = job.finish()

    hosts.run(sys.executable, "-c", DOWNLOAD).finish()
    out = tmp_path / "ours" / "sweep"
    assert list(statuses(out).values()) == ["finished"] * 2
    for seed in (0, 1):
        alone = Undisturbed(tmp_path / f"alone-{seed}", dialogues, seed=seed, **SETTINGS)
        alone.check(out, f"seed={seed}")
    assert re.findall(r"The node (\S+) was lost", log) == [killed, cut_off]
    assert {*re.findall("goes on from its checkpoint, after: (.*)", log)} == {cause_of("")}
    assert not re.search(r"Traceback|StackTrace|raylet|gcs_server|\.cc:\d|0x[0-9a-f]{6}", log), log
