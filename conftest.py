"""Fixtures for the core's tests and the plugins'."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("checkpoint_promises", "example_jobs", "hosts")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LAUNCHER_VARIABLES = re.compile(
    r"(SLURM|OMPI_COMM|PMI|PMIX|PET|SM|MS|PADDLE|TORCHELASTIC|MASTER|KUBERNETES)_.*|DISTCORE_(?!TEST_).*"
    r"|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)"
)


def pytest_configure():
    """The tests may themselves be running in a cluster's job, and must never reach a cloud."""
    for name in filter(LAUNCHER_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    if disabled := os.environ.get("DISTCORE_TEST_DISABLE_PLUGINS"):
        os.environ["DISTCORE_DISABLE_PLUGINS"] = disabled
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing")


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path_factory, monkeypatch):
    """``submit`` keeps its records there."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def missing():
    """Skip for want of a system program or the like; where CI is set, fail."""

    def give_up(reason):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return give_up


@pytest.fixture(scope="session")
def require_programs(missing):
    def require(*names, root=False):
        if absent := [name for name in names if shutil.which(name) is None]:
            missing(f"needs {', '.join(absent)} on PATH")
        if root and os.geteuid() != 0:
            missing("needs root, to make network namespaces")

    return require


@pytest.fixture(scope="session")
def test_data():
    """Third parties' files, which the repository does not hold."""
    if not os.path.isdir(os.environ.get("DISTCORE_TEST_DATA", "")):
        pytest.skip("DISTCORE_TEST_DATA does not name a folder")
    return Path(os.environ["DISTCORE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def python_with():
    """The interpreter of a backend's virtualenv, which nox's cluster sessions name."""

    def find(backend):
        variable = f"DISTCORE_TEST_PYTHON_{backend.upper().replace('-', '_')}"
        assert variable in os.environ, f"{variable} is not set; run this through nox"
        return os.environ[variable]

    return find


@pytest.fixture(scope="session")
def cli():
    """Run the distcore program. ``code`` is the exit code that it must give; None accepts any."""

    def run(*arguments, code=0, env=None, timeout=300, text=True, **options):
        command = [sys.executable, "-m", "distcore", *map(str, arguments)]
        environ = {**os.environ, **(env or {})}
        done = subprocess.run(command, env=environ, capture_output=True, text=text, timeout=timeout, **options)
        assert code in (None, done.returncode), f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture
def until():
    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.01)
        return result

    return wait


@pytest.fixture
def is_alive():
    def check(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    return check
