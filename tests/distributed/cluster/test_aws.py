"""Ray's own launcher and autoscaler code on cluster/aws.yaml, with moto as AWS and no SSH."""

import json
from pathlib import Path

import boto3
import pytest
import yaml
from cfnlint.api import lint
from moto.iam.access_control import IAMPolicy, PermissionResult
from ray.autoscaler._private import commands
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller
from ray.core.generated.instance_manager_pb2 import Instance

CLUSTER = Path(__file__).parents[3] / "cluster"
ROLES = (CLUSTER / "aws-roles.yaml").read_text()


class Ssh:
    """Takes the launcher's commands in place of `subprocess`, as a new host would answer them."""

    def __init__(self):
        self.commands, self.heads_config = [], None

    def check_output(self, command, **_):
        self.commands.append(line := " ".join(command))
        if command[0] == "rsync" and command[-1].endswith("ray_bootstrap_config.yaml"):
            self.heads_config = json.loads(Path(command[-2]).read_text())
        answers = {"command -v": b"docker", ".Config.Env": b"[]", "printenv HOME": b"/root"}
        answers["meminfo"] = b"MemAvailable: 1000000 kB"
        return next((answer for asked, answer in answers.items() if asked in line), b"")

    check_call = check_output

    def only(self, *steps):
        """The one command with each of these, which must have come in this order."""
        places = [[n for n, line in enumerate(self.commands) if step in line] for step in steps]
        assert places == sorted(places)
        return [self.commands[place] for (place,) in places]


def may(profile, action, resource="*"):
    iam = boto3.client("iam")
    (role,) = iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]["Roles"]
    for policy in iam.list_attached_role_policies(RoleName=role["RoleName"])["AttachedPolicies"]:
        version = iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")
        document = IAMPolicy(json.dumps(version["PolicyVersion"]["Document"]))
        if document.is_action_permitted(action, resource) == PermissionResult.PERMITTED:
            return True
    return False


@pytest.mark.slow
def test_the_roles_follow_cloudformations_schema():
    assert lint(ROLES) == []


@pytest.mark.slow
def test_the_launcher_starts_a_head_which_may_start_workers(aws, home, monkeypatch):
    variables = {"AWS_ENDPOINT_URL": f"http://{aws}", "AWS_DEFAULT_REGION": "us-west-2"}
    for name, value in (variables | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", session := boto3.Session())
    asked = []
    session.events.register("before-parameter-build.ec2", lambda **call: asked.append(call))
    (home / ".raydialog-keys").mkdir()
    (home / ".raydialog-keys" / "keys.env").write_text("HF_TOKEN=not-to-be-shown")
    boto3.client("cloudformation").create_stack(
        StackName="raydialog",
        TemplateBody=ROLES,
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "ours"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    config = yaml.safe_load((CLUSTER / "aws.yaml").read_text())
    config = commands._bootstrap_config(config, no_config_cache=True)
    commands.get_or_create_head_node(
        config, "aws.yaml", False, False, True, None, _runner=(ssh := Ssh())
    )
    *_, started = ssh.only("docker login", "docker pull", "docker run", "ray start --head")
    assert "RAY_AUTH_MODE=token" in started and "RAY_enable_autoscaler_v2=1" in started
    assert "not-to-be-shown" not in str(ssh.commands) + str(asked)

    asked.clear()
    config = ssh.heads_config
    config["file_mounts"] = dict.fromkeys(config["file_mounts"], str(home / ".raydialog-keys"))
    provider = _get_node_provider(config["provider"], config["cluster_name"])
    for kind in ("cpu", "gpu"):
        wanted = config["available_node_types"][kind]["node_config"]
        (node,) = provider.create_node(wanted, {"ray-node-status": "uninitialized"}, 1)
        assert node in provider.non_terminated_nodes({})
        installer = RayInstaller(provider, AutoscalingConfig(config), ssh := Ssh())
        installer.install_ray(Instance(instance_type=kind, cloud_instance_id=node), "head")
        _, run, started = ssh.only("docker login", "docker run", "ray start")
        assert ("--gpus=all" in run) == ("-gpu bash" in run) == (kind == "gpu")
        assert "/keys" in run and "auth_token" in run and "RAY_AUTH_MODE=token" in started
        provider.terminate_nodes([node])

    actions = {f"ec2:{call['model'].name}" for call in asked}
    assert "ec2:RunInstances" in actions and all(may("raydialog-head", each) for each in actions)
    profile = boto3.client("iam").get_instance_profile(InstanceProfileName="raydialog-worker")
    assert may("raydialog-head", "iam:PassRole", profile["InstanceProfile"]["Roles"][0]["Arn"])
    for profile in ("raydialog-head", wanted["IamInstanceProfile"]["Name"]):
        assert may(profile, "s3:PutObject", "arn:aws:s3:::ours/frames/sweep.json")
        assert not may(profile, "s3:PutObject", "arn:aws:s3:::theirs/file")
    assert not may("raydialog-worker", "ec2:RunInstances")
