import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def scripts():
    return Path(__file__).parent / "scripts"


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[3] / "examples" / "paddle"


@pytest.fixture(scope="session")
def launch(cli):
    """Run a job through distcore, importing Paddle once for all of its processes."""

    def run(workers, config, *arguments, **options):
        environ = {"DISTCORE_CONFIG": json.dumps({"backend": "paddle", **config})}
        flags = ("-n", workers, "--preload", "paddle", "--join-timeout", 200)
        return cli("run", *flags, *arguments, env=environ, **options)

    return run


@pytest.fixture
def start(tmp_path):
    """Start Python in the test's folder. Whatever it leaves running is ended with the test."""
    started = []

    def run(*arguments, env=None):
        command = [sys.executable, *map(str, arguments)]
        environ = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=environ, cwd=tmp_path, start_new_session=True, **pipes))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.communicate(timeout=60)


@pytest.fixture(scope="session")
def finish():
    def wait(process, code=0):
        output, _ = process.communicate(timeout=300)
        assert process.returncode == code, output
        return output

    return wait
