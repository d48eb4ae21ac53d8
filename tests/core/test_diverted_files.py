"""A script under rehearse or verify sees its own changes to files, and the user sees none."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from distcore.rehearsal.files import landlock

PROTECT = "from distcore.rehearsal import files; files.protect({scratch!r}, 'run')\n"
#: Seeded calls on a few names, with each one's result. The real file system gives the answer to compare with.
RANDOM_CALLS = """
import glob, json, os, random, shutil, stat, sys
from pathlib import Path

def listing(top):
    found = []
    for folder, folders, names in os.walk(top):
        for path in (Path(folder, name) for name in folders + names):
            found.append([str(path), os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()])
    return sorted(found)

def write(mode):
    def call(path, _):
        with open(path, mode) as file:
            return file.write(str(len(results)))
    return call

calls = [
    *map(write, ["w", "a", "x", "r+"]),
    os.rename, os.rename, os.replace, shutil.copyfile,
    lambda path, other: os.symlink(os.path.relpath(other, os.path.dirname(path)), path),
    lambda path, _: Path(path).read_text(),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.makedirs(path, exist_ok=True),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 1),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, _: sorted(glob.glob(path + "/*")),
    lambda path, _: stat.S_IFMT(os.lstat(path).st_mode),
]
results = []
generator = random.Random(0)
for top in sorted(os.listdir()):
    for _ in range(40):
        paths = ["/".join([top, *generator.choices("abc", k=generator.choice([1, 1, 2, 3]))]) for _ in range(2)]
        try:
            results.append(generator.choice(calls)(*paths))
        except OSError:
            results.append(f"failed on {paths}")
    results.append(listing(top))
print(json.dumps(results))
"""


def contents(folder):
    paths = [folder, *folder.rglob("*")]
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths
    }


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def diverted(tmp_path, home):
    """Run code in ``home``, require that it changes nothing there, and return what it prints."""

    def run(code):
        (tmp_path / "scratch").mkdir(exist_ok=True)
        before = contents(home)
        code = PROTECT.format(scratch=str(tmp_path / "scratch")) + textwrap.dedent(code)
        done = subprocess.run([sys.executable, "-c", code], cwd=home, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        assert contents(home) == before
        return done.stdout

    return run


def test_random_calls_give_what_a_real_file_system_gives(diverted, home):
    for number in range(60):
        top = home / str(number)
        (top / "a" / "a").mkdir(parents=True)
        for name in ("b", "a/b", "a/a/b"):
            (top / name).write_text(f"the user's {name}")
        (top / "a" / "c").symlink_to("a" if number % 2 else "../b")

    found = json.loads(diverted(RANDOM_CALLS))
    expected = json.loads(subprocess.check_output([sys.executable, "-c", RANDOM_CALLS], cwd=home))
    assert found == expected


def test_the_usual_ways_to_write_are_read_back(diverted, home):
    (home / "out").mkdir()
    (home / "out" / "old").write_text("real")
    (home / "latest").symlink_to(home / "out" / "old")
    diverted("""
        import gzip, logging, os, shutil, sqlite3, tarfile, tempfile
        from pathlib import Path

        Path("latest").write_text("through a link")
        assert Path("out/old").read_text() == "through a link"
        shutil.copytree("out", "copy")
        shutil.move("copy", tempfile.mkdtemp())
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "out/old")
        with tarfile.open("out.tar", "w") as archive:
            archive.add("out")
        shutil.rmtree("out")
        shutil.unpack_archive("out.tar")
        assert Path("out/old").read_text() == "atomic"

        os.makedirs("runs/today")
        os.chdir("runs/today")
        assert Path.cwd().parts[-3:] == ("home", "runs", "today")
        logging.basicConfig(filename="log")
        logging.error("logged")
        assert "logged" in Path("../today/log").read_text()
        with gzip.open("data.gz", "wt") as file:
            file.write("packed")
        assert gzip.open("data.gz", "rt").read() == "packed"
        sqlite3.connect("runs.db").executescript("create table t (x); insert into t values (7);")
        assert sqlite3.connect("runs.db").execute("select x from t").fetchall() == [(7,)]
    """)


def test_the_scripts_own_python_processes_share_its_view(diverted, home):
    (home / "best.pt").write_text("real")
    diverted("""
        import multiprocessing, os, subprocess, sys
        from pathlib import Path

        subprocess.run([sys.executable, "-c", "open('best.pt', 'a').write(' and more')"], check=True)
        assert Path("best.pt").read_text() == "real and more"
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                pool.apply(Path(method).write_text, [method])
            assert Path(method).read_text() == method
    """)


def test_another_program_cannot_change_a_file(diverted, home):
    if not landlock.is_available():
        pytest.skip("this system has no Landlock")
    (home / "best.pt").write_text("real")
    output = diverted("""
        import os
        commands = ("rm best.pt", "echo > best.pt", "mkdir new", "cat best.pt >&2")
        print(*[command for command in commands if os.system(command) == 0], sep=", ")
    """)
    assert output.strip() == "cat best.pt >&2"


def test_a_cache_that_exists_is_filled_for_real(diverted, tmp_path, monkeypatch):
    (tmp_path / "cache" / "hub").mkdir(parents=True)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    diverted("""
        import os
        for name in ("hub/model", "token"):
            open(os.path.join(os.environ["HF_HOME"], name), "w").close()
    """)
    assert os.listdir(tmp_path / "cache") == ["hub"]
    assert os.listdir(tmp_path / "cache" / "hub") == ["model"]


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("open('out/log', 'w')", "script-failed"),
        ("import os; os.system('mkdir out'); open('out/log', 'w')", "needs-real-files"),
        ("import subprocess; subprocess.run(['touch', 'done'], check=True)", "needs-real-files"),
    ],
    ids=["its own", "after a program", "from a program"],
)
def test_a_script_is_not_blamed_for_a_refused_write(diverted, home, lines, code):
    if not landlock.is_available():
        pytest.skip("this system has no Landlock")
    (home / "train.py").write_text(lines)
    output = diverted("""
        from distcore.rehearsal.script import Script

        script = Script(["train.py"])
        try:
            script.run()
        except Exception as error:
            print(script.findings(error, hint="")[0].code)
    """)
    assert output.strip() == code
