import warnings
from pathlib import Path

import pytest
from captures import read_captured
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import EnvironmentSuite
from distcore_slurm.environment import SlurmEnvironment

pytestmark = pytest.mark.filterwarnings("error::distcore.DistcoreWarning")

CAPTURED = read_captured(Path(__file__).with_name("captured.txt"))
#: For each step, the host of each rank.
STEPS = {
    "array-3": "1",
    "array-4": "1",
    "hetjob-group1-only": "22",
    "hetjob-step": "122",
    "requeued": "12",
    "salloc-srun": "1122",
    "srun-N2-n4": "1112",
    "srun-cyclic": "1211",
    "srun-cyclic-ntpn": "1212",
    "srun-gpus-per-task": "1122",
    "srun-gres": "1122",
    "srun-nodes-only": "12",
    "srun-pmi2": "12",
    "srun-pty": "1122",
    "srun-step": "1122",
    "srun-substep": "2",
    "srun-uneven": "112",
}
#: For each shell, its node_rank and num_nodes.
SHELLS = {
    "hetjob-body": (0, 1),
    "salloc-default-shell": (None, 2),
    "salloc-shell": (None, 2),
    "sbatch-body": (0, 2),
    "sbatch-body-nodes-only": (0, 2),
    "sbatch-body-uneven": (0, 2),
}


def read(context, rank=0, **changes):
    environ = {name: value for name, value in (CAPTURED[context][rank] | changes).items() if value is not None}
    return distcore.get_environment(environ=environ)


class TestContract(EnvironmentSuite):
    name = "slurm"
    ranks = CAPTURED["srun-cyclic"]


def test_every_captured_context_has_an_answer():
    assert {*STEPS, *SHELLS} == set(CAPTURED)


@pytest.mark.parametrize(("context", "hosts"), STEPS.items())
def test_a_step(context, hosts):
    nodes = sorted(set(hosts))
    for rank, host in enumerate(hosts):
        reading = read(context, rank)
        assert reading.name == "slurm"
        assert reading.creates_processes_externally
        assert reading.global_rank == rank
        assert reading.world_size == len(hosts)
        assert reading.local_rank == hosts[:rank].count(host)
        assert reading.local_world_size == hosts.count(host)
        assert reading.node_rank == nodes.index(host)
        assert reading.num_nodes == len(nodes)
        assert reading.main_address == f"node0{hosts[0]}"
        assert reading.main_port == read(context).main_port
        assert reading.job_id == CAPTURED[context][rank]["SLURM_JOB_ID"]
        assert reading.restart_count == (context == "requeued")
        assert (reading.launch_refusal() is None) == (len(nodes) == len(hosts))


@pytest.mark.parametrize(("context", "node"), SHELLS.items())
def test_a_body_or_a_shell_is_not_a_rank(context, node):
    reading = read(context)
    assert reading.name == "slurm"
    assert not reading.creates_processes_externally
    assert reading.world_size == 1
    assert (reading.node_rank, reading.num_nodes, reading.main_address) == (*node, "node01")
    assert ("srun --ntasks-per-node=1" in (reading.launch_refusal() or "")) == (reading.num_nodes > 1)


@pytest.mark.parametrize("changes", [{"SLURM_PTY_PORT": "41997"}, {"SLURM_STEP_ID": "4294967290"}])
def test_an_interactive_step_is_not_a_rank(changes):
    assert not read("array-3", **changes).creates_processes_externally


@pytest.mark.parametrize("step", ["-5", "-6"])
def test_the_negative_step_ids_of_slurm_26_05_are_shells(step):
    reading = read("sbatch-body", SLURM_STEP_ID=step, SLURM_STEPID=step)
    assert reading == read("sbatch-body")
    assert reading.name == "slurm"
    assert not reading.creates_processes_externally


