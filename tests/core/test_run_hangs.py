"""Stalls and slow ranks, with real processes and the toy backend."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from distcore.launch.health import diagnosis
from distcore.launch.health.probe import RankReport, RankStatus
from distcore.launch.health.stragglers import Stragglers
from distcore.supervision.progress import Phase

pytestmark = pytest.mark.usefixtures("toy")
HOST = socket.gethostname()
LOOP = """
import ctypes, distcore
def stuck_here():
    {fault}
with distcore.get_strategy("toy") as strategy:
    for step in range(1, 6):
        if step == 4 and rank == 1:
            stuck_here()
        strategy.barrier()
        strategy.heartbeat(step)
"""
#: Shortens the wait for a diagnosis without --hang-timeout.
IMPATIENT = "import distcore.launch.health.watchdog as watchdog; watchdog._MIN_STALL = 1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("time.sleep(600)", "in no collective"),
        ("ctypes.PyDLL(None).sleep(600)", "holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)", "stopped by a signal"),
    ],
)
def test_a_hang_is_diagnosed_once_across_nodes_and_ends_the_job(node, finish, script, fault, words):
    name = script(LOOP.format(fault=fault))
    flags = ("--hang-timeout", 2, "--grace", 600, name)
    codes, _, (main, other) = finish(node(0, "-n", 1, *flags), node(1, "-n", 2, *flags))
    assert codes == [124, 124]
    verdict, culprit, waiting = re.split(r"\n  (?=rank)", main.split("distcore: ")[1])
    assert re.fullmatch(rf"no progress for \d+ s after step 3: the other ranks wait for rank 1 on {HOST}", verdict)
    assert words in culprit
    assert "in stuck_here" in culprit
    assert waiting.startswith(f"ranks 0, 2 on {HOST}: after step 3, waiting in all_gather")
    assert re.search(r"the job took .*\d% +stalled", main, re.DOTALL)
    assert other.startswith(f"distcore: rank 1 on {HOST} hung")


@pytest.mark.slow
def test_without_a_timeout_a_stall_is_reported_once_and_nothing_is_ended(start, script, install, until):
    install("impatient", IMPATIENT)
    with open("log", "w") as log:
        job = start("-n", 2, script(LOOP.format(fault="ready(); time.sleep(4); wait_for('go')")), stderr=log)
    until(lambda: "Nothing has been ended" in Path("log").read_text())
    Path("go").touch()
    assert job.wait(60) == 0
    assert Path("log").read_text().count("the other ranks wait for rank 1") == 1


@pytest.mark.slow
def test_slow_work_is_no_hang(start, script, install, ready):
    """Each job pauses for twice its timeout."""
    install(
        "compiler",
        """
        from toy_plugin import ToyStrategy
        import time
        ToyStrategy.compiler_modules = [__name__]
        def compile_model(): time.sleep(4)
        """,
    )
    pauses = {
        "first step": "step == 1 and time.sleep(4)",
        "one rank's activity": "with strategy.activity('uploading'): time.sleep(4 * (step == 3 and rank == 0))",
        "the Engine's activity": "with distcore.supervision.rank.activity('saving'): time.sleep(4 * (step == 3) * rank)",
        "compiling": "step == 3 and rank and sys.modules['compiler_plugin'].compile_model()",
        "debugger": "step == 3 and rank == 0 and (ready(), breakpoint())",
    }
    body = "import distcore\nwith distcore.get_strategy('toy') as strategy:\n  for step in range(1, 5):\n    {}\n"
    body += "    strategy.barrier(); strategy.heartbeat(step)\ntime.sleep(4 * rank)"
    jobs = {
        name: start("-n", 2, "--hang-timeout", 2, script(body.format(pause), f"{index}.py"), stdin=subprocess.PIPE)
        for index, (name, pause) in enumerate(pauses.items())
    }
    ready(1)
    with pytest.raises(subprocess.TimeoutExpired):
        jobs["debugger"].wait(4)
    results = {name: (job.communicate("c\n", 60)[1], job.returncode) for name, job in jobs.items()}
    assert results == dict.fromkeys(pauses, ("", 0))


@pytest.mark.slow
def test_a_rank_that_never_reaches_the_others_save_gets_no_extra_time(cli, script):
    body = LOOP.format(fault="time.sleep(600)").replace(
        "strategy.barrier()", "with distcore.supervision.rank.activity('saving'): strategy.barrier()"
    )
    stderr = cli("run", "-n", 2, "--hang-timeout", 2, script(body), code=124).stderr
    assert re.search("no progress for . s after step 3: the other ranks wait for rank 1", stderr)


@pytest.mark.slow
def test_a_steadily_slow_rank_is_named_once(start, script, until):
    body = """
        import distcore
        with distcore.get_strategy("toy") as strategy:
            while not strategy.should_stop():
                time.sleep(0.15 if rank == 1 else 0.01)
    """
    with open("log", "w") as log:
        job = start("-n", 3, script(body), stderr=log)
    until(lambda: Path("log").read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(2)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0
    (line,) = Path("log").read_text().splitlines()
    assert f"rank 1 on {HOST} is steadily slower than the rest" in line


@pytest.mark.slow
def test_neither_noise_nor_one_long_pause_makes_a_rank_slow():
    generator = random.Random(0)
    stragglers = Stragglers()
    totals = [0, 0]
    samples = 0
    for window in range(1, 20_000):
        count, shares = (600, [0.0, 1.0]) if window % 1000 == 0 else (12, [0.5, 0.5])
        samples += count
        totals = [
            total + sum(generator.random() < share for _ in range(count))
            for total, share in zip(totals, shares, strict=True)
        ]
        fields = ("host", 0, 5 * window, window, Phase.TRAINING, "", False, False, False, samples)
        assert not stragglers.update([RankStatus(f"rank {rank}", *fields, totals[rank]) for rank in (0, 1)])


def reports(count, **special):
    usual = {"state": "alive", "step": 7, "collective": "all_reduce", "stack": ["in main", "in all_reduce"]}
    return [RankReport(f"rank {n}", f"host{n // 8}", **usual | special.get(f"r{n}", {})) for n in range(count)]


@pytest.mark.parametrize(
    ("special", "verdict"),
    [
        ({"r613": {"collective": None, "stack": ["in read"]}}, "the other ranks wait for rank 613 on host76"),
        ({"r5": {"state": "exited", "collective": None, "stack": []}}, "the other ranks wait for rank 5 on host0"),
        (
            {"r9": {"collective": "barrier", "stack": ["in barrier"]}},
            "the ranks are in different collectives, and the other ranks wait for rank 9 on host1",
        ),
        (
            {f"r{n}": {"collective": None, "stack": [f"line {n}"]} for n in range(0, 1000, 10)},
            "the other ranks wait for ranks 0, 10, 20, 30, 40, 50, 60, 70 and 92 more on 100 hosts",
        ),
        ({}, "every rank is in the same collective, so the network or a device may have failed"),
    ],
)
def test_a_thousand_ranks_fit_on_a_screen(special, verdict):
    ranks = reports(1000, **special)
    lines = diagnosis.describe(ranks, diagnosis.find_culprits(ranks)).splitlines()
    assert lines[0] == verdict
    assert len(lines) < 15
    assert max(map(len, lines)) < 120


@pytest.mark.slow
def test_a_frozen_node_is_named_but_one_that_is_busy_importing_is_not(node, finish, script, ready, install):
    install("impatient", "import distcore.launch.nodes.peers as peers; peers._MAX_MISSED_HEARTBEATS = 4")
    script("time.sleep(7 * (os.environ['GROUP_RANK'] == '1'))", "slow_import.py")
    busy = [node(rank, "--preload", "slow_import", script("", "empty.py"), other_job=True) for rank in (0, 1)]
    main, other = (node(rank, script("ready(); time.sleep(600)")) for rank in (0, 1))
    ready(2)
    frozen = [psutil.Process(other.pid), *psutil.Process(other.pid).children(recursive=True)]
    for process in frozen:
        process.suspend()
    try:
        codes, _, (error,) = finish(main)
    finally:
        for process in frozen:
            os.kill(process.pid, signal.SIGKILL)
    assert codes == [1]
    assert error == f"distcore: node 1 on {HOST} has sent no heartbeat for 4 s: it is frozen, down or cut off\n"
    assert finish(*busy)[0] == [0, 0]


def test_the_flag_says_that_it_cannot_watch_a_script(cli, script):
    assert "--hang-timeout cannot watch script.py" in cli("run", "--hang-timeout", 5, script("")).stderr
    silent = cli("run", "--hang-timeout", 5, script("import distcore")).stderr
    assert "--hang-timeout has had nothing to watch" in silent


WATCHER = """
from toy_plugin import ToyStrategy
ToyStrategy.frameworks = ["framework"]
ToyStrategy.script_watcher = f"{__name__}:Watcher"

