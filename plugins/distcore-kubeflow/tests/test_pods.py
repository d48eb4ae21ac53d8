"""What needs a kubelet: a pod's command runs here, and a stand-in for kubectl supplies the logs."""

import base64
import json
import os
import signal
import subprocess
import sys

import pytest

import distcore
from distcore_kubeflow import watch

SUBMIT = ("submit", "--to=kubeflow", "--set=kubeflow.image=a")
LINES = ["first\n", "same\n", "same\n", "50%\r100%\n", "last\n"]
# Each `logs --follow` is dropped in the middle of its third new line. The job ends on the seventh poll.
KUBECTL = f"""#!{sys.executable}
import json, pathlib, sys
here, words = pathlib.Path(__file__).parent, sys.argv[1:]
def count(name):
    with open(here / name, "a") as file:
        file.write(".")
        return file.tell()
if words[0] == "create":
    text = sys.stdin.read()
    if "runtimePatches" in text and (here / "old-trainer").exists():
        sys.exit('strict decoding error: unknown field "spec.runtimePatches"')
    (here / "sent").write_text(text)
    print(json.dumps({{"metadata": {{"name": "train", "uid": "1"}}}}))
elif words[0] == "apply":
    sys.exit("configmaps is Forbidden")
elif words[0] == "delete":
    (here / "deleted").touch()
elif (here / "deleted").exists():
    print('{{"items": []}}' * (words[1] == "pods"))
elif words[:2] == ["get", "pods"]:
    status = {{"containerStatuses": [{{"name": "pytorch", "state": {{"running": {{}}}}}}]}}
    print(json.dumps({{"items": [{{"metadata": {{"name": "train-master-0", "uid": "2"}}, "status": status}}]}}))
elif words[0] == "get":
    condition = {{"type": "Running" if count("polls") < 7 else "Succeeded", "status": "True"}}
    print(json.dumps({{"metadata": {{"uid": "1"}}, "status": {{"conditions": [condition]}}}}))
    if condition["type"] == "Succeeded" and (here / "no-time-to-live").exists():
        (here / "deleted").touch()
elif words[0] == "logs":
    since = next((word[13:32] for word in words if word.startswith("--since-time=")), "")
    lines = [f"2026-01-01T00:00:0{{second}}.5Z {{line}}" for second, line in zip((1, 2, 2, 2, 3), {LINES!r})]
    if "--follow" in words:
        lines = lines[: 2 * count("streams") + 1]
        lines[-1] = lines[-1][:-2]
    sys.stdout.write("".join(line for line in lines if line >= since))
"""


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "kubectl").write_text(KUBECTL)
    (folder / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setattr(watch, "_POLL_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    return folder


def submit(**keywords):
    return distcore.submit("train.py", config={"kubeflow": {"image": "a"}}, to="kubeflow", name="train", **keywords)


def test_submit_sends_the_dry_run_and_follows_the_log(cli, kubectl):
    cli(*SUBMIT, "--name=Bad", "train.py", code=1)
    printed = cli(*SUBMIT, "--dry-run", "train.py").stdout
    assert not (kubectl / "sent").exists()
    (kubectl / "polls").write_text("." * 6)
    assert cli(*SUBMIT, "--wait", "train.py", text=False).stdout.decode().endswith("".join(LINES))
    assert (kubectl / "sent").read_text() == printed


@pytest.mark.slow
def test_a_dropped_log_is_resumed_without_a_gap_or_a_repeat(kubectl, capsys):
    assert submit().logs(follow=True) == capsys.readouterr().out == "".join(LINES)
    assert len((kubectl / "streams").read_text()) > 1


@pytest.mark.slow
def test_wait_keeps_the_end_of_a_job_that_the_operator_deletes_at_once(cli, kubectl):
    (kubectl / "polls").write_text("." * 5)
    (kubectl / "no-time-to-live").touch()
    cli(*SUBMIT, "--wait", "train.py")
    assert (kubectl / "deleted").exists()
    assert distcore.find_job("pytorchjob/train").status().state == "succeeded"


def test_the_log_of_a_cancelled_job_outlives_its_pods(kubectl):
    assert submit().cancel()
    job = distcore.find_job("pytorchjob/train")
    assert (kubectl / "deleted").exists()
    assert job.status().state == "cancelled"
    assert job.logs() == "".join(LINES)


def test_a_job_whose_snapshot_is_refused_is_withdrawn(kubectl, tmp_path):
    (tmp_path / "train.py").touch()
    with pytest.raises(distcore.SubmitError, match=r"withdrawn.*Forbidden"):
        submit(snapshot=True)
    assert (kubectl / "deleted").exists()


@pytest.mark.slow
def test_an_old_trainer_loses_our_defaults_but_never_the_users_settings(cli, kubectl):
    (kubectl / "old-trainer").touch()
    train_job = (*SUBMIT, "--set=kubeflow.kind=TrainJob")
    cli(*train_job, "--set=kubeflow.pod_template.spec.nodeSelector.pool=a", "train.py", code=1)
    assert not (kubectl / "sent").exists()
    assert "older than v2.2" in cli(*train_job, "train.py").stderr


def test_without_kubectl_it_says_so(cli, tmp_path):
    assert "cannot run kubectl" in cli(*SUBMIT, "train.py", env={"PATH": str(tmp_path)}, code=1).stderr


@pytest.mark.slow
def test_an_evicted_pod_exits_with_a_code_that_the_operator_retries(cli, load, operator, tmp_path):
    program = "import time, distcore\ns = distcore.get_strategy('torch')\ns.should_stop()\nprint('ready')\n"
    (tmp_path / "train.py").write_text(program + "while not s.should_stop():\n    time.sleep(0.05)\nprint('saved')")
    ((_, command, variables),) = operator(load(cli(*SUBMIT, "--dry-run", "-n", 1, "train.py").stdout))
    variables |= dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "127.0.0.1")
    variables |= dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(distcore.free_port()))
    options = {"env": {**os.environ, **variables}, "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command[1:]], **options) as pod:
        assert pod.stdout.readline() == "ready\n"
        pod.send_signal(signal.SIGTERM)
        assert pod.communicate(timeout=100)[0] == "saved\n"
        assert pod.returncode == 143


@pytest.mark.cluster
@pytest.mark.parametrize(("volume", "config_from"), [("work/saves", "snapshot"), ("work", "image")])
def test_a_pod_runs_the_snapshot_and_still_writes_to_its_volume(
    volume, config_from, cli, load, operator, require_programs, tmp_path
):
    require_programs("unshare", root=True)
    for name in ("project/saves", "work/saves", "volume/saves", "pod/archive"):
        (tmp_path / name).mkdir(parents=True)
    program = "print(open('config').read(), open('data').read())\nopen('saves/model', 'w')"
    files = {"project/train.py": program, "project/config": "snapshot", "project/saves/.gitkeep": ""}
    for folder in ("work", "volume"):
        files |= {f"{folder}/train.py": "stale", f"{folder}/config": "image", f"{folder}/data": "data"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    text = cli(*SUBMIT, "--dry-run", "--snapshot", "--no-prefix", "train.py", cwd=tmp_path / "project").stdout
    job, config_map = text.split("\n---\n")
    for name, content in json.loads(config_map)["binaryData"].items():
        (tmp_path / "pod/archive" / name).write_bytes(base64.b64decode(content))
    ((_, command, variables),) = operator(load(job))
    command = [sys.executable, *(word.replace("/distcore/", f"{tmp_path}/pod/") for word in command[1:])]
    # A tmpfs stands for the volume, since a bind mount within one file system cannot be told from a folder.
    script = f'mount -t tmpfs volume {volume} && cp -r volume/. {volume} && cd work && "$@" && ls saves'
    environ = {**os.environ, "DISTCORE_CONFIG": variables["DISTCORE_CONFIG"]}
    options = {"env": environ, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", *command], **options)
    if any(os.path.ismount(folder) for folder in tmp_path.parents if folder != folder.parent):
        config_from = "image"  # this machine's temporary folder is itself a volume
    assert done.stdout.split()[:2] == [config_from, "data"], done.stderr
    assert "model" in done.stdout, done.stderr


def test_a_train_jobs_pod_is_told_from_its_initializer_and_is_then_asked_for_alone(monkeypatch):
    requests = []
    status = {"containerStatuses": [{"name": "node", "state": {"running": {}}}]}
    names = ["a-dataset-initializer-0-0-abcde", "a-node-0-0-abcde", "a-node-0-1-abcde", "a-node-0-10-abcde"]

    def run(self, *words):
        if words[1] != "pods":
            return '{"metadata": {}}'
        wanted = [word.rpartition("=")[2] for word in words if word.startswith("--field-selector")] or names
        requests.append(wanted)
        return json.dumps({"items": [{"metadata": {"name": name}, "status": status} for name in wanted]})

    monkeypatch.setattr(watch.Kubectl, "run", run)
    monkeypatch.setattr(watch.PodLog, "rest", lambda self: [self._pod])
    job = watch.Watch(distcore.JobReference(id="trainjob/a"))
    assert list(job.logs(0, follow=False)) == ["a-node-0-0-abcde"]
    assert job.status().state == "running"
    assert requests.count(names) == 1
    assert list(job.logs(1, follow=False)) == ["a-node-0-1-abcde"]
