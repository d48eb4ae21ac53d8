"""Requests beside botocore's service model, and sent to moto. Nothing here reaches AWS."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import distcore
from distcore.cli import main
from distcore.cli.submit import command
from distcore_sagemaker import client

pytestmark = pytest.mark.cluster


@pytest.fixture
def aws(monkeypatch):
    """The bodies of the CreateTrainingJob calls, as they go on the wire: moto itself forgets some fields."""
    import moto
    from moto.sagemaker.responses import SageMakerResponse

    sent = []
    create = SageMakerResponse.create_training_job
    monkeypatch.setattr(SageMakerResponse, "create_training_job", lambda self: sent.append(self.body) or create(self))
    monkeypatch.setattr(client, "_POLL_SECONDS", 0)
    with moto.mock_aws():
        yield sent


@pytest.fixture
def submit(aws, examples):
    """In this process, where moto is. An error comes back as ``exception``."""

    def invoke(*flags):
        arguments = ["--to=sagemaker", "--name=job", "-c", examples / "job.yaml", *flags, "train.py", "a b\n$(c)"]
        return CliRunner().invoke(command, list(map(str, arguments)))

    return invoke


def test_it_sends_exactly_the_dry_run(aws, submit, tmp_path):
    import boto3

    extra = {
        "Tags": [{"Key": "équipe", "Value": "vision 1"}],
        "Environment": {"A": "b\nc"},
        "AlgorithmSpecification": {"TrainingInputMode": "FastFile"},
        "ResourceConfig": {"KeepAlivePeriodInSeconds": 600},
    }
    section = {"request": extra, "inputs": {"train": "s3://bucket/data"}, "distribution": {"mpi": {"enabled": True}}}
    (tmp_path / "extra.json").write_text(json.dumps({"env": {"LONG": "x" * 9000}, "sagemaker": section}))
    dry_run = submit("-c", tmp_path / "extra.json", "--dry-run")
    assert dry_run.exit_code == 0
    assert aws == []
    request = json.loads(dry_run.stdout)
    assert request["ResourceConfig"].keys() >= {"InstanceType", "KeepAlivePeriodInSeconds"}

    output = submit("-c", tmp_path / "extra.json").stdout
    assert list(map(json.loads, aws)) == [request]
    job = boto3.client("sagemaker", "us-east-1").describe_training_job(TrainingJobName="job")
    assert job["HyperParameters"] == request["HyperParameters"]
    assert [line.split()[0] for line in output.splitlines()] == ["submitted", "status", "logs", "cancel"]
    assert "stop-training-job --training-job-name job --region us-east-1" in output


@pytest.mark.parametrize(
    ("setting", "key", "words"),
    [
        ("instance_type=ml.g5.13xlarge", "instance_type", "did you mean 'ml.g5.1"),
        (f"python={'p' * 257}", "python", "at most 256"),
        ("inputs.a/b=s3://bucket", "inputs", "must match"),
        (f"distribution.mpi.custom_mpi_options={'x' * 2500}", "distribution", "at most 2500"),
        (f"request.Environment.A={'x' * 513}", "request.Environment.A", "at most 512"),
        ("request.Environment.A=1", "request.Environment.A", "must be text"),
        ("request.VpcConfg.Subnets=[a]", "request.VpcConfg", "did you mean 'VpcConfig'"),
        ("request.VpcConfig.Subnets=[a]", "request.VpcConfig.SecurityGroupIds", "needs"),
        ("request.RetryStrategy.MaximumRetryAttempts=31", "request.RetryStrategy.MaximumRetryAttempts", "at most 30"),
        ("request.Tags=[{Key: 'a$', Value: b}]", "request.Tags.0.Key", "must match"),
    ],
    ids=lambda value: value[:30],
)
def test_what_the_service_model_forbids_is_not_sent(setting, key, words, aws, submit):
    (finding,) = submit(f"--set=sagemaker.{setting}").exception.findings
    assert finding.key == f"sagemaker.{key}"
    assert aws == []
    assert words in str(finding)


def test_a_sweep_uploads_one_snapshot_which_the_hosts_run(aws, examples, provision, tmp_path, monkeypatch):
    import boto3

    s3 = boto3.client("s3", "us-east-1")
    s3.create_bucket(Bucket="example-bucket")
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    (project / "train.py").write_text(
        "import sys\nprint(open('note.txt').read(), open('in-image').read(), sys.argv[1])"
    )
    (project / "note.txt").write_text("frozen")
    config = [examples / "job.yaml", {"resources": {"nodes": 1, "procs_per_node": 1}}]
    config.append({"sagemaker": {"inputs": {"train": "s3://example-bucket/data"}}})
    dry_run = ["--to=sagemaker", "--dry-run", "--snapshot", "-c", str(config[0]), "train.py"]
    assert CliRunner().invoke(command, dry_run).exit_code == 0
    assert s3.list_objects_v2(Bucket="example-bucket")["KeyCount"] == 0

    jobs = [distcore.submit("train.py", rate, config=config, to="sagemaker", snapshot=True) for rate in (1, 2, 3)]
    assert len({job.id for job in jobs}) == 3
    assert [job.wait() for job in jobs] == [0, 0, 0]
    (stored,) = s3.list_objects_v2(Bucket="example-bucket")["Contents"]
    request = json.loads(aws[1])
    data, code = request["InputDataConfig"]
    assert data["ChannelName"] == "train"
    assert code["DataSource"]["S3DataSource"]["S3Uri"] == f"s3://example-bucket/{stored['Key']}"

    (base,) = provision(request)  # the image has an older train.py
    (base / "code" / "in-image").write_text("data")
    channel = base / "input" / "data" / code["ChannelName"]
    channel.mkdir(parents=True)
    s3.download_file("example-bucket", stored["Key"], channel / stored["Key"].rpartition("/")[2])
    entry = [sys.executable, *request["AlgorithmSpecification"]["ContainerEntrypoint"][1:]]
    environ = {**os.environ, "SAGEMAKER_BASE_DIR": str(base)}
    done = subprocess.run(entry, env=environ, capture_output=True, text=True, timeout=120)
    shutil.rmtree(request["HyperParameters"]["sagemaker_distcore_snapshot"], ignore_errors=True)
    assert done.stdout == "frozen data 2\n", done.stderr


def test_a_job_is_found_again_in_its_own_region(submit, monkeypatch):
    import boto3
    from moto.sagemaker.responses import SageMakerResponse

    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert submit("--set=sagemaker.region=null").exit_code == 0
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    logs = boto3.client("logs", "eu-west-1")
    stream = {"logGroupName": client.LOG_GROUP, "logStreamName": "job/algo-1-9"}
    logs.create_log_group(logGroupName=client.LOG_GROUP)
    logs.create_log_stream(**stream)
    logs.put_log_events(**stream, logEvents=[{"timestamp": int(time.time() * 1000), "message": "step 1"}])
    assert (
        CliRunner().invoke(main, ["logs", "-f", "job"]).stdout == distcore.find_job("job").logs() == "[algo-1] step 1\n"
    )

    # moto completes every job at once, and cannot stop one.
    state = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Downloading"}

    def stop(self):
        assert self.region == "eu-west-1"
        assert json.loads(self.body) == {"TrainingJobName": "job"}
        state.update(TrainingJobStatus="Stopped", SecondaryStatus="Stopped")
        return "{}"

    monkeypatch.setattr(SageMakerResponse, "describe_training_job", lambda self: json.dumps(state))
    monkeypatch.setattr(SageMakerResponse, "stop_training_job", stop, raising=False)
    assert json.loads(CliRunner().invoke(main, ["jobs", "--json"]).stdout)["jobs"][0]["state"] == "pending"
    assert CliRunner().invoke(main, ["cancel", "job"]).stdout == "cancelled job\n"
    assert distcore.find_job("job").status() == distcore.JobStatus(state="cancelled", exit_code=143, reason="Stopped")


def test_the_services_refusal_is_passed_on(submit, monkeypatch):
    from moto.core.exceptions import JsonRESTError
    from moto.sagemaker.responses import SageMakerResponse

    def refuse(self):
        raise JsonRESTError("ResourceInUse", "Training job names must be unique")

    monkeypatch.setattr(SageMakerResponse, "create_training_job", refuse)
    assert "must be unique; SageMaker never reuses a name" in str(submit().exception)


def test_without_a_region_it_says_so(submit, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    assert "sagemaker.region" in str(submit("--set=sagemaker.region=null").exception)


def replace_sleep(monkeypatch, sleep):
    """For the client alone. On a busy machine, subprocess also sleeps while it waits for git."""
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))


@pytest.mark.parametrize(
    ("end", "code"),
    [
        ({"TrainingJobStatus": "Completed"}, 0),
        ({"TrainingJobStatus": "Failed", "FailureReason": "AlgorithmError: , exit code: 7"}, 7),
        ({"TrainingJobStatus": "Failed", "FailureReason": "CapacityError"}, 1),
        ({"TrainingJobStatus": "Stopped"}, 143),
    ],
)
def test_wait_prints_each_line_once_and_gives_the_jobs_code(end, code, submit, monkeypatch):
    import boto3
    from moto.sagemaker.responses import SageMakerResponse

    logs = boto3.client("logs", "us-east-1")
    stream = {"logGroupName": client.LOG_GROUP, "logStreamName": "job/algo-1-9"}
    states = [{"TrainingJobStatus": "InProgress"}] * 3 + [end]

    def between_polls(seconds):
        if len(states) == 3:
            logs.create_log_group(logGroupName=client.LOG_GROUP)
            logs.create_log_stream(**stream)
        logs.put_log_events(
            **stream, logEvents=[{"timestamp": int(time.time() * 1000), "message": f"{len(states)} left"}]
        )

    monkeypatch.setattr(
        SageMakerResponse, "describe_training_job", lambda self: json.dumps(states.pop(0) if states else end)
    )
    replace_sleep(monkeypatch, between_polls)
    result = submit("--wait")
    assert result.exit_code == code
    assert re.findall(r"\[algo-1\] (\d) left", result.output)[:4] == ["3", "2", "1", "0"]  # the last one comes late
    assert end.get("FailureReason", "") in result.output


def test_a_job_that_never_got_to_train_has_no_exit_code():
    stages = [{"Status": "Starting"}, {"Status": "Failed"}]
    job = {"TrainingJobStatus": "Failed", "FailureReason": "CapacityError", "SecondaryStatusTransitions": stages}
    assert client._status_of(job) == distcore.JobStatus(state="failed", exit_code=None, reason="CapacityError")


def test_a_poll_of_many_hosts_reads_each_once_and_within_the_quota(aws, monkeypatch):
    import boto3

    logs = boto3.client("logs", "us-east-1")
    logs.create_log_group(logGroupName=client.LOG_GROUP)
    for host in range(20):
        stream = {"logGroupName": client.LOG_GROUP, "logStreamName": f"job/algo-{host}-9"}
        logs.create_log_stream(**stream)
        logs.put_log_events(**stream, logEvents=[{"timestamp": int(time.time() * 1000), "message": "step 1"}])
    pauses = []
    replace_sleep(monkeypatch, pauses.append)
    assert len(list(client.Client({"region": "us-east-1"}).logs("job", to_the_end=False))) == 20
    assert len(pauses) == 20  # one before each request
