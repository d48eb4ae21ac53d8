"""Under rehearse and verify, buckets and native libraries keep the user's files, and give back the script's."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.framework

BUCKET = """
import fsspec, pytest

with fsspec.open("s3://runs/one/best.pt", "wb") as file:
    file.write(b"new")
with fsspec.open("s3://runs/one/log", "a") as file:
    file.write(" and more")
bucket = fsspec.filesystem("s3")
assert type(bucket).__name__ == "S3FileSystem"
assert bucket.cat("runs/one/*") == {"runs/one/best.pt": b"new", "runs/one/log": b"real and more"}
bucket.rm("runs/old", recursive=True)
bucket.mv("runs/one/best.pt", "runs/two/best.pt")
bucket.put("local", "runs/two/local")
assert not bucket.exists("runs/old")
assert bucket.ls("runs", detail=False) == ["runs/one", "runs/two"]
assert bucket.find("runs") == ["runs/one/log", "runs/two/best.pt", "runs/two/local"]
bucket.get("runs/two/best.pt", "local")
assert open("local").read() == "new"
with pytest.raises(FileExistsError):
    bucket.pipe_file("runs/one/log", b"", mode="create")

import boto3, distcore, torch

with distcore.get_strategy("torch") as strategy:
    engine = strategy.engine(torch.nn.Linear(2, 1), lambda model: torch.optim.SGD(model.parameters()))
    for number in range(3):
        engine.save("s3://runs/checkpoint", extra=number, keep=1)
    assert engine.load("s3://runs/checkpoint") == 2
    assert len(bucket.glob("runs/checkpoint/save-*")) == 1

client = boto3.client("s3")
large = bytes(range(256)) * 40_000  # enough to go in parts
open("local", "wb").write(large)
client.upload_file("local", "runs", "one/large")
client.download_file("runs", "one/large", "again")
assert open("again", "rb").read() == bucket.cat_file("runs/one/large") == large
client.put_object(Bucket="runs", Key="one/best.pt", Body="newer")
assert client.get_object(Bucket="runs", Key="one/best.pt")["Body"].read() == b"newer"
client.delete_object(Bucket="runs", Key="one/log")
with pytest.raises(client.exceptions.NoSuchKey):
    client.get_object(Bucket="runs", Key="one/log")
listed = client.list_objects_v2(Bucket="runs", Prefix="one/")["Contents"]
assert [entry["Key"] for entry in listed] == ["one/best.pt", "one/large"]
with pytest.raises(distcore.ConfigError, match="was not sent"):
    client.delete_bucket(Bucket="runs")
"""
LIBRARIES = """
import numpy, pyarrow, pyarrow.parquet, safetensors.numpy, tokenizers

values = numpy.arange(3)
safetensors.numpy.save_file({"values": values}, "local")
assert safetensors.numpy.load_file("local")["values"].tolist() == [0, 1, 2]
values.tofile("local")
assert numpy.memmap("local", values.dtype, "r+").tolist() == [0, 1, 2]
pyarrow.parquet.write_table(pyarrow.table({"values": values}), "local")
assert pyarrow.parquet.read_table("local").to_pydict() == {"values": [0, 1, 2]}
tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word")).save("local")
assert tokenizers.Tokenizer.from_file("local").get_vocab() == {"word": 0}
"""


@pytest.fixture
def diverted(tmp_path):
    def run(code):
        for name in ("home", "scratch"):
            (tmp_path / name).mkdir()
        (tmp_path / "home" / "local").write_text("real")
        code = f"from distcore.rehearsal import files; files.protect({str(tmp_path / 'scratch')!r}, 'run'){code}"
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "home", capture_output=True, timeout=200)
        assert done.returncode == 0, done.stderr.decode()
        assert {path.name: path.read_text() for path in (tmp_path / "home").iterdir()} == {"local": "real"}

    return run


def test_native_writers_are_read_back(diverted):
    diverted(LIBRARIES)


def test_a_bucket_keeps_its_objects(diverted, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        client = boto3.client("s3")
        client.create_bucket(Bucket="runs")
        for key in ("one/best.pt", "one/log", "old/state/weights"):
            client.put_object(Bucket="runs", Key=key, Body=b"real")
        before = client.list_objects_v2(Bucket="runs")["Contents"]
        diverted(BUCKET)
        assert client.list_objects_v2(Bucket="runs")["Contents"] == before
    finally:
        server.stop()
