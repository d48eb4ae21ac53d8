"""A job of two nodes is dealt a seeded run of kills, hangs and signals, and ends with the uninterrupted weights."""

import contextlib
import json
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import distcore

pytestmark = pytest.mark.framework

SCRIPT = Path(__file__).parents[3] / "tests/helpers/faulty_training.py"
#: Each fault, and what node 0 must say of it.
EXPECTED = {
    "kill": r"rank {rank} on \S+ was killed by SIGKILL",
    "sleep": r"after step {step}: the other ranks wait for rank {rank} on .*\n.*in no collective\n.*\n.*in strike\n"
    r".*waiting in gloo:all_",
    "native code": r"after step {step}: the other ranks wait for rank {rank} on .*\n.*holds the GIL\n.*\n.*in strike\n",
    "freeze": r"after step {step}: the other ranks wait for rank {rank} on .*\n.*by a signal.*\n.*\n.*in strike\n",
    "other collective": r"after step {step}: the ranks are in different collectives, and .* wait for rank {rank} on",
    "raise with a thread": r"distcore: rank {rank} on .*(\n  \| .*)*ValueError: raise with a thread\n",
    "raise and save": r"distcore: rank {rank} on .*(\n  \| .*)*ValueError: raise and save\n",
    "signal": "",
}


@contextlib.contextmanager
def two_nodes(folder, faults):
    place = ["--nodes=2", "--main-address=127.0.0.1", f"--main-port={distcore.free_port()}"]
    flags = ["--backend=torch", "--set=batch.global_size=12", "--hang-timeout=4"]
    flags += ["--max-restarts=20", "--grace=60", "--preload=torch._dynamo,torch.distributed.checkpoint"]
    launchers = []
    try:
        for node, workers in enumerate((2, 1)):
            command = [sys.executable, "-m", "distcore", "run", *place, f"--node-rank={node}", f"-n{workers}", *flags]
            with open(folder / f"node{node}.log", "a") as log:
                launchers.append(
                    subprocess.Popen([*command, SCRIPT, json.dumps(faults)], cwd=folder, stdout=log, stderr=log)
                )
        yield launchers
    finally:
        for launcher in launchers:
            launcher.kill()
            launcher.wait()


def terminate_with_descendants(pid):
    """As a cluster does, which signals every process of a job."""
    launcher = psutil.Process(pid)
    for process in (*reversed(launcher.children(recursive=True)), launcher):
        process.send_signal(signal.SIGTERM)


def test_a_run_of_faults_ends_with_the_uninterrupted_weights(tmp_path, until, monkeypatch):
    monkeypatch.setenv("DISTCORE_STOPPED_CODE", "75")
    generator = random.Random(14)
    log = tmp_path / "node0.log"
    steps = [4 * block + generator.randrange(3) for block in range(1, len(EXPECTED) + 1)]
    kinds = generator.sample(list(EXPECTED), len(EXPECTED))
    faults = {step: (kind, generator.randrange(3)) for step, kind in zip(steps, kinds, strict=True)}

    with two_nodes(tmp_path, faults) as launchers:
        signal_step = steps[kinds.index("signal")]
        until(lambda: (tmp_path / f"struck-{signal_step}").exists() or launchers[0].poll() is not None, 400)
        assert launchers[0].poll() is None, log.read_text()
        for launcher in launchers:
            terminate_with_descendants(launcher.pid)
        assert [launcher.wait(120) for launcher in launchers] == [75, 75], log.read_text()
    with two_nodes(tmp_path, faults) as launchers:
        assert [launcher.wait(400) for launcher in launchers] == [0, 0], log.read_text()

    text = log.read_text()
    for step, (kind, rank) in faults.items():
        assert re.search(EXPECTED[kind].format(step=step - 1, rank=rank), text), f"{kind} on rank {rank}:\n{text}"
    assert f"saved step {signal_step}\n" in text
    assert f"starting at step {signal_step} " in text
    assert float(re.search(r"difference (\S+)", text)[1]) < 1e-6
