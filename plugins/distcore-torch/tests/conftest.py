import json
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="session")
def scripts():
    return SCRIPTS


@pytest.fixture(scope="session")
def launch(cli, tmp_path_factory):
    """Run a script of many cases on real ranks, and give for each case every rank's result."""

    def run(script, ranks, *arguments, flags=()):
        folder = tmp_path_factory.mktemp("results")
        preload = "torch._dynamo,torch.distributed.fsdp,torch.distributed.checkpoint,torch.distributed.pipelining"
        cli("run", "-n", ranks, "--preload", preload, *flags, SCRIPTS / script, folder, *arguments, timeout=500)
        results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        return {name: [each[name] for each in results] for name in results[0]}

    return run
