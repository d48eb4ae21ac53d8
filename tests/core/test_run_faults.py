"""Faults, with real processes. A sleep of 600 s ends only if the launcher ends it."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import distcore
from distcore.cluster import network

FAMILY = """
worker = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(600)"
for name, detached in (("worker", False), ("daemon", True)):
    child = subprocess.Popen([sys.executable, "-S", "-c", worker], start_new_session=detached, stdout=subprocess.PIPE)
    child.stdout.readline()
    ready(f"{name}-{rank}", child.pid)
ready()
"""


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [("sys.exit(7)", 7, "exited with code 7"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_the_first_failure_gives_the_code_and_the_summary(cli, script, mode, fault, code, words):
    body = f"""
        if rank == 1:
            wait_for("ready-0")
            print("the real cause", file=sys.stderr)
            {fault}
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("noise of a peer"))
        ready()
        time.sleep(600)
    """
    summary = cli("run", *mode, "-n", 2, "--grace", 600, script(body), code=code).stderr.partition("distcore: ")[2]
    assert summary == f"rank 1 on {socket.gethostname()} {words}; its last lines of stderr:\n  | the real cause\n"


@pytest.mark.slow
def test_a_rank_that_ignores_term_is_killed_after_the_grace(cli, script, mode):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: print("got TERM"))
        ready()
        wait_for("ready-0")
        sys.exit(3) if rank else time.sleep(600)
    """
    assert cli("run", *mode, "-n", 2, "--grace", 1, script(body), code=3).stdout == "[rank 0] got TERM\n"


@pytest.mark.parametrize("code", [0, 3])
def test_no_descendant_outlives_the_job(cli, script, mode, ready, is_alive, code):
    cli("run", *mode, script(FAMILY + f"sys.exit({code})"), code=code)
    assert not any(map(is_alive, ready(3)))


