"""Submitting from Python, snapshots and job records, on a queue that is only a folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import distcore
from distcore.jobs.flags import LAUNCHER_OPTIONS
from distcore.jobs.records import records_folder

QUEUE = """
import json, os, pathlib

HERE = pathlib.Path(__file__).parent

class FolderQueue(distcore.Target):
    name = "folder"
    max_snapshot_bytes = 100_000
    output_files = ("*.out",)

    def snapshot_folder(self, snapshot):
        return str(HERE / "snapshots" / snapshot.id)

    def render(self, job):
        return distcore.Rendered(text=json.dumps([job.arguments, job.config]), snapshot=job.snapshot)

    def submit(self, rendered):
        job_id = f"queue/{os.urandom(4).hex()}"
        (HERE / job_id).mkdir(parents=True)
        (HERE / job_id / "job").write_text(rendered.text)
        (HERE / job_id / "state").write_text('{"state": "running"}')
        if rendered.snapshot:
            rendered.snapshot.write(self.snapshot_folder(rendered.snapshot))
            (HERE / job_id / "archive").write_bytes(rendered.snapshot.archive())
        return job_id

    def wait(self, job_id):
        print("its output")
        return 4

    def details(self, job_id):
        return {"state": str(HERE / job_id / "state")}

    def status(self, job):
        if (HERE / "down").exists():
            raise distcore.SubmitError("the queue is down")
        path = pathlib.Path(job.details["state"])
        return distcore.JobStatus(**json.loads(path.read_text()) if path.exists() else {"state": "unknown"})

    def logs(self, job, follow=False):
        return ["a", f" {follow}\\n"]

    def cancel(self, job):
        os.remove(job.details["state"])

@distcore.hookimpl
def distcore_targets():
    return [FolderQueue]
