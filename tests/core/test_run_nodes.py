"""Jobs on several nodes: launchers on loopback, and in network namespaces of their own."""

import contextlib
import json
import os
import pickle
import resource
import socket
import subprocess
from pathlib import Path

import pytest
from hosts import two_namespaces

from distcore.launch.model import Script
from distcore.launch.nodes.identity import fingerprint, first_difference

SHOW = """
import distcore
e = distcore.get_environment()
names = ("global_rank", "world_size", "node_rank", "local_rank", "local_world_size", "job_id", "main_port")
print(json.dumps({name: getattr(e, name) for name in names}))
"""


def shown(out):
    """For each name that SHOW prints, its values in the order of the ranks."""
    ranks = sorted(map(json.loads, out.splitlines()), key=lambda rank: rank["global_rank"])
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def connect(port, until):
    def attempt():
        with contextlib.suppress(OSError):
            return socket.create_connection(("127.0.0.1", port), 30)

    return until(attempt)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_nodes_exchange_their_process_counts(node, finish, script, port, address):
    codes, out, _ = finish(
        *(node(rank, "-n", n, script(SHOW), nodes=3, address=address) for rank, n in [(2, 1), (1, 1), (0, 2)])
    )
    values = shown(out)
    assert codes == [0, 0, 0]
    assert len(set(values.pop("job_id"))) == 1
    assert values == {
        "global_rank": [0, 1, 2, 3],
        "world_size": [4, 4, 4, 4],
        "node_rank": [0, 0, 1, 2],
        "local_rank": [0, 1, 0, 0],
        "local_world_size": [2, 2, 1, 1],
        "main_port": [port] * 4,
    }


@pytest.mark.slow
@pytest.mark.parametrize("as_task", [False, True])
def test_the_node_rank_comes_from_the_environment(start, finish, script, toy, port, as_task):
    def variables(rank):
        task = {"TOY_TASK": str(rank), "TOY_TASKS": "2", "TOY_TASKS_HERE": "1"} if as_task else {}
        return {
            "TOY_JOB": "j",
            "TOY_NODES": "2",
            "TOY_NODE": str(rank),
            "TOY_MAIN": "localhost",
            "TOY_PORT": str(port),
            **task,
        }

    name = script(SHOW)
    _, out, _ = finish(*(start("-n", 2, "--no-prefix", name, env=variables(rank)) for rank in (0, 1)))
    assert shown(out) == {
        "global_rank": [0, 1, 2, 3],
        "world_size": [4, 4, 4, 4],
        "node_rank": [0, 0, 1, 1],
        "local_rank": [0, 1, 0, 1],
        "local_world_size": [2, 2, 2, 2],
        "job_id": ["j"] * 4,
        "main_port": [port] * 4,
    }


@pytest.mark.slow
def test_rank_0_gets_the_port_and_servers_stay_for_every_nodes_workers(node, finish, script, toy):
    body = """
        import socket
        if rank == -1:
            ready("server")
            time.sleep(600)
        print(os.environ["TOY_PORTS"])
        if rank == 0:
            socket.create_server(("", int(os.environ["MASTER_PORT"])))
            ready()
        else:
            wait_for("ready-0"), wait_for("ready-server"), time.sleep(1)
            os.kill(int(Path("ready-server").read_text()), 0)
    """
    name = script(body)
    codes, out, _ = finish(*(node(rank, "--backend", "toy", "--set", "toy.servers=1", name) for rank in (0, 1)))
    first, second = map(json.loads, out.splitlines())
    assert codes == [0, 0]
    assert first == second
    assert len({*first[0], *first[1]}) == 2


@pytest.mark.slow
def test_a_node_that_does_not_come_is_named(node, finish, script):
    codes, _, errors = finish(*(node(rank, "--join-timeout", 6, script("ready()"), nodes=3) for rank in (0, 2)))
    assert codes == [1, 1]
    assert all("node 1 of 3 did not come" in error for error in errors)
    assert "node 0 did not come" in finish(node(1, "--join-timeout", 0.5, script("ready()")))[2][0]
    assert not list(Path().glob("ready-*"))


@pytest.mark.slow
def test_different_configs_in_one_job_are_refused(node, finish, script):
    command = ("--job-id", "ours", script("ready()"))
    codes, _, errors = finish(node(0, *command), node(1, "--set", "precision=bf16", *command))
    assert codes == [1, 1]
    assert not list(Path().glob("ready-*"))
    assert all("different configs, in precision" in error for error in errors)


