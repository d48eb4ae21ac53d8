"""A scheduler's TERM and USR1, which reach every process of a job at any moment."""

import functools
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import distcore
from distcore.launch.grace import CLUSTER_GRACE, find_grace
from distcore.supervision.loader_workers import protect_loader_workers

pytestmark = pytest.mark.usefixtures("toy")
SIGNALS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
STOPPED = {"DISTCORE_STOPPED_CODE": "75"}
LOOP = """
import distcore
{before_setup}
with distcore.get_strategy() as strategy:
    {before_poll}
    while not strategy.should_stop():
        time.sleep(0.01)
    print("saved")
"""


def signal_every_process(job, number):
    for process in [*psutil.Process(job.pid).children(recursive=True)[::-1], psutil.Process(job.pid)]:
        process.send_signal(number)


@SIGNALS
def test_a_signal_before_the_first_poll_is_kept(start, script, ready, number):
    body = LOOP.format(before_setup="", before_poll="ready(); wait_for('go')")
    job = start("-n", 2, "--no-prefix", "--grace", 60, "--backend", "toy", script(body), env=STOPPED)
    ready(2)
    signal_every_process(job, number)
    Path("go").touch()
    out, errors = job.communicate(timeout=60)
    assert out == "saved\nsaved\n"
    assert errors == ""
    assert job.returncode == 75


@SIGNALS
def test_a_second_signal_does_not_kill_a_rank_that_has_saved(cli, script, number):
    """The launcher forwards the signal that the scheduler has also sent to the rank, and its copy may come late."""
    body = LOOP.format(before_setup="", before_poll=f"signal.raise_signal({number})") + (
        f"signal.raise_signal({number})\n"
        "class Last:\n"
        f"    def __del__(self, kill=os.kill, pid=os.getpid()): kill(pid, {number})\n"
        "last = Last()\n"
    )
    assert cli("run", "--backend", "toy", script(body), env=STOPPED, code=75).stdout == "saved\n"


def test_a_warning_does_not_kill_a_rank_that_is_exiting(cli, script):
    body = """
        import distcore
        class Last:
            def __del__(self, kill=os.kill, pid=os.getpid(), number=int(signal.SIGUSR1)): kill(pid, number)
        strategy, last = distcore.get_strategy(), Last()
        strategy.setup(), strategy.should_stop()
    """
    assert cli("run", "--backend", "toy", script(body)).stderr == ""


def test_a_warning_while_the_script_is_still_importing_is_kept(start, script, ready):
    body = LOOP.format(before_setup="ready(); wait_for('go'); time.sleep(0.3)", before_poll="")
    job = start("--backend", "toy", script(body))
    ready(1)
    signal_every_process(job, signal.SIGUSR1)
    Path("go").touch()
    out, errors = job.communicate(timeout=60)
    assert out == "saved\n"
    assert errors == ""
    assert job.returncode == 0


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@SIGNALS
@pytest.mark.slow
def test_a_signal_during_the_rendezvous_reaches_every_nodes_first_poll(node, finish, script, port, until, number):
    flags = ("--backend", "toy", "--grace", 60, script(LOOP.format(before_setup="", before_poll="")))
    main = node(0, *flags, env=STOPPED)
    until(lambda: is_listening(port))
    main.send_signal(number)
    assert finish(main, node(1, *flags, env=STOPPED)) == ([75, 75], "saved\nsaved\n", ["", ""])


def test_a_signalled_node_waits_only_its_grace_for_the_others(node, finish, script, port, until):
    main = node(0, "--grace", 0.2, script("ready()"), env=STOPPED)
    until(lambda: is_listening(port))
    main.send_signal(signal.SIGUSR1)
    assert finish(main) == ([75], "", ["distcore: stopped by SIGUSR1 before every node had joined; no rank ran\n"])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_loaders_workers_survive_a_scheduler_but_not_their_parent(start, script, ready, method):
    body = """
        import distcore, multiprocessing
        def _worker_loop(pipe):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as the frameworks' workers do
            while True:
                pipe.send(pipe.recv() + 1)
        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with distcore.get_strategy() as strategy:
                ours, theirs = context.Pipe()
                worker = context.Process(target=_worker_loop, args=[theirs], daemon=True)
                worker.start()
                theirs.close()
                ours.send(0), ours.recv(), ready(), wait_for("go"), ours.send(1)
                print(ours.recv(), strategy.should_stop(), worker.is_alive())
                while worker.is_alive():  # the kernel drops a TERM while the scheduler's is still pending
                    worker.terminate(), worker.join(0.1)
                other = context.Process(target=time.sleep, args=[600])
                other.start(), other.terminate(), other.join()
                print(other.exitcode)
    """
    job = start("--grace", 60, "--backend", "toy", script(body), method)
    ready(1)
    signal_every_process(job, signal.SIGTERM)
    if method == "fork":  # the others have a resource tracker, which USR1 kills and Python replaces with a warning
        signal_every_process(job, signal.SIGUSR1)
    Path("go").touch()
    out, errors = job.communicate(timeout=100)
    assert out == "2 True True\n-15\n"
    assert errors == ""
    assert job.returncode == 0


