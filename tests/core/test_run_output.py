import os
import pty
import subprocess
from pathlib import Path

import pytest


def test_lines_are_whole_prefixed_and_keep_their_stream(cli, script, mode):
    body = """
        for n in range(2000):
            for piece in (f"{rank} {n} ", "x" * (n % 7 * 900), "\\n"):
                os.write(1, piece.encode())
        os.write(2, b"\\xff\\xfe no newline")
    """
    done = cli("run", *mode, "-n", 3, script(body), text=False)
    for rank in range(3):
        lines = [line for line in done.stdout.decode().splitlines() if line.startswith(f"[rank {rank}] ")]
        assert lines == [f"[rank {rank}] {rank} {n} {'x' * (n % 7 * 900)}" for n in range(2000)]
    assert done.stdout.count(b"\n") == 6000
    assert sorted(done.stderr.split(b"\n")) == [b"[rank %d] \xff\xfe no newline" % rank for rank in range(3)]


@pytest.mark.parametrize("flags", [[], ["--no-prefix"]])
@pytest.mark.slow
def test_a_slow_half_line_is_not_cut(cli, script, flags):
    body = "os.write(1, b'half'); time.sleep(0.3 + rank); os.write(1, b' and half\\n')"
    lines = cli("run", "-n", 2, *flags, script(body)).stdout.splitlines()
    assert [line.rpartition("] ")[2] for line in lines] == ["half and half"] * 2


def test_one_process_gives_its_bytes_unchanged(cli, script):
    data = bytes(range(256)) * 4000
    assert cli("run", script("sys.stdout.buffer.write(bytes(range(256)) * 4000)"), text=False).stdout == data


def test_both_streams_in_one_pipe_do_not_cut_into_each_other(start, script):
    body = "for n in range(300): os.write(1 + rank, b'%d' % rank * 9000 + b'\\n')"
    output = start("-n", 2, "--no-prefix", script(body), stderr=subprocess.STDOUT).communicate(timeout=60)[0]
    assert sorted(output.splitlines()) == ["0" * 9000] * 300 + ["1" * 9000] * 300


def test_a_closed_pipe_does_not_end_the_job_or_its_log(start, script):
    job = start("-n", 2, "--log-dir", "logs", script("for n in range(50000): print(n)"), env={"TOKEN": "hunter2"})
    job.stdout.readline()
    job.stdout.close()
    assert job.wait(60) == 0
    assert job.stderr.read() == ""
    logs = {path.name: path.read_text() for path in Path("logs").iterdir()}
    assert logs == {f"rank-{rank}.log": "".join(f"{n}\n" for n in range(50000)) for rank in (0, 1)}


@pytest.mark.slow
def test_a_reader_that_stalls_neither_loses_output_nor_blocks_signals(start, script, ready, until, is_alive):
    flood = "for n in range(200): os.write(1, b'x' * 99999 + b'\\n'); n == 20 and ready()"
    job = start("--grace", 0.5, script(flood + "\nready('end')"))
    ready(1)
    assert len(job.communicate(timeout=60)[0]) == 20_000_000
    for path in Path().glob("ready-*"):
        path.unlink()
    job = start("--grace", 0.5, script(flood))
    (rank,) = ready(1)
    job.terminate()
    assert job.wait(60) == 143
    assert not is_alive(rank)


def test_streams_that_were_closed_before_the_start(start, script, mode, ready):
    job = start(
        *mode, "-n", 2, script("print(sys.stdin.read()); ready()"), through=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    )
    assert job.wait(60) == 0
    assert len(ready(2)) == 2


def test_a_progress_bar_draws_live(start, script):
    body = "if rank: os.write(2, b'\\r10%'); wait_for('go'); os.write(2, b'\\r99%\\r\\n')"
    job = start("-n", 2, script(body), text=False)
    assert job.stderr.read(22) == b"[rank 1] \r[rank 1] 10%"
    Path("go").touch()
    assert job.stderr.read() == b"\r[rank 1] 99%\r\n"


def test_on_a_terminal_the_ranks_have_terminals(start, script, mode):
    ours, theirs = pty.openpty()
    body = "Path(f'tty-{rank}').write_text(str([os.isatty(n) for n in (0, 1, 2)])); print('hello')"
    assert start(*mode, "-n", 2, script(body), stdin=theirs, stdout=theirs, stderr=theirs).wait(60) == 0
    assert [Path(f"tty-{rank}").read_text() for rank in (0, 1)] == ["[True, True, True]", "[False, True, True]"]
    assert sorted(os.read(ours, 999).split(b"\r\n")) == [b"", b"[rank 0] hello", b"[rank 1] hello"]
    os.close(ours)
    os.close(theirs)


def test_pdb_works_on_rank_0(start, script, mode):
    job = start(
        *mode,
        "-n",
        2,
        script("answer = 6 * 7\nrank or breakpoint()\nassert not rank or not sys.stdin.read()"),
        stdin=subprocess.PIPE,
    )
    shown = ""
    while not shown.endswith("(Pdb) "):
        shown += job.stdout.read(1) or "(Pdb) "
    assert "42" in job.communicate("p answer\nc\n", timeout=60)[0]
    assert job.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("lines", "is_lost"), [(200, False), (60_000, True)])
def test_output_resumes_after_a_full_disk(start, script, require_programs, lines, is_lost):
    require_programs("unshare", "mount", root=True)
    body = f"""
        print("before")
        wait_for("disk/logs/rank-0.log")
        subprocess.run(["dd", "if=/dev/zero", "of=disk/filler"], stderr=subprocess.DEVNULL)
        print("".join(f"during {{n}} {{'x' * 100}}\\n" for n in range({lines})), end="")
        while Path("stderr").read_text().count("No space left") < 2:
            time.sleep(0.01)
        os.remove("disk/filler")
        while min(os.path.getsize(path) for path in ("disk/out", "disk/logs/rank-0.log")) < 20_000:
            time.sleep(0.01)
        time.sleep(0.3)
        print("after")
    """
    Path("disk").mkdir()
    on_a_small_disk = 'mount -t tmpfs -o size=16m none disk && "$@" > disk/out 2> stderr && cp disk/out disk/logs/* .'
    job = start(
        "--log-dir", "disk/logs", script(body), through=["unshare", "--mount", "sh", "-c", on_a_small_disk, "sh"]
    )
    assert job.wait(100) == 0
    for path in ("out", "rank-0.log"):
        text = Path(path).read_text()
        assert text[:7] == "before\n"
        assert text[-6:] == "after\n"
        assert (text.count("during") < lines) == is_lost
        assert ("bytes of output were lost here" in text) == is_lost
    assert Path("stderr").read_text().count("its output were lost") == 2 * is_lost
