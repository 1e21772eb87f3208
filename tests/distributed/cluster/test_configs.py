"""What can be checked of cluster/ without a cloud: against its readers' own schemas and code."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from googleapiclient.discovery_cache import get_static_doc
from ray.autoscaler._private.gcp.config import DEFAULT_SERVICE_ACCOUNT_ROLES
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from ray.scripts.scripts import start

from raydialog.config.loading import load_experiment

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.fixture
def calls(tmp_path):
    """Runs a script with nothing but stand-ins on its path, and gives the calls that it makes."""

    def calls(script, programs, *arguments, **variables):
        for name in programs:
            (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" $HF_TOKEN\n')
            (tmp_path / name).chmod(0o700)
        command, environment = ["/bin/sh", "-c", script, "sh"], {"PATH": os.fspath(tmp_path)}
        printed = subprocess.check_output([*command, *arguments], env=environment | variables)
        return printed.decode().splitlines()

    return calls


@pytest.mark.parametrize(("cloud", "spot"), [("aws", "'spot'"), ("gcp", "'SPOT'")])
def test_launcher_configs(cloud, spot, calls, tmp_path):
    config = read(f"{cloud}.yaml")
    validate_config(prepare_config(config))
    head, cpu, gpu = map(config["available_node_types"].get, ("head", "cpu", "gpu"))
    assert head["resources"] == {"CPU": 0} and spot not in str(head)
    assert cpu["min_workers"] == gpu["max_workers"] == 0 and spot in str(cpu)
    assert gpu["docker"]["worker_run_options"] == ["--gpus=all"] and config["auth_mode"] == "token"
    assert config["initialization_commands"][-1].endswith(config["docker"]["image"].split("/")[0])

    (folder,), options = config["file_mounts"], {}
    for node in ("worker", "head"):
        (command,) = config[f"{node}_start_ray_commands"]
        command = command.replace(f"{folder}/", f"{tmp_path}/{node}-")
        (without_keys,) = calls(command, ["ray"], RAY_HEAD_IP="head")
        (tmp_path / f"{node}-keys.env").write_text("HF_TOKEN=secret\n")
        assert calls(command, ["ray"], RAY_HEAD_IP="head") == [f"{without_keys} secret"]
        options = start.make_context("start", shlex.split(without_keys)[2:]).params
    assert (options["dashboard_host"], options["num_cpus"]) == ("127.0.0.1", 0)


def test_gcp_nodes_are_instances_of_googles_api_and_a_pre_empted_one_leaves_no_disk():
    schemas = json.loads(get_static_doc("compute", "v1"))["schemas"]

    def check(value, schema):
        schema = schemas.get(schema.get("$ref"), schema)
        types = {"object": dict, "array": list, "string": str, "boolean": bool}
        assert type(value) is types[schema["type"]] and value in schema.get("enum", [value])
        for key in value if isinstance(value, dict) else ():
            check(value[key], schema["properties"][key])
        for item in value if isinstance(value, list) else ():
            check(item, schema["items"])

    for name, node in read("gcp.yaml")["available_node_types"].items():
        check(instance := node["node_config"], schemas["Instance"])
        assert all(disk["autoDelete"] for disk in instance["disks"])
        assert name == "head" or instance["scheduling"]["instanceTerminationAction"] == "DELETE"


def test_gcp_accounts_have_the_launchers_roles_and_may_read_the_buckets_metadata(calls):
    script = (ROOT / "cluster" / "gcp-roles.sh").read_text()
    made = "\n".join(calls(script, ["gcloud", "sleep"], "YOUR-PROJECT", "bucket"))
    for name, node in read("gcp.yaml")["available_node_types"].items():
        (account,) = node["node_config"]["serviceAccounts"]
        assert f"service-accounts create {account['email'].partition('@')[0]} " in made
        roles = set(re.findall(rf"serviceAccount:{account['email']} --role=(\S+)", made))
        own = {"storage.objectAdmin", "storage.legacyBucketReader", "artifactregistry.reader"}
        launchers = DEFAULT_SERVICE_ACCOUNT_ROLES if name == "head" else []
        assert roles == {f"roles/{role}" for role in own} | set(launchers)


def test_the_rayjob_autoscales_from_nothing_behind_a_token():
    job = read("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert cluster["authOptions"] == {"mode": "token"} and cluster["enableInTreeAutoscaling"]
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    resource = {"metadata": {"name": "raydialog", "namespace": "default"}, "spec": cluster}
    head, cpu, gpu = _derive_autoscaling_config_from_ray_cr(resource)[
        "available_node_types"
    ].values()
    assert head["resources"].get("CPU", 0) == cpu["min_workers"] == gpu["max_workers"] == 0
    assert (cpu["resources"]["CPU"], gpu["resources"]["GPU"]) == (2, 1)

    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    pods = [job["submitterPodTemplate"]["spec"], *(group["template"]["spec"] for group in groups)]
    for pod in pods:
        whole = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ours"}, "spec": pod}
        kubernetes_validate.validate(whole, kubernetes_validate.latest_version(), strict=True)
    assert all(pod["imagePullSecrets"] for pod in pods)
    assert all(pod["containers"][0]["envFrom"] for pod in pods[1:])
    config, option, out = job["entrypoint"].removeprefix("python -m raydialog.tune").split()
    assert load_experiment(config).search and option == "--out" and out.startswith("s3://")


@pytest.mark.parametrize("gpu", ["", "1"])
def test_the_image_has_the_tested_versions_and_for_a_gpu_a_compiler(calls, gpu):
    text = (ROOT / "cluster" / "Dockerfile").read_text().replace("\\\n", "")
    script = "\n".join(re.findall(r"^RUN (.*)", text, re.MULTILINE))
    _, system, _, torch, ours = calls(script, ["apt-get", "pip", "rm"], GPU=gpu)
    assert ("gcc" in system.split()) == bool(gpu) != ("/whl/cpu" in torch)
    assert all("-c /src/constraints.txt" in call for call in (torch, ours))
    extras = re.search(r"\[(.*)\]", ours)[1].split(",")
    assert "cloud" in extras and PROJECT["optional-dependencies"].keys() >= set(extras)


def test_the_image_copies_what_exists_and_the_other_files_agree_with_it():
    lines = (ROOT / "cluster" / "Dockerfile").read_text().splitlines()
    copied = [path for line in lines if line.startswith("COPY") for path in line.split()[1:-1]]
    sent = (ROOT / "cluster" / "Dockerfile.dockerignore").read_text().split()
    assert copied and all((ROOT / path).exists() and f"!{path}" in sent for path in copied)
    data = RuntimeEnv(**read("runtime_env.yaml")).env_vars()["RAYDIALOG_DATA"]
    assert {"RAY_AUTH_MODE=token", f"RAYDIALOG_DATA={data}"} <= set(lines[-1].split())
    for name in ("Dockerfile", "aws.yaml", "gcp.yaml", "rayjob.yaml"):
        tags = re.findall(r"/raydialog:(\S+)", (ROOT / "cluster" / name).read_text())
        assert tags == [PROJECT["version"], f"{PROJECT['version']}-gpu"]
