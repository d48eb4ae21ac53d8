# /// script
# requires-python = ">=3.11"
# dependencies = ["nox", "flit_core", "pip"]
# ///
"""Every check and task of the project. Each session has its own virtualenv, since the frameworks' pins conflict."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import itertools
import logging
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import flit_core.buildapi
import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.download_python = "never"
nox.options.allow_parallel = True

PLUGINS = sorted(str(path.parent) for path in Path("plugins").glob("*/pyproject.toml"))
PROJECTS = [".", *PLUGINS]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "jsonschema", "psutil"]
BACKENDS = ["lightning", "deepspeed", "torch", "paddle", "paddle-ps", "mindspore"]
#: For each cluster, the backends that its tests train with. ``matrix`` has the other pairs.
CLUSTERS = {"slurm": BACKENDS, "kubeflow": ["torch"], "sagemaker": ["torch"], "mpi": ["torch"]}
NO_FRAMEWORK = "not (framework or parameter_server or cluster or packaging)"
#: nox's own pip serves every virtualenv. Giving each its own would add minutes to a fresh run.
task = functools.partial(nox.session, venv_params=["--without-pip"])


def install(
    session: nox.Session, *requirements: str, projects: Sequence[str] = PROJECTS, pins: str = "tests/constraints.txt"
) -> None:
    """Install the requirements and our own projects, unless this virtualenv already has exactly these."""
    folder = Path(session.virtualenv.location)
    files = [pins, *(f"{project}/pyproject.toml" for project in projects), *requirements]
    recipe = [
        str(Path.cwd()),
        *(Path(name).read_text() if name.endswith((".txt", ".toml")) else name for name in files),
    ]
    digest = hashlib.sha256("\n".join(recipe).encode()).hexdigest()
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    with open(folder / "installed", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)  # a cluster's session may be preparing the same backend
        stamp.seek(0)
        before = stamp.read()
        if before == digest:
            return
        pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--compile")
        wheels = [editable_wheel(project, folder.resolve()) for project in projects]
        if before:  # pip would keep the old metadata of a version that it already has
            session.run_install(*pip, "--force-reinstall", "--no-deps", *wheels, external=True, silent=True)
        arguments = ("--constraint", pins, *requirements, *wheels)
        session.run_install(*pip, *arguments, external=True, silent=True)
        stamp.truncate(0)
        stamp.write(digest)


def editable_wheel(project: str, folder: Path) -> Path:
    """What ``pip install --editable`` would build, without the processes that it starts for each project."""
    logging.getLogger("flit_core").setLevel(logging.WARNING)
    with contextlib.chdir(project):
        return folder / flit_core.buildapi.build_editable(str(folder))


def backend_python(session: nox.Session, name: str) -> str:
    """The interpreter of ``backend(name)``, whose virtualenv other sessions share rather than copy."""
    envdir = Path(session.virtualenv.location).parent if session.venv_backend != "none" else Path(".nox")
    arguments = ("--envdir", str(envdir), "--install-only", "--session", f"backend({name})")
    session.run_install(sys.executable, "-m", "nox", *arguments, external=True, silent=True)
    return str(envdir.resolve() / f"backend-{name}" / "bin" / "python")


def package(plugin: str) -> str:
    return f"plugins/distcore-{plugin}/distcore_{plugin}"


def pytest(session: nox.Session, marks: str, *paths: str, backends: Sequence[str] = ()) -> None:
    env = {f"DISTCORE_TEST_PYTHON_{name.upper().replace('-', '_')}": backend_python(session, name) for name in backends}
    temporary = f"--override-ini=cache_dir={session.cache_dir / 'pytest' / session.name}"
    session.run("pytest", temporary, "--durations=5", "-m", marks, *paths, *session.posargs, env=env)


def collect_garbage_rarely(session: nox.Session) -> None:
    (site_packages,) = Path(session.virtualenv.location).glob("lib/*/site-packages")
    shutil.copy("tests/helpers/quick_gc.pth", site_packages)
    session.env["DISTCORE_TEST_QUICK_GC"] = "1"


@task
@nox.parametrize("name", [nox.param(name, id=name) for name in BACKENDS])
def backend(session: nox.Session, name: str) -> None:
    """One backend on its real framework."""
    plugin, _, variant = name.partition("-")
    tests = f"plugins/distcore-{plugin}/tests"
    install(session, *TEST_TOOLS, "-r", f"{tests}/requirements{'-' + variant if variant else ''}.txt")
    collect_garbage_rarely(session)
    pytest(session, "parameter_server" if variant else "framework", tests)


@task
def examples(session: nox.Session) -> None:
    """The Python blocks and distcore commands of the docs, on the real frameworks."""
    install(session, *TEST_TOOLS)
    pytest(session, "framework", "tests/docs", backends=BACKENDS)


@task
def core(session: nox.Session) -> None:
    """The core, with no plugin installed."""
    install(session, *TEST_TOOLS, projects=["."])
    pytest(session, NO_FRAMEWORK, "tests/core")


@task
def plugins(session: nox.Session) -> None:
    """Every plugin, with no framework installed."""
    install(session, *TEST_TOOLS)
    pytest(session, NO_FRAMEWORK, "tests/together", "plugins")


@task
def lint(session: nox.Session) -> None:
    """ruff on all code; import-linter; strict mypy on the source that needs no framework."""
    install(session, "ruff", "mypy", "import-linter", "pytest", "tomli")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "distcore", *map(package, CLUSTERS))
    session.run("lint-imports")


@task
def types(session: nox.Session) -> None:
    """Strict mypy on each backend, and on the README's example, against the real frameworks."""
    install(session, "mypy", projects=[])
    example = Path(session.create_tmp()) / "readme_example.py"
    example.write_text("".join(re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.M | re.S)))
    # Lightning's environment has torch and DeepSpeed too, and analysing torch once saves a minute.
    sources = {
        "lightning": [*map(package, ["torch", "deepspeed", "lightning"]), "tests/types", str(example)],
        "paddle": [package("paddle")],
        "mindspore": [package("mindspore")],
    }
    for name, paths in sources.items():
        python = backend_python(session, name)
        session.run("mypy", "--python-executable", python, "--cache-dir", f".mypy_cache/{name}", *paths)


