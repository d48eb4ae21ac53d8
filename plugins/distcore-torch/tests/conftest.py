import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import distcore

SCRIPTS = Path(__file__).parent / "scripts"
HELPERS = Path(__file__).parents[3] / "tests" / "helpers"
PRELOAD = "torch._dynamo,torch.distributed.fsdp,torch.distributed.checkpoint,torch.distributed.pipelining"
#: nox's gpu session sets it to the number of GPUs on which to run the tests that are marked same_answer.
GPUS = int(os.environ.get("DISTCORE_TEST_GPUS", 0))
#: What torch prints on a GPU about a job that uses it carelessly.
GPU_WARNINGS = (
    "using the device under current context",
    "destroy_process_group() was not called",
    "unbatched P2P op",
    "AccumulateGrad node's stream",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "same_answer: compares with one plain process; the gpu session runs it on NCCL")


@pytest.fixture(scope="module", autouse=True)
def _hidden_gpus():
    """Outside the gpu session, the tests start more ranks than a machine may have GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        if not GPUS:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def splits_experts():
    """Whether Transformers has the dispatch that expert parallelism needs. The oldest supported release lacks it."""
    return importlib.util.find_spec("transformers.distributed.expert_parallel") is not None


@pytest.fixture
def rehearsable(parallel):
    """Skip a layout that the installed torch cannot rehearse."""
    import torch

    if "pipeline_stage" in parallel and torch.__version__ < "2.13":
        pytest.skip("a pipeline's rehearsal needs torch 2.13")


@pytest.fixture(scope="session")
def scripts():
    return SCRIPTS


@pytest.fixture(scope="session")
def launch(cli, tmp_path_factory):
    """Run a script of many cases on real ranks, and return every rank's result for each case."""

    def run(script, ranks, *arguments, flags=(), timeout=500):
        folder = tmp_path_factory.mktemp("results")
        command = ["--preload", PRELOAD, *flags, SCRIPTS / script, folder, *arguments]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(HELPERS), os.environ.get("PYTHONPATH")]))}
        if not GPUS:
            cli("run", "-n", ranks, *command, env=env, timeout=timeout)
        else:
            output = on_gpus(ranks, command, env, timeout)
            assert [warning for warning in GPU_WARNINGS if warning in output] == []
        results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        return {name: [rank[name] for rank in results] for name in results[0]}

    def on_gpus(ranks, command, env, timeout):
        """NCCL refuses two ranks on one GPU only if they share a host, so with too few, each rank is its own node."""
        if ranks <= GPUS:
            return cli("run", "-n", ranks, *command, env=env, timeout=timeout).stderr
        meeting = ["--nodes", ranks, "--main-address", "127.0.0.1", "--main-port", distcore.free_port(), "-n", 1]

        def node(rank):
            nccl = {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            return cli("run", *meeting, "--node-rank", rank, *command, env=env | nccl, timeout=timeout).stderr

        with ThreadPoolExecutor(ranks) as pool:
            return "".join(pool.map(node, range(ranks)))

    return run
