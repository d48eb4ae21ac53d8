"""Train in two "pods": network namespaces that run a manifest's command with the operator's variables."""

import json
import math
import re

import pytest

pytestmark = pytest.mark.cluster


def plain_weights():
    """The example's 20 steps on whole batches, with no framework."""
    rows = [[math.sin(row * column) for column in (1, 2, 3)] for row in range(24)]
    weights, truth = [0.0] * 3, [0.5, -0.25, 0.125]
    for _ in range(20):
        errors = [sum(x * (w - t) for x, w, t in zip(row, weights, truth, strict=True)) for row in rows]
        slopes = [2 * sum(error * row[n] for error, row in zip(errors, rows, strict=True)) / 24 for n in range(3)]
        weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]
    return weights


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