@task
@nox.parametrize("name", [nox.param(name, id=name) for name in CLUSTERS])
def cluster(session: nox.Session, name: str) -> None:
    """One cluster's plugin on the real scheduler, API server or toolkit."""
    tests = f"plugins/distcore-{name}/tests"
    install(session, *TEST_TOOLS, "-r", f"{tests}/requirements.txt")
    pytest(session, "cluster and not matrix", tests, backends=CLUSTERS[name])


@task(default=False)
def matrix(session: nox.Session) -> None:
    """Every backend's example on Kubeflow, SageMaker and MPI."""
    install(session, *TEST_TOOLS)
    pytest(session, "matrix", "plugins", backends=BACKENDS)


@task(default=False, reuse_venv=False)
@nox.parametrize("age", ["oldest", "newest"], ids=["oldest", "newest"])
def releases(session: nox.Session, age: str) -> None:
    """The backends on PyTorch, with the oldest or the newest frameworks. pip downloads several gigabytes for it."""
    folders = [f"plugins/distcore-{plugin}/tests" for plugin in ("torch", "deepspeed", "lightning")]
    install(session, *TEST_TOOLS, *unpinned(folders), pins=f"tests/releases/{age}.txt")
    session.run("python", "tests/releases/show.py")
    collect_garbage_rarely(session)
    for folder in folders:
        pytest(session, "framework", folder)


@task(default=False, reuse_venv=False)
def newest_mindspore(session: nox.Session) -> None:
    """MindSpore's backend on its newest release."""
    folder = "plugins/distcore-mindspore/tests"
    install(session, *TEST_TOOLS, "mindspore", "numpy<2", pins="tests/releases/newest.txt")
    session.run("python", "tests/releases/show.py")
    pytest(session, "framework", folder)


