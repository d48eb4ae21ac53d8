"""What needs no AWS library: the request, and the container's entry point that carries it out."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import TargetSuite
from distcore_sagemaker.payload import Payload

ON = {"enabled": True}
GROUPS = [
    {"name": "data", "instance_type": "ml.c5.xlarge", "count": 1},
    {"name": "train", "instance_type": "ml.g5.xlarge", "count": 1},
]
TEXTS = ["two words", 'it\'s "quoted"', "$(echo a); `echo b`", "a\nb", "é😀\udcff", "", "--flag", "x" * 6000]
REPORT = """
import json, os, sys, distcore
print(json.dumps([sys.argv[1:], os.environ["NOTE"], distcore.get_environment().role, os.environ["SM_CHANNEL_TRAIN"]]))
sys.exit(3)
"""

with contextlib.suppress(ImportError):
    import botocore.session  # noqa: F401  (importing urllib3 opens a socket, which is not render's doing)


class TestContract(TargetSuite):
    name = "sagemaker"
    options = {  # noqa: RUF012
        "image": "trainer:1",
        "role": "arn:aws:iam::123456789012:role/Training",
        "instance_type": "ml.c5.xlarge",
        "output_path": "s3://bucket/models",
    }


def test_a_derived_name_gets_the_time_and_a_given_one_is_kept(dry_run):
    assert re.fullmatch(r"train-\d{8}-\d{6}-[0-9a-f]{6}", dry_run("train.py")["TrainingJobName"])
    assert dry_run("--name=Mine-1", "train.py")["TrainingJobName"] == "Mine-1"


def test_a_distribution_file_becomes_encoded_hyperparameters(dry_run, tmp_path):
    (tmp_path / "distribution.json").write_text('{"mpi": {"enabled": true, "custom_mpi_options": "-x A=\\"b\\""}}')
    request = dry_run("-c", tmp_path / "distribution.json", "--set=sagemaker.distribution.instance_groups=[]", "a.py")
    assert {name: value for name, value in request["HyperParameters"].items() if "distcore" not in name} == {
        "sagemaker_mpi_enabled": "true",
        "sagemaker_mpi_custom_mpi_options": '"-x A=\\"b\\""',
        "sagemaker_mpi_num_of_processes_per_host": "2",
    }
    assert Payload.from_hyperparameters(request["HyperParameters"]).uses_toolkit
    assert request["ResourceConfig"] == {"InstanceType": "ml.c5.xlarge", "InstanceCount": 2, "VolumeSizeInGB": 30}


@given(st.lists(st.text() | st.text(min_size=1).map(lambda text: text * 900), max_size=3))
def test_any_arguments_fit_hyperparameters_and_come_back(arguments):
    payload = Payload(arguments=arguments, config=json.dumps(arguments), uses_toolkit=False)
    values = payload.to_hyperparameters()
    assert all(re.fullmatch("[ -\x7f]{1,2500}", value) for value in values.values())
    assert Payload.from_hyperparameters(values) == payload


@pytest.mark.parametrize(
    ("words", "command"),
    [
        (["--grace=1.0", "a.py", "--module"], ["python", "-u", "a.py", "--module"]),
        (["--module", "a.b", "c"], ["python", "-u", "-m", "a.b", "c"]),
        (["--", "--odd.py"], ["python", "-u", "--", "--odd.py"]),
        (["--no-python", "a.sh", "--"], ["a.sh", "--"]),
    ],
)
def test_the_script_is_told_from_the_launchers_flags(words, command):
    payload = Payload(arguments=["-m", "distcore", "run", *words], config="{}", uses_toolkit=True)
    assert payload.script_command("python") == command


def entry_point(request, base):
    command = [sys.executable, *request["AlgorithmSpecification"]["ContainerEntrypoint"][1:]]
    return {"args": command, "env": {**os.environ, "SAGEMAKER_BASE_DIR": str(base)}, "text": True}


def start(request, base):
    return subprocess.run(**entry_point(request, base), capture_output=True, timeout=120)


@pytest.mark.slow
def test_a_job_gets_efa_and_its_failure_becomes_the_reason(dry_run, provision):
    settings = ["--set=sagemaker.instance_type=ml.p4d.24xlarge", "--set=env.RDMAV_FORK_SAFE=0"]
    request = dry_run("--nodes=1", "-n", 1, *settings, "fail.py")
    (base,) = provision(request)
    names = ["FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA", "RDMAV_FORK_SAFE", "NCCL_HOSTID", "NCCL_SOCKET_IFNAME"]
    program = f"import os, sys\nprint(*map(os.environ.get, {names}))\nprint('noise\\n' * 999, file=sys.stderr)\n1 / 0"
    (base / "code" / "fail.py").write_text(program)
    done = start(request, base)
    assert done.returncode == 1
    assert done.stdout == "efa 1 0 algo-1 eth0\n"
    assert done.stderr.count("noise") >= 999
    reason = (base / "output" / "failure").read_text()
    assert "ZeroDivisionError" in reason
    assert reason.endswith("exit code: 1")
    assert len(reason) < 1000


@pytest.mark.slow
def test_term_reaches_the_script_which_has_most_of_sagemakers_time_to_save(dry_run, provision):
    request = dry_run("--nodes=1", "-n", 1, "save.py")
    assert Payload.from_hyperparameters(request["HyperParameters"]).launcher_flags == ["--grace=110"]
    chosen = Payload.from_hyperparameters(dry_run("--grace=10", "save.py")["HyperParameters"])
    assert chosen.launcher_flags == ["--grace=10.0"]
    (base,) = provision(request)
    program = "import signal\nsignal.pthread_sigmask(0, [15])\nprint('ready')\nsignal.sigwait([15])\nprint('saved')"
    (base / "code" / "save.py").write_text(program)
    with subprocess.Popen(**entry_point(request, base), stdout=subprocess.PIPE) as container:
        assert container.stdout.readline() == "ready\n"
        container.send_signal(signal.SIGTERM)
        assert container.communicate(timeout=100)[0] == "saved\n"
        assert container.returncode == 0
    assert not (base / "output" / "failure").exists()


@pytest.mark.slow
def test_each_kind_of_host_gets_the_text_as_typed_and_gives_the_scripts_code(dry_run, provision, tmp_path):
    note = " ".join(TEXTS[:4]) + "y" * 3000
    distribution = {"torch_distributed": ON, "instance_groups": ["train"]}
    section = {"instance_type": None, "instance_groups": GROUPS, "distribution": distribution}
    (tmp_path / "extra.json").write_text(json.dumps({"env": {"NOTE": note}, "sagemaker": section}))
    flags = ["--nodes=1", "-n", 1, "--no-prefix", "--set=sagemaker.inputs.train=s3://bucket/data"]
    request = dry_run("-c", tmp_path / "extra.json", *flags, "report.py", *TEXTS)
    for base, role in zip(provision(request), ("auxiliary", "worker"), strict=True):
        (base / "code" / "report.py").write_text(REPORT)
        done = start(request, base)
        assert done.returncode == 3, done.stderr
        assert json.loads(done.stdout) == [TEXTS, note, role, str(base / "input" / "data" / "train")]


def test_the_entry_point_refuses_another_releases_job_and_a_laptop(dry_run, provision, tmp_path):
    request = dry_run("train.py")
    request["HyperParameters"]["sagemaker_distcore_version"] = "3"
    for base, message in ((provision(request)[0], "jobs of version 1"), (tmp_path, "only in a SageMaker container")):
        done = start(request, base)
        assert done.returncode == 1
        assert message in done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("section", "code", "key"),
    [
        ({"role": "Training"}, "invalid-value", "sagemaker.role"),
        ({"instance_type": "g5.xlarge"}, "invalid-value", "sagemaker.instance_type"),
        ({"inputs": {"train": "/data"}}, "invalid-value", "sagemaker.inputs.train"),
        ({"region": "a; b"}, "invalid-value", "sagemaker.region"),
        ({"volume_size_gb": True}, "invalid-value", "sagemaker.volume_size_gb"),
        ({"instance_type": "ml.c5.xlarge", "instance_groups": GROUPS}, "conflicting-keys", "sagemaker.instance_type"),
        ({"instance_groups": GROUPS[:1]}, "world-mismatch", "resources.nodes"),
        (
            {"instance_groups": GROUPS, "distribution": {"mpi": ON}},
            "missing-key",
            "sagemaker.distribution.instance_groups",
        ),
        (
            {"instance_groups": GROUPS, "distribution": {"mpi": ON, "instance_groups": ["trian"]}},
            "invalid-value",
            "sagemaker.distribution.instance_groups",
        ),
        (
            {"instance_type": "ml.p5.48xlarge", "distribution": {"smdistributed": {"dataparallel": ON}}},
            "unsupported-instance",
            "sagemaker.distribution.smdistributed",
        ),
        (
            {"distribution": {"mpi": {"enabled": True, "processes_per_host": 8}}},
            "conflicting-keys",
            "sagemaker.distribution.mpi.processes_per_host",
        ),
    ],
)
def test_check_finds_it(section, code, key):
    findings = distcore.check({"sagemaker": section, "resources": {"nodes": 2, "procs_per_node": 2}})
    assert [(finding.code, finding.key) for finding in findings] == [(code, key)]


def test_submit_names_all_that_it_cannot_send(dry_run):
    settings = ["role=null", "request.ResourceConfig.InstanceCount=5", "distribution.mpi.enabled=true"]
    flags = ["--name=a_b", "--preload=json", *(f"--set=sagemaker.{setting}" for setting in settings)]
    with pytest.raises(distcore.ConfigError) as caught:
        dry_run(*flags, "train.py", "x" * 70_000)
    codes = {"missing-key", "invalid-name", "job-too-large", "unsupported-setting", "conflicting-keys"}
    assert {finding.code for finding in caught.value.findings} == codes
