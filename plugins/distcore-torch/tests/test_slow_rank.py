"""Collectives give every rank the same step time, so the launcher must find the slow one by how little it waits."""

import re
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.framework

SCRIPT = """
import time
import torch, distcore

def loss_fn(model, inputs):
    # Rank 1 spends longer inside torch, as on a host whose cores are shared.
    until = time.monotonic() + (0.1 if strategy.environment.global_rank == 1 else 0.01)
    while time.monotonic() < until:
        torch.ones(256, 256) @ torch.ones(256, 256)
    return model(inputs).square().mean()

with distcore.get_strategy("torch") as strategy:
    engine = strategy.engine(torch.nn.Linear(4, 1), lambda model: torch.optim.SGD(model.parameters(), 0.01), loss_fn)
    while not strategy.should_stop():
        engine.step(torch.randn(4, 4))
"""


def test_a_slow_rank_of_the_engine_is_named(tmp_path, until):
    (tmp_path / "train.py").write_text(SCRIPT)
    log = tmp_path / "log"
    command = [sys.executable, "-m", "distcore", "run", "-n2", "--preload=torch._dynamo"]
    with log.open("w") as stderr, subprocess.Popen([*command, tmp_path / "train.py"], stderr=stderr) as job:
        try:
            until(lambda: "distcore: " in log.read_text(), 200)
            job.send_signal(signal.SIGUSR1)
            assert job.wait(60) == 0, log.read_text()
        finally:
            job.kill()
    assert re.findall(r"distcore: warning: (rank \d) on \S+ is steadily slower", log.read_text()) == ["rank 1"]
