"""What ``setup()`` does to a process, and DeepSpeed's own launcher."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

import distcore

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def alone(scripts, require_programs, tmp_path_factory):
    require_programs("c++")
    cache = tmp_path_factory.mktemp("cache")
    swap = tmp_path_factory.mktemp("swap")
    variables = os.environ | {"TORCH_EXTENSIONS_DIR": str(cache), "PATH": os.defpath}  # no virtualenv is activated
    with open(swap / "distcore-0.lock", "w") as other_job:
        fcntl.flock(other_job, fcntl.LOCK_EX)
        command = [sys.executable, scripts / "alone.py", swap]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_lone_process_trains_twice_and_compiles_nothing(alone):
    first, second = alone["losses"]
    assert first[1] == pytest.approx(first[0] * (1 - 0.1 * 2 * 3) ** 2, rel=1e-4)
    assert second == pytest.approx(first)
    assert alone["compiled"] == []


def test_a_killed_builds_lock_stops_nothing(alone):
    assert alone["past the lock"] == "built"


def test_a_swap_folder_that_cannot_be_used_is_named(alone):
    assert "another job" in alone["taken"]
    assert "cannot write swap files" in alone["unwritable"]
    assert not alone["is left joined"]


def test_ranks_of_deepspeeds_launcher_join(tmp_path):
    script = tmp_path / "join.py"
    script.write_text(
        "import distcore\n"
        "with distcore.get_strategy('deepspeed') as s:\n"
        "    e = s.environment\n"
        "    print('seen', s.all_gather((e.name, e.local_rank, e.local_world_size, e.num_nodes)))\n"
    )
    launcher = ["-m", "deepspeed.launcher.runner", "--num_gpus", "2", "--master_addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--master_port", str(distcore.free_port()), script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.stdout.count("[('deepspeed', 0, 2, 1), ('deepspeed', 1, 2, 1)]") == 2, done.stdout + done.stderr


def test_ranks_that_a_launcher_under_mpirun_starts_train_on_their_own_devices(scripts, require_programs):
    require_programs("mpirun.openmpi")
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--map-by", "ppr:1:node", "--bind-to", "none"]
    launcher = [sys.executable, "-m", "distcore", "run", "-n", "2", "--preload", "deepspeed,torch._dynamo"]
    done = subprocess.run(
        [*mpirun, *launcher, scripts / "under_mpirun.py"], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("devices [0, 1]"), done.stdout.count("devices [0, 0]")) == (2, 2)
