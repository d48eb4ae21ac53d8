import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import path_with

ROOT = Path(__file__).parents[2]


def call(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == code, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout + done.stderr


class Venv:
    """A virtualenv outside the checkout, whose commands run outside it too."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        call(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        self.site = next(folder.glob("venv/lib/*/site-packages"))
        self.env = os.environ | {"PATH": path_with(self.python), "TMPDIR": str(folder)}

    def borrow(self, python):
        """Link another virtualenv's packages, ours excepted: installing a framework takes a minute."""
        for path in next(Path(python).parents[1].glob("lib/*/site-packages")).iterdir():
            if path.name.startswith(("distcore", "__pycache__")):
                continue
            if path.suffix == ".dist-info":  # uv overlooks a linked one, and would install through the other links
                shutil.copytree(path, self.site / path.name)
            else:
                (self.site / path.name).symlink_to(path)
        for name in ("pip", "pytest"):
            (self.python.parent / name).write_text(f'#!/bin/sh\nexec "{self.python}" -m {name} "$@"\n')
            (self.python.parent / name).chmod(0o755)

    def pip(self, *arguments):
        return call(sys.executable, "-m", "pip", "--python", self.python, *arguments, cwd=self.folder)

    def uv(self, *arguments):
        return call(sys.executable, "-m", "uv", "pip", *arguments, "--python", self.python, cwd=self.folder)

    def __call__(self, program, *arguments, **options):
        return call(shutil.which(program, path=self.env["PATH"]), *arguments, cwd=self.folder, env=self.env, **options)


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Everything"]):
        call("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def dist(clone, tmp_path_factory):
    """Every sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    for project in (clone, *clone.glob("plugins/*")):
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    return lambda name: next(dist.glob(f"{name.replace('-', '_')}-*.whl"))


@pytest.fixture
def with_core(venv, wheel):
    """The core from its wheel, beside this session's own test tools."""
    venv.borrow(sys.executable)
    venv.pip("install", "--no-index", wheel("distcore"))
    return venv
