"""`raydialog cluster local` and `experiment`, each with a cluster of its own."""

import re
import socket
from pathlib import Path

import pandas as pd
import pytest

from tests.distributed.running import RAYDIALOG, alive, descendants, write_config

CLUSTER = (*RAYDIALOG, "cluster")
SUBMIT = """
. ./printed.sh
python -m ray.scripts.scripts job submit -- printenv RAYDIALOG_DATA RAY_ADDRESS
"""


def test_a_local_cluster_says_how_to_submit_and_ends_only_its_own_processes(start, tmp_path):
    bystander = start("sleep", "600")
    cluster = start(*CLUSTER, "local", "--port", "0", RAYDIALOG_DATA="corpora")
    cluster.until(lambda: "ray job submit" in cluster.output)
    (tmp_path / "printed.sh").write_text(cluster.output)
    job = start("sh", "-ec", SUBMIT.replace("python", RAYDIALOG[0])).finish()
    address = re.search("RAY_ADDRESS=(.*)", cluster.output)[1]
    assert f"\n{tmp_path / 'corpora'}\n{address}\n" in job
    folder = Path(re.search(r"cat (\S+)/token", cluster.output)[1])
    # Without this, the job's address would be right only while no other Ray runs.
    assert (folder / "ray_current_cluster").read_text() == address

    started = descendants(cluster.process.pid)
    cluster.process.terminate()
    cluster.finish()
    assert alive([*started, bystander.process]) == [bystander.process]
    assert not folder.exists()


def test_a_port_that_is_taken_is_one_line(start):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        output = start(*CLUSTER, "local", "--port", ours.getsockname()[1]).finish(1)
    assert re.fullmatch(r"error: can't listen on port \d+: .*; give another --port\n", output)


@pytest.mark.slow
def test_the_experiment_goes_from_no_workers_to_two_and_back(start, tmp_path, dialogues):
    sweep = write_config(tmp_path, dialogues), "seed=0,1,2,3", "loss.alpha=0", "train.epochs=20"
    shapes = "--workers", "2", "--idle-seconds", "3"
    output = start(*CLUSTER, "experiment", *sweep, *shapes, "--out", "out").finish()
    timeline = pd.read_parquet(tmp_path / "out" / "timeline.parquet")
    assert (timeline.nodes.iloc[0], timeline.nodes.max(), timeline.nodes.iloc[-1]) == (0, 2, 0)
    assert timeline.waiting.max() == 4 and timeline.running.max() >= 1
    assert str(tmp_path / "out" / "autoscaling.png") in output

    measured = tmp_path / "out" / timeline.label[0]
    plan = start(*CLUSTER, "plan", *sweep, "--measured", measured, "--nodes", "1,2").finish()
    assert plan.startswith("Estimates for 4 trials of 1 CPU")
