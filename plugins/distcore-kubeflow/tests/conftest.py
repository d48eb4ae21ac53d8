"""A real API server, and a stand-in for the operators, which need a whole cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from hosts import namespace, path_with, run_on_two_hosts, running
from ruamel.yaml import YAML

EXAMPLES = Path(__file__).parents[3] / "examples" / "kubeflow"


def expand(text, variables):
    """The kubelet's expansion of commands and variables."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] is not None else "$", text
    )


def pods_of(manifest, first_address="10.0.0.1"):
    """Each pod's host name, command and variables, as the operators of v1.9 and v2.3 and the kubelet make them."""
    name = manifest["metadata"]["name"]
    spec = manifest["spec"]
    if manifest["kind"] == "TrainJob":
        members = [(f"{name}-node-0-{n}.{name}", n, spec["trainer"]) for n in range(spec["trainer"]["numNodes"])]
    else:
        replicas = spec.get("pytorchReplicaSpecs") or spec["paddleReplicaSpecs"]
        members = [
            (f"{name}-{role.lower()}-{n}", n, replicas[role]["template"]["spec"]["containers"][0])
            for role in sorted(replicas)
            for n in range(replicas[role]["replicas"])
        ]
    first = members[0][0]
    count = len(members)
    pods = []
    for position, (host, index, container) in enumerate(members):
        procs = spec.get("nprocPerNode") or container.get("numProcPerNode", "auto")
        injected = {"PET_NNODES": count, "PET_NPROC_PER_NODE": procs}
        if manifest["kind"] == "PaddleJob":
            master = f"{first if position else first_address}:36543"
            injected = {"PADDLE_JOB_ID": name, "PADDLE_NNODES": count, "PADDLE_MASTER": master}
        elif manifest["kind"] == "TrainJob":
            injected |= {"PET_NODE_RANK": position, "PET_MASTER_ADDR": first, "PET_MASTER_PORT": 29500}
        elif policy := spec.get("elasticPolicy"):
            injected |= {
                "PET_NNODES": f"{policy['minReplicas']}:{policy['maxReplicas']}",
                "PET_RDZV_ENDPOINT": f"{first}:23456",
                "PET_RDZV_BACKEND": "c10d",
                "PET_RDZV_CONF": ",".join(f"{pair['key']}={pair['value']}" for pair in policy["rdzvConf"]),
                "PET_MAX_RESTARTS": policy["maxRestarts"],
            }
        else:
            injected |= {"PET_NODE_RANK": position, "PET_MASTER_ADDR": first, "PET_MASTER_PORT": 23456}
            injected |= {"RANK": position, "MASTER_ADDR": first, "MASTER_PORT": 23456}
            injected["WORLD_SIZE"] = count * (int(procs) if procs.isdigit() else 1)
        fields = {"metadata.labels['training.kubeflow.org/replica-index']": str(index)}
        variables = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "HOSTNAME": host.partition(".")[0]}
        for variable in container.get("env", []):
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[variable["name"]] = fields[field] if field else expand(variable["value"], variables)
        variables |= {key: str(value) for key, value in injected.items()}
        pods.append((host, [expand(word, variables) for word in container["command"] + container["args"]], variables))
    return pods


@pytest.fixture(scope="session")
def operator():
    return pods_of


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture(scope="session")
def load():
    """Read YAML by the rules of version 1.1, as kubectl does."""
    return lambda text: YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---\n{text}")


@pytest.fixture
def run_pods(require_programs, tmp_path):
    """Run two pods of an image that holds ``python`` and, in ``cwd``, the script; return their output."""
    require_programs("ip", "unshare", root=True)

    def run(pods, python, cwd=EXAMPLES.parent / "ddp"):
        hosts = [(host, command, variables | {"PATH": path_with(python)}) for host, command, variables in pods]
        return run_on_two_hosts(hosts, tmp_path, cwd)

    return run


class Cluster:
    def __init__(self, environ):
        #: The variables with which ``kubectl`` reaches this server and no other.
        self.environ = environ

    def kubectl(self, *arguments, stdin=None, check=True):
        done = subprocess.run(
            ["kubectl", *map(str, arguments)],
            env=self.environ,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))


@pytest.fixture(scope="session")
def cluster(require_programs, test_data, tmp_path_factory):
    """etcd and kube-apiserver with Kubeflow's CRDs, in a network namespace that has only loopback."""
    require_programs("etcd", "kube-apiserver", "kubectl", "openssl", "ip", root=True)
    folder = tmp_path_factory.mktemp("cluster")
    token = os.urandom(16).hex()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True, timeout=60)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    etcd = ["etcd", f"--data-dir={folder}/etcd"]
    etcd += [f"--{flag}-client-urls=http://127.0.0.1:2379" for flag in ("listen", "advertise")]
    api = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.96.0.0/24 --disable-admission-plugins=ServiceAccount
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer={server["server"]}""".split()
    with namespace("api") as name, ExitStack() as stack:
        inside = [shutil.which("ip"), "netns", "exec", name]
        for command in (etcd, api):
            stack.enter_context(running([*inside, *command], folder / f"{command[0]}.log", cwd=folder))
        wrapper = folder / "bin" / "kubectl"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*inside, shutil.which("kubectl")])} "$@"\n')
        wrapper.chmod(0o755)
        variables = {"KUBECONFIG": f"{folder}/config", "KUBECACHEDIR": f"{folder}/cache"}
        variables["XDG_STATE_HOME"] = f"{folder}/state"
        result = Cluster({**os.environ, **variables, "PATH": f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"})
        deadline = time.monotonic() + 240
        while result.kubectl("get", "--raw=/readyz", check=False) != "ok":
            assert time.monotonic() < deadline, (folder / "kube-apiserver.log").read_text()[-3000:]
            time.sleep(0.5)
        result.kubectl("create", "--validate=false", "-f", test_data / "kubeflow-crds")
        result.kubectl("wait", "--for=condition=Established", "--all", "--timeout=100s", "crd")
        result.kubectl("create", "namespace", "team")
        yield result
