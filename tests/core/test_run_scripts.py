"""What a script finds when it starts."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest

import distcore
from distcore.cluster.devices import cpu_quota

DUMP = "print(json.dumps(dict(os.environ, argv=sys.argv, name=__name__, path=sys.path[0])))"


def dumps(done):
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda environ: environ["RANK"])


def test_torchruns_variables_and_spellings(cli, script, mode):
    port = distcore.free_port()
    flags = ["--standalone", "--nnodes=1", "--nproc_per_node", 2, "--master_addr", "localhost", "--master-port", port]
    done = cli("run", *mode, *flags, "--no-prefix", "--set", "env.A=$(x) 'y'", script(DUMP), "-n", "--help", "a b")
    for rank, environ in enumerate(dumps(done)):
        expected = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2"),
            **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
            "GROUP_WORLD_SIZE": "1",
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(port),
            "A": "$(x) 'y'",
            "argv": ["script.py", "-n", "--help", "a b"],
            "name": "__main__",
            "path": os.getcwd(),
        }
        assert {name: environ[name] for name in expected} == expected
    assert rank == 1


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "given", "seen"), [(2, None, "1"), (2, "3", "3"), (1, None, None)])
def test_omp_threads_follow_torchrun(cli, script, mode, monkeypatch, ranks, given, seen):
    monkeypatch.setenv("OMP_NUM_THREADS", given) if given else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert dumps(cli("run", *mode, "-n", ranks, "--no-prefix", script(DUMP)))[0].get("OMP_NUM_THREADS") == seen


def test_torchruns_output_and_role_flags(cli, script):
    body = "print('out', os.environ['ROLE_NAME']); print('err', file=sys.stderr)"
    flags = ["--role", "trainer", "--monitor-interval", 0.1, "--local_addr", "127.0.0.1", "--log_dir", "logs"]
    done = cli(
        "run", "-n", 3, *flags, "--redirects", 3, "--tee", "0:1,1:2,2:3", "--local-ranks-filter", "0,1", script(body)
    )
    assert done.stdout == "[rank 0] out trainer\n"
    assert done.stderr == "[rank 1] err\n"
    for rank in range(3):
        logged = Path(f"logs/rank-{rank}.log").read_text().splitlines()
        assert sorted(logged) == ["err", "out trainer"]
    assert "expected 1 (stdout)" in cli("run", "--tee", 4, script(""), code=2).stderr


@pytest.mark.slow
def test_standalone_does_not_need_an_environment_that_cannot_be_read(cli, script, toy):
    broken = {"TOY_JOB": "j", "TOY_NODES": "many"}
    assert "TOY_NODES" in cli("run", script(""), env=broken, code=1).stderr
    body = "import distcore; print(distcore.get_environment().world_size)"
    done = cli("run", "--standalone", "-n", 2, "--no-prefix", script(body), env=broken)
    assert done.stdout == "2\n2\n"
    assert "warning: --standalone ignores" in done.stderr


def test_a_module_and_a_program(cli, script, mode):
    Path("package").mkdir()
    script(DUMP, "package/main.py")
    assert dumps(cli("run", *mode, "-m", "package.main", "--lr", 1))[0]["argv"] == [
        os.path.abspath("package/main.py"),
        "--lr",
        "1",
    ]
    assert cli("run", "--no_python", "sh", "-c", 'echo "$RANK of $WORLD_SIZE"').stdout == "0 of 1\n"


def test_the_configs_pythonpath_is_searched(cli, script, mode):
    Path("vendored").mkdir()
    Path("vendored/helper.py").write_text("print('found')")
    path = os.pathsep.join(filter(None, ["vendored", os.environ.get("PYTHONPATH")]))
    assert cli("run", *mode, "--set", f"env.PYTHONPATH={path}", script("import helper")).stdout == "found\n"


@pytest.mark.slow
def test_auto_counts_devices(cli):
    echo = ["--no-prefix", "--no-python", "sh", "-c", "echo $WORLD_SIZE"]
    assert cli("run", "-n", "auto", *echo, env={"CUDA_VISIBLE_DEVICES": "0,2,5"}).stdout == "3\n" * 3
    cpus = min(len(os.sched_getaffinity(0)), cpu_quota("/sys/fs/cgroup") or 9999)
    assert cli("run", "-n", "auto", *echo, env={"CUDA_VISIBLE_DEVICES": ""}).stdout == f"{cpus}\n" * cpus


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota(files, cores):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text + "\n")
    assert cpu_quota(".") == cores


@pytest.mark.slow
def test_the_config_sets_the_count_and_reaches_the_ranks_privately(cli, script, toy):
    Path("job.yaml").write_text("backend: toy\nparallel: {data_parallel: 3}\nbatch: {global_size: 12}")
    body = """
        import distcore
        with distcore.get_strategy() as strategy:
            path = os.environ["DISTCORE_CONFIG"]
            print(json.dumps([strategy.all_gather(strategy.plan.batch.micro_size), path, os.stat(Path(path).parent).st_mode]))
    """
    sizes, path, folder_mode = json.loads(
        cli("run", "-c", "job.yaml", "--no-prefix", script(body)).stdout.splitlines()[0]
    )
    assert sizes == [4, 4, 4]
    assert stat.S_IMODE(folder_mode) == 0o700
    assert not os.path.exists(path)
    assert (
        "12 is not a multiple of 5"
        in cli("run", "--set", "batch.global_size=12", "-n", 5, script("ready()"), code=1).stderr
    )
    assert not list(Path().glob("ready-*"))


@pytest.mark.slow
def test_it_refuses_under_a_rank_launcher_and_beside_sibling_tasks(cli, script, toy):
    inner = [sys.executable, "-m", "distcore", "run", script("ready()")]
    assert "rank launcher" in cli("run", "--no-python", *inner, code=1).stderr
    assert "rank launcher" in cli("run", "--no-python", *inner[:4], "--standalone", inner[4], code=1).stderr
    siblings = {"TOY_JOB": "1", "TOY_NODES": "1", "TOY_TASK": "0", "TOY_TASKS": "2", "TOY_TASKS_HERE": "2"}
    assert "one task per node" in cli("run", script("ready()"), env=siblings, code=1).stderr
    assert not list(Path().glob("ready-*"))


@pytest.mark.slow
@pytest.mark.parametrize(("given", "asked"), [(1, 2), (3, 2)])
def test_a_cluster_that_gives_other_nodes_than_the_config_asks_is_refused(cli, script, toy, given, asked):
    pod = {"TOY_JOB": "j", "TOY_NODES": str(given), "TOY_NODE": "0", "TOY_MAIN": "localhost"}
    stderr = cli("run", "--nodes", asked, script(""), env=pod, code=1).stderr
    assert f"asks for {asked} node(s), but toycluster gives {given}" in stderr


@pytest.mark.slow
def test_a_pod_supplies_the_worker_count_the_job_id_and_the_restart_count(cli, script, toy):
    pod = {
        "TOY_JOB": "j",
        "TOY_NODES": "1",
        "TOY_PROCS": "2",
        "TOY_RESTARTS": "3",
        "DISTCORE_ENVIRONMENT": "toycluster",
    }
    body = "import distcore; e = distcore.get_environment(); print(e.name, e.world_size, e.job_id, e.restart_count)"
    assert cli("run", "--no-prefix", script(body), env=pod).stdout == "distcore 2 j 3\n" * 2


def test_preload_imports_once_for_all_ranks_and_restarts(cli, script):
    Path("heavy.py").write_text(
        "import os\nprint('imported', os.environ['WORLD_SIZE'], os.environ['A'], os.environ.get('RANK'))"
    )
    body = """
        import atexit, heavy, random
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        unclosed = open(f"random-{attempt}-{rank}", "w")
        unclosed.write(str(random.random()))
        atexit.register(ready, f"{attempt}-{rank}")
        if attempt == "0" and rank == 1:
            wait_for("ready-0-0")
            raise RuntimeError("once")
    """
    done = cli("run", "-n", 2, "--preload", "heavy,json", "--max-restarts", 1, "--set", "env.A=a", script(body))
    assert done.stdout == "imported 2 a None\n"
    assert len({float(Path(f"random-1-{rank}").read_text()) for rank in (0, 1)}) == 2
    assert "RuntimeError: once" in done.stderr
    assert "runpy" not in done.stderr


def test_preload_asks_the_plugins_and_refuses_a_framework_without_its_own(cli, script, install):
    Path("paddle.py").touch()
    assert "install distcore-paddle" in cli("run", "--preload", "paddle", script("ready()"), code=1).stderr
    install(
        "gpu",
        "distcore_before_fork = distcore.hookimpl(lambda: [distcore.Finding.error('gpu', '', 'a context exists')])",
    )
    assert "a context exists" in cli("run", "--preload", "json", script("ready()"), code=1).stderr
    assert not list(Path().glob("ready-*"))


@pytest.mark.parametrize("number", [15, 9])
def test_an_import_that_hangs_can_be_ended(start, script, ready, until, is_alive, number):
    script("ready(); time.sleep(600)", "hangs.py")
    job = start("--preload", "hangs", script(""))
    (runner,) = ready(1)
    job.send_signal(number)
    assert job.wait(60) in (128 + number, -9)
    until(lambda: not is_alive(runner))