def test_term_still_ends_a_rank_that_never_polls(cli, script):
    body = """
        import distcore
        distcore.supervision.stop_signals._SECONDS_UNTIL_FIRST_POLL = 0.1
        with distcore.get_strategy("toy"):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
    """
    cli("run", script(body), code=143)


def test_a_strategy_that_is_not_polled_does_not_end_a_script_that_polls_another(cli, script):
    body = """
        import distcore
        distcore.supervision.stop_signals._SECONDS_UNTIL_FIRST_POLL = 0.05
        distcore.get_strategy("toy").setup()
        with distcore.get_strategy("toy") as strategy:
            strategy.should_stop(), signal.raise_signal(signal.SIGTERM), time.sleep(0.3)
            print(strategy.should_stop())
    """
    assert cli("run", script(body)).stdout == "True\n"


def test_a_framework_that_takes_term_in_native_code_does_not_keep_it(cli, script):
    """Paddle does so when it is imported, which may be inside ``setup()``."""
    before_poll = "import ctypes; ctypes.CDLL(None).signal(15, None); strategy.should_stop(); signal.raise_signal(15)"
    assert (
        cli("run", "--backend", "toy", script(LOOP.format(before_setup="", before_poll=before_poll))).stdout
        == "saved\n"
    )


def test_a_handler_that_the_script_installs_after_setup_is_still_called(cli, script):
    before_poll = "old = signal.signal(signal.SIGTERM, lambda *a: (print('own'), old(*a))); strategy.should_stop(); signal.raise_signal(15)"
    body = LOOP.format(before_setup="", before_poll=before_poll)
    assert cli("run", "--backend", "toy", script(body)).stdout == "own\nsaved\n"


@pytest.mark.parametrize(
    "program", [["-m", "distcore"], [str(Path(sys.executable).with_name("distcore"))]], ids=["-m", "script"]
)
def test_ctrl_c_while_the_program_is_importing_prints_no_traceback(program, tmp_path):
    (tmp_path / "site" / "pluggy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    command = [sys.executable, *program, "run", "script.py"]
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    done = subprocess.run(command, capture_output=True, timeout=60, preexec_fn=as_in_a_terminal)
    assert done.returncode == -signal.SIGINT
    assert done.stderr == b""


def test_the_patch_of_multiprocessing_raises_if_its_target_has_moved(monkeypatch):
    class Renamed:
        def __init__(self, target):
            self._function = target

    monkeypatch.setattr("multiprocessing.Process", Renamed)
    with pytest.raises(distcore.LaunchError, match="has no _target"):
        protect_loader_workers.__wrapped__()


SAVE_SLOWLY = """
import distcore
with distcore.get_strategy("toy") as strategy:
    ready()
    while not strategy.should_stop():
        time.sleep(0.01)
    wait_for("go")
    print("saved")
"""
#: The launcher's own default, cut short.
SHORT_GRACE = "import distcore.launch.grace as grace; grace.DEFAULT_GRACE = 0.5"


@pytest.mark.slow
def test_a_save_outlasts_the_default_grace_but_not_the_users(start, script, install, ready):
    install("impatient", SHORT_GRACE)
    limited = start("--grace", 0.5, script(SAVE_SLOWLY.replace("ready()", "ready('limited')"), "limited.py"))
    patient = start(script(SAVE_SLOWLY))
    ready(2)
    for job in (limited, patient):
        job.terminate()
    assert "waiting for the job's save" in patient.stderr.readline()
    assert limited.wait(60) == 143
    Path("go").touch()
    assert patient.communicate(timeout=60)[0] == "saved\n"
    assert patient.returncode == 0


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [({}, 10), ({"TOY_JOB": "j"}, 30), ({"TOY_JOB": "j", CLUSTER_GRACE: "120"}, 120), ({CLUSTER_GRACE: ""}, 10)],
)
def test_after_term_the_ranks_get_the_clusters_time(variables, seconds):
    if "TOY_JOB" in variables:
        variables = {"TOY_NODES": "1", "TOY_NODE": "0", "TOY_MAIN": "localhost", "TOY_PORT": "1", **variables}
    assert find_grace(None, distcore.get_environment(None, variables), variables).after_term == seconds


@pytest.mark.slow
def test_a_rank_that_is_not_saving_is_killed_when_the_clusters_time_is_up(start, script, ready):
    job = start(
        script("signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); time.sleep(600)"), env={CLUSTER_GRACE: "1"}
    )
    ready(1)
    job.terminate()
    assert job.wait(60) == 143
