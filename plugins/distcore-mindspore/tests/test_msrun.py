from typing import ClassVar

import pytest

import distcore
from distcore.testing import EnvironmentSuite

CLUSTER = {"MS_WORKER_NUM": "4", "RANK_SIZE": "4", "MS_SCHED_HOST": "192.0.2.1", "MS_SCHED_PORT": "8118"}
WORKERS = [
    {**CLUSTER, "MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank), "RANK_ID": str(rank), "DEVICE_ID": str(rank % 2)}
    for rank in range(4)
]


class TestMsrun(EnvironmentSuite):
    name = "msrun"
    ranks: ClassVar = WORKERS


def read(environ):
    return distcore.get_environment(environ=environ)


def test_a_worker():
    worker = read(WORKERS[3])
    assert (worker.global_rank, worker.local_rank, worker.main_address, worker.main_port) == (3, 1, "192.0.2.1", 8118)


def test_the_scheduler_is_no_worker_although_msrun_gives_it_a_rank_id():
    scheduler = read({**CLUSTER, "MS_ROLE": "MS_SCHED", "RANK_ID": "0"})
    assert (scheduler.role, scheduler.role_rank, scheduler.global_rank, scheduler.world_size) == (
        "scheduler",
        0,
        None,
        4,
    )
    strategy = distcore.get_strategy("mindspore", {}, environment=scheduler)
    assert (strategy.is_worker, strategy.is_main, "global_rank" in strategy.native) == (False, False, False)


@pytest.mark.parametrize("node_id", ["", "pod-a"])
def test_a_rank_that_the_scheduler_will_assign_is_unknown(node_id):
    assert read({**WORKERS[0], "MS_NODE_ID": node_id}).global_rank is None


@pytest.mark.parametrize("world", ["1", "4"])
def test_any_card_may_be_named(world):
    assert read({**WORKERS[0], "MS_WORKER_NUM": world, "DEVICE_ID": "6"}).device_index == 6


def test_a_dry_run_is_one_rank_of_the_simulated_world():
    simulated = read({"MS_SIMULATION_LEVEL": "0", "RANK_SIZE": "64", "RANK_ID": "9", "MS_WORKER_NUM": "1"})
    assert (simulated.name, simulated.global_rank, simulated.world_size) == ("msrun", 9, 64)


def test_it_is_further_in_than_bare_variables():
    assert read({**WORKERS[2], "RANK": "0", "WORLD_SIZE": "2"}).global_rank == 2


@pytest.mark.filterwarnings("error")
def test_a_port_alone_is_no_sign_of_it():
    assert read({"MS_SCHED_PORT": "9000"}).name == "local"


def test_half_of_the_variables_is_a_warning():
    with pytest.warns(distcore.DistcoreWarning, match="without MS_SCHED_HOST, MS_SCHED_PORT"):
        assert read({"MS_ROLE": "MS_WORKER", "MS_WORKER_NUM": "2"}).name == "local"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("MS_ROLE", "worker"), ("MS_NODE_ID", "4"), ("MS_NODE_ID", "-1"), ("MS_SCHED_PORT", "70000"), ("DEVICE_ID", "x")],
)
def test_a_wrong_value_is_named(variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        read({**WORKERS[0], variable: value})
