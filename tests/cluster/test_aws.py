"""cluster.yaml and cluster/access.yaml, through Ray's own launcher, against moto on loopback."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
import yaml
from moto.server import ThreadedMotoServer
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.commands import _bootstrap_config

ROOT = Path(__file__).parents[2]
SHIPPED = (ROOT / "cluster.yaml").read_text()
ACCESS = (ROOT / "cluster/access.yaml").read_text()
PLACEHOLDER = "FILL-IN-THE-SECURITY-GROUP-ID"
LAPTOP = "203.0.113.7/32"


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("no_proxy", "127.0.0.1")
        yield boto3.Session(region_name=yaml.safe_load(SHIPPED)["provider"]["region"])
    server.stop()


@pytest.fixture(scope="module")
def config(aws):
    """The configuration as Ray resolves it, once the user has done what the docs say."""
    stack = aws.resource("cloudformation").create_stack(
        StackName="neurofold",
        TemplateBody=ACCESS,
        Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": LAPTOP}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    (output,) = stack.outputs
    filled = yaml.safe_load(SHIPPED.replace(PLACEHOLDER, output["OutputValue"]))
    return _bootstrap_config(filled, no_config_cache=True)


@pytest.fixture
def launched(aws, config):
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    nodes = {}
    for name, node_type in config["available_node_types"].items():
        (node,) = provider.create_node(copy.deepcopy(node_type["node_config"]), {}, 1)
        nodes[name] = aws.resource("ec2").Instance(node)
    return provider, nodes


def test_without_the_security_group_ray_stops_and_opens_nothing(aws):
    groups = len(list(aws.resource("ec2").security_groups.all()))
    launcher = [Path(sys.executable).with_name("ray"), "up", "--yes", "--no-config-cache"]
    up = subprocess.run([*launcher, ROOT / "cluster.yaml"], capture_output=True, text=True)
    assert up.returncode != 0
    assert "any of the configured SecurityGroupIds" in up.stdout + up.stderr
    assert len(list(aws.resource("ec2").security_groups.all())) == groups


def test_nodes_admit_only_each_other_and_ssh_from_the_laptop(aws, launched):
    for node in launched[1].values():
        (attached,) = node.security_groups
        group = aws.resource("ec2").SecurityGroup(attached["GroupId"])
        admitted = {
            (source.get("CidrIp") or source["GroupId"], rule["IpProtocol"], rule.get("ToPort"))
            for rule in group.ip_permissions
            for source in rule["IpRanges"] + rule["Ipv6Ranges"] + rule["UserIdGroupPairs"]
        }
        assert admitted == {(LAPTOP, "tcp", 22), (group.id, "-1", None)}


def test_ssh_cannot_be_opened_to_the_world():
    pattern = yaml.safe_load(ACCESS)["Parameters"]["SshFrom"]["AllowedPattern"]
    assert re.fullmatch(pattern, LAPTOP)
    assert not any(re.fullmatch(pattern, wide) for wide in ["0.0.0.0/0", "10.0.0.0/8", ""])


def test_only_the_head_has_a_role_and_it_reaches_no_storage(aws, launched):
    nodes = launched[1]
    assert not nodes["worker"].iam_instance_profile
    profile = nodes["head"].iam_instance_profile["Arn"].rpartition("/")[2]
    (role,) = aws.resource("iam").InstanceProfile(profile).roles
    assert not list(role.attached_policies.all())
    (policy,) = role.policies.all()
    rules = yaml.safe_load(str(policy.policy_document))["Statement"]  # moto returns it as text
    actions = {action for rule in rules for action in rule["Action"]}
    assert "ec2:RunInstances" in actions
    assert not [action for action in actions if re.search(r"\*|^s3:|PassRole", action)]


def test_disks_are_encrypted_workers_are_spot_and_nodes_are_terminated(launched):
    provider, nodes = launched
    assert nodes["worker"].instance_lifecycle == "spot"
    assert nodes["head"].instance_lifecycle != "spot"
    for node in nodes.values():
        assert [volume.encrypted for volume in node.volumes.all()] == [True]
    provider.terminate_nodes([node.id for node in nodes.values()])
    for node in nodes.values():
        node.reload()
        assert node.state["Name"] == "terminated"


def test_rays_defaults_add_nothing_unsafe(config):
    assert config["auth_mode"] == "token"
    assert not re.search(r"0\.0\.0\.0|ray-wheels", json.dumps(config))
    worker = config["available_node_types"]["worker"]
    assert worker["resources"]["CPU"] == 16  # Ray found the instance type
    assert (worker["min_workers"], worker["max_workers"]) == (0, config["max_workers"])
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
