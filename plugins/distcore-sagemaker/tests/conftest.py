"""Made-up SageMaker hosts: the files that the service writes, and two network namespaces to run them in."""

import json
import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples" / "sagemaker"

# The toolkit's MPI runner appends to /etc/environment, so each host gets a scratch file there.
ENTER = """
set -e
mount --bind "$1" /etc/hosts
[ ! -e /etc/environment ] || mount --bind "$2" /etc/environment
echo "$3" >/proc/sys/kernel/hostname
shift 3
exec "$@"
"""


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
def dry_run(cli):
    def render(*arguments, **options):
        done = cli("submit", "--to=sagemaker", "--dry-run", "-c", EXAMPLES / "job.yaml", *arguments, **options)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return render


@pytest.fixture
def provision(tmp_path):
    """Write each host's /opt/ml for a CreateTrainingJob request, with the example as the image's code."""

    def write(request):
        resources, groups, hosts = request["ResourceConfig"], [], []
        for group in resources.get("InstanceGroups") or [{"InstanceGroupName": "homogeneousCluster", **resources}]:
            own = [f"algo-{len(hosts) + n + 1}" for n in range(group["InstanceCount"])]
            name, kind = group["InstanceGroupName"], group["InstanceType"]
            groups.append({"instance_group_name": name, "instance_type": kind, "hosts": own})
            hosts += own
        for host, group in {host: each for each in groups for host in each["hosts"]}.items():
            for folder in ("input/config", "code", "model", "output/data"):
                (tmp_path / host / folder).mkdir(parents=True)
            (tmp_path / host / "code" / "train.py").write_bytes((EXAMPLES / "train.py").read_bytes())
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


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=60)


@pytest.fixture
def run_hosts(require_programs, tmp_path):
    """Run one command on two hosts, each with its own network, host name, mounts and processes."""
    require_programs("ip", "unshare", root=True)

    def run(bases, command, variables):
        (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.0.0.1 algo-1\n10.0.0.2 algo-2\n")
        (tmp_path / "environment").touch()
        names, processes = [f"distcore-{base.name}-{os.getpid()}" for base in bases], []
        with ExitStack() as stack:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
            for n, name in enumerate(names):
                ip("-n", name, "address", "add", f"10.0.0.{n + 1}/24", "dev", "eth0")
                for link in ("lo", "eth0"):
                    ip("-n", name, "link", "set", link, "up")
            for name, base in zip(names, bases, strict=True):
                isolate = ["ip", "netns", "exec", name, "unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
                enter = ["sh", "-c", ENTER, "sh", tmp_path / "hosts", tmp_path / "environment", base.name]
                environ = {**os.environ, "SAGEMAKER_BASE_DIR": str(base), "TRAINING_JOB_NAME": "job", **variables}
                log = stack.enter_context(open(base / "log", "wb"))
                process = subprocess.Popen([*isolate, *enter, *command], env=environ, stdout=log, stderr=log)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            deadline = time.monotonic() + 400
            while None in (codes := [each.poll() for each in processes]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        output = "\n".join((base / "log").read_text() for base in bases)
        assert codes == [0, 0], output
        return output

    return run
