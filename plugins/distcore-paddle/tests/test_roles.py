"""The processes that distcore starts, and the variables that Paddle's own launcher leaves."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore_paddle import PaddleStrategy, rendezvous

SERVER = {
    "TRAINING_ROLE": "PSERVER",
    "PADDLE_PSERVERS_IP_PORT_LIST": "10.0.0.1:1,10.0.0.2:1",
    "PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:2,10.0.0.2:2,10.0.0.2:3",
    "PADDLE_TRAINERS_NUM": "3",
    "POD_IP": "10.0.0.2",
    "PADDLE_PORT": "1",
}
TRAINER = {**SERVER, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "2", "PADDLE_PORT": "3"}


def processes(config, workers):
    """Those of every node, of a job whose nodes have these numbers of workers."""
    config = {"parallel.data_parallel": sum(workers), **config}
    plan = distcore.get_strategy("paddle", config, environment=distcore.get_environment("local", {})).plan
    nodes = tuple(
        distcore.Node(
            address=f"10.0.0.{index + 1}",
            ranks=range(sum(workers[:index]), sum(workers[: index + 1])),
            ports=tuple(range(7000, 7000 + PaddleStrategy.spare_ports(plan.options, count))),
        )
        for index, count in enumerate(workers)
    )
    job = {"world_size": sum(workers), "num_nodes": len(nodes), "main_port": 6000, "nodes": nodes}
    places = [distcore.ClusterEnvironment(node_rank=index, **job) for index in range(len(nodes))]
    return [
        (nodes[place.node_rank].address, process)
        for place in places
        for process in PaddleStrategy.processes(plan, place)
    ]


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.none() | st.integers(1, 5), st.none() | st.integers(1, 5)
)
def test_every_role_starts_once_on_a_port_of_its_own(workers, servers, heter_workers):
    started = processes({"strategy": "heter", "paddle": {"servers": servers, "heter_workers": heter_workers}}, workers)
    counts = {"worker": sum(workers), "server": servers or len(workers), "heter_worker": heter_workers or len(workers)}
    assert sorted((process.role, process.rank) for _, process in started) == sorted(
        (r, n) for r in counts for n in range(counts[r])
    )
    ports = [f"{address}:{process.env['PADDLE_PORT']}" for address, process in started]
    (meeting,) = {process.env["PADDLE_GLOO_HTTP_ENDPOINT"] for _, process in started}
    assert len({*ports, meeting}) == len(started) + 1
    for address, process in started:
        reading = distcore.get_environment(environ=process.env)
        assert (reading.name, reading.role, reading.role_rank, process.env["POD_IP"]) == (
            "paddle",
            process.role,
            process.rank,
            address,
        )
        if (process.role, process.rank) == ("server", 0):
            assert meeting.startswith(f"{address}:")


def test_nodes_without_workers_hold_all_the_servers():
    started = processes({"strategy": "async", "paddle.servers": 3}, [2, 0, 1, 0])
    assert [address[-1] for address, process in started if process.role == "server"] == ["2", "2", "4"]
    assert {process.env["PADDLE_GLOO_HTTP_ENDPOINT"].partition(":")[0] for _, process in started} == {"10.0.0.2"}
    assert sum(process.role == "server" for _, process in processes({"strategy": "async"}, [0, 2, 2])) == 1


def test_gpubox_has_a_server_and_a_trainer_on_each_node_and_hides_no_gpu():
    started = processes({"strategy": "gpubox", "resources.accelerator": "gpu"}, [1, 1])
    assert [(address[-1], process.env["TRAINING_ROLE"]) for address, process in started] == [
        ("1", "PSERVER"),
        ("1", "TRAINER"),
        ("2", "PSERVER"),
        ("2", "TRAINER"),
    ]
    assert not any("FLAGS_selected_gpus" in process.env for _, process in started)


def test_collective_ranks_get_their_own_gpu_and_one_store():
    started = [process.env for _, process in processes({"resources.accelerator": "gpu"}, [2, 1])]
    assert [env["FLAGS_selected_gpus"] for env in started] == ["0", "1", "0"]
    assert {env["PADDLE_MASTER"] for env in started} == {"10.0.0.1:6000"}
    assert [distcore.get_environment(environ=env).node_rank for env in started] == [0, 0, 1]


def test_a_server_is_outside_the_world_and_a_trainer_knows_its_node():
    server, trainer = (distcore.get_environment(environ=environ) for environ in (SERVER, TRAINER))
    assert (server.role, server.role_rank, server.global_rank, server.world_size) == ("server", 1, None, 3)
    assert (trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.num_nodes) == (2, 1, 1, 2)


def test_a_server_has_no_collectives():
    strategy = distcore.get_strategy(
        "paddle", {"strategy": "async"}, environment=distcore.get_environment(environ=SERVER)
    )
    assert (strategy.is_worker, strategy.is_distributed) == (False, True)
    with pytest.raises(distcore.LaunchError, match=r"strategy\.serve"):
        strategy.barrier()


@pytest.mark.parametrize(
    "change",
    [
        {"TRAINING_ROLE": "BOSS"},
        {"POD_IP": "localhost"},
        {"PADDLE_TRAINERS_NUM": "4"},
        {"PADDLE_PSERVERS_IP_PORT_LIST": "10.0.0.1"},
    ],
    ids=str,
)
def test_a_contradiction_names_its_variable(change):
    with pytest.raises(distcore.DetectionError, match=next(iter(change))):
        distcore.get_environment(environ={**SERVER, **change})


def test_half_a_set_warns():
    with pytest.warns(distcore.DistcoreWarning, match="without PADDLE_TRAINER_ID"):
        assert distcore.get_environment(environ={"PADDLE_TRAINERS_NUM": "2"}).name == "local"


@pytest.mark.filterwarnings("ignore")
@given(
    st.dictionaries(st.sampled_from([*TRAINER, "PADDLE_MASTER", "PADDLE_LOCAL_SIZE"]), st.text("012:,.²-", max_size=8))
)
def test_only_our_own_errors_come_of_bad_variables(changes):
    cls = type(distcore.get_environment(environ=TRAINER))
    for environ in (TRAINER, SERVER):
        with contextlib.suppress(distcore.DetectionError):
            reading = cls.detect({**environ, **changes})
            assert reading is None or reading.role_rank >= 0


def meet(ranks, world_size, seconds):
    main = ("127.0.0.1", distcore.free_port())
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [
            pool.submit(rendezvous.exchange_endpoints, main, rank, world_size, (f"host{rank}", rank), seconds)
            for rank in ranks
        ]


def test_ranks_learn_each_others_endpoints():
    everyone = [("host0", 0), ("host1", 1), ("host2", 2)]
    assert [future.result() for future in meet([2, 1, 0], 3, 60)] == [everyone] * 3


def test_every_rank_is_told_who_is_missing():
    assert {str(future.exception())[:19] for future in meet([0, 2], 3, 2)} == {"rank 1 did not join"}
    assert "rank 0 did not listen" in str(meet([1], 2, 0.1)[0].exception())


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(distcore.LaunchError, match="MASTER_PORT"):
        rendezvous.exchange_endpoints(other.getsockname(), 0, 2, ("host", 1), 60)