@pytest.mark.parametrize("victim", ["parent", "runner", "group"])
def test_no_descendant_outlives_a_launcher_that_is_killed(
    start, script, mode, ready, until, is_alive, victim, tmp_path
):
    (tmp_path / "tmp").mkdir()
    job = start(*mode, "-n", 2, script(FAMILY + "time.sleep(600)"), start_new_session=True, env={"TMPDIR": "tmp"})
    pids = ready(6)
    (runner,) = psutil.Process(job.pid).children()
    os.kill({"parent": job.pid, "runner": runner.pid, "group": -job.pid}[victim], signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode in (-9, 137)
    until(lambda: not any(map(is_alive, [*pids, runner.pid])))
    assert os.listdir("tmp") == []


def test_only_what_it_started_is_signalled(start, script, ready, is_alive):
    shell = ["sh", "-c", 'sleep 600 >/dev/null 2>&1 & echo $! > sibling; exec "$@"', "sh"]
    job = start(script("ready(); time.sleep(600)"), through=shell)
    (rank,) = ready(1)
    sibling = int(Path("sibling").read_text())
    psutil.Process(rank).parent().kill()
    job.communicate(timeout=60)
    assert not is_alive(rank)
    assert is_alive(sibling)
    os.kill(sibling, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_reaches_the_ranks_and_gives_the_code(start, script, mode, ready, number):
    def take_default():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    job = start(
        *mode, "-n", 2, "--grace", 600, "--max-restarts", 1, script("ready(); time.sleep(600)"), preexec_fn=take_default
    )
    ready(2)
    job.send_signal(number)
    assert "restart" not in job.communicate(timeout=60)[1]
    assert job.returncode == 128 + number


def test_a_second_interrupt_kills_at_once(start, script, ready):
    body = "signal.signal(signal.SIGINT, lambda *_: ready('interrupted')); ready(); time.sleep(600)"
    job = start("--grace", 600, script(body))
    ready(1)
    job.send_signal(signal.SIGINT)
    ready(2)
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130


def test_ctrl_z_suspends_the_ranks_too(start, script, ready, until):
    job = start(script("ready(); wait_for('go')"))
    rank = psutil.Process(ready(1)[0])
    job.send_signal(signal.SIGTSTP)
    until(lambda: rank.status() == psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    Path("go").touch()
    job.send_signal(signal.SIGCONT)
    assert job.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_ranks_that_stop_cleanly_get_to_save_while_servers_stay(start, script, mode, ready, toy, number):
    body = """
        import distcore
        with distcore.get_strategy() as strategy:
            if not strategy.is_worker:
                ready("server")
                time.sleep(600)
            step = 0
            while not strategy.should_stop():
                step += 1
                ready()
            time.sleep(0.3)
            os.kill(int(Path("ready-server").read_text()), 0)
            print("saved at", step)
    """
    job = start(
        *mode, "-n", 2, "--no-prefix", "--backend", "toy", "--set", "toy.servers=1", "--grace", 60, script(body)
    )
    ready(3)
    job.send_signal(number)
    first, second = job.communicate(timeout=60)[0].splitlines()
    assert job.returncode == 0
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize(("signalled", "code"), [(True, 75), (False, 0)])
def test_a_batch_script_can_tell_stopped_from_finished(cli, script, toy, signalled, code):
    body = f"""
        import distcore
        with distcore.get_strategy() as strategy:
            if not strategy.is_worker:
                signal.raise_signal(signal.SIGUSR1)
                ready("server")
                time.sleep(600)
            wait_for("ready-server")
            strategy.should_stop()
            {signalled} and signal.raise_signal(signal.SIGUSR1)
            strategy.should_stop()
    """
    cli("run", "--set", "toy.servers=1", script(body), env={"DISTCORE_STOPPED_CODE": "75"}, code=code)


@pytest.mark.slow
def test_a_wrappers_children_get_the_signal_and_their_grace(start, script, ready):
    body = "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), sys.exit('saved'))); ready(); time.sleep(600)"
    job = start("--grace", 60, "--no-python", "sh", "-c", f"{psutil.Process().exe()} {script(body)}; true")
    ready(1)
    job.terminate()
    assert "saved" in job.communicate(timeout=60)[1]


@pytest.mark.slow
def test_a_rank_that_finishes_early_ends_nobody(cli, script, mode):
    body = "ready() if rank == 0 else (wait_for('ready-0'), time.sleep(0.5), print('finished'))"
    assert cli("run", *mode, "-n", 2, script(body)).stdout == "[rank 1] finished\n"


def test_a_server_that_fails_ends_the_job(cli, script, toy):
    body = "import distcore; sys.exit(9) if distcore.get_environment().global_rank is None else time.sleep(600)"
    done = cli("run", "--backend", "toy", "--set", "toy.servers=1", script(body), code=9)
    assert "distcore: server 0 on" in done.stderr


@pytest.mark.parametrize("instead", ["time.sleep(600)", "sys.exit(0)"])
@pytest.mark.slow
def test_a_rank_that_never_joins_is_named(cli, script, toy, instead):
    body = f"import distcore\nif rank == 1: {instead}\ndistcore.get_strategy('toy').setup()"
    stderr = cli("run", "-n", 2, "--join-timeout", 1, script(body), code=1).stderr
    assert stderr.startswith(f"distcore: rank 1 on {socket.gethostname()} did not join within 1 s")


@pytest.mark.slow
def test_the_join_timeout_does_not_limit_a_job_that_has_joined(cli, script, toy):
    body = "import distcore\ns = distcore.get_strategy('toy'); ready(); wait_for(f'ready-{1 - rank}')\nwith s: time.sleep(3)"
    cli("run", "-n", 2, "--join-timeout", 2, script(body))


def test_usr2_prints_the_stacks_and_harms_nobody(start, script, mode, ready):
    body = """
        if rank == 1 or "json" in os.environ["MODE"]:
            import distcore
        def stuck_here():
            ready()
            wait_for("go")
        stuck_here()
    """
    job = start(*mode, "-n", 2, script(body), env={"MODE": str(mode)})
    ready(2)
    job.send_signal(signal.SIGUSR2)
    assert any(line.startswith("[rank 1]") and "in stuck_here" in line for line in job.stderr)
    Path("go").touch()
    job.communicate(timeout=60)
    assert job.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("restarts", "code"), [(1, 4), (2, 0)])
def test_restarts_get_a_fresh_port_and_a_raised_count(cli, script, mode, restarts, code):
    body = """
        import distcore
        here = distcore.get_environment()
        if rank == 1:
            print(json.dumps([here.restart_count, here.main_port]))
            sys.exit(4 * (here.restart_count < 2))
    """
    done = cli("run", *mode, "-n", 2, "--no-prefix", "--max-restarts", restarts, script(body), code=code)
    counts, ports = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert list(counts) == list(range(restarts + 1))
    assert len(set(ports)) == restarts + 1


@pytest.mark.slow
def test_twenty_jobs_at_once_do_not_collide(start, script, until):
    body = """
        import socket
        server = socket.socket()
        server.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        ready(os.environ["MASTER_PORT"])
        wait_for("go")
    """
    jobs = [start(script_name) for script_name in [script(body)] * 20]
    until(lambda: len(list(Path().glob("ready-*"))) == 20 or any(job.poll() for job in jobs), seconds=300)
    Path("go").touch()
    errors = [job.communicate(timeout=60)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * 20, "".join(errors)


def test_a_port_whose_last_connection_lingers_is_not_given_out(monkeypatch):
    """A script that binds it without SO_REUSEADDR would fail for a minute."""
    port, reservation = network.reserve_port()
    with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(("127.0.0.1", port)):
        server.accept()[0].close()
    os.close(reservation)
    assert network.port_is_free(port)
    monkeypatch.setattr(network, "_PORTS", range(port, port + 1))
    with pytest.raises(distcore.LaunchError, match="no free port"):
        network.free_port()


@pytest.mark.slow
def test_an_idle_launcher_sleeps_and_binds_only_loopback(start, script, ready):
    job = start("-n", 2, script("ready(); time.sleep(600)"))
    launchers = [psutil.Process(job.pid), psutil.Process(ready(2)[0]).parent()]
    assert {connection.laddr.ip for process in launchers for connection in process.net_connections()} == {"127.0.0.1"}

    def wakeups():
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.7)
        return [process.num_ctx_switches().voluntary for process in launchers]

    assert wakeups() == wakeups()


@pytest.mark.slow
def test_mistakes_are_one_clear_line(cli, script):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        cases = {
            "no script 'absent.py'": ["absent.py"],
            "no module 'absent.main'": ["-m", "absent.main"],
            "no program 'absent'": ["--no-python", "absent"],
            "is in use": ["--main-port", busy.getsockname()[1], script("")],
            "this node shows 1": ["-n", 2, "--accelerator", "gpu", script("")],
            "--preload absent failed": ["--preload", "absent", script("")],
            "pass --node-rank and --main-address": ["--nodes", 2, script("")],
        }
        for words, arguments in cases.items():
            (line,) = cli("run", *arguments, code=1, env={"CUDA_VISIBLE_DEVICES": "0"}).stderr.splitlines()
            assert words in line


def test_outside_linux_the_ranks_process_groups_are_killed(cli, script, ready, is_alive, install):
    install("elsewhere", "import distcore.launch.process.tree as tree; tree._prctl = None")
    cli("run", script("ready(pid=subprocess.Popen(['sleep', '600']).pid); sys.exit(3)"), code=3)
    assert not is_alive(ready(1)[0])
