"""One script under each launcher, and under none."""

import json
import re
from pathlib import Path

import psutil
import pytest

import distcore

pytestmark = pytest.mark.framework

EXACT = 1e-6
ROOT = Path(__file__).parents[3]


def assert_one_job(reports, launcher, nodes=1):
    reports.sort(key=lambda report: report["rank"])
    world = 2 * nodes
    assert len(reports) == world
    for rank, report in enumerate(reports):
        assert report.pop("difference") < EXACT
        assert report == {
            "share": 1,
            "rank": rank,
            "place": [rank // 2, rank % 2, world],
            "detected": [launcher, rank, True],
            "gathered": list(range(world)),
            "is_main": rank == 0,
            "ran_rank_zero_code": rank == 0,
            "variable": "yes",
        }


@pytest.fixture(scope="module")
def started_by_lightning(job):
    return job("own_devices", envs=[{"DISTCORE_ENVIRONMENT": "local", "DISTCORE_JOIN_TIMEOUT": "3600"}], code=3)


def test_under_distcore_run_with_lightning_preloaded(under_distcore_run, by_case):
    assert_one_job(by_case(under_distcore_run, "launched"), "distcore")


def test_under_torchrun(under_torchrun, by_case):
    assert_one_job(by_case(under_torchrun, "launched"), "torchrun")


def test_under_plain_python_even_where_local_was_forced(started_by_lightning, by_case):
    assert_one_job(by_case(started_by_lightning, "launched"), "lightning")


def test_under_plain_python_in_two_pods(job):
    port = str(distcore.free_port())
    config = {"batch.global_size": 8, "env.FROM_THE_CONFIG": "yes", "resources": {"nodes": 2, "procs_per_node": 2}}
    shared = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "WORLD_SIZE": "4", "DISTCORE_CONFIG": json.dumps(config)}
    shared["KUBERNETES_PORT"] = "unused"
    for prefix in ("", "PET_"):
        shared |= {f"{prefix}MASTER_ADDR": "127.0.0.1", f"{prefix}MASTER_PORT": port}
    pods = [shared | {"RANK": pod, "PET_NODE_RANK": pod} for pod in "01"]
    assert_one_job(job("train", envs=pods), "lightning", nodes=2)


def test_native_takes_the_trainers_devices_where_the_config_has_none(started_by_lightning):
    assert len(started_by_lightning) == 2, "the second strategy started ranks of its own"
    for report in started_by_lightning:
        assert [fit["class"].rpartition(".")[2] for fit in report["fits"]] == ["DDPStrategy", "DeepSpeedStrategy"]
        assert all(fit["difference"] < EXACT and (fit["world"], fit["ranks"]) == (2, [0, 1]) for fit in report["fits"])
        assert report["stop"] == {"steps": 3, "afterwards": True}


def test_a_parent_that_exits_early_releases_its_ranks_and_keeps_its_code(job):
    assert job("deserter", code=3) == ["released"]


def test_a_parent_that_exits_with_an_error_ends_the_ranks_that_it_cannot_release(started_by_lightning):
    assert [psutil.pid_exists(report["pid"]) for report in started_by_lightning] == [False, False]


def test_setup_starts_the_ranks_once_and_a_late_failure_is_the_jobs(job):
    reports = job("entered", code=7)
    assert [len(blocks) for blocks in reports] == [2, 2]
    for block in (*reports[0], *reports[1]):
        assert block["difference"] < EXACT
        assert (block["variables"], block["is_restored"]) == (["yes", "yes"], True)


def test_the_demo_prints_its_progress_and_accuracy_and_nothing_else(cli):
    flags = ("--preload", "pytorch_lightning,torch._dynamo", "-c", "examples/lightning/digits.yaml")
    done = cli("run", *flags, "examples/lightning/digits.py", cwd=ROOT)
    *epochs, last = done.stdout.splitlines()
    assert [int(re.search(r"epoch +(\d+)/10", line)[1]) for line in epochs] == list(range(1, 11))
    assert float(re.search(r"accuracy on 360 held-out digits: ([\d.]+)% \(2 processes\)", last)[1]) > 95
    assert done.stderr == ""


def test_a_preempted_trainer_saves_and_the_job_exits_as_stopped(job):
    launcher = ("-m", "distcore", "run", "--preload", "pytorch_lightning", "-n", "2")
    reports = job("preempted", *launcher, envs=[{"DISTCORE_STOPPED_CODE": "75"}], code=75)
    assert [report["steps"] for report in reports] == [3, 3]
    assert Path(reports[0]["path"]).is_file()
