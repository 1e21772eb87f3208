"""The Ray that a sweep starts when it is given no cluster. It listens on loopback only."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import ray
from ray._private import ray_constants
from ray._private import utils as ray_utils
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from raydialog.distributed.local_ray import processes

# Ray reads its token once in a process, so every head that this process starts shares one.
_TOKEN = secrets.token_hex(32)


def cpus_and_gpus() -> tuple[float, float]:
    """What an embedded Ray will find on this machine."""
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    cpus = ray_utils.get_num_cpus(override_docker_cpu_warning=True)
    return cpus, gpus if visible is None else min(gpus, len(visible))


def is_embedded() -> bool:
    """Whether this process is inside `embedded_ray`, which has no autoscaler."""
    return os.environ.get("RAY_AUTH_TOKEN") == _TOKEN


@contextmanager
def embedded_ray() -> Iterator[None]:
    with (
        processes.ray_folder() as folder,
        processes.watched(folder),
        _private_settings(),
        # The API server asks cloud metadata addresses where it is, even with usage reports off.
        processes.patched(Node, "start_api_server", lambda *_, **__: None),
        processes.patched(Node, "start_monitor", lambda *_: None),  # There is nothing to scale.
        # So that the node's agent serves no jobs, on a fixed port that another Ray may need.
        processes.patched(ray_utils, "get_dashboard_dependency_error", ImportError),
    ):
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                resources=dict(processes.NO_TPUS),
                object_store_memory=processes.object_store_bytes(),
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
            yield
        finally:
            started = processes.processes_of(psutil.Process(), folder)
            ray.shutdown()
            processes.kill(started)


@contextmanager
def _private_settings() -> Iterator[None]:
    """Make Ray read our settings though it is already imported, and the caller's again after."""
    try:
        with (
            processes.environment(processes.LOOPBACK_ONLY | {"RAY_AUTH_TOKEN": _TOKEN}),
            processes.patched(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            _reread_settings()
            yield
    finally:
        _reread_settings()


def _reread_settings() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
