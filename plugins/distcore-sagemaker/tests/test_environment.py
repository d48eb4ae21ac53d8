import json
import re
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import EnvironmentSuite
from distcore_sagemaker.environment import SageMakerEnvironment

#: Variables from under the real toolkit, named CONTEXT-HOST-rRANK.
CAPTURED = json.loads(Path(__file__).with_name("captured.json").read_text())
PLAIN = CAPTURED["plain-algo-2-rnone"]
GROUPS = {"data": ["algo-1", "algo-11"], "train": ["algo-10", "algo-9"], "more": ["algo-2"]}


def read(environ, name=None):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return distcore.get_environment(name, environ)


def in_groups(host, chosen=("train", "more")):
    return {
        "SM_HOSTS": json.dumps(sorted(name for hosts in GROUPS.values() for name in hosts)),
        "SM_CURRENT_HOST": host,
        "SM_INSTANCE_GROUPS_DICT": json.dumps({name: {"hosts": hosts} for name, hosts in GROUPS.items()}),
        "SM_DISTRIBUTION_INSTANCE_GROUPS": json.dumps(chosen),
    }


class TestContract(EnvironmentSuite):
    name = "sagemaker"
    nodes = (CAPTURED["plain-algo-1-rnone"], PLAIN)


def assert_reads_as_named(name, environ):
    context, host, rank = re.fullmatch(r"(.*)-algo-(\d)-r(\w+)", name).groups()
    reading = read(environ)
    nodes = 1 if context.startswith(("v3", "generic")) else 2
    assert reading.main_address == "algo-1"
    assert reading.network_interface == "lo"
    assert reading.main_port == int(environ.get("MASTER_PORT", 7777))
    if rank == "none":
        assert reading.name == "sagemaker"
        assert not reading.creates_processes_externally
        assert reading.world_size == 1
    else:
        assert reading.name == context.removeprefix("v3-")
        assert reading.creates_processes_externally
        assert reading.global_rank == int(rank)
        assert reading.local_rank == int(rank) % 2
        assert reading.world_size == 2 * nodes
    # Under MPI no variable tells the node for certain, and SM_CURRENT_HOST tells the wrong one.
    if context != "mpi" or reading.num_nodes is not None:  # mpirun may hide the nodes
        assert reading.node_rank == int(host) - 1
        assert reading.num_nodes == nodes
    else:
        assert reading.node_rank is None


@pytest.mark.parametrize("name", CAPTURED)
def test_each_capture_reads_as_it_was_launched(name):
    assert_reads_as_named(name, CAPTURED[name])


def test_so_does_each_whole_capture(test_data):
    paths = sorted((test_data / "environments").glob("sagemaker-*.env"))
    assert paths
    for path in paths:
        environ = dict(line.split("=", 1) for line in path.read_text().splitlines())
        assert_reads_as_named(path.stem.removeprefix("sagemaker-"), environ)


def test_under_mpi_the_current_host_is_not_believed():
    reading = read(CAPTURED["mpi-algo-2-r3"], "sagemaker")
    assert reading.node_rank is None
    assert reading.num_nodes == 2
    assert reading.procs_per_node == 2
    assert "SM_CURRENT_HOST" in reading.launch_refusal()


def test_under_mpi_the_main_host_is_the_one_that_has_rank_0():
    ranks = {name: value for name, value in CAPTURED["mpi-algo-2-r3"].items() if name.startswith("OMPI")}
    assert read(in_groups("algo-10", ["train"]) | ranks).main_address == "algo-10"


def test_hosts_are_in_the_order_of_their_numbers():
    hosts = [f"algo-{number}" for number in range(1, 13)]
    readings = [read({"SM_HOSTS": json.dumps(sorted(hosts)[::-1]), "SM_CURRENT_HOST": host}) for host in hosts]
    assert [(reading.node_rank, reading.main_address) for reading in readings] == [(n, "algo-1") for n in range(12)]


def test_only_the_distributions_groups_are_nodes():
    readings = [read(in_groups(host)) for host in ("algo-2", "algo-9", "algo-10")]
    assert [(reading.node_rank, reading.num_nodes, reading.main_address) for reading in readings] == [
        (n, 3, "algo-2") for n in range(3)
    ]
    assert read(in_groups("algo-11", chosen=[])).node_rank == 4


def test_a_host_of_another_group_is_no_worker(cli):
    host = read(in_groups("algo-11"))
    assert host.role == "auxiliary"
    assert host.role_rank == 1
    assert host.global_rank is None
    assert host.node_rank is None
    assert "outside the instance groups" in cli("run", __file__, env=in_groups("algo-11"), code=1).stderr


@pytest.mark.parametrize(
    ("extra", "procs"),
    [
        ({}, None),
        ({"SM_NUM_GPUS": "8"}, 8),
        ({"SM_NUM_GPUS": "8", "SM_FRAMEWORK_PARAMS": '{"sagemaker_mpi_num_of_processes_per_host":2}'}, 2),
    ],
)
def test_processes_are_counted_as_the_toolkit_counts_them(extra, procs):
    assert read(PLAIN | extra).procs_per_node == procs


def test_half_a_set_is_a_warning():
    with pytest.warns(distcore.DistcoreWarning, match="SM_CURRENT_HOST without SM_HOSTS"):
        assert distcore.get_environment(environ={"SM_CURRENT_HOST": "algo-1"}).name == "local"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SM_HOSTS", "algo-1,algo-2"),
        ("SM_HOSTS", "[]"),
        ("SM_HOSTS", '["algo-9","algo-9"]'),
        ("SM_HOSTS", '{"algo-9":1}'),
        pytest.param("SM_HOSTS", "[" * 100_000, id="deep"),
        ("SM_CURRENT_HOST", "algo-3"),
        ("SM_DISTRIBUTION_INSTANCE_GROUPS", '["other"]'),
        ("SM_INSTANCE_GROUPS_DICT", '{"train":{"hosts":["algo-77"]},"more":{"hosts":[]}}'),
        ("SM_FRAMEWORK_PARAMS", '{"sagemaker_mpi_num_of_processes_per_host":0}'),
        ("SM_NUM_GPUS", "some"),
        ("SM_MASTER_PORT", "70000"),
    ],
)
def test_a_wrong_value_is_an_error_that_names_its_variable(variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        read(in_groups("algo-9") | {variable: value})


WORDS = st.sampled_from(["algo-1", "algo-9", "train", "more", "hosts", "", "a" + "9" * 5000, "²", "homogeneousCluster"])
DATA = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)
NAMES = sorted({*in_groups(""), "SM_FRAMEWORK_PARAMS", "SM_NUM_GPUS", "MASTER_PORT", "OMPI_COMM_WORLD_RANK"})


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@given(
    st.sampled_from([PLAIN, in_groups("algo-9"), in_groups("algo-1")]),
    st.dictionaries(st.sampled_from(NAMES), st.text() | WORDS | DATA.map(json.dumps) | st.just("9" * 5000), max_size=3),
)
def test_any_variables_give_a_reading_or_a_distcore_error(base, damage):
    try:
        host = SageMakerEnvironment.detect(base | damage)
    except distcore.DistcoreError:
        return
    assert host is None or host.main_address in json.loads((base | damage)["SM_HOSTS"])
