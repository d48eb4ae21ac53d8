import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from example_jobs import COLLECTIVE, each_of

import distcore

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["mpirun.openmpi", "mpirun.mpich"])
def mpirun(request, require_programs):
    require_programs(request.param)
    environ = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "MPIEXEC_TIMEOUT": "280",
    }
    if request.param == "mpirun.mpich":  # its jobs have nothing to tell them apart by, and tests may run side by side
        environ["MASTER_PORT"] = str(distcore.free_port())

    def run(*command, env=None):
        arguments = [request.param, "-n", "2", *map(str, command)]
        return subprocess.run(
            arguments, env=environ | (env or {}), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
        )

    return run


def test_two_ranks_end_with_the_weights_of_plain_pytorch(mpirun, python_with):
    done = mpirun(python_with("torch"), Path(__file__).with_name("train.py"))
    assert done.returncode == 0, done.stderr
    ((name, ranks, moved, apart),) = re.findall(r"RESULT (\S+) (\S+) (\S+) (\S+)", done.stdout)
    assert name == "mpi"
    assert ranks == "2"
    assert float(moved) > 0.01
    assert float(apart) < 1e-6


@pytest.mark.matrix
@pytest.mark.parametrize("mpirun", ["mpirun.openmpi"], indirect=True)
@each_of(*COLLECTIVE)
def test_every_backend_trains(example, mpirun, python_with, tmp_path):
    python = python_with(example.virtualenv)
    done = mpirun(python, *example.command(tmp_path), env={"DISTCORE_CONFIG": str(example.config)})
    assert done.returncode == 0, done.stderr
    example.assert_trained([done.stdout], python, tmp_path)


def test_run_refuses_to_start_beside_another_rank(mpirun):
    done = mpirun(sys.executable, "-m", "distcore", "run", __file__)
    assert done.returncode != 0
    assert "ranks share a node" in done.stderr
