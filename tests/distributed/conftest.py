import os
from unittest import mock

import pytest
import requests

from raydialog.distributed.cluster.local import Shape, local_cluster
from raydialog.distributed.local_ray.processes import kill
from tests.distributed.running import (
    LONG,
    Command,
    Undisturbed,
    alive,
    descendants,
    plain_environment,
)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def start(tmp_path, home):
    """Starts a command in the test's folder, and ends it with the test."""
    commands = []

    def start(*arguments, **variables):
        commands.append(Command(arguments, tmp_path, plain_environment(home) | variables))
        return commands[-1]

    yield start
    for process in alive(command.process for command in commands):
        kill([*descendants(process.pid), process])


@pytest.fixture(scope="module")
def cluster_home(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def cluster(cluster_home):
    """From no workers to two, of one CPU each."""
    with (
        mock.patch.dict(os.environ, plain_environment(cluster_home), clear=True),
        local_cluster(Shape(workers=2, cpus=1, idle_seconds=300)) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="session")
def long_run(tmp_path_factory, dialogues):
    return Undisturbed(tmp_path_factory.mktemp("undisturbed"), dialogues, **LONG)


@pytest.fixture
def aws(monkeypatch):
    """The address of moto's AWS. With keys and a region, no client asks a metadata address."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "{}:{}".format(*server.get_host_and_port())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-to-be-saved")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield address
    requests.post(f"http://{address}/moto-api/reset")  # Its buckets would outlive the server.
    server.stop()
