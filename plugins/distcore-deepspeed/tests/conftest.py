import json
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
HELPERS = Path(__file__).parents[3] / "tests" / "helpers"


@pytest.fixture(scope="session")
def scripts():
    return SCRIPTS


@pytest.fixture(scope="session")
def launch(cli, tmp_path_factory):
    """Run cases of scripts/cases.py on real ranks. Each is ``[function, keywords]``, and gives every rank's result.

    With an exit ``code`` other than 0, it gives the finished process instead.
    """

    def run(ranks, cases, code=0):
        folder = tmp_path_factory.mktemp("results")
        arguments = (SCRIPTS / "cases.py", folder, json.dumps(cases))
        flags = ("--preload", "deepspeed,torch._dynamo")
        done = cli("run", "-n", ranks, *flags, *arguments, code=code, timeout=900, env={"PYTHONPATH": str(HELPERS)})
        if code:
            return done
        results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        return {name: [of_rank[name] for of_rank in results] for name in cases}

    return run


@pytest.fixture(scope="session")
def nvme_path(require_programs, missing, tmp_path_factory):
    require_programs("c++")
    if not Path("/usr/include/libaio.h").exists():
        missing("needs libaio's headers")
    return tmp_path_factory.mktemp("nvme")
