"""Manifests and submission against a real API server. No operator runs, so the tests write the jobs' status."""

import base64
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile

import pytest

pytestmark = pytest.mark.cluster

TEXTS = ["two words", 'it\'s "quoted"', "$(HOSTNAME)", "$$", "a\n---\nb: c", "no", "1_0", "012", "12:00", "é😀\x85", ""]
TEMPLATE = {
    "metadata": {"annotations": {"sidecar.istio.io/inject": "false"}},
    "spec": {"nodeSelector": {"pool": "a"}, "tolerations": [{"key": "gpu", "operator": "Exists"}]},
}


@pytest.fixture
def command(examples):
    def build(kind, name, *flags):
        settings = [f"--set=kubeflow.kind={kind}", "--set=kubeflow.namespace=team", f"--name={name}", *flags]
        return ["submit", "--to=kubeflow", "-c", str(examples / "job.yaml"), *settings, "train.py"]

    return build


def is_part_of(part, whole):
    """The server adds defaults, and must neither drop nor change anything."""
    if isinstance(part, dict):
        return all(key in whole and is_part_of(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_part_of, part, whole))
    return part == whole


@pytest.mark.parametrize("kind", ["PyTorchJob", "PaddleJob", "TrainJob"])
def test_the_server_stores_what_the_dry_run_prints(kind, cluster, command, cli, load, operator, tmp_path):
    extra = {"env": {"NOTE": " ".join(TEXTS)}, "kubeflow": {"pod_template": TEMPLATE, "labels": {"queue": "on"}}}
    (tmp_path / "extra.json").write_text(json.dumps(extra))
    flags = ("-c", tmp_path / "extra.json", "--accelerator=gpu")
    printed = load(cli(*command(kind, "stored", *flags, "--dry-run"), *TEXTS).stdout)
    first, *lines = cli(*command(kind, "stored", *flags), *TEXTS, env=cluster.environ).stdout.splitlines()
    assert first == f"submitted {kind.lower()}/stored"
    stored = cluster.get(kind, "stored", "-n", "team")
    assert is_part_of(printed, stored)
    assert [word for word in ("/dev/shm", "istio", "pool", "nvidia.com/gpu") if word not in str(stored["spec"])] == []
    _, words, variables = operator(stored)[1]
    assert words[-len(TEXTS) :] == TEXTS
    assert json.loads(variables["DISTCORE_CONFIG"])["env"] == extra["env"]

    commands = {line.split()[0]: shlex.split(line)[2:] for line in lines}
    assert "stored" in cluster.kubectl(*commands["status"])
    cluster.kubectl(*commands["logs"])
    cluster.kubectl(*commands["cancel"])
    assert cluster.kubectl("get", kind, "stored", "-n", "team", "--ignore-not-found") == ""


def test_the_elastic_example_is_valid(cluster, examples):
    done = cluster.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", examples / "elastic-pytorchjob.yaml"
    )
    assert "created" in done


def test_the_servers_refusals_are_passed_on(cluster, command, cli):
    typo = "--set=kubeflow.pod_template.spec.nodeSelecter.pool=a"
    assert "nodeSelecter" in cli(*command("PyTorchJob", "twice", typo), env=cluster.environ, code=1).stderr
    cli(*command("PyTorchJob", "twice"), env=cluster.environ)
    assert "another --name" in cli(*command("PyTorchJob", "twice"), env=cluster.environ, code=1).stderr


SWEEP = """
import sys, distcore
config = {"kubeflow": {"image": "a", "kind": sys.argv[1], "namespace": "team"}}
for rate in (1, 2):
    print(distcore.submit("sweep.py", "--lr", rate, config=config, to="kubeflow", snapshot=True).id)
"""


