import warnings
from pathlib import Path

import pytest
from captures import read_captured
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import EnvironmentSuite
from distcore_mpi.environment import MPIEnvironment

pytestmark = pytest.mark.filterwarnings("error::distcore.DistcoreWarning")

CAPTURED = read_captured(Path(__file__).with_name("captured.txt"))


def read(context, rank=0, **changes):
    return distcore.get_environment(environ=CAPTURED[context][rank] | changes)


def outside_slurm(context, rank, **changes):
    environ = {name: value for name, value in CAPTURED[context][rank].items() if not name.startswith("SLURM")}
    return distcore.get_environment(environ=environ | changes)


class TestOpenMPI(EnvironmentSuite):
    name = "mpi"
    ranks = CAPTURED["openmpi-in-slurm"]


class TestMPICH(EnvironmentSuite):
    name = "mpi"
    ranks = CAPTURED["mpich"]


@pytest.mark.parametrize("context", CAPTURED)
def test_captured_ranks(context):
    nodes, address, job = (2, "node01", "31") if context.endswith("in-slurm") else (1, "127.0.0.1", None)
    assert len(CAPTURED[context]) == 2 * nodes
    for rank in range(2 * nodes):
        reading = read(context, rank)
        assert reading.name == "mpi"
        assert reading.global_rank == rank
        assert reading.world_size == 2 * nodes
        assert reading.local_rank == rank % 2
        assert reading.local_world_size == 2
        assert reading.device_index == rank % 2
        assert reading.node_rank == rank // 2
        assert reading.num_nodes == nodes
        assert reading.main_address == address
        assert reading.main_port == read(context).main_port
        assert reading.job_id == job
        assert "one rank on each node" in reading.launch_refusal()


def test_two_jobs_have_ports_of_their_own():
    assert read("openmpi").main_port != read("openmpi", PMIX_NAMESPACE="829816833").main_port
    assert read("mpich-in-slurm").main_port != read("mpich-in-slurm", SLURM_STEP_ID="2").main_port


@pytest.mark.parametrize("context", CAPTURED)
def test_master_addr_and_port_win(context):
    reading = read(context, 1, MASTER_ADDR="head", MASTER_PORT="1234")
    assert reading.main_address == "head"
    assert reading.main_port == 1234


@pytest.mark.parametrize(
    ("uri", "address"),
    [
        ("7.0;tcp://10.77.0.11:41283", "10.77.0.11"),
        ("7.0;tcp://127.0.0.1,10.0.0.5,172.17.0.1:41283", "10.0.0.5"),
        ("7.0;tcp6://[fd00::5]:41283", "fd00::5"),
    ],
)
def test_open_mpi_meets_on_the_host_of_mpirun(uri, address):
    readings = [outside_slurm("openmpi-in-slurm", rank, OMPI_MCA_orte_hnp_uri=uri) for rank in range(4)]
    assert {reading.main_address for reading in readings} == {address}


@pytest.mark.parametrize(
    ("hosts", "address"),
    [
        ("ctl,node[2:1-2]@0(3)", "node01"),
        ("node[2:9-11]@0(3)", "node10"),
        ("node[3:1,7-8].lab@0(3)", "node007.lab"),
        ("job-launcher,job-worker-[1:0-1]@0(3)", "job-worker-0"),
        ("", None),
    ],
)
def test_open_mpi_started_from_a_host_without_ranks(hosts, address):
    changes = {"OMPI_MCA_ess_base_num_procs": "3", "OMPI_MCA_orte_local_daemon_uri": "7.2;tcp://10.77.0.12:1"}
    changes["OMPI_MCA_orte_node_regex"] = hosts
    reading = outside_slurm("openmpi-in-slurm", 3, **changes)
    assert reading.main_address == address
    assert reading.node_rank == 1
    with_free_slots = outside_slurm("openmpi-in-slurm", 3, **changes, OMPI_UNIVERSE_SIZE="6")
    assert with_free_slots.main_address == address
    assert with_free_slots.node_rank is None


def test_open_mpi_with_a_spare_host_asks_for_the_address():
    assert outside_slurm("openmpi-in-slurm", 2, OMPI_MCA_ess_base_num_procs="3").main_address is None
    assert read("openmpi-in-slurm", 2, OMPI_MCA_ess_base_num_procs="3", OMPI_UNIVERSE_SIZE="6").main_address == "node01"


def test_mpich_on_several_hosts_does_not_guess():
    reading = outside_slurm("mpich-in-slurm", 3)
    assert reading.global_rank == 3
    assert reading.main_address is None
    assert reading.node_rank is None
    assert reading.num_nodes is None
    assert outside_slurm("mpich-in-slurm", 3, MASTER_ADDR="head").main_port == 29500


