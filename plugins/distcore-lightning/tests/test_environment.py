"""Reading the variables of ranks that Lightning started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import EnvironmentSuite

BATCH_BODY = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node0", "SLURM_JOB_NUM_NODES": "1", "SLURM_NNODES": "1"}
BATCH_BODY |= {"SLURM_NODEID": "0", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}
POD = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "4", "PET_NODE_RANK": "1", "RANK": "1", "PET_MASTER_ADDR": "node0"}


def child(node, local, world, **others):
    values = {"NODE_RANK": node, "LOCAL_RANK": local, "WORLD_SIZE": world, "MASTER_PORT": 1234, **others}
    return {"MASTER_ADDR": "node0", **{name: str(value) for name, value in values.items()}}


def read(environ):
    reading = distcore.get_environment(environ=environ)
    return reading.name, reading.global_rank, reading.world_size


class TestContract(EnvironmentSuite):
    name = "lightning"
    ranks = tuple(child(node, local, 6, DISTCORE_LIGHTNING_PROCS=3) for node in range(2) for local in range(3))


@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_without_the_size_of_a_node_the_rank_is_right_or_unknown(nodes, procs, data):
    node = data.draw(st.integers(0, nodes - 1))
    local = data.draw(st.integers(0, procs - 1))
    name, rank, world = read(child(node, local, nodes * procs))
    assert (name, world) == ("lightning", nodes * procs)
    assert rank == node * procs + local or (rank is None and node > 0)


def test_a_child_in_a_batch_script_is_a_rank():
    assert read(BATCH_BODY | child(0, 1, 2)) == ("lightning", 1, 2)


def test_a_child_in_a_pod_does_not_take_the_pods_rank_for_its_own():
    assert read(POD | child(1, 1, 8)) == ("lightning", 5, 8)


def test_another_launchers_rank_is_left_to_it():
    assert read(child(1, 0, 4, RANK=1)) == ("variables", 1, 4)
    assert read(child(0, 0, 4, RANK=2, TORCHELASTIC_RUN_ID="x", DISTCORE_LIGHTNING_PROCS=2)) == ("torchrun", 2, 4)


def test_what_a_rank_exports_reads_back_the_same():
    reading = distcore.get_environment(environ=child(1, 2, 6, DISTCORE_LIGHTNING_PROCS=3))
    assert read(reading.variables()) == ("lightning", 5, 6)


@pytest.mark.parametrize(
    ("environ", "variable"),
    [(child(0, 2, 2), "LOCAL_RANK"), (child(2, 1, 4), "NODE_RANK"), (child(0, 0, 4, LOCAL_WORLD_SIZE=3), "WORLD_SIZE")],
)
def test_values_that_do_not_fit_are_an_error(environ, variable):
    with pytest.raises(distcore.DetectionError, match=variable):
        read(environ)
