import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import EnvironmentSuite
from distcore_kubeflow.environment import KubeflowEnvironment

POD = {"KUBERNETES_SERVICE_HOST": "10.96.0.1"}


def old(pod, pods=3):
    return {**POD, "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456", "WORLD_SIZE": str(pods), "RANK": str(pod)}


def current(pod, procs, pods=3):
    world = pods * (procs if isinstance(procs, int) else 1)
    meeting = {"PET_MASTER_ADDR": "job-master-0", "PET_MASTER_PORT": "23456"}
    return train_job(pod, procs, pods) | old(pod, world) | meeting


def train_job(pod, procs, pods=3):
    meeting = {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"}
    return {**POD, **meeting, "PET_NNODES": str(pods), "PET_NPROC_PER_NODE": str(procs), "PET_NODE_RANK": str(pod)}


PADDLE = {**POD, "PADDLE_JOB_ID": "job", "PADDLE_NNODES": "3", "PADDLE_MASTER": "job-worker-0:36543"}
ELASTIC = {**POD, "PET_NNODES": "2:4", "PET_RDZV_ENDPOINT": "job-worker-0:23456", "PET_RDZV_BACKEND": "c10d"}


def read(environ, name=None):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return distcore.get_environment(name, environ)


class TestPyTorchJob(EnvironmentSuite):
    name = "kubeflow"
    ranks = tuple(old(pod) for pod in range(3))
    nodes = tuple(current(pod, 4) for pod in range(3))


class TestTrainJob(EnvironmentSuite):
    name = "kubeflow"
    nodes = tuple(train_job(pod, 4) for pod in range(3))


@pytest.mark.parametrize(
    ("environ", "is_rank", "procs"),
    [
        (old(2), True, None),
        (current(2, 1), True, 1),
        (current(2, "auto"), True, "auto"),
        (current(2, "gpu"), True, "gpu"),
        (current(2, 4), False, 4),
        (current(2, 4) | {"WORLD_SIZE": "3"}, False, 4),
        (old(2) | {"PET_NPROC_PER_NODE": "4"}, False, 4),
        (train_job(2, 1), False, 1),
        (train_job(2, "auto"), False, "auto"),
        (PADDLE | {"PADDLE_RANK": "2"}, False, None),
    ],
)
def test_the_last_of_three_pods_in_each_dialect(environ, is_rank, procs):
    pod = read(environ)
    assert pod.name == "kubeflow"
    assert pod.node_rank == 2
    assert pod.num_nodes == 3
    assert pod.job_id == "job"
    assert pod.procs_per_node == procs
    assert pod.creates_processes_externally == is_rank
    assert not pod.elastic
    assert pod.launch_refusal() is None
    assert (pod.global_rank, pod.world_size, pod.local_rank) == ((2, 3, 0) if is_rank else (0, 1, 0))


def test_forced_by_name_four_variables_suffice():
    environ = {"MASTER_ADDR": "1.2.3.4", "MASTER_PORT": "500", "WORLD_SIZE": "20", "RANK": "1"}
    assert read(environ).name == "variables"
    for pod in (read(environ, "kubeflow"), read(environ | {"DISTCORE_ENVIRONMENT": "kubeflow"})):
        assert pod.global_rank == 1
        assert pod.world_size == 20
        assert pod.local_rank == 0
        assert pod.node_rank == 1
        assert pod.main_address == "1.2.3.4"
        assert pod.main_port == 500
        assert pod.creates_processes_externally
    for name in environ:
        with pytest.raises(distcore.DetectionError, match=f"without {name}"):
            read({key: value for key, value in environ.items() if key != name}, "kubeflow")


def test_a_pod_of_no_training_job_is_local():
    assert read(POD).name == "local"


@pytest.mark.parametrize(("extra", "name"), [({"TORCHELASTIC_RUN_ID": "none"}, "torchrun"), ({}, "variables")])
@pytest.mark.parametrize("rank", [1, 5])
def test_a_launcher_in_the_pod_wins(extra, name, rank):
    rank_variables = {"RANK": str(rank), "WORLD_SIZE": "12", "LOCAL_RANK": "1"}
    reading = read(current(rank // 4, 4) | rank_variables | extra)
    assert reading.name == name
    assert reading.global_rank == rank
    assert reading.world_size == 12
    assert reading.job_id == "job"


@pytest.mark.parametrize(
    ("environ", "pods"), [(ELASTIC, None), (ELASTIC | {"PET_NNODES": "3"}, 3), (current(1, 1) | ELASTIC, None)]
)
def test_an_elastic_policy_is_never_a_rank(environ, pods):
    pod = read(environ)
    assert pod.name == "kubeflow"
    assert pod.elastic
    assert not pod.creates_processes_externally
    assert pod.num_nodes == pods
    assert pod.main_address == "job-worker-0"
    assert pod.main_port == 23456


@pytest.mark.parametrize(("environ", "fix"), [(PADDLE, "PADDLE_RANK"), (POD | {"PET_NNODES": "3"}, "a Master")])
def test_a_pod_without_an_index_says_how_to_get_one(environ, fix, cli):
    assert read(environ).node_rank is None
    assert read(environ).num_nodes == 3
    assert fix in cli("run", __file__, env=environ, code=1).stderr


@pytest.mark.parametrize(
    ("endpoint", "address"),
    [("10.1.2.3:36543", "10.1.2.3"), ("[fd00::7]:36543", "fd00::7"), ("fd00::7:36543", "fd00::7")],
)
def test_the_first_paddle_pod_has_its_own_address(endpoint, address):
    pod = read(PADDLE | {"PADDLE_MASTER": endpoint})
    assert pod.main_address == address
    assert pod.main_port == 36543
    assert pod.job_id == "job"


def test_the_oldest_operators_master_is_not_left_on_localhost():
    master = read(old(0) | {"MASTER_ADDR": "localhost", "HOSTNAME": "job-master-0"})
    assert master.main_address == read(old(1)).main_address
    assert master.job_id == read(old(1)).job_id


@pytest.mark.parametrize(
    ("environ", "variable", "value"),
    [
        (current(1, 4), "WORLD_SIZE", "7"),
        (current(1, 4), "PET_NODE_RANK", "2"),
        (current(1, 4), "PET_NPROC_PER_NODE", "0"),
        (current(1, 4), "PET_NPROC_PER_NODE", "many"),
        (current(1, 4), "MASTER_PORT", "70000"),
        (train_job(1, 4), "PET_NODE_RANK", "3"),
        (old(1), "RANK", "3"),
        (ELASTIC, "PET_NNODES", "4:2"),
        (ELASTIC, "PET_RDZV_ENDPOINT", "host:port"),
        (PADDLE, "PADDLE_MASTER", "host:0"),
        (PADDLE, "PADDLE_RANK", "-1"),
    ],
)
def test_a_wrong_value_is_an_error_that_names_its_variable(environ, variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        read(environ | {variable: value})


BASES = [old(1), current(1, 4), train_job(1, "auto"), PADDLE, ELASTIC]
NAMES = sorted({"PADDLE_RANK", "LOCAL_RANK", "PET_RDZV_ID", "HOSTNAME"}.union(*BASES))
VALUES = st.text() | st.text("0123456789:[]-. ") | st.sampled_from(["", "localhost", "9" * 5000, "²", "\udcff"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@given(st.sampled_from(BASES), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3))
def test_any_variables_give_a_reading_or_a_distcore_error(base, damage):
    for detect in (KubeflowEnvironment.detect, KubeflowEnvironment.detect_forced):
        try:
            pod = detect(base | damage)
        except distcore.DistcoreError:
            continue
        assert pod is None or 0 <= pod.global_rank < pod.world_size