@pytest.mark.slow
def test_launchers_of_other_jobs_are_turned_away_and_the_job_goes_on_waiting(node, finish, script):
    ours = script("print(rank, *sys.argv[1:])", "a.py")
    theirs = script("print(rank, *sys.argv[1:])", "b.py")
    main = node(0, ours, "--lr", "0.1", "--shard=data-00")
    strays = {
        "differ in the script;": node(1, theirs, "--lr", "0.1", "--shard=data-01"),
        "differ in the script's argument 2": node(1, ours, "--lr", "1.1", "--shard=data-01"),
        "different configs, in precision": node(1, "--set=precision=bf16", ours, "--lr", "0.1", "--shard=data-01"),
    }
    for reason, stray in strays.items():
        codes, out, (error,) = finish(stray)
        assert codes == [1]
        assert out == ""
        assert reason in error
    codes, out, errors = finish(main, node(1, os.path.abspath(ours), "--lr", "0.1", "--shard=data-01"))
    assert codes == [0, 0]
    assert out == "0 --lr 0.1 --shard=data-00\n1 --lr 0.1 --shard=data-01\n"
    assert errors[0].count("turned away a launcher") == len(strays)


@pytest.mark.slow
def test_the_nodes_of_a_job_that_has_an_id_may_run_different_commands(node, finish, script):
    jobs = [node(rank, "--job-id", "ours", script(f"print({name!r})", name)) for rank, name in enumerate(["a", "b"])]
    assert finish(*jobs)[1] == "a\nb\n"


@pytest.mark.parametrize(
    ("on_node_0", "on_node_3", "is_same"),
    [
        ("--node_rank=0", "--node_rank=3", True),
        ("run0/shard0.bin", "run0/shard3.bin", True),
        ("/logs/gpu-a", "/logs/gpu-b", True),
        ("--ip=10.0.0.7", "--ip=10.0.0.9", True),
        ("--seed=0", "--seed=4", False),
        ("--lr=0.5", "--lr=3.5", False),
        ("--epochs=10", "--epochs=13", False),
    ],
)
def test_an_argument_may_differ_only_by_the_nodes_number_name_or_address(on_node_0, on_node_3, is_same):
    first = fingerprint(Script("train.py", [on_node_0]), 0, ["gpu-a", "10.0.0.7"])
    second = fingerprint(Script("train.py", [on_node_3]), 3, ["gpu-b", "10.0.0.9"])
    assert (first_difference(first, second) is None) == is_same


@pytest.mark.parametrize("address", ["10.77.9.1", "host0"])
def test_the_main_node_listens_only_on_the_jobs_address(node, script, two_hosts, until, address):
    Path("hosts0").write_text("127.0.0.1 localhost\n10.77.9.1 host0\n")
    node(0, script(""), address=address, through=two_hosts[0])
    sockets = until(lambda: subprocess.check_output([*two_hosts[0], "ss", "-Hltn"], text=True))
    assert [line.split()[3].rpartition(":")[0] for line in sockets.splitlines()] == ["10.77.9.1"]


@pytest.mark.slow
def test_a_lost_launcher_has_its_own_exit_code_where_one_is_asked_for(node, finish, script, ready):
    name = script("ready(); time.sleep(600)")
    survivor, victim = (node(rank, name, env={"DISTCORE_NODE_LOST_CODE": "250"}) for rank in (0, 1))
    ready(2)
    victim.kill()
    assert finish(survivor)[0] == [250]


@pytest.mark.slow
def test_a_node_rank_that_is_taken_is_refused(node, finish, script):
    codes, _, errors = finish(*(node(rank, script(""), nodes=3) for rank in (0, 1, 1)))
    assert codes == [1, 1, 1]
    assert all("node rank that is taken" in error for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 2])
