"""A rank that raises ends the job, and its exception is the one reported, whatever its peers then die of."""

import socket

import pytest

from distcore.launch.failures import FailureLog

pytestmark = pytest.mark.usefixtures("toy")
HOST = socket.gethostname()
#: Rank 1 raises, and shuts down as a framework does: it closes its connections, which kills rank 0, and then lingers.
SHUTDOWN = """
import atexit, contextlib, distcore, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
strategy = distcore.get_strategy("toy")
strategy.setup()
with {block}:
    if rank == 1:
        atexit.register(lambda: (ready(), wait_for("ready-0"), time.sleep(0.5), {raiser}))
        raise ValueError("the real cause")
    wait_for("ready-1")
    atexit.register(lambda: (ready(), {peer}))
    raise ConnectionError("lost a peer")
"""
CRASH = "print('a long crash report\\n' * 20, file=sys.stderr), signal.raise_signal(signal.SIGSEGV)"


def test_a_rank_that_fails_slowly_is_still_the_first_failure(cli, script):
    body = """
        import distcore
        with distcore.get_strategy("toy") as strategy:
            if rank == 1:
                strategy.teardown = lambda: (ready(), wait_for("ready-0"), time.sleep(0.3))
                sys.exit(7)
        wait_for("ready-1")
        ready()
        os._exit(1)
    """
    assert "distcore: rank 1 " in cli("run", "-n", 2, script(body), code=7).stderr


@pytest.mark.parametrize(
    ("block", "raiser", "peer", "code"),
    [
        pytest.param("contextlib.nullcontext()", None, None, 1, id="no with block"),
        pytest.param("strategy", None, CRASH, 1, id="the peer crashes"),
        pytest.param("strategy", CRASH, None, 139, id="it crashes itself"),
    ],
)
def test_the_rank_that_raised_is_blamed_though_its_peer_exits_first(cli, script, block, raiser, peer, code):
    name = script(SHUTDOWN.format(block=block, raiser=raiser, peer=peer))
    summary = cli("run", "-n", 2, name, code=code).stderr.partition("distcore: ")[2]
    assert summary.startswith(f"rank 1 on {HOST} ")
    assert summary.endswith("| ValueError: the real cause\n")


@pytest.mark.slow
def test_every_node_blames_a_rank_that_raised_and_never_finishes_exiting(node, finish, script):
    name = script(SHUTDOWN.format(block="strategy", raiser="time.sleep(600)", peer=None))
    codes, _, errors = finish(*(node(rank, "--grace", 600, name) for rank in (0, 1)))
    assert codes == [1, 1]
    for error in errors:
        assert f"distcore: rank 1 on {HOST} failed" in error
        assert error.endswith("| ValueError: the real cause\n")


@pytest.mark.parametrize("order", [1, -1])
def test_nodes_agree_on_the_first_announcement_in_whichever_order_they_hear_them(order):
    log = FailureLog()
    for name, sent_at in [("rank 9", 100.0), ("rank 0", 100.01), ("rank 4", 100.02)][::order]:
        log.announce(name, sent_at, is_final=False)
    assert log.announced == "rank 9"


def test_a_rank_that_has_recovered_is_not_blamed_for_the_next_failure(cli, script):
    body = """
        import distcore
        with distcore.get_strategy("toy") as strategy:
            try:
                1 / rank
            except ZeroDivisionError:
                with strategy.activity("logging a bad batch"):
                    sys.excepthook(*sys.exc_info())
            strategy.heartbeat(1), strategy.barrier()
            if rank == 1:
                strategy.teardown = lambda: (ready(), time.sleep(0.5))
                raise ValueError("the real cause")
            wait_for("ready-1"), os._exit(1)
    """
    assert f"distcore: rank 1 on {HOST} " in cli("run", "-n", 2, script(body), code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("helper", "fault", "flags", "code"),
    [
        ("threading.Thread", "raise ValueError('the real cause')", ["--grace", 600, "--preload", "json"], 1),
        ("threading.Thread", "sys.exit(7)", ["--grace", 600], 7),
        ("multiprocessing.Process", "raise ValueError('the real cause')", ["--grace", 1], 1),
    ],
)
def test_no_helper_can_keep_a_failed_rank_alive(cli, script, helper, fault, flags, code):
    body = f"""
        import distcore, multiprocessing, threading
        with distcore.get_strategy("toy") as strategy:
            if rank == 1:
                {helper}(target=time.sleep, args=[600]).start()
                {fault}
            strategy.barrier()
    """
    summary = cli("run", *flags, "-n", 2, script(body), code=code, timeout=40).stderr.partition("distcore: ")[2]
    assert summary.startswith(f"rank 1 on {HOST} failed, and ")
    assert code == 7 or summary.endswith("| ValueError: the real cause\n")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["time.sleep(600)", "time.sleep(0.5); os.abort()"], ids=["deadlock", "abort"])
def test_a_rank_that_raises_and_then_enters_another_collective_shows_its_exception(cli, script, ending):
    body = f"""
        import distcore, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def all_reduce():
            {ending}
        with distcore.get_strategy("toy") as strategy:
            strategy.heartbeat(1)
            try:
                1 / (1 - rank), strategy.barrier()
            finally:
                with distcore.supervision.rank.activity("saving"):
                    all_reduce()
    """
    summary = cli("run", "-n", 2, "--grace", 600, script(body), code=1).stderr
    assert summary.startswith(f"distcore: rank 1 on {HOST} ")
    assert summary.endswith("| ZeroDivisionError: division by zero\n")


@pytest.mark.slow
def test_a_rank_that_catches_its_exception_goes_on(cli, script):
    body = """
        import distcore, threading
        try:
            with distcore.get_strategy("toy") as strategy:
                strategy.heartbeat(1)
                1 / 0
        except ZeroDivisionError:
            threading.Thread(target=lambda: (time.sleep(3), print("uploaded"))).start()
    """
    assert cli("run", script(body)).stdout == "uploaded\n"


def test_a_traceback_is_shown_once_and_the_summary_still_has_its_cause(cli, script):
    stderr = cli(
        "run", "-n", 2, script("rank or time.sleep(600)\nraise ValueError('the real' + ' cause')"), code=1
    ).stderr
    assert stderr.count("Traceback") == 1
    assert stderr.count('script.py", line') == 1
    assert stderr.endswith("its last lines of stderr:\n  | ValueError: the real cause\n")