def unpinned(folders: Sequence[str]) -> list[str]:
    """The names of the packages that these folders' tests need."""
    text = "\n".join(Path(folder, "requirements.txt").read_text() for folder in folders)
    return sorted(set(re.findall(r"^([\w.\[\]-]+)==", text, re.M)))


@task(default=False)
def gpu(session: nox.Session) -> None:
    """The torch backend's comparisons with one plain process, on NCCL. One GPU is enough."""
    tests = "plugins/distcore-torch/tests"
    install(session, *TEST_TOOLS, "-r", f"{tests}/requirements.txt")
    count = session.run("python", "-c", "import torch; print(torch.cuda.device_count())", silent=True, stderr=None)
    if count is None:  # --install-only
        return
    if not int(count):
        session.error("the gpu session needs a GPU, and a build of torch that can use it; pip may have a CPU build")
    session.env["DISTCORE_TEST_GPUS"] = str(int(count))
    pytest(session, "same_answer", tests)


@task
def packaging(session: nox.Session) -> None:
    """Wheels, sdists and git URLs, installed outside the checkout; third parties' plugins; the tutorial."""
    install(session, *TEST_TOOLS, "build", "flit_core", "pip", "uv", projects=["."])
    pytest(session, "packaging", "tests/packaging", backends=["lightning"])


@task(python="3.10")
def minimums(session: nox.Session) -> None:
    """The oldest Python, with the lowest version of each dependency that we declare."""
    declared = [nox.project.load_toml(f"{project}/pyproject.toml")["project"]["dependencies"] for project in PROJECTS]
    bounds = re.findall(r"^(?!distcore)([\w.-]+)>=([\w.]+)", "\n".join(itertools.chain(*declared)), re.M)
    install(session, *TEST_TOOLS, *(f"{name}=={version}" for name, version in bounds))
    pytest(session, f"{NO_FRAMEWORK} and not slow", "tests/together", "plugins")
    disabled = ",".join(plugin.partition("-")[2] for plugin in PLUGINS)
    session.env["DISTCORE_TEST_DISABLE_PLUGINS"] = disabled
    pytest(session, f"{NO_FRAMEWORK} and not slow", "tests/core")


@task(python=["3.12", "3.13"])
def pythons(session: nox.Session) -> None:
    """The core on the newer Pythons."""
    install(session, *TEST_TOOLS, projects=["."])
    pytest(session, f"{NO_FRAMEWORK} and not slow", "tests/core")


@task
def docs(session: nox.Session) -> None:
    """Build the site strictly, into site/."""
    install(session, "mkdocs")
    session.run("mkdocs", "build", "--strict")


@task(default=False)
def reference(session: nox.Session) -> None:
    """Rewrite the parts of the docs that are generated from the code, and the pinned public names."""
    install(session, "pytest")
    session.run("python", "docs/generate.py")
    session.run("python", "tests/helpers/public_api.py")


@task(default=False)
def demo(session: nox.Session) -> None:
    """Train a digit classifier with Lightning on two processes."""
    projects = [".", "plugins/distcore-torch", "plugins/distcore-lightning"]
    install(session, "-r", "examples/lightning/requirements.txt", projects=projects)
    config = "examples/lightning/digits.yaml"
    script = "examples/lightning/digits.py"
    session.run("distcore", "run", "-c", config, *session.posargs, script)


@task(default=False, venv_backend="none")
def bench(session: nox.Session) -> None:
    """Run the benchmarks that are named, or all. Keep the machine quiet meanwhile."""
    everything = sorted({path.stem for path in Path("benchmarks").glob("*.py")} - {"measure", "in_turn"})
    for name in session.posargs or everything:
        # A benchmark runs on torch, unless its name has another backend's in it, as engine_deepspeed does.
        python = backend_python(session, next((word for word in name.split("_") if word in BACKENDS), "torch"))
        session.run(python, f"benchmarks/{name}.py", env={"PYTHONDONTWRITEBYTECODE": ""}, external=True)
