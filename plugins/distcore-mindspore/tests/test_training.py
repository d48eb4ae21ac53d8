"""Real MindSpore processes on the CPU."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from hosts import path_with

import distcore
from distcore.testing import weight_difference

pytestmark = pytest.mark.framework
QUIET = {"GLOG_v": "3", "OMP_NUM_THREADS": "1"}
#: How many random combinations of habits to train. Set it to some hundreds for a long run.
SEEDS = {"SEEDS": os.environ.get("DISTCORE_TEST_SEEDS", "0:2")}


def python(*arguments, env=None, **options):
    environ = {**os.environ, **QUIET, **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses_in(output):
    (found,) = re.findall(r"world (\d+): first loss (\S+), final loss (\S+)", output)
    return int(found[0]), [float(found[1]), float(found[2])]


def distance(one, other):
    return weight_difference(one["weights"], other["weights"])


@pytest.fixture(scope="module")
def trained(cli, scripts, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    python(scripts / "train.py", out, "plain", env=SEEDS)
    launch = ("run", "--backend", "mindspore", "-n", 2, "--preload", "mindspore")
    cli(*launch, scripts / "train.py", out, env=QUIET | SEEDS, timeout=500)
    return {name: json.loads((out / f"{name}.json").read_text()) for name in ("plain", "0", "1")}


@pytest.mark.parametrize("case", ["simple", "clipped", "accumulated"])
@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_two_ranks_end_with_the_weights_of_one_process(trained, mode, case):
    expected = trained["plain"][case]
    assert distance(expected, trained["plain"]["untrained"]) > 0.05
    for rank in "01":
        assert distance(trained[rank][f"{mode} {case}"], expected) < 1e-6
        assert trained[rank][f"{mode} {case}"]["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_the_engine_gives_the_weights_of_one_process_whatever_the_script_does(trained):
    differences = {}
    for name, expected in trained["plain"]["habits"].items():
        for rank in "01":
            result = trained[rank]["habits"][name]
            assert result["losses"] == pytest.approx(expected["losses"], rel=1e-5), name
            differences[name, rank] = weight_difference(result["weights"], expected["weights"], expected["initial"])
    assert len(differences) > 20
    assert {case: difference for case, difference in differences.items() if difference >= 1e-6} == {}


def test_with_batch_norm_evaluate_agrees_with_the_export_and_each_sample_is_seen_once(trained):
    result = trained["0"]["batch norm"]
    evaluated, exported = result["losses"]
    assert evaluated == pytest.approx(exported, rel=1e-5)
    assert all(result["statistics"])
    assert result["samples"] == 12 + 7
    assert [message.partition(",")[0] for message in result["warnings"]] == ["batch normalisation"]


def test_ranks_with_different_models_are_refused(trained):
    for rank in "01":
        assert "weight of shape (2, 4) in Float32 where rank 1's has" in trained[rank]["batch norm"]["refusal"]


def test_collective_timeout_ends_a_wait_for_a_late_rank(cli, scripts):
    launch = ("run", "--backend", "mindspore", "-n", 2, "--preload", "mindspore", "--set", "collective_timeout=5")
    done = cli(*launch, scripts / "late_rank.py", env=QUIET, code=1, timeout=200)
    assert "both arrived" in done.stdout
    assert "passed the barrier" not in done.stdout


def test_the_norm_is_low_enough_to_clip(trained):
    assert distance(trained["plain"]["simple"], trained["plain"]["clipped"]) > 0.05


def test_the_barrier_waits_and_values_may_differ_in_size(trained):
    for rank in "01":
        assert (trained[rank]["collectives"]["waited"], trained[rank]["collectives"]["sizes"]) == (True, [0, 100_003])


def test_prepare_copies_parameters_of_every_type_from_rank_zero(trained):
    assert trained["1"]["collectives"]["states"] == [[1, 1, 0]]


@pytest.fixture(scope="module")
def losses_alone(example):
    """With the preset named, even one process needs a cluster."""
    config = {"strategy": "data_parallel", "batch": {"global_size": 64}}
    world, (first, final) = losses_in(python(example, "--checkpoint=", env={"DISTCORE_CONFIG": json.dumps(config)}))
    assert world == 1
    assert final < first / 20
    return pytest.approx([first, final], abs=2e-4)


def test_the_example_under_msrun(example, losses_alone, require_programs, tmp_path):
    require_programs("ip")
    folder = Path(sys.executable).parent
    flags = ["--worker_num=2", "--local_worker_num=2", f"--master_port={distcore.free_port()}", "--join=True"]
    path = {"PATH": path_with(sys.executable)}  # msrun starts the first python on it
    python(folder / "msrun", *flags, "--cluster_time_out=200", example, env=path, cwd=tmp_path)
    assert losses_in((tmp_path / "worker_0.log").read_text()) == (2, losses_alone)


@pytest.fixture
def start_ranks(scripts):
    """Two ranks with torchrun's variables, and a socket where its agent would be. Gives them and the scheduler."""
    import psutil

    def start(*arguments):
        port = distcore.free_port()
        stack.enter_context(socket.create_server(("127.0.0.1", port)))
        shared = {
            "TORCHELASTIC_RUN_ID": "none",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(port),
        }
        command = [sys.executable, scripts / "linger.py", *arguments]
        ranks = []
        for rank in "01":
            environ = {**os.environ, **QUIET, **shared, "RANK": rank, "LOCAL_RANK": rank}
            process = subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        reports = [next(line for line in rank.stdout if line.startswith("REPORT")) for rank in ranks]
        main, other = (json.loads(report.removeprefix("REPORT")) for report in reports)
        assert other == {"environment": "torchrun", "ranks": [0, 1], "children": []}
        (scheduler,) = map(psutil.Process, main["children"])
        return *ranks, scheduler

    with ExitStack() as stack:
        yield start


