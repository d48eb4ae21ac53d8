import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Run a script of jobs/ once for each of ``envs``, at the same time, and give what each process reported."""

    def run(script, *launcher, envs=({},), code=0):
        out = tmp_path_factory.mktemp(script)
        command = [sys.executable, *launcher, JOBS / f"{script}.py", out]
        environ = {**os.environ, "OMP_NUM_THREADS": "1", "DISTCORE_JOIN_TIMEOUT": "300"}
        with open(out / "log", "w") as log:
            processes = [subprocess.Popen(command, env=environ | env, cwd=out, stdout=log, stderr=log) for env in envs]
        try:
            deadline = time.monotonic() + 550
            while (codes := {process.poll() for process in processes}) in ({None}, {None, code}):
                assert time.monotonic() < deadline, (out / "log").read_text()
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
        assert codes == {code}, (out / "log").read_text()
        return [json.loads(path.read_text()) for path in out.glob("result-*.json")]

    return run


@pytest.fixture(scope="session")
def by_case():
    """Each rank's result for a case, which must have failed exactly if ``error`` is given, and with those words."""

    def pick(ranks, name, error=None):
        results = [rank[name] for rank in ranks]
        assert results
        for result in results:
            failure = result.get("traceback") if isinstance(result, dict) else None
            assert error in result["error"] if error else failure is None, failure
        return results

    return pick