def test_a_failure_on_one_node_ends_the_others_and_names_the_cause(node, finish, script, culprit):
    body = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN if {culprit} else signal.SIG_DFL)
        ready()
        if rank == {culprit}:
            for other in range(3):
                wait_for(f"ready-{{other}}")
            print("the real cause", file=sys.stderr)
            sys.exit(7)
        time.sleep(600)
    """
    name = script(body)
    codes, _, errors = finish(*(node(rank, "--grace", 600, name, nodes=3) for rank in range(3)))
    assert codes == [7, 7, 7]
    assert all(f"distcore: rank {culprit} on" in error and "| the real cause" in error for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_is_killed_ends_the_others(node, finish, script, ready, victim):
    name = script("ready(); time.sleep(600)")
    jobs = [node(rank, name) for rank in (0, 1)]
    ready(2)
    jobs[victim].kill()
    codes, _, errors = finish(jobs[1 - victim])
    assert codes[0] != 0
    assert f"distcore: node {victim} on" in errors[0]


@pytest.mark.slow
def test_a_rank_on_another_node_that_never_joins_is_named(node, finish, script, toy):
    name = script("import distcore\nrank and time.sleep(600)\ndistcore.get_strategy('toy').setup()")
    _, _, errors = finish(node(0, "--join-timeout", 60, name), node(1, "--join-timeout", 3, name))
    assert all("distcore: rank 1 on" in error and "did not join" in error for error in errors)


def test_other_programs_and_other_jobs_are_ignored(node, finish, script, port, until):
    name = script("print(rank)")
    main = node(0, "--job-id", "ours", name)
    noise = [
        b"GET / HTTP/1.1\r\n\r\n",
        pickle.dumps(os.getcwd) + b"\n",
        b"[" * 99999 + b"\n",
        b"x" * (2 << 20),
        b'{"node": 1}\n',
    ]
    with connect(port, until):  # one that stays, and says nothing
        for data in noise:
            with connect(port, until) as client, contextlib.suppress(ConnectionError):
                client.sendall(data)
                assert client.recv(1) == b""
        assert "another job" in finish(node(1, "--job-id", "theirs", name))[2][0]
        assert finish(main, node(1, "--job-id", "ours", name))[:2] == ([0, 0], "0\n1\n")


@pytest.mark.slow
def test_a_node_may_run_only_servers(node, finish, script, toy):
    body = """
        if rank == -1:
            ready("server")
            time.sleep(600)
        wait_for("ready-server"), time.sleep(0.3)
        os.kill(int(Path("ready-server").read_text()), 0)
        print(rank, os.environ["WORLD_SIZE"])
    """
    flags = ("--backend", "toy", "--set", "toy.servers=1", script(body))
    assert finish(node(0, "-n", 0, *flags), node(1, "-n", 1, *flags)) == ([0, 0], "0 1\n", ["", ""])
    assert "the job has no worker" in finish(node(0, "-n", 0, *flags), node(1, "-n", 0, *flags))[2][1]
    assert "has none for it" in finish(node(0, "-n", 1, *flags), node(1, "-n", 0, *flags))[2][1]


@pytest.fixture
def hello_of(node, port):
    """What a real node 1 says first, so that a test can play other nodes."""

    def capture(*arguments, nodes):
        with socket.create_server(("127.0.0.1", port)) as listener:
            real = node(1, *arguments, nodes=nodes)
            with listener.accept()[0] as connection, connection.makefile() as lines:
                hello = json.loads(lines.readline())
                real.kill()
                real.wait()
        return hello

    return capture


@pytest.mark.slow
def test_a_node_that_vanished_during_the_rendezvous_may_come_back(node, finish, script, port, until, hello_of):
    name = script("print(rank)")
    hello = hello_of(name, nodes=3)
    main = node(0, name, nodes=3)
    with connect(port, until) as vanished:
        vanished.sendall(json.dumps(hello).encode() + b"\n")
        returned = node(1, name, nodes=3)
        assert b"ping" in vanished.recv(999)
        assert finish(main, returned, node(2, name, nodes=3))[:2] == ([0, 0, 0], "0\n1\n2\n")


@pytest.mark.slow
def test_more_nodes_than_the_soft_limit_of_open_files(node, finish, port, until, hello_of):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    hello = hello_of("--no-python", "true", nodes=300)
    main = node(
        0,
        "--no-python",
        "true",
        nodes=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit)),
    )
    with contextlib.ExitStack() as stack:
        others = []
        for number in range(1, 300):
            others.append(stack.enter_context(connect(port, until)))
            others[-1].sendall(json.dumps(hello | {"node": number}).encode() + b"\n")
        for other in others:
            with other.makefile() as lines:
                assert len(json.loads(lines.readline())["nodes"]) == 300
            other.sendall(b'{"event": "done"}\n')
        assert finish(main) == ([0], "", [""])


@pytest.fixture
def two_hosts(require_programs):
    """Two connected namespaces. As on Debian, each maps its own name to 127.0.1.1."""
    require_programs("ip", "unshare", root=True)
    addresses = ["10.77.9.1", "10.77.9.2"]
    for n in (0, 1):
        Path(f"hosts{n}").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{n}\n{addresses[1 - n]} host{1 - n}\n")
    enter = 'hostname "host$0"; mount --bind "hosts$0" /etc/hosts; exec "$@"'
    with two_namespaces("cable", addresses) as spaces:
        yield [
            ["ip", "netns", "exec", space, "unshare", "--uts", "--mount", "sh", "-c", enter, str(n)]
            for n, space in enumerate(spaces)
        ]


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_named_on_both_sides(node, finish, script, two_hosts, ready):
    name = script("ready(); time.sleep(600)")
    jobs = [node(rank, name, address="10.77.9.1", through=two_hosts[rank]) for rank in (0, 1)]
    ready(2)
    subprocess.run([*two_hosts[1], "ip", "address", "flush", "dev", "cable"], check=True)
    codes, _, errors = finish(*jobs)
    assert codes == [1, 1]
    assert [error.partition(" for 10 s")[0] for error in errors] == [
        "distcore: node 1 on host1 has sent no heartbeat",
        "distcore: node 0 on 10.77.9.1 has sent no heartbeat",
    ]


def test_a_host_whose_own_name_is_loopback(node, finish, script, two_hosts):
    body = """
        import socket, distcore
        main = os.environ["MASTER_ADDR"]
        print(socket.gethostbyname(main), os.environ["GLOO_SOCKET_IFNAME"], distcore.route_to("host0").peer)
    """
    name = script(body)
    codes, out, errors = finish(*(node(rank, name, address="host0", through=two_hosts[rank]) for rank in (0, 1)))
    assert codes == [0, 0], errors
    assert out == "10.77.9.1 cable 10.77.9.1\n" * 2, errors
