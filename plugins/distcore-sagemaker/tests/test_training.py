"""Train on two made-up hosts, under the real sagemaker-training toolkit and through a submitted job's entry point."""

import json
import os
import subprocess
import sys

import pytest
from example_jobs import COLLECTIVE, SERVERS, each_of, plain_weights
from hosts import path_with

from distcore_sagemaker.host import EFA_INSTANCES, RDMA_INSTANCES, host_variables

pytestmark = pytest.mark.cluster

ON = {"enabled": True}
TOOLKIT = [sys.executable, "-c", "from sagemaker_training.trainer import train; train()"]
ARGUMENTS = ["--note", "a b\n$(echo c) 'd'"]


def assert_trained(bases, nodes, arguments):
    weights = pytest.approx(plain_weights(), abs=1e-6)
    saved = json.loads((bases[0] / "model" / "model.json").read_text())
    assert saved == {"weights": weights, "nodes": nodes, "arguments": arguments}
    assert not (bases[1] / "model" / "model.json").exists()


@pytest.fixture
def image(python_with):
    """The variables of a PyTorch image. Here the toolkit and torch are in two virtualenvs."""
    return {
        "PATH": path_with(python_with("torch")),
        "SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main",
    }


def test_a_submitted_job_trains(dry_run, provision, run_hosts, image):
    request = dry_run("--preload=torch", "train.py", *ARGUMENTS)
    bases = provision(request)
    run_hosts(bases, request["AlgorithmSpecification"]["ContainerEntrypoint"], image)
    assert_trained(bases, [0, 0, 1, 1], ARGUMENTS)


@pytest.mark.matrix
@each_of(*COLLECTIVE, SERVERS)
def test_every_backend_trains(example, cli, provision, run_hosts, python_with, tmp_path):
    section = {"image": "trainer", "instance_type": "ml.c5.xlarge", "output_path": "s3://bucket"}
    section["role"] = "arn:aws:iam::123456789012:role/Training"
    flags = ["-c", example.config, "--nodes", 2, "-n", 1, f"--set=sagemaker={json.dumps(section)}"]
    request = json.loads(cli("submit", "--to=sagemaker", "--dry-run", *flags, *example.command(tmp_path)).stdout)
    python = python_with(example.virtualenv)
    entry = request["AlgorithmSpecification"]["ContainerEntrypoint"]
    example.assert_trained([run_hosts(provision(request), entry, {"PATH": path_with(python)})], python, tmp_path)


def test_a_submitted_job_that_needs_the_toolkit_trains_under_it(dry_run, provision, run_hosts, image):
    library = {"modelparallel": {"enabled": True, "parameters": {"hybrid_shard_degree": 2}}}
    distribution = json.dumps({"torch_distributed": ON, "smdistributed": library})
    request = dry_run(f"--set=sagemaker.distribution={distribution}", "-n", 1, "train.py", *ARGUMENTS)
    bases = provision(request)
    command = [sys.executable, *request["AlgorithmSpecification"]["ContainerEntrypoint"][1:]]
    assert "torchrun --nnodes 2 --nproc_per_node 1" in run_hosts(bases, command, image)
    assert_trained(bases, [0, 1], [*ARGUMENTS, "--mp_parameters", "hybrid_shard_degree=2"])


def test_an_estimators_job_trains(provision, run_hosts, image):
    """With no distribution, the toolkit starts one process for each host, which here is ``distcore run``."""
    request = {
        "ResourceConfig": {"InstanceType": "ml.c5.xlarge", "InstanceCount": 2},
        "HyperParameters": {"sagemaker_program": json.dumps("start.sh")},
    }
    bases = provision(request)
    for base in bases:
        (base / "code" / "start.sh").write_text("#!/bin/sh\nexec python -m distcore run train.py\n")
    config = json.dumps({"backend": "torch", "batch": {"global_size": 24}})
    output = run_hosts(bases, TOOLKIT, image | {"DISTCORE_CONFIG": config})
    assert "torchrun --nnodes 2" not in output
    assert_trained(bases, [0, 1], [])


def test_efa_is_turned_on_where_the_toolkit_turns_it_on():
    code = "import json, sagemaker_training as t; print(json.dumps([t.SM_EFA_NCCL_INSTANCES, t.SM_EFA_RDMA_INSTANCES]))"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=120).stdout
    assert list(map(set, json.loads(output.splitlines()[-1]))) == [EFA_INSTANCES, RDMA_INSTANCES]


def test_the_entry_points_variables_are_the_toolkits(provision):
    groups = [
        {"InstanceGroupName": name, "InstanceType": "ml.c5.xlarge", "InstanceCount": count}
        for name, count in (("data", 8), ("train", 3))
    ]
    hyperparameters = {"sagemaker_distribution_instance_groups": '["train"]'}
    request = {"ResourceConfig": {"InstanceGroups": groups}, "HyperParameters": hyperparameters}
    base = provision(request | {"InputDataConfig": [{"ChannelName": "train"}, {"ChannelName": "test"}]})[9]
    code = "import json, sagemaker_training.environment as e; print(json.dumps(e.Environment().to_env_vars()))"
    environ = {**os.environ, "SAGEMAKER_BASE_DIR": str(base)}
    done = subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, check=True, timeout=120)
    ours = host_variables(base, hyperparameters)
    theirs = json.loads(done.stdout.splitlines()[-1])
    assert ours == {name: theirs[name] for name in ours}
