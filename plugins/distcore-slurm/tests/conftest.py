import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent


class Login:
    """A user's shell on the rig's login host."""

    def __init__(self, rig, folder):
        self.folder = folder
        self._prefix = ["bash", HERE / "rig.sh", rig, "on", "ctl"]
        self._started = []

    def start(self, *command, env=None, cwd=None):
        process = subprocess.Popen(
            list(map(str, [*self._prefix, *command])),
            env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
            cwd=cwd or self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def finish(self, process, code=0):
        output = process.communicate(timeout=400)[0]
        assert process.returncode == code or code is None, f"exit code {process.returncode}\n{output}"
        return output

    def run(self, *command, code=0, **options):
        return self.finish(self.start(*command, **options), code)

    def submit(self, *arguments, python=sys.executable, **options):
        """Start ``distcore submit --wait``; return the job's id and the process."""
        process = self.start(python, "-m", "distcore", "submit", "--to", "slurm", "--wait", *arguments, **options)
        said = b""
        while not (match := re.search(rb"submitted (\d+)\n", said)):
            byte = os.read(process.stdout.fileno(), 1)  # unbuffered, so that finish() gets all the rest
            assert byte, said.decode()
            said += byte
        return match[1].decode(), process

    def sbatch(self, *arguments, **options):
        """Run a job to its end, and return its log. sbatch's own --wait sleeps for many seconds."""
        job = self.run("sbatch", "--parsable", f"--output={self.folder}/log", *arguments, **options).split()[-1]
        self.run("sh", "-c", f'while [ -n "$(squeue --noheader --jobs={job})" ]; do sleep 0.2; done')
        log = (self.folder / "log").read_text()
        assert "JobState=COMPLETED" in self.show(job), log
        return log

    def show(self, job):
        return self.run("scontrol", "show", "job", job)

    def wait_for(self, name, process):
        """Wait until a job creates that file."""
        deadline = time.monotonic() + 300
        while not (self.folder / name).exists():
            assert process.poll() is None, self.finish(process, None)
            assert time.monotonic() < deadline, f"no {name}"
            time.sleep(0.05)

    def close(self):
        self.run("scancel", "--user=root", "--signal=KILL", "--full", code=None)
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()


@pytest.fixture(scope="session")
def rig(require_programs):
    require_programs("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", root=True)
    folder = tempfile.mkdtemp(prefix="distcore-slurm-", dir="/tmp")  # munge wants a short path that all can reach
    os.chmod(folder, 0o755)
    try:
        subprocess.run(["bash", HERE / "rig.sh", folder, "up"], check=True, timeout=300)
        yield folder
    finally:
        subprocess.run(["bash", HERE / "rig.sh", folder, "down"], check=True, timeout=60)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def login(rig, tmp_path):
    shell = Login(rig, tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Put shell scripts on PATH in place of Slurm's programs."""

    def install(**bodies):
        for name, body in bodies.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return install
