"""The docs' ``distcore check``, ``run`` and ``submit`` commands work in a shell, on the config that their page shows.

``submit`` is given ``--dry-run``, and the host ``node0`` is this one.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import path_with
from pages import PAGES, ROOT, code_blocks

import distcore

pytestmark = pytest.mark.framework

#: The backends' own tests train these. Running them again would add minutes.
TRAINED_ELSEWHERE = ("examples/huggingface/", "examples/lightning/", "examples/one_loop/")
#: The files that the pages take to be the reader's own.
READERS_FILES = {
    "train.py": "import distcore; e = distcore.get_environment(); print(f'rank {e.global_rank} of {e.world_size}')",
    "ds_config.json": json.dumps({"train_batch_size": 64, "zero_optimization": {"stage": 2}}),
    "distribution.json": json.dumps({"mpi": {"enabled": True, "processes_per_host": 4}}),
    "default_config.yaml": "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_CPU\nnum_processes: 2",
    "finetune_qwen3.yaml": """
        run_mode: finetune
        use_parallel: true
        runner_config: {batch_size: 1}
        parallel_config: {data_parallel: 1, model_parallel: 4, pipeline_stage: 4, micro_batch_num: 4}
    """,
}
RENDERED = {"slurm": "#SBATCH --nodes=", "kubeflow": "kind: PyTorchJob", "sagemaker": '"TrainingJobName"'}


def commands(pattern):
    for page in PAGES:
        if page.name == "tutorial.md":  # tests/packaging follows it from its install line on
            continue
        shell = "".join(code_blocks(page, "sh", "console"))
        for number, command in enumerate(re.findall(r"^(?:\$ )?(distcore .*)", shell.replace("\\\n", " "), re.M)):
            if re.match(pattern, command) and not any(folder in command for folder in TRAINED_ELSEWHERE):
                yield pytest.param(page, command, id=f"{page.stem}-{number}")


@pytest.fixture
def shell(page, tmp_path):
    shown = code_blocks(page, "yaml")
    for name, text in {**READERS_FILES, "job.yaml": shown[0] if shown else "backend: lightning"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(command, python=sys.executable):
        environ = {**os.environ, "PATH": path_with(python)}
        options = {"env": environ, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 300}
        done = subprocess.run(["sh", "-c", command], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def assert_each_rank_ran_once(output):
    ranks = sorted((int(rank), int(size)) for rank, size in re.findall(r"rank (\d+) of (\d+)", output))
    assert len(ranks) > 1
    assert ranks == [(rank, len(ranks)) for rank in range(len(ranks))]


@pytest.mark.parametrize(("page", "command"), list(commands(r"distcore check\b")))
def test_check(command, shell):
    assert "backend" in shell(command)


@pytest.mark.parametrize(("page", "command"), list(commands(r"distcore submit")))
def test_submit(command, shell):
    target = re.search(r"--to (\w+)", command)[1]
    assert RENDERED[target] in shell(command.replace("submit", "submit --dry-run", 1))


@pytest.mark.parametrize(("page", "command"), list(commands(r"distcore run (?!.*(examples/|--node-rank))")))
def test_run(command, shell):
    assert_each_rank_ran_once(shell(command))


@pytest.mark.parametrize("page", [ROOT / "docs/launcher.md"], ids=["launcher"])
def test_run_on_each_node(shell):
    port = f"--main-port {distcore.free_port()}"
    nodes = [case.values[1].replace("node0", f"127.0.0.1 {port}") for case in commands(r"distcore run .*--node-rank")]
    with ThreadPoolExecutor(len(nodes)) as pool:
        assert_each_rank_ran_once("".join(pool.map(shell, nodes)))


@pytest.mark.parametrize(("page", "command"), list(commands(r"distcore run .*examples/")))
def test_run_an_example(command, shell, python_with):
    backend = re.search(r"examples/(\w+)/", command)[1]
    assert re.search(r"(test|final) loss \d", shell(command, python_with(backend)))