def test_rank_zero_keeps_a_scheduler_for_as_long_as_any_rank_needs_it(start_ranks):
    main, other, scheduler = start_ranks()
    with pytest.raises(subprocess.TimeoutExpired):
        main.wait(4)
    assert scheduler.status() != "zombie"
    other.stdin.close()
    assert (main.wait(120), other.wait(120)) == (0, 0)
    assert has_ended(scheduler)


def test_killing_rank_zero_ends_the_scheduler_and_a_rank_that_waits_in_a_barrier(start_ranks):
    main, other, scheduler = start_ranks("stuck")
    main.kill()
    assert has_ended(scheduler)
    assert other.wait(120) == 1


def has_ended(process):
    import psutil

    deadline = time.monotonic() + 10  # well short of the half minute after which it would give up by itself
    try:
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_run_gives_a_cluster_to_a_script_that_knows_nothing_of_distcore(cli, tmp_path):
    (tmp_path / "plain.py").write_text(
        "from mindspore import communication, ops\n"
        "communication.init()\n"
        "print('rank', communication.get_rank(), 'sum', float(ops.AllReduce()(ops.ones((1,)))))\n"
    )
    done = cli("run", "--backend", "mindspore", "-n", 2, "--preload", "mindspore", tmp_path / "plain.py", env=QUIET)
    assert sorted(re.findall(r"rank \d sum \S+", done.stdout)) == ["rank 0 sum 2.0", "rank 1 sum 2.0"]


def test_a_preloaded_module_that_computes_is_refused(cli, tmp_path):
    (tmp_path / "eager.py").write_text("import mindspore\nprint(mindspore.ops.ones((2, 2)).sum())\n")
    (tmp_path / "script.py").write_text("print('started')\n")
    done = cli("run", "-n", 2, "--preload", "eager", tmp_path / "script.py", code=1)
    assert "has computed with MindSpore" in done.stderr
    assert "started" not in done.stdout
