"""A real autoscaling Ray cluster with a job server, whose nodes are processes on this machine."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from raydialog.config.section import Section
from raydialog.distributed.local_ray import processes
from raydialog.errors import InputError
from raydialog.storage import user_path

HEAD_TYPE = "ray.head.default"
HEAD_ID = "f" * 51 + "00000"  # Ray's provider of local nodes expects this and the type.
_PATHS = ("RAYDIALOG_DATA", "RAYDIALOG_CACHE")


class Shape(Section):
    """What the autoscaler may do."""

    workers: int = Field(2, ge=1, le=64)
    """The most workers that may be up at once."""
    cpus: PositiveInt = 1
    """The CPUs of each worker."""
    idle_seconds: PositiveFloat = 30.0
    upscaling_speed: PositiveFloat = 1.0
    """Workers that may be starting, as a multiple of those that are up."""


@dataclass(frozen=True)
class LocalCluster:
    address: str
    jobs_address: str
    token_file: Path
    head: "subprocess.Popen[str]"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make `ray job submit` and raydialog's commands use this cluster."""
        return processes.LOOPBACK_ONLY | {
            "RAY_ADDRESS": self.address,
            "RAY_API_SERVER_ADDRESS": self.jobs_address,
            "RAY_AUTH_TOKEN": self.token_file.read_text(),
        }


@contextmanager
def local_cluster(shape: Shape, port: int = 0) -> Iterator[LocalCluster]:
    """Run a cluster whose job server is on `port`, or any free one. It ends with this process."""
    jobs_port, gcs_port = _free_port(port), _free_port(0)
    with processes.ray_folder() as folder:
        (token_file := folder / "token").write_text(secrets.token_hex(32))
        config = _autoscaling_config(shape, gcs_port, folder)
        (folder / "cluster.yaml").write_text(json.dumps(config))
        module, log_file = "raydialog.distributed.cluster.head", folder / "head.log"
        with (
            log_file.open("w") as log,
            subprocess.Popen(
                [sys.executable, "-m", module, str(folder), str(gcs_port), str(jobs_port)],
                env=_head_environment(token_file.read_text()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            ) as head,
        ):
            assert head.stdout
            try:
                if "ready\n" not in head.stdout:
                    reason = log_file.read_text().strip().rpartition("\n")[2]
                    raise InputError(f"the local cluster didn't start: {reason}")
                jobs_address = f"http://127.0.0.1:{jobs_port}"
                yield LocalCluster(f"127.0.0.1:{gcs_port}", jobs_address, token_file, head)
            finally:
                head.communicate()  # The end of its input is what stops it.


def _autoscaling_config(shape: Shape, gcs_port: int, folder: Path) -> dict[str, Any]:
    store = {"object_store_memory": processes.object_store_bytes(shape.workers + 1)}
    commands = ["initialization", "setup"]
    commands += [f"{node}_{job}" for node in ("head", "worker") for job in ("setup", "start_ray")]
    worker = {"CPU": shape.cpus, **store, **processes.NO_TPUS}
    return {
        "cluster_name": "raydialog-local",
        "max_workers": shape.workers,
        "idle_timeout_minutes": shape.idle_seconds / 60,
        "upscaling_speed": shape.upscaling_speed,
        "provider": {
            "type": "external",
            "module": "raydialog.distributed.cluster.head.LocalNodes",
            "folder": str(folder),
            "gcs_address": f"127.0.0.1:{gcs_port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
        },
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            HEAD_TYPE: {"resources": {"CPU": 0, **store}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "max_workers": shape.workers},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }


def _head_environment(token: str) -> dict[str, str]:
    """The head's environment, with absolute paths, as jobs inherit it and run elsewhere."""
    inherited = {
        name: str(user_path(value).absolute()) if name in _PATHS and value else value
        for name, value in os.environ.items()
        if name not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")
    }
    return {
        **inherited,
        **processes.LOOPBACK_ONLY,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "RAY_AUTH_TOKEN": token,
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
    }


def _free_port(wanted: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as server:
            return server.getsockname()[1]
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"can't listen on port {wanted}: {reason}; give another --port") from None
