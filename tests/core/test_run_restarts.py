"""--max-restarts, on one node and on several."""

import json
import re

import pytest

RESUMES = """
import distcore
with distcore.get_strategy("toy") as strategy:
    attempt, saved = strategy.environment.restart_count, Path("saved")
    first = int(saved.read_text()) if saved.exists() else 0
    for step in range(first + 1, 21):
        strategy.barrier()
        time.sleep(0.03)
        strategy.heartbeat(step)
        strategy.barrier()
        if step % 5 == 0 and rank == 0:
            saved.write_text(str(step))
        if rank == 1 and {fails}:
            sys.exit(3)
"""


def test_all_nodes_restart_together_with_new_ports(node, finish, script, toy, mode):
    body = """
        import distcore
        with distcore.get_strategy() as strategy:
            here = strategy.environment
            if not strategy.is_worker:
                time.sleep(600)
            print(json.dumps([here.restart_count, here.main_port, os.environ["TOY_PORTS"]]))
            strategy.heartbeat(1 + here.restart_count)
            strategy.barrier()
            if here.restart_count < 2:
                sys.exit(3) if rank == 2 * here.restart_count else time.sleep(600)
    """
    flags = (*mode, "--max-restarts", 2, "--backend", "toy", "--set", "toy.servers=1", script(body))
    codes, out, errors = finish(*(node(rank, *flags, nodes=3) for rank in range(3)))
    rows = [tuple(json.loads(line)) for line in out.splitlines()]
    assert codes == [0, 0, 0], errors
    assert rows == rows[:3] * 3, "the nodes disagree"
    counts, main_ports, spare_ports = zip(*rows[:3], strict=True)
    assert counts == (0, 1, 2)
    assert len(set(main_ports)) == 3
    assert len(set(spare_ports)) == 3
    assert [error.count("the job took") for error in errors] == [1, 0, 0]


@pytest.mark.slow
def test_a_lost_node_ends_the_job_instead_of_restarting_it(node, finish, script, ready):
    jobs = [node(rank, "--max-restarts", 5, script("ready(); time.sleep(600)"), nodes=3) for rank in range(3)]
    ready(3)
    jobs.pop().kill()
    codes, _, errors = finish(*jobs)
    assert codes == [1, 1]
    assert all("not restarting: node 2 on" in error for error in errors), errors


@pytest.mark.slow
def test_nodes_must_agree_on_the_restarts(node, finish, script):
    codes, _, errors = finish(node(0, "--max-restarts", 1, script("")), node(1, script("")))
    assert codes == [1, 1]
    assert ["in --max-restarts" in error for error in errors] == [True, True]


@pytest.mark.slow
def test_a_job_that_fails_again_at_the_same_step_is_not_restarted(node, finish, script, toy):
    flags = ("--max-restarts", 9, script(RESUMES.format(fails="step == 8")))
    codes, _, errors = finish(node(0, *flags), node(1, *flags))
    assert codes == [3, 3]
    for error in errors:
        assert re.findall("restart . of|not restarting.*no progress", error) == [
            "restart 1 of",
            "not restarting: the job failed again after step 8 with no progress",
        ]


@pytest.mark.slow
def test_a_job_that_never_reaches_a_step_is_not_restarted_for_long(cli, script, toy):
    body = "import distcore\nwith distcore.get_strategy('toy'): sys.exit(3)"
    stderr = cli("run", "--max-restarts", 9, script(body), code=3).stderr
    assert stderr.count(" of 9") == 2
    assert "failed again before its first step" in stderr


@pytest.mark.slow
def test_a_job_that_gets_further_is_restarted_and_accounts_for_its_time(cli, script, toy):
    fails = "step == [9, 7, 13, 0][attempt]"
    stderr = cli("run", "-n", 2, "--max-restarts", 9, script(RESUMES.format(fails=fails))).stderr
    total, table = re.search(r"the job took (\S+) s, with 3 restarts:\n(.*)", stderr, re.DOTALL).groups()
    rows = {use: float(seconds) for seconds, use in re.findall(r"(\S+) s +\d+%  (.*)", table)}
    assert {"training", "9 step(s) that were not saved, and were done again"} <= rows.keys()
    assert sum(rows.values()) == pytest.approx(float(total), abs=0.4)


@pytest.mark.slow
def test_restarts_leak_no_descriptor(cli):
    count = ["--no-python", "sh", "-c", "sleep 0.05; ls /proc/$PPID/fd | wc -l; exit 1"]
    counts = cli("run", "--max-restarts", 8, "--log-dir", "logs", *count, code=1).stdout.split()
    assert len(counts) == 9
    assert max(map(int, counts[5:])) <= max(map(int, counts[:5]))