class Watcher(distcore.ScriptWatcher):
    def install(self):
        import framework
        framework.step = lambda number: self.report_step(number, counts_earlier_attempts=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_as", ["script", "preloaded", "shell script"])
def test_a_watcher_starts_with_the_framework_and_leaves_no_other_trace(cli, script, install, tmp_path, start_as):
    install("watcher", WATCHER)
    (tmp_path / "site/framework.py").touch()
    (tmp_path / "site/sitecustomize.py").write_text("IS_THE_USERS = True")
    body = """
        assert sys.modules["sitecustomize"].IS_THE_USERS and "framework" not in sys.modules
        print(os.environ["PYTHONPATH"], os.environ.get("DISTCORE_WATCHER"))
        import framework
        framework.step(1), framework.step(2), time.sleep(600)
    """
    before = {"script": [], "preloaded": ["--preload=json"], "shell script": ["--no-python", "env", sys.executable]}
    flags = ("--backend=toy", "--hang-timeout=1", "--max-restarts=2", *before[start_as])
    done = cli("run", *flags, script(body), code=124)
    assert done.stdout == f"{os.environ['PYTHONPATH']} None\n" * 3  # steps that start again from 1 forbid no restart
    assert "after step 2: rank 0 on" in done.stderr


LAST_LOOK = """
from toy_plugin import ToyStrategy
ToyStrategy.frameworks = ["framework"]
ToyStrategy.script_watcher = f"{__name__}:Watcher"

class Watcher(distcore.ScriptWatcher):
    def install(self):
        import framework
        self.framework = framework

    def has_joined(self):
        self.framework.linger("distcore-watcher")
        return True

    def pending_collective(self):
        self.framework.linger("distcore-monitor")
"""
LINGERING_FRAMEWORK = """
import sys, threading, time
is_ending = threading.Event()
is_seen = threading.Event()
seen_ending = set()

def linger(name):
    if name == sys.argv[1] and is_ending.is_set():
        if name in seen_ending:  # so this look began after the script's last function did
            is_seen.set()
            time.sleep(1)
        seen_ending.add(name)
"""


@pytest.mark.slow
@pytest.mark.parametrize("thread", ["distcore-watcher", "distcore-monitor"])
def test_no_thread_holds_the_scripts_values_while_python_shuts_down(cli, script, install, tmp_path, thread):
    install("watcher", LAST_LOOK)
    (tmp_path / "site/framework.py").write_text(LINGERING_FRAMEWORK)
    body = """
        import framework

        class Tensor:
            def __del__(self):
                print("freed; shutting down:", sys.is_finalizing())

        def save():
            weights = Tensor()
            framework.is_ending.set()
            assert framework.is_seen.wait(60)

        save()
    """
    assert cli("run", "--backend=toy", script(body), thread).stdout == "freed; shutting down: False\n"
