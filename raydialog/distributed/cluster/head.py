"""The process behind a local cluster, and its nodes. When its input ends, it ends all of them.

`ray start` would do less: it reports its use, and only `ray stop`, which ends every Ray process on
the machine, is sure to end its workers.
"""

import os
import shutil
import signal
import site
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml
from ray._private import parameter
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from raydialog.distributed.cluster.local import HEAD_TYPE
from raydialog.distributed.local_ray.processes import NO_TPUS, environment, kill, patched


class LocalNodes(FakeMultiNodeProvider):
    """Ray's own provider, with a folder for each node.

    In a shared one, each new node would delete a job's working directory to unpack it again.
    """

    def _create_node_with_resources_and_labels(self, *arguments: Any) -> None:
        with self.lock:
            folder = Path(self.provider_config["folder"]) / str(self._next_node_id)
            in_its_folder = partial(parameter.RayParams, temp_dir=str(folder))
            with patched(parameter, "RayParams", in_its_folder):
                super()._create_node_with_resources_and_labels(*arguments)


class _Head(Node):
    def start_api_server(self, **options: Any) -> None:
        """Start the server in a home with a launcher's config, so that it asks no cloud address.

        Only it gets this home: jobs keep the user's, with its caches and their results.
        """
        (Path(self.temp_dir) / "ray_bootstrap_config.yaml").write_text("{}")
        with environment({"HOME": self.temp_dir, "PYTHONUSERBASE": site.getuserbase()}):
            super().start_api_server(**options)


def serve(folder: Path, gcs_port: int, jobs_port: int) -> None:
    config = folder / "cluster.yaml"
    resources = yaml.safe_load(config.read_text())["available_node_types"][HEAD_TYPE]["resources"]
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        gcs_server_port=gcs_port,
        num_cpus=0,
        num_gpus=0,
        resources=dict(NO_TPUS),
        object_store_memory=resources["object_store_memory"],
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=jobs_port,
        dashboard_agent_listen_port=0,
        autoscaling_config=str(config),
        temp_dir=str(folder),
    )
    try:
        # A cluster that says it is from `ray.init` doesn't report that reports are off.
        node = _Head(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        # Without this file, a job is given the address of any Ray that runs on the machine.
        write_ray_address(node.gcs_address, str(folder))
        print("ready", flush=True)
        sys.stdin.read()
    finally:
        _end_what_we_started()
        if os.getppid() != _PARENT:  # It was killed, and can't tidy up.
            shutil.rmtree(folder, ignore_errors=True)


def _end_what_we_started() -> None:
    """Kill our descendants, and the orphans of dead nodes, which are still in our session."""
    while True:
        found = set(psutil.Process().children(recursive=True))
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                    found.add(process)
        if not (alive := [process for process in found if _is_alive(process)]):
            return
        kill(alive)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    _PARENT = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
