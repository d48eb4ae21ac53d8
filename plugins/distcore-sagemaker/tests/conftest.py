"""Made-up SageMaker hosts: the files that the service writes, and two network namespaces to run them in."""

import contextlib
import io
import json
import os
from pathlib import Path

import pytest
from hosts import run_on_two_hosts

from distcore.cli import submit

EXAMPLES = Path(__file__).parents[3] / "examples" / "sagemaker"


@pytest.fixture(autouse=True)
def no_aws_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_PROFILE", "AWS_ENDPOINT", "AWS_SESSION"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture
def dry_run():
    """Return the request, or raise ConfigError. It runs in this process, which loads botocore's model only once."""

    def render(*arguments):
        words = ["--to=sagemaker", "--dry-run", "--json", "-c", EXAMPLES / "job.yaml", *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            submit.command.main(list(map(str, words)), standalone_mode=False)
        return json.loads(json.loads(output.getvalue())["text"])

    return render


@pytest.fixture
def provision(tmp_path):
    """Write each host's /opt/ml for a CreateTrainingJob request, with the example as the image's code."""

    def write(request):
        resources = request["ResourceConfig"]
        groups = []
        hosts = []
        for group in resources.get("InstanceGroups") or [{"InstanceGroupName": "homogeneousCluster", **resources}]:
            own = [f"algo-{len(hosts) + n + 1}" for n in range(group["InstanceCount"])]
            name = group["InstanceGroupName"]
            kind = group["InstanceType"]
            groups.append({"instance_group_name": name, "instance_type": kind, "hosts": own})
            hosts += own
        group_of = {host: group for group in groups for host in group["hosts"]}
        for host, group in group_of.items():
            for folder in ("input/config", "code", "model", "output/data"):
                (tmp_path / host / folder).mkdir(parents=True)
            (tmp_path / host / "code" / "train.py").write_bytes((EXAMPLES.parent / "ddp/train.py").read_bytes())
            files = {
                "hyperparameters": request["HyperParameters"],
                "inputdataconfig": {channel["ChannelName"]: {} for channel in request.get("InputDataConfig", [])},
                "resourceconfig": {
                    "hosts": sorted(hosts),
                    "current_host": host,
                    "current_instance_type": group["instance_type"],
                    "current_group_name": group["instance_group_name"],
                    "instance_groups": groups,
                    "network_interface_name": "eth0",
                },
            }
            for name, content in files.items():
                (tmp_path / host / "input" / "config" / f"{name}.json").write_text(json.dumps(content))
        return [tmp_path / host for host in hosts]

    return write


@pytest.fixture
def run_hosts(require_programs, tmp_path):
    """Run one command on both provisioned hosts, and return their output."""
    require_programs("ip", "unshare", root=True)

    def run(bases, command, variables):
        shared = {"TRAINING_JOB_NAME": "job", **variables}
        hosts = [(base.name, command, shared | {"SAGEMAKER_BASE_DIR": str(base)}) for base in bases]
        return run_on_two_hosts(hosts, tmp_path)

    return run
