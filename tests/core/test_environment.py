import contextlib
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.cluster.devices import count_amd_gpus

BARE = {"RANK": "3", "WORLD_SIZE": "4"}
TORCHRUN = BARE | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2"}
TORCHRUN |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0", "MASTER_ADDR": "a", "MASTER_PORT": "77"}
BATCH_SCRIPT = {
    "TOY_JOB": "9",
    "TOY_NODES": "2",
    "TOY_NODE": "0",
    "TOY_MAIN": "m",
    "TOY_PORT": "88",
    "TOY_RESTARTS": "2",
}
TASK = BATCH_SCRIPT | {"TOY_TASK": "1", "TOY_TASKS": "8"}


def read(environ, *names, name=None):
    environment = distcore.get_environment(name, environ)
    return tuple(getattr(environment, attribute) for attribute in names)


def test_a_lone_process():
    names = ("name", "creates_processes_externally", "global_rank", "world_size", "local_rank", "num_nodes", "role")
    assert read({}, *names) == ("local", False, 0, 1, 0, 1, "worker")


def test_torchrun_with_the_source_of_each_value():
    environment = distcore.get_environment(environ=TORCHRUN)
    assert environment.name == "torchrun"
    assert environment.node_rank == 1
    assert environment.job_id is None
    assert environment.sources["node_rank"] == "GROUP_RANK"
    assert environment.variables() == {key: value for key, value in TORCHRUN.items() if "ELASTIC" not in key}


def test_what_is_unknown_is_none():
    assert read(BARE, "global_rank", "local_rank", "num_nodes", "main_address") == (3, None, None, None)


def test_half_a_set_is_a_warning():
    with pytest.warns(distcore.DistcoreWarning, match="RANK without WORLD_SIZE"):
        assert read({"RANK": "1"}, "name") == ("local",)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("RANK", "x"), ("RANK", "4"), ("RANK", "-1"), ("WORLD_SIZE", "0"), ("LOCAL_RANK", "2"), ("MASTER_PORT", "70000")],
)
def test_a_bad_value_is_an_error_that_names_its_variable(variable, value):
    with pytest.raises(distcore.DetectionError, match=variable):
        distcore.get_environment(environ=TORCHRUN | {variable: value})


def test_the_innermost_launcher_gives_the_ranks_and_outer_ones_fill_in(toy):
    assert read(TASK | TORCHRUN, "name", "global_rank", "main_port", "job_id", "restart_count") == (
        "torchrun",
        3,
        77,
        "9",
        2,
    )
    with pytest.warns(distcore.DistcoreWarning, match="RANK=3 and WORLD_SIZE=4 are ignored"):
        assert read(TASK | BARE, "name", "global_rank", "world_size") == ("toycluster", 1, 8)


def test_workers_that_a_task_started_itself_are_the_ranks(toy):
    names = ("name", "global_rank", "world_size", "main_address", "job_id")
    assert read(TASK | {"TOY_TASK": "0", "TOY_TASKS": "1"} | BARE, *names) == ("variables", 3, 4, "m", "9")
    assert read(TASK | {"TOY_TASKS": "2"} | BARE | {"LOCAL_RANK": "1"}, *names) == ("variables", 3, 4, "m", "9")


