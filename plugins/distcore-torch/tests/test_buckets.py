"""Checkpoints and exports in a bucket, on moto's server."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time

import pytest
from toy_checkpoints import Toy, check_kills, check_race, steps_in

import distcore

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def bucket():
    port = distcore.free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {"AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "x", "AWS_EC2_METADATA_DISABLED": "true"}
    try:
        deadline = time.monotonic() + 120
        while not is_listening(port):
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            import s3fs

            s3fs.S3FileSystem().mkdir("runs")
            yield "s3://runs"
    finally:
        server.kill()
        server.wait()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_at_request(number, kill):
    from aiobotocore.client import AioBaseClient

    requests = itertools.count()
    call = AioBaseClient._make_api_call

    def counted(client, operation, parameters):
        if not operation.startswith(("Get", "Head", "List")) and next(requests) == number:
            kill()
        return call(client, operation, parameters)

    AioBaseClient._make_api_call = counted


def test_a_kill_between_two_requests_leaves_a_whole_save(bucket):
    check_kills(f"{bucket}/kills", kill_at_request, every=2)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_of_two_jobs_that_save_at_once_one_gets_the_prefix(bucket, is_resumed):
    check_race(f"{bucket}/race-{is_resumed}", is_resumed)


def test_a_prefix_is_no_pattern_and_does_not_reach_into_its_neighbours(bucket):
    Toy().save(f"{bucket}/lr1", 9)
    Toy().save(f"{bucket}/lr[1]-b", 9)
    engine = Toy()
    assert engine.load(f"{bucket}/lr[1]/", missing_ok=True) is None
    for step in (1, 2, 3):
        engine.save(f"{bucket}/lr[1]/", step)
    assert steps_in(f"{bucket}/lr[1]") == [2, 3]
    assert Toy().load(f"{bucket}/lr1") == Toy().load(f"{bucket}/lr[1]-b") == 9


def test_a_bucket_that_does_not_exist_is_refused_before_the_first_step(bucket):
    with pytest.raises(distcore.DistcoreError, match=r"cannot keep checkpoints in s3://typo/run: .*does not exist"):
        Toy().load("s3://typo/run", missing_ok=True)


def test_a_sharded_job_saves_resumes_and_exports_in_a_bucket(bucket, launch, cli, tmp_path):
    from safetensors.torch import load_file

    result = launch("bucket.py", 2, bucket)["resumed"][0]
    assert result["kept"] == [2, 3]
    assert "is damaged" in result["warning"]
    assert result["resumed_at"] == 2
    assert result["difference"] < 1e-6
    assert result["exported"] == f"{bucket}/tuned/model.safetensors"
    assert result["export_difference"] < 1e-6
    saves = json.loads(cli("checkpoint", "show", "--json", f"{bucket}/job").stdout)["saves"]
    assert {save["steps"]: save["ok"] for save in saves} == {4: True, 2: True}
    cli("checkpoint", "export", f"{bucket}/job", tmp_path / "out")
    assert {name: tensor.tolist() for name, tensor in load_file(tmp_path / "out/model.safetensors").items()} == result[
        "state"
    ]
    assert not os.path.exists("s3:")
