"""Every Python block of the docs runs as printed. The scripts supply the names that a block assumes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT
from simulated_gpus import eight_gpus

pytestmark = pytest.mark.framework

SCRIPTS = Path(__file__).parent / "scripts"
#: tests/packaging runs these, on distributions that are really installed.
RUN_ELSEWHERE = {"concepts.md", "tutorial.md", "plugin-tutorial.md"}
TWO_RANKS = ("-m", "distcore", "run", "-n", "2")


def blocks_in(script):
    return set(re.findall(r'\brun\("([^"]+)", (\d+)\)', script.read_text()))


@pytest.fixture
def run(tmp_path):
    def run_script(name, *command, config=None, env=None):
        environ = {**os.environ, "DISTCORE_CONFIG": json.dumps(config or {}), **(env or {})}
        options = {"env": environ, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 500}
        done = subprocess.run([*command, SCRIPTS / name], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        assert set(re.findall(r"\bran (\S+\.md) (\d+)", done.stdout)) == blocks_in(SCRIPTS / name)

    return run_script


def test_no_block_is_left_out():
    pages = {str(page.relative_to(ROOT / "docs")): page.read_text() for page in (ROOT / "docs").rglob("*.md")}
    printed = {(name, str(n)) for name in pages.keys() - RUN_ELSEWHERE for n in range(pages[name].count("```python"))}
    assert set().union(*map(blocks_in, SCRIPTS.glob("*.py"))) == printed


def test_without_a_framework(run):
    run("without_a_framework.py", sys.executable)
    run("plugin_examples.py", sys.executable)


def test_submitting(run):
    run("submitting.py", sys.executable)


@pytest.mark.parametrize(
    ("script", "virtualenv", "config"),
    [
        ("on_torch.py", "torch", {"backend": "torch"}),
        ("with_huggingface.py", "torch", {"backend": "torch", "strategy": "fsdp", "batch": {"micro_size": 2}}),
        ("on_deepspeed.py", "deepspeed", {"backend": "deepspeed", "strategy": "deepspeed_stage_2"}),
        ("on_lightning.py", "lightning", {"backend": "lightning", "batch": {"global_size": 8, "micro_size": 2}}),
        ("on_paddle.py", "paddle", {"backend": "paddle", "parallel": {"pipeline_stage": 2}}),
        ("on_paddle_servers.py", "paddle-ps", {"backend": "paddle", "paddle": {"servers": 1}}),
        ("on_mindspore.py", "mindspore", {"backend": "mindspore"}),
    ],
    ids=["torch", "huggingface", "deepspeed", "lightning", "paddle", "paddle-ps", "mindspore"],
)
def test_on_two_ranks(script, virtualenv, config, run, python_with):
    run(script, python_with(virtualenv), *TWO_RANKS, config=config)


def test_compiled_for_simulated_devices(run, python_with, require_programs, tmp_path):
    require_programs("gcc", "nm", "readelf")
    python = python_with("mindspore")
    environ = eight_gpus(python, tmp_path / "cuda") | {"RANK_ID": "0"}
    config = {"parallel": {"model_parallel": 2, "pipeline_stage": 2}, "resources": {"accelerator": "gpu"}}
    run("on_simulated_mindspore.py", python, config=config | {"mindspore": {"mode": "graph"}}, env=environ)