@pytest.mark.filterwarnings("error::distcore.DistcoreWarning")
def test_a_rank_that_the_batch_script_exported_does_not_replace_the_tasks(toy):
    assert read(TASK | {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_RANK": "0"}, "global_rank") == (1,)
    with pytest.warns(distcore.DistcoreWarning, match="DISTCORE_ENVIRONMENT=variables"):
        assert read(TASK | {"RANK": "0", "WORLD_SIZE": "64"}, "global_rank", "world_size") == (1, 8)


@pytest.mark.parametrize("sign", [{"PMIX_RANK": "5"}, {"ALPS_APP_PE": "1"}, {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}])
def test_a_launch_that_nothing_reads_is_an_error_whose_fixes_work(toy, sign):
    for around in ({}, BATCH_SCRIPT, TASK | {"TOY_TASK": "0", "TOY_TASKS": "1"}):
        with pytest.raises(distcore.DetectionError, match=f"{list(sign)[-1]}=.* RANK, WORLD_SIZE"):
            distcore.get_environment(environ=around | sign)
        assert read(around | sign | BARE, "global_rank") == (3,)
        assert read(around | sign | {"DISTCORE_ENVIRONMENT": "local"}, "world_size") == (1,)


def test_one_process_on_each_node_may_start_that_nodes_workers():
    node = {"RANK": "1", "WORLD_SIZE": "2", "NODE_RANK": "1", "LOCAL_RANK": "0"}
    assert distcore.get_environment(environ=node).launch_refusal() is None
    for changes in (
        {"NODE_RANK": "0"},
        {"NODE_RANK": ""},
        {"LOCAL_RANK": "1"},
        {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
    ):
        assert "--node-rank" in distcore.get_environment(environ=node | changes).launch_refusal()


def test_only_the_compute_drivers_devices_count_as_amd_gpus(tmp_path):
    # A CPU, a GPU of ours, and one that the container was not given. renderD128 is another vendor's display adapter.
    for number, minor in enumerate((0, 129, 130)):
        node = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        (node / "properties").write_text(f"simd_count {minor}\ndrm_render_minor {minor}\nhive_id 0\n")
    (tmp_path / "dev/dri").mkdir(parents=True)
    for minor in (128, 129):
        (tmp_path / f"dev/dri/renderD{minor}").touch()
    assert count_amd_gpus(tmp_path) == 1


def test_stale_outer_variables_do_no_harm(toy):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read(TASK | {"TOY_TASK": "99"} | TORCHRUN, "global_rank") == (3,)
        assert read(TASK | {"WORLD_SIZE": "2"}, "global_rank") == (1,)


def test_a_rank_is_preferred_to_a_pod_unless_both_read_the_same_variable(toy):
    assert read(BATCH_SCRIPT, "creates_processes_externally", "world_size", "num_nodes") == (False, 1, 2)
    assert read(BATCH_SCRIPT | BARE, "name", "global_rank", "main_address", "num_nodes") == ("variables", 3, "m", None)
    pod = {"TOY_JOB": "9", "TOY_NODES": "2", "RANK": "1", "WORLD_SIZE": "8"}
    assert read(pod, "name", "world_size", "node_rank") == ("toycluster", 1, 1)


def test_forcing_by_name(toy):
    assert read(TASK | TORCHRUN, "global_rank", name="toycluster") == (1,)
    assert read(TORCHRUN | {"DISTCORE_ENVIRONMENT": "local"}, "world_size") == (1,)
    with pytest.raises(distcore.DetectionError, match="DISTCORE_ENVIRONMENT asks for the environment 'torchrun'"):
        distcore.get_environment(environ={"DISTCORE_ENVIRONMENT": "torchrun"})
    with pytest.raises(distcore.DetectionError, match="did you mean 'torchrun'"):
        distcore.get_environment("torchrn", {})


@pytest.mark.parametrize(
    ("environ", "plugin"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "mpi"),
        ({"PALS_RANKID": "5"}, "mpi"),
        ({"JSM_NAMESPACE_SIZE": "2"}, "mpi"),
        ({"SM_HOSTS": '["a","b"]'}, "sagemaker"),
    ],
)
def test_a_task_without_its_plugin_is_an_error_and_not_a_job_of_its_own(environ, plugin):
    with pytest.raises(distcore.DetectionError, match=f"install distcore-{plugin}"):
        distcore.get_environment(environ=environ)
    assert read(environ | TORCHRUN, "name") == ("torchrun",)


def test_a_batch_script_does_not_hide_a_launcher_that_no_plugin_reads(toy):
    with pytest.raises(distcore.DetectionError, match="install distcore-mpi"):
        distcore.get_environment(environ=BATCH_SCRIPT | {"OMPI_COMM_WORLD_SIZE": "2"})


def test_a_single_task_needs_no_plugin():
    assert read({"SLURM_STEP_NUM_TASKS": "1", "SM_HOSTS": '["a"]'}, "name") == ("local",)


NAMES = [*TORCHRUN, "DISTCORE_JOB_ID", "DISTCORE_ROLE", "ROLE_RANK", "DISTCORE_ENVIRONMENT", "NODE_RANK"]


@given(st.dictionaries(st.sampled_from(NAMES), st.integers(-1, 4).map(str) | st.text(max_size=4) | st.just("9" * 5000)))
@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
def test_fuzzed_variables_give_a_sound_reading_or_our_error(environ):
    with contextlib.suppress(distcore.DistcoreError):
        environment = distcore.get_environment(environ=environ)
        assert environment.role != "worker" or 0 <= environment.global_rank < environment.world_size