def test_a_rank_with_one_visible_device_uses_it():
    assert read("openmpi", 1, CUDA_VISIBLE_DEVICES="1").device_index == 0
    assert read("openmpi", 1, CUDA_VISIBLE_DEVICES="0,1").device_index == 1


@pytest.mark.parametrize("variable", ["ZE_AFFINITY_MASK", "XPU_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"])
def test_one_visible_device_may_be_of_any_kind(variable):
    assert [read("openmpi", 1, **{variable: devices}).device_index for devices in ("1", "0,1")] == [0, 1]


def pals(rank, **more):
    position = {"RANKID": rank, "NODEID": rank // 4, "LOCAL_RANKID": rank % 4, "LOCAL_SIZE": 4}
    environ = {f"PALS_{name}": str(value) for name, value in position.items()}
    return environ | {"PBS_JOBID": "7.server", "PMIX_RANK": str(rank), **more}


class TestPALS(EnvironmentSuite):
    name = "mpi"
    ranks = tuple(pals(rank, WORLD_SIZE="8", MASTER_ADDR="head") for rank in range(8))


@pytest.mark.parametrize(
    "environ",
    [
        pals(5, WORLD_SIZE="8"),
        pals(5, PMI_RANK="5", PMI_SIZE="8"),
        pals(5, PMI_SIZE="8", SLURM_JOB_ID="3", SLURM_STEP_ID="-5"),
        {"PMI_RANK": "5", "PMI_SIZE": "8", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "4"},
        {"MV2_COMM_WORLD_RANK": "5", "MV2_COMM_WORLD_SIZE": "8", "MV2_COMM_WORLD_LOCAL_RANK": "1"},
        {"JSM_NAMESPACE_RANK": "5", "JSM_NAMESPACE_SIZE": "8", "JSM_NAMESPACE_LOCAL_RANK": "1", "PMIX_RANK": "5"},
        {"FLUX_TASK_RANK": "5", "FLUX_JOB_SIZE": "8", "FLUX_TASK_LOCAL_ID": "1", "FLUX_JOB_NNODES": "2"},
    ],
)
def test_other_launchers(environ):
    reading = distcore.get_environment(environ=environ | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert reading.global_rank == 5
    assert reading.world_size == 8
    assert reading.local_rank == 1
    assert reading.device_index == 1
    assert reading.main_address is None


@pytest.mark.parametrize("rank", [0, 5])
def test_pals_without_the_number_of_ranks_says_what_to_set(rank):
    with pytest.raises(distcore.DetectionError, match="WORLD_SIZE"):
        distcore.get_environment(environ=pals(rank))


def test_a_schedulers_own_plugin_comes_before_its_tasks_variables():
    task = {"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2"}
    assert distcore.get_environment(environ=task).priority < distcore.PRIORITY_SCHEDULER
    assert MPIEnvironment.detect(task) is MPIEnvironment.detect(pals(5)) is None


def test_pals_leaves_a_lone_rank_and_a_wrappers_numbering_alone():
    assert distcore.get_environment(environ=pals(0, PALS_LOCAL_SIZE="1")).world_size == 1
    reading = distcore.get_environment(environ=pals(1, RANK="6", WORLD_SIZE="16"))
    assert reading.name == "variables"
    assert reading.global_rank == 6


def test_run_needs_every_rank_to_be_alone_on_its_node():
    alone = {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    assert read("openmpi-in-slurm", 0, **alone, OMPI_COMM_WORLD_SIZE="2").launch_refusal() is None
    assert read("openmpi-in-slurm", 0, **alone).launch_refusal()


def test_half_a_set_is_a_warning():
    with pytest.warns(distcore.DistcoreWarning, match="OMPI_COMM_WORLD_SIZE"):
        assert read("openmpi", OMPI_COMM_WORLD_SIZE="").name == "local"


@pytest.mark.parametrize(("variable", "value"), [("PMI_RANK", "2"), ("MPI_LOCALRANKID", "2"), ("MPI_LOCALNRANKS", "3")])
def test_a_contradiction_names_its_variable(variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        read("mpich", **{variable: value})


ODD = ["", "0", "1", "3", "-1", "7.9;", "a,b[9:", "n[2:1-]", "[" * 5000, "9" * 5000, "٣", "\udcff"]


@pytest.mark.slow
@given(st.sampled_from(sorted(CAPTURED)), st.data())
def test_any_variables_give_a_reading_or_a_detection_error(context, data):
    environ = CAPTURED[context][-1]
    names = st.sampled_from(sorted({*environ, "MASTER_PORT"}))
    for _ in range(4):
        changes = data.draw(st.dictionaries(names, st.sampled_from(ODD) | st.text(max_size=8), min_size=1, max_size=6))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                reading = MPIEnvironment.detect(environ | changes)
            except distcore.DetectionError:
                continue
        assert reading is None or 0 <= reading.global_rank < reading.world_size