def test_workers_that_the_only_task_started_itself_are_the_ranks():
    reading = read("array-3", RANK="1", WORLD_SIZE="2", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert reading.global_rank == 1
    assert reading.world_size == 2
    assert reading.device_index == 1
    assert reading.main_address == read("array-3").main_address
    assert reading.main_port == read("array-3").main_port


@pytest.mark.parametrize("variable", ["ZE_AFFINITY_MASK", "XPU_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"])
def test_a_task_that_sees_one_device_of_any_kind_uses_it(variable):
    assert read("srun-step", 1, **{variable: "1"}).device_index == 0


def test_repeated_task_counts():
    step = {
        "SLURM_STEP_NUM_TASKS": "7",
        "SLURM_STEP_NUM_NODES": "4",
        "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
        "SLURM_STEP_NODELIST": "gpu-[007-009]-ib,cpu3",
    }
    readings = [read("srun-step", **step, SLURM_NODEID=str(node), SLURM_PROCID=str(2 * node)) for node in range(4)]
    assert [reading.local_world_size for reading in readings] == [2, 2, 2, 1]
    assert {reading.main_address for reading in readings} == {"gpu-007-ib"}


def test_neighbouring_jobs_and_steps_have_ports_of_their_own():
    for first in (1, 13_990, 67_043_000):
        pairs = [(str(first + job), step) for job in range(30) for step in (None, *map(str, range(30)))]
        environs = [
            CAPTURED["srun-step"][0] | {"SLURM_JOB_ID": job, "SLURM_STEP_ID": step or ""} for job, step in pairs
        ]
        ports = {SlurmEnvironment.detect(environ).main_port for environ in environs}
        assert len(ports) == len(pairs)
        assert all(1024 < port < 32768 for port in ports)


def test_master_addr_and_port_win():
    reading = read("srun-step", MASTER_ADDR="node01-ib", MASTER_PORT="1234")
    assert reading.main_address == "node01-ib"
    assert reading.main_port == 1234
    assert reading.sources["main_address"] == "MASTER_ADDR"
    assert reading.sources["main_port"] == "MASTER_PORT"


def test_an_arbitrary_distribution_hides_the_main_address():
    assert read("srun-step", SLURM_DISTRIBUTION="arbitrary").main_address is None


def test_the_device_index_counts_the_visible_devices():
    assert [read("srun-gpus-per-task", rank).device_index for rank in range(4)] == [0, 0, 0, 0]
    assert [read("srun-gres", rank).device_index for rank in range(4)] == [0, 1, 0, 1]
    assert read("srun-gpus-per-task", 1, SLURM_GPUS_PER_TASK="a100:2", CUDA_VISIBLE_DEVICES="2,3").device_index == 0
    assert read("srun-step", 1, CUDA_VISIBLE_DEVICES="NoDevFiles").device_index == 1


def test_a_rank_launcher_in_a_step_wins_and_keeps_the_job():
    reading = read("requeued", 1, TORCHELASTIC_RUN_ID="none", RANK="5", WORLD_SIZE="8")
    assert reading.name == "torchrun"
    assert reading.global_rank == 5
    assert reading.job_id == "22"
    assert reading.restart_count == 1


@pytest.mark.parametrize("variable", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"])
def test_half_a_step_is_a_warning(variable):
    environ = {name: value for name, value in CAPTURED["array-3"][0].items() if name not in (variable, "SLURM_JOBID")}
    with pytest.warns(distcore.DistcoreWarning, match=variable):
        assert not distcore.get_environment(environ=environ).creates_processes_externally


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SLURM_PROCID", "4"),
        ("SLURM_LOCALID", "2"),
        ("SLURM_NODEID", "2"),
        ("SLURM_STEP_ID", "x"),
        ("SLURM_JOB_ID", "-1"),
        ("SLURM_STEP_NUM_TASKS", "5"),
        ("SLURM_STEP_NUM_NODES", "3"),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x"),
        ("SLURM_STEP_NODELIST", "n[1-9999999999]"),
        ("SLURM_STEP_NODELIST", ","),
        ("SLURM_RESTART_COUNT", "once"),
        ("MASTER_PORT", "65536"),
    ],
)
def test_a_bad_value_is_an_error_that_names_its_variable(variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        read("srun-step", **{variable: value})


VALUES = st.sampled_from(["", "0", "1", "-1", "3,1", "0(x2)", "n[", "9" * 5000, "٣", "\udcff"]) | st.text(max_size=8)


@pytest.mark.slow
@given(st.sampled_from(sorted(CAPTURED)), st.data())
def test_any_variables_give_a_reading_or_a_detection_error(context, data):
    environ = CAPTURED[context][-1]
    names = sorted({*environ, "MASTER_PORT", "CUDA_VISIBLE_DEVICES"} - {name for name in environ if "_HET_" in name})
    for _ in range(4):
        changed = environ | data.draw(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=4))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                reading = SlurmEnvironment.detect(changed)
            except distcore.DetectionError:
                continue
        assert reading is None or 0 <= reading.global_rank < reading.world_size