"""


@pytest.fixture(autouse=True)
def queue(toy, install, tmp_path, monkeypatch):
    install("folder", QUEUE)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "site"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def record_of(job):
    records = [json.loads(path.read_text()) for path in records_folder().glob("*.json")]
    return next(record for record in records if record["id"] == job.id)


def frozen(*arguments, **keywords):
    job = distcore.submit(*arguments, to="folder", snapshot=True, **keywords)
    return job, Path(record_of(job)["snapshot"]["folder"])


def contents(folder):
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert json.loads(files.pop(".distcore-snapshot.json"))["version"] == 1
    return files


def run(queue, job, cli):
    arguments, config = json.loads((queue / job.id / "job").read_text())
    return cli(*arguments[2:], env={"DISTCORE_CONFIG": config}).stdout


def test_a_snapshot_has_uncommitted_work_and_nothing_that_git_ignores():
    write({"train.py": "old", "gone.py": "", ".gitignore": "data/\n*.bin\n", "kept.bin": "tracked", "tool.sh": ""})
    os.chmod("tool.sh", 0o755)
    git("init", "-q")
    git("add", "--force", ".")
    git("commit", "-qm", "first")
    os.remove("gone.py")
    write({"train.py": "edited", "a b/é\n.py": "new", "data/big": "x" * 200_000, "job.out": "", "venv/pyvenv.cfg": ""})
    write({"nested/code.py": "nested", "nested/.gitignore": "skipped", "nested/skipped": ""})
    git("init", "-q", "nested")
    os.symlink(Path("train.py").resolve(), "alias.py")
    os.symlink("data", "inputs")
    job, folder = frozen("train.py")
    write({"train.py": "later!"})
    assert contents(folder) == {
        "train.py": "edited",
        "alias.py": "edited",
        "a b/é\n.py": "new",
        "kept.bin": "tracked",
        "tool.sh": "",
        ".gitignore": "data/\n*.bin\n",
        "nested/code.py": "nested",
        "nested/.gitignore": "skipped",
    }
    assert ((folder / "inputs/big").exists(), (folder / "tool.sh").stat().st_mode & 0o100) == (True, 0o100)
    assert record_of(job)["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": True}
    assert contents(frozen("train.py")[1])["train.py"] == "later!"  # the same size, and perhaps the same time


def test_a_script_is_frozen_with_its_own_project_wherever_it_is_submitted_from(queue, cli, tmp_path, monkeypatch):
    write({"bin/train.py": "import shared; print(shared.WORD, open('input').read())", "lib/shared.py": "WORD = 'old'"})
    git("init", "-q")
    monkeypatch.chdir(tmp_path / "collectives")
    write({"input": "data"})
    job, _ = frozen("../project/bin/train.py", config={"env": {"PYTHONPATH": "../project/lib"}})
    write({"../project/lib/shared.py": "WORD = 'edited'"})
    assert run(queue, job, cli) == "old data\n"


def test_a_module_comes_from_the_snapshot_and_not_the_working_directory(queue, cli):
    main = "import sys\nfrom . import WORD\nprint(__name__, WORD, sys.argv[1:])"
    write({"package/__init__.py": "WORD = 'old'", "package/train.py": main})
    job, _ = frozen("package.train", "--lr", 0.5, module=True, preload="package")
    write({"package/__init__.py": "WORD = 'edited'"})
    assert (job.name, run(queue, job, cli)) == ("package-train", "__main__ old ['--lr', '0.5']\n")


def test_an_archive_is_unpacked_over_what_the_image_has(queue, tmp_path, monkeypatch):
    write({"setup.py": "", "sub/train.py": "", "sub/conf/a": "snapshot", "sub/conf/.keep": ""})
    git("init", "-q")
    os.symlink("/only/on/the/laptop", "sub/data")
    monkeypatch.chdir("sub")
    job, _ = frozen("train.py")
    write({f"{tmp_path}/image/{name}": "image" for name in ("conf/a", "conf/b", "data/c")})
    for _ in range(2):  # a container may restart
        monkeypatch.chdir(tmp_path / "image")
        distcore.Snapshot.enter(queue / job.id / "archive", tmp_path / "node")
        assert [Path(name).read_text() for name in ("conf/a", "conf/b", "data/c")] == ["snapshot", "image", "image"]
    assert (Path.cwd(), os.environ["PYTHONPATH"].split(":")[0]) == (tmp_path / "node/sub", str(tmp_path / "node"))


def test_a_volume_replaces_a_placeholder_folder_but_never_code(queue, tmp_path, monkeypatch):
    write({"bin/train.py": "code", "saves/README.md": ""})
    job, _ = frozen("bin/train.py")
    for name in ("image", "volume"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "image")
    for name in ("bin", "saves"):
        os.symlink(tmp_path / "volume", name)
    distcore.Snapshot.enter(queue / job.id / "archive", tmp_path / "node")
    assert (Path("bin/train.py").read_text(), Path("saves").resolve()) == ("code", tmp_path / "volume")


def test_a_snapshot_never_holds_an_earlier_one():
    write({"train.py": ""})
    shutil.copytree(frozen("train.py")[1], "snapshots/earlier")
    assert contents(frozen("train.py")[1]) == {"train.py": ""}


def test_credentials_are_left_out_with_a_warning():
    secrets = [".env", "prod.env", ".aws/config", "keys/id_ed25519", "tls.pem", "credentials.json", "hf_token.txt"]
    harmless = dict.fromkeys(["train.py", "secrets.py", ".env.example", "tokenizer.json", "env/cartpole.py"], "")
    write({**dict.fromkeys(secrets, "hunter2"), **harmless, "notes": "-----BEGIN RSA PRIVATE KEY-----"})
    git("init", "-q")
    with pytest.warns(distcore.DistcoreWarning, match="snapshot-credentials") as caught:
        assert contents(frozen("train.py")[1]) == harmless
    assert [name for name in (*secrets, "notes") if name not in str(caught[0].message)] == []


@pytest.mark.parametrize(
    ("script", "keywords", "words"),
    [
        ("absent.py", {}, "there is no script 'absent.py'"),
        ("ignored.py", {}, "is not in the snapshot"),
        ("train.py", {"to": "toyqueue"}, "cannot deliver a snapshot"),
        ("train.py", {"name": "a\n#SBATCH --nodes=9"}, "cannot name a job"),
        ("train.py", {"name": "--help"}, "cannot name a job"),
        ("train.py", {"grace": -1}, "--grace"),
        ("train.py", {"no_python": True, "module": True}, "cannot go with"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(queue, script, keywords, words):
    write({"train.py": "", "ignored.py": "", ".gitignore": "ignored.py"})
    git("init", "-q")
    with pytest.raises(distcore.ConfigError, match=words):
        distcore.submit(script, **{"to": "folder", "snapshot": True} | keywords)
    assert ((queue / "queue").exists(), records_folder().exists()) == (False, False)


def test_a_large_snapshot_is_refused_with_its_largest_files():
    write({"train.py": "", "a.ckpt": "x" * 40_960, "runs/b.ckpt": "x" * 81_920})
    with pytest.raises(distcore.ConfigError, match=r"files: runs/b.ckpt \(80.0 KiB\), a.ckpt \(40.0 KiB\)"):
        frozen("train.py")


def test_a_dry_run_writes_nothing(cli, tmp_path):
    write({"train.py": ""})
    git("init", "-q")

    def everything():
        paths = [*tmp_path.rglob("*"), *Path(os.environ["XDG_STATE_HOME"]).rglob("*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    before, arguments = everything(), ("--to=folder", "--snapshot", "--dry-run", "--json", "train.py")
    report = json.loads(cli("submit", *arguments, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout)
    assert (report["id"], f"{report['snapshot']['folder']}/train.py" in report["text"]) == (None, True)
    assert everything() == before


def test_every_launcher_flag_is_passed_on(queue):
    for option in LAUNCHER_OPTIONS:
        value = True if option.is_flag else getattr(option.type, "choices", ["7"])[0]
        job = distcore.submit("train.py", to="folder", config={"resources": {"nodes": 2}}, **{option.name: value})
        (word,) = json.loads((queue / job.id / "job").read_text())[0][3:-1]
        assert word.partition("=")[0] in option.opts
    with pytest.raises(TypeError, match="did you mean 'max_restarts'"):
        distcore.submit("train.py", to="folder", max_restart=1)


def test_the_record_has_the_job_and_no_secret():
    arguments = ["--lr", "0.1", "--api-key", "hunter2", "--password=hunter2 hunter2", "db.passwd=hunter2"]
    arguments += ["postgres://me:hunter2@db/x", "--tokenizer", "gpt2", "login --token hunter2 && export PW='a hunter2'"]
    env = {"HF_TOKEN": "hunter2", "WANDB_KEY": "hunter2", "NCCL_DEBUG": "INFO"}
    config = {"strategy": "sharded", "toy": {"password": "${env:PW}"}, "env": env}
    with pytest.warns(distcore.DistcoreWarning, match=r"env\.HF_TOKEN.*literal-secret"):
        job = distcore.submit("train.py", *arguments, config=config, to="folder", grace=3)
    (path,) = records_folder().iterdir()
    assert ("hunter2" in path.read_text(), path.stat().st_mode & 0o077) == (False, 0)
    record = record_of(job)
    assert record["command"][:7] == ["distcore", "run", "--grace=3.0", "train.py", "--lr", "0.1", "--api-key"]
    assert (record["version"], "gpt2" in record["command"], record["directory"]) == (1, True, os.getcwd())
    assert record["config"]["parallel"] == {"zero_stage": 2}
    assert (record["config"]["toy"], record["config"]["env"]["NCCL_DEBUG"]) == (config["toy"], "INFO")


OTHER_BACKEND = """
class OtherOptions(distcore.Options):
    magic_word: distcore.Secret | None = None

