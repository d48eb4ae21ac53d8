import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import distcore

JOBS = Path(__file__).parent / "jobs"
ON_TWO_RANKS = ("-m", "distcore", "run", "--preload", "pytorch_lightning,deepspeed,torch._dynamo", "-n", "2")


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Run a script of jobs/ once for each of ``envs``, at the same time, and return what each process reported."""

    def run(script, *launcher, envs=({},), code=0, seconds=550):
        out = tmp_path_factory.mktemp(script)
        command = [sys.executable, *launcher, JOBS / f"{script}.py", out]
        environ = {**os.environ, "OMP_NUM_THREADS": "1", "DISTCORE_JOIN_TIMEOUT": "300"}
        with open(out / "log", "w") as log:
            processes = [subprocess.Popen(command, env=environ | env, cwd=out, stdout=log, stderr=log) for env in envs]
        try:
            deadline = time.monotonic() + seconds
            while True:
                codes = {process.poll() for process in processes}
                if codes not in ({None}, {None, code}):
                    break
                assert time.monotonic() < deadline, (out / "log").read_text()
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
        assert codes == {code}, (out / "log").read_text()
        return [json.loads(path.read_text()) for path in out.glob("result-*.json")]

    return run


@pytest.fixture(scope="session")
def under_distcore_run(job):
    """Each rank's results for the cases of ordinary.py. Many seeds need more time."""
    seeds = int(os.environ.get("DISTCORE_TEST_SEEDS", "0:0").partition(":")[2])
    ranks = job("ordinary", *ON_TWO_RANKS, seconds=550 + 10 * seeds)
    assert len(ranks) == 2
    return ranks


@pytest.fixture(scope="session")
def programs(job):
    """Each rank's results for the cases of programs.py, with those of stored.py, resumed.py and sequels.py."""
    ranks = job("programs", *ON_TWO_RANKS)
    assert len(ranks) == 2
    return ranks


@pytest.fixture(scope="session")
def alone(job):
    """The results for the cases of alone.py, as those of a job of one rank."""
    reports = job("alone")
    assert len(reports) == 1
    return reports


@pytest.fixture(scope="session")
def extensions(tmp_path_factory):
    """An empty cache of compiled ops, but for the lock that a killed build left."""
    folder = tmp_path_factory.mktemp("extensions")
    (folder / "deepspeed_shm_comm").mkdir()
    (folder / "deepspeed_shm_comm" / "lock").touch()
    return folder


@pytest.fixture(scope="session")
def under_torchrun(job, extensions):
    """Each rank's results for the cases of two_ranks.py."""
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={distcore.free_port()}")
    ranks = job("two_ranks", *launcher, envs=[{"TORCH_EXTENSIONS_DIR": str(extensions)}])
    assert len(ranks) == 2
    return ranks


@pytest.fixture(scope="session")
def by_case():
    """Each rank's result for a case, which must have failed exactly if ``error`` is given, and with those words."""

    def pick(ranks, name, error=None):
        results = [rank[name] for rank in ranks]
        assert results
        for result in results:
            failure = result.get("traceback") if isinstance(result, dict) else None
            if error:
                assert error in result["error"], failure
            else:
                assert failure is None, failure
        return results

    return pick
