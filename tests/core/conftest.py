import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import distcore
from distcore.interfaces.registry import _registry_without


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a distribution out as pip does, where this process and its children find it."""
    site = tmp_path / "site"
    modules = []
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def add(name, source):
        module = f"{name}_plugin"
        info = site / f"distcore_{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: distcore-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[distcore]\n{name} = {module}\n")
        (site / f"{module}.py").write_text("import distcore\n" + textwrap.dedent(source))
        os.utime(site, ns=(0, time.time_ns() + len(modules)))  # importlib caches a folder by its time
        modules.append(module)
        _registry_without.cache_clear()
        return info

    yield add
    for module in modules:
        sys.modules.pop(module, None)
    _registry_without.cache_clear()


@pytest.fixture
def toy(install, tmp_path, monkeypatch):
    (tmp_path / "collectives").mkdir()
    monkeypatch.setenv("TOY_FOLDER", str(tmp_path / "collectives"))
    install("toy", Path(__file__).with_name("toy_plugin.py").read_text())


@pytest.fixture
def queue(toy, install, tmp_path, monkeypatch):
    """Install the target ``folder``, move to an empty project, and return the target's folder."""
    install("folder", Path(__file__).with_name("folder_plugin.py").read_text())
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "site"


@pytest.fixture
def script():
    """Write a rank's script, with the usual imports and its ``rank``."""

    def write(body, name="script.py"):
        head = "import json, os, signal, subprocess, sys, time\nfrom pathlib import Path\n"
        head += "rank = int(os.environ.get('RANK', -1))\n"
        head += "def ready(name=None, pid=None):\n"
        head += "    draft = Path(f'draft-{os.getpid()}'); draft.write_text(str(pid or os.getpid()))\n"
        head += "    draft.rename(f'ready-{rank if name is None else name}')\n"
        head += "def wait_for(name):\n    while not os.path.exists(name): time.sleep(0.01)\n"
        Path(name).write_text(head + textwrap.dedent(body))
        return name

    return write


@pytest.fixture
def ready(until):
    """The pids that ``ready()`` in a script has reported, once there are that many."""

    def wait(count):
        until(lambda: len(list(Path().glob("ready-*"))) >= count)
        return [int(path.read_text()) for path in sorted(Path().glob("ready-*"))]

    return wait


@pytest.fixture
def start():
    """Start ``distcore run`` in the background."""
    started = []

    def run(*arguments, env=None, through=(), **options):
        command = [*through, sys.executable, "-m", "distcore", "run", *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        started.append(subprocess.Popen(command, env={**os.environ, **(env or {})}, **options))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def port():
    return distcore.free_port()


@pytest.fixture
def node(start, port):
    """Start one node of a job on loopback. ``other_job`` starts one of a second job instead."""
    other_port = distcore.free_port()

    def run(rank, *arguments, nodes=2, address="127.0.0.1", other_job=False, **options):
        place = ["--nodes", nodes, "--node-rank", rank, "--main-address", address]
        return start(*place, "--main-port", other_port if other_job else port, "--no-prefix", *arguments, **options)

    return run


@pytest.fixture
def finish():
    """Wait for launchers. Return their exit codes, all of their stdout, and each one's stderr."""

    def wait(*jobs):
        results = [job.communicate(timeout=120) for job in jobs]
        return [job.returncode for job in jobs], "".join(out for out, _ in results), [err for _, err in results]

    return wait


@pytest.fixture(params=[pytest.param((), marks=pytest.mark.slow), ("--preload", "json")], ids=["exec", "preload"])
def mode(request):
    """A preloaded job must survive the same faults. That mode uses Python's internals, so it runs on every version."""
    return request.param
