"""What a snapshot holds, and how a job runs from it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import distcore
from distcore.jobs.project import project_files
from distcore.jobs.records import records_folder

pytestmark = pytest.mark.usefixtures("queue")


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
    assert (folder / "inputs/big").exists()
    assert (folder / "tool.sh").stat().st_mode & 0o100 == 0o100
    assert record_of(job)["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": True}


@pytest.mark.parametrize("settling_seconds", [2, -1], ids=["new files", "files whose times are trusted"])
def test_each_job_of_a_sweep_sees_the_changes_since_the_last(settling_seconds, monkeypatch, until):
    monkeypatch.setattr("distcore.jobs.freeze._SETTLING_SECONDS", settling_seconds)
    write({"train.py": "one", "old.py": "", "notes": "", "later-ignored": ""})
    git("init", "-q")
    assert frozen("train.py")[1] == frozen("train.py")[1]

    def edit_within_the_same_size_and_time(before=os.stat("train.py")):  # noqa: B008
        write({"train.py": "two"})
        os.utime("train.py", ns=(before.st_atime_ns, before.st_mtime_ns))
        return settling_seconds > 0 or os.stat("train.py").st_ctime_ns != before.st_ctime_ns

    until(edit_within_the_same_size_and_time)
    assert contents(frozen("train.py")[1])["train.py"] == "two"
    os.chmod("train.py", 0o755)
    assert (frozen("train.py")[1] / "train.py").stat().st_mode & 0o100
    os.rename("old.py", "new.py")
    write({".gitignore": "later-ignored", "notes": "-----BEGIN RSA PRIVATE KEY-----"})
    with pytest.warns(distcore.DistcoreWarning, match="notes"):
        assert contents(frozen("train.py")[1]).keys() == {"train.py", "new.py", ".gitignore"}


def test_a_file_that_a_running_job_removes_meanwhile_is_left_out(monkeypatch):
    def list_and_then_remove(root):
        files = project_files(root)
        os.remove("checkpoint.tmp")
        return files

    write({"train.py": "", "checkpoint.tmp": ""})
    monkeypatch.setattr("distcore.jobs.freeze.project_files", list_and_then_remove)
    assert contents(frozen("train.py")[1]) == {"train.py": ""}


def test_a_snapshot_that_a_purge_has_emptied_is_written_again():
    write({"train.py": "code", "package/module.py": "more"})
    os.symlink("train.py", "alias.py")
    folder = frozen("train.py")[1]
    for name in ("package/module.py", ".distcore-snapshot.json"):
        (folder / name).unlink()
    assert contents(frozen("train.py")[1]) == {"train.py": "code", "alias.py": "code", "package/module.py": "more"}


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
    assert job.name == "package-train"
    assert run(queue, job, cli) == "__main__ old ['--lr', '0.5']\n"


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
    assert Path.cwd() == tmp_path / "node/sub"
    assert os.environ["PYTHONPATH"].split(":")[0] == str(tmp_path / "node")


def test_a_volume_replaces_a_placeholder_folder_but_never_code(queue, tmp_path, monkeypatch):
    write({"bin/train.py": "code", "saves/README.md": ""})
    job, _ = frozen("bin/train.py")
    for name in ("image", "volume"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "image")
    for name in ("bin", "saves"):
        os.symlink(tmp_path / "volume", name)
    distcore.Snapshot.enter(queue / job.id / "archive", tmp_path / "node")
    assert Path("bin/train.py").read_text() == "code"
    assert Path("saves").resolve() == tmp_path / "volume"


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
    assert not (queue / "queue").exists()
    assert not records_folder().exists()


def test_a_large_snapshot_is_refused_with_its_largest_files():
    write({"train.py": "", "a.ckpt": "x" * 40_960, "runs/b.ckpt": "x" * 81_920})
    with pytest.raises(distcore.ConfigError, match=r"files: runs/b.ckpt \(80.0 KiB\), a.ckpt \(40.0 KiB\)") as caught:
        frozen("train.py")
    assert "git init" in str(caught.value)  # without it, the advice to use .gitignore would not work


def test_a_dry_run_writes_nothing(cli, tmp_path):
    write({"train.py": ""})
    git("init", "-q")

    def everything():
        paths = [*tmp_path.rglob("*"), *Path(os.environ["XDG_STATE_HOME"]).rglob("*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    before = everything()
    arguments = ("--to=folder", "--snapshot", "--dry-run", "--json", "train.py")
    report = json.loads(cli("submit", *arguments, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout)
    assert report["id"] is None
    assert f"{report['snapshot']['folder']}/train.py" in report["text"]
    assert everything() == before
