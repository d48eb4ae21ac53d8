"""A script for torchrun, under torchrun and under `distcore run`, with and without --preload."""

import json
import os
import subprocess
import sys

import pytest

import distcore

pytestmark = pytest.mark.framework

#: These name one run, or say who hosts the store.
OWN_VALUES = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
OWN_VALUES |= {"TORCHELASTIC_USE_AGENT_STORE"}
RUN = ("distcore", "run")


@pytest.fixture(scope="module")
def run(scripts, tmp_path_factory):
    def run(*launcher, **variables):
        folder = tmp_path_factory.mktemp("ranks")
        environ = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        environ["PYTEST_CURRENT_TEST"] = ""
        command = [sys.executable, "-m", *launcher, scripts / "for_torchrun.py", folder]
        subprocess.run(command, env=environ | variables, check=True, timeout=300)
        return [json.loads(file.read_text()) for file in sorted(folder.iterdir())]

    return run


@pytest.fixture(scope="module")
def torchrun(run):
    return run("torch.distributed.run", "--standalone", "--nproc-per-node", "2")


@pytest.mark.parametrize("flags", [(), ("--preload", "torch,numpy.random")], ids=["spawned", "preloaded"])
def test_gets_the_variables_and_the_result_of_torchrun(run, torchrun, flags):
    ranks = run(*RUN, "--standalone", "--nproc_per_node", "2", *flags)
    for ours, theirs in zip(ranks, torchrun, strict=True):
        assert theirs["variables"].keys() - ours["variables"].keys() == set()
        assert {name for name, value in theirs["variables"].items() if ours["variables"][name] != value} <= OWN_VALUES
        for key in ("gradient", "threads", "is_launched", "parallel_sum"):
            assert ours[key] == theirs[key]
    assert len({draw for rank in ranks for draw in rank["draws"]}) == 6, "the ranks share a random stream"


def test_elastic_flags_hand_the_job_to_torchrun(run, torchrun):
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{distcore.free_port()}")
    ranks = run(*RUN, "--nnodes", "1:2", *rendezvous, "--rdzv-conf", "last_call_timeout=1,is_host=true", "-n", "2")
    assert [rank["gradient"] for rank in ranks] == [rank["gradient"] for rank in torchrun]
    assert ranks[0]["variables"]["TORCHELASTIC_USE_AGENT_STORE"] == "True"


@pytest.mark.parametrize("variables", [{}, {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "2"}], ids=str)
def test_a_preloaded_rank_has_a_fresh_ones_threads_although_its_parent_computed(run, tmp_path, variables):
    (tmp_path / "busy.py").write_text("import torch\n(torch.ones(512, 512) @ torch.ones(512, 512)).exp().sum()\n")
    environ = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")} | variables
    fresh = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.get_num_threads())"], env=environ)
    [rank] = run(*RUN, "-n", "1", "--preload", "busy", PYTHONPATH=str(tmp_path), **variables)
    assert rank["threads"] == int(fresh)
    assert rank["parallel_sum"] == 256 * 256


def test_preloading_keeps_a_modules_seed_and_the_configs_variables(run, tmp_path):
    (tmp_path / "seeded.py").write_text("import numpy, torch\ntorch.manual_seed(0)\nnumpy.random.seed(0)\n")
    flags = ("--preload", "seeded", "--set", "env.TORCH_DISTRIBUTED_DEBUG=INFO")
    ranks = run(*RUN, "-n", "2", *flags, PYTHONPATH=str(tmp_path))
    assert [rank["draws"][:2] for rank in ranks] == [pytest.approx([0.4963, 0.5488], abs=1e-4)] * 2
    assert [rank["debug"] for rank in ranks] == ["INFO"] * 2


def test_refuses_to_fork_a_gpu_context_or_a_thread_pool(cli, scripts, tmp_path):
    (tmp_path / "eager.py").write_text(
        "import torch\ntorch.cuda.is_initialized = lambda: True\ntorch.set_num_threads(2)"
    )
    arguments = ("-n", 2, "--preload", "eager", scripts / "for_torchrun.py", tmp_path)
    stderr = cli("run", *arguments, env={"PYTHONPATH": str(tmp_path)}, code=1).stderr
    assert "initialised cuda" in stderr
    assert "2 threads" in stderr
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize("flags", [(), ("--preload", "torch")], ids=["spawned", "preloaded"])
@pytest.mark.parametrize(("end", "code"), [("a rank fails", 7), ("the launcher is killed", -9)])
def test_a_data_loaders_workers_end_with_the_job(scripts, tmp_path, until, is_alive, flags, end, code):
    job = subprocess.Popen([sys.executable, "-m", *RUN, "-n", "2", *flags, scripts / "stuck_loader.py"], cwd=tmp_path)
    try:
        until(lambda: len(list(tmp_path.glob("worker-*"))) == 4)
        workers = [int(path.name.removeprefix("worker-")) for path in tmp_path.glob("worker-*")]
        assert all(map(is_alive, workers))
        (tmp_path / "fail").touch() if end == "a rank fails" else job.kill()
        assert job.wait(120) == code
        until(lambda: not any(map(is_alive, workers)))
    finally:
        job.kill()


def test_the_launcher_imports_neither_torch_nor_pydantic(cli):
    imports = cli("run", "--backend", "torch", "--no-python", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert {line.split()[-1] for line in imports.splitlines()} & {"click", "torch", "pydantic"} == {"click"}