@pytest.mark.parametrize("kind", ["PyTorchJob", "TrainJob"])
def test_sweeps_share_one_snapshot_and_are_found_from_another_shell(kind, cluster, cli, tmp_path):
    (tmp_path / "sweep.py").write_text(f"# {kind}{SWEEP}")
    environ = cluster.environ | {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    options = {"env": environ, "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    sweeps = [subprocess.Popen([sys.executable, "sweep.py", kind], **options) for _ in range(2)]
    ids = [job_id for sweep in sweeps for job_id in sweep.communicate(timeout=200)[0].split()]
    assert len(set(ids)) == 4
    assert f"{kind.lower()}/sweep" in ids

    other_shell = environ | {"KUBECONFIG": str(tmp_path / "another-cluster")}
    details = {"reason": "Test", "message": "the reason", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    set_status(cluster, ids[0], conditions=[{"type": "Failed", "status": "True", **details}])
    jobs = {job["id"]: job for job in json.loads(cli("jobs", "--json", env=other_shell).stdout)["jobs"]}
    assert [jobs[job_id]["state"] for job_id in ids] == ["failed", "pending", "pending", "pending"]

    stored = cluster.get(*ids, "-n", "team")["items"]
    name = f"distcore-snapshot-{jobs[ids[0]]['snapshot']['id']}"
    assert all(name in str(job["spec"]) for job in stored)
    config_map = cluster.get("configmap", name, "-n", "team")
    owners = {owner["uid"] for owner in config_map["metadata"]["ownerReferences"]}
    assert owners == {job["metadata"]["uid"] for job in stored}
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(config_map["binaryData"]["snapshot.tar.gz"]))) as tar:
        assert tar.extractfile("sweep.py").read() == (tmp_path / "sweep.py").read_bytes()

    assert cli("cancel", *ids[:2], env=other_shell).stdout == f"{ids[0]} has already ended\ncancelled {ids[1]}\n"
    assert cluster.kubectl("get", ids[1], "-n", "team", "--ignore-not-found") == ""
    cluster.kubectl("delete", ids[0], ids[2], "-n", "team")
    jobs = {job["id"]: job for job in json.loads(cli("jobs", "--json", env=other_shell).stdout)["jobs"]}
    assert [jobs[job_id]["state"] for job_id in ids] == ["failed", "cancelled", "unknown", "pending"]


def end_pod(cluster, name, job, code, second):
    labels = f"--labels=training.kubeflow.org/job-name={job}"
    overrides = json.dumps({"spec": {"containers": [{"name": "pytorch", "image": "a"}]}})
    cluster.kubectl("run", name, "-n", "team", "--image=a", "--restart=Never", labels, f"--overrides={overrides}")
    state = {"terminated": {"exitCode": code, "finishedAt": f"2026-01-01T00:00:0{second}Z"}}
    status = {"name": "pytorch", "state": state, "image": "a", "imageID": "", "ready": False, "restartCount": 0}
    set_status(cluster, f"pod/{name}", containerStatuses=[status])


def set_status(cluster, resource, **status):
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", resource, "-n", "team", "--subresource=status", "--type=merge", "-p", patch)


@pytest.mark.parametrize(
    ("kind", "end", "code"),
    [("PaddleJob", "Succeeded", 0), ("TrainJob", "Complete", 0), ("PyTorchJob", "Failed", 7), ("PaddleJob", "gone", 1)],
)
def test_wait_gives_the_jobs_code(kind, end, code, cluster, command):
    name = end.lower()
    arguments = [sys.executable, "-m", "distcore", *command(kind, name, "--wait")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=cluster.environ, **pipes) as waiting:
        try:
            resource = waiting.stdout.readline().split()[1]
            if end == "Failed":
                end_pod(cluster, "failed-master-0", name, code=143, second=5)
                end_pod(cluster, "failed-worker-0", name, code=7, second=4)
            assert waiting.poll() is None
            if end == "gone":
                cluster.kubectl("delete", resource, "-n", "team")
            else:
                details = {"reason": "Test", "message": "the reason", "lastTransitionTime": "2026-01-01T00:00:00Z"}
                set_status(cluster, resource, conditions=[{"type": end, "status": "True", **details}])
            errors = waiting.communicate(timeout=120)[1]
        finally:
            waiting.kill()
    assert waiting.returncode == code, errors
    assert {"Failed": "the reason", "gone": "was deleted"}.get(end, "") in errors