class Other(distcore.Strategy):
    name = "other"
    Options = OtherOptions

@distcore.hookimpl
def distcore_strategies():
    return [Other]
"""


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ({"other": {"magic_word": "hunter2"}}, "other.magic_word"),
        ({"paddle": {"fs_client": {"passwd": 1234}}}, "paddle.fs_client.passwd"),
        ({"paddle": {"fs_client": {"uri": "hdfs://me:hunter2@host"}}}, "paddle.fs_client.uri"),
    ],
)
def test_a_literal_secret_is_refused_in_an_unused_section_or_one_without_its_plugin(install, section, key):
    install("other", OTHER_BACKEND)
    with pytest.raises(distcore.ConfigError) as caught:
        distcore.submit("train.py", config={"backend": "toy", **section}, to="folder")
    assert [(each.code, each.key) for each in caught.value.findings if each.severity == "error"] == [
        ("literal-secret", key)
    ]


def test_jobs_are_found_again_and_their_ends_outlive_the_clusters_memory(queue, cli):
    failed, cancelled, running = (distcore.submit("train.py", to="folder") for _ in range(3))
    with pytest.raises(TimeoutError, match="still running"):
        failed.wait(timeout=0.01)
    (queue / failed.id / "state").write_text('{"state": "failed", "exit_code": 3}')
    assert failed.wait() == 3
    (queue / failed.id / "state").unlink()
    done = cli("cancel", "typo", cancelled.id, failed.id, code=1)
    assert (done.stdout, "'typo'" in done.stderr) == (
        f"cancelled {cancelled.id}\n{failed.id} has already ended\n",
        True,
    )
    assert (str(cancelled.status()), distcore.find_job(failed.id).wait()) == ("cancelled", 3)
    assert (running.logs(), cli("logs", "-f", running.id).stdout) == ("a False\n", "a True\n")

    (records_folder() / "1-cut-off.json").write_text("{")
    (records_folder() / "2-newer.json").write_text('{"version": 2}')
    done = cli("jobs", "--json")
    assert [(job["id"], job["state"]) for job in json.loads(done.stdout)["jobs"]] == [
        *((failed.id, "failed"), (cancelled.id, "cancelled"), (running.id, "running"))
    ]
    assert ("cut-off" in done.stderr, "upgrade distcore" in done.stderr) == (True, True)
    (queue / "down").touch()
    assert "the queue is down" in cli("jobs").stdout


def test_several_processes_submit_at_once(queue):
    write({"train.py": ""})
    sweep = "import distcore\nfor n in range(25): distcore.submit('train.py', n, to='folder', snapshot=True)"
    assert [process.wait(200) for process in [subprocess.Popen([sys.executable, "-c", sweep]) for _ in range(4)]] == [
        0
    ] * 4
    assert len({json.loads(path.read_text())["id"] for path in records_folder().iterdir()}) == 100
    assert len(list((queue / "snapshots").iterdir())) == 1


def test_a_target_with_only_the_required_methods_works(cli):
    job = distcore.submit("train.py", to="toyqueue")
    assert (job.status().state, "toystat job-1" in job.status().reason) == ("unknown", True)
    assert "does not implement logs" in cli("logs", "job-1", code=1).stderr
    assert (distcore.find_job("job-1").wait(), job.status().state) == (5, "failed")


def test_json_is_alone_on_stdout(cli):
    done = cli("submit", "--to=folder", "--json", "--wait", "train.py", code=4)
    assert (distcore.find_job(json.loads(done.stdout)["id"]).name, done.stderr) == ("train", "its output\n")
    report = json.loads(cli("submit", "--to=folder", "--json", "--set=precision=fp7", "train.py", code=1).stdout)
    assert (report["ok"], report["findings"][0]["key"]) == (False, "precision")


def test_a_job_is_not_lost_for_want_of_a_state_folder(monkeypatch):
    write({"a-file": ""})
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("a-file"))
    with pytest.warns(distcore.DistcoreWarning, match="was submitted, but"):
        assert distcore.submit("train.py", to="folder").status().state == "running"


def test_importing_the_core_loads_nothing_of_jobs():
    probe = "import sys, distcore; print([m for m in sys.modules if m.split('.')[1:2] in (['jobs'], ['launch'], ['cli']) and m.startswith('distcore')])"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"
