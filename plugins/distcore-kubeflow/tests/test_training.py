"""Train in two "pods": network namespaces that run a manifest's command with the operator's variables."""

import json
import re

import pytest
from example_jobs import COLLECTIVE, SERVERS, each_of, plain_weights

pytestmark = pytest.mark.cluster


def assert_trained(output, nodes, arguments=()):
    (line,) = re.findall(r'\{"weights".*', output)
    weights = pytest.approx(plain_weights(), abs=1e-6)
    assert json.loads(line) == {"weights": weights, "nodes": nodes, "arguments": list(arguments)}


@pytest.mark.parametrize(("kind", "procs"), [("PyTorchJob", 2), ("TrainJob", 1), ("PaddleJob", 1)])
def test_a_rendered_job_trains(kind, procs, cli, examples, load, operator, run_pods, python_with):
    arguments = ["--note", "a b\n$(HOSTNAME) '$$'"]
    flags = ["-c", examples / "job.yaml", f"--set=kubeflow.kind={kind}", "-n", procs, "--preload=torch"]
    manifest = load(cli("submit", "--to=kubeflow", "--dry-run", *flags, "train.py", *arguments).stdout)
    assert_trained(run_pods(operator(manifest), python_with("torch")), [0] * procs + [1] * procs, arguments)


@pytest.mark.matrix
@each_of(*COLLECTIVE, SERVERS)
def test_every_backend_trains(example, cli, load, operator, run_pods, python_with, tmp_path):
    flags = ["-c", example.config, "--nodes", 2, "-n", 1, "--set=kubeflow.image=trainer"]
    manifest = load(cli("submit", "--to=kubeflow", "--dry-run", *flags, *example.command(tmp_path)).stdout)
    python = python_with(example.virtualenv)
    example.assert_trained([run_pods(operator(manifest), python, tmp_path)], python, tmp_path)


def test_the_bare_script_is_a_rank_under_an_old_operator(run_pods, python_with):
    shared = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "MASTER_PORT": "23456", "WORLD_SIZE": "2"}
    shared["DISTCORE_CONFIG"] = json.dumps({"backend": "torch", "batch": {"global_size": 24}})
    own = [
        {"RANK": "0", "HOSTNAME": "job-master-0", "MASTER_ADDR": "localhost"},
        {"RANK": "1", "HOSTNAME": "job-worker-0", "MASTER_ADDR": "job-master-0"},
    ]
    pods = [(variables["HOSTNAME"], ["python", "train.py"], shared | variables) for variables in own]
    assert_trained(run_pods(pods, python_with("torch")), [0, 1])


def test_an_elastic_policy_is_handed_to_torchrun(examples, load, operator, run_pods, python_with):
    manifest = load((examples / "elastic-pytorchjob.yaml").read_text())
    assert_trained(run_pods(operator(manifest), python_with("torch")), [0, 1])
