"""Detection and submission on a real Slurm."""

import json
import random
import re
import shlex
import sys
from pathlib import Path

import pytest

from distcore_slurm import expand_hostlist

pytestmark = pytest.mark.cluster

HERE = Path(__file__).parent
REPORT = shlex.join([sys.executable, str(HERE / "report.py")])
RUN = shlex.join([sys.executable, "-m", "distcore", "run"])
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def reports(output):
    return sorted(map(json.loads, re.findall(r"REPORT (.*)", output)), key=lambda report: report["global_rank"])


def assert_true_to_the_hosts(output, name, hosts):
    """Hold each rank's reading to the host that it really ran on."""
    ranks = reports(output)
    hosts = [f"node0{number}" for number in hosts]
    assert [(rank["global_rank"], rank["host"]) for rank in ranks] == list(enumerate(hosts)), output
    for number, rank in enumerate(ranks):
        host = rank["host"]
        nodes = sorted(set(hosts))
        assert rank["name"] == name
        assert rank["world_size"] == len(hosts)
        assert rank["local_rank"] == hosts[:number].count(host)
        assert rank["local_world_size"] == hosts.count(host)
        assert rank["node_rank"] == nodes.index(host)
        assert rank["num_nodes"] == len(nodes)
        assert rank["main_address"] == hosts[0]
        assert rank["main_port"] == ranks[0]["main_port"]
    return ranks


def batch(login, body, *flags):
    return login.sbatch(*flags, "--wrap", body, env=AS_ROOT)


def test_hostlists_expand_as_scontrol_has_it(login):
    choose = random.Random(0)

    def span():
        low = choose.choice([0, 1, 8, 9, 98, 999])
        return f"{low:0{choose.randint(1, 4)}}" + choose.choice(["", f"-{low + 1}", f"-{low + 2}"])

    def pattern():
        words = choose.choices(["n", "gpu-", "-a100-x", "r1c", ".x"], k=choose.randint(1, 4))
        return "".join(f"{word}[{','.join(span() for _ in range(choose.randint(1, 2)))}]" for word in words)

    hostlist = ",".join(["login-1", *(pattern() for _ in range(200))])
    assert expand_hostlist(hostlist) == login.run("scontrol", "show", "hostnames", hostlist).split()


def test_the_steps_of_one_job(login):
    steps = {"": "1122", "-m cyclic": "1212", "--mpi=pmi2": "1122", "--gpus-per-task=1": "1122"}
    steps["-N1 -n1 --ntasks-per-node=1 -w node02"] = "2"
    body = "; echo NEXT; ".join([REPORT, *(f"srun {flags} {REPORT}" for flags in steps)])
    first, *outputs = batch(login, body, "-N2", "--ntasks-per-node=2", "--gres=gpu:2", "-Jinteractive").split("NEXT")
    assert [(report["creates_processes_externally"], report["num_nodes"]) for report in reports(first)] == [(False, 2)]
    ranks = [
        assert_true_to_the_hosts(text, "slurm", hosts) for text, hosts in zip(outputs, steps.values(), strict=True)
    ]
    assert len({step[0]["main_port"] for step in ranks}) == len(steps)
    assert [[rank["device_index"] for rank in ranks[step]] for step in (0, 3)] == [[0, 1, 0, 1], [0, 0, 0, 0]]


def test_a_heterogeneous_step(login):
    task = shlex.split(REPORT)
    output = login.run("srun", "-n1", "-wnode01", *task, ":", "-n2", "-N1", "-wnode02", *task)
    assert_true_to_the_hosts(output, "slurm", "122")


def test_the_body_of_a_job_that_a_task_submitted_is_no_rank(login):
    login.run("srun", "-n1", "sbatch", "--wait", "-N2", "--ntasks-per-node=1", "--output=log", "--wrap", REPORT)
    (body,) = reports((login.folder / "log").read_text())
    assert not body["creates_processes_externally"]
    assert body["num_nodes"] == 2


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
def test_mpirun_in_an_allocation(login, require_programs, mpirun):
    require_programs(mpirun)
    flags = ("-N2", "--ntasks-per-node=2")
    assert_true_to_the_hosts(batch(login, f"{mpirun} {REPORT}", *flags), "mpi", "1122")
    from_login = login.run("salloc", *flags, mpirun, *shlex.split(REPORT), env=AS_ROOT)
    assert_true_to_the_hosts(from_login, "mpi", "1122")


@pytest.mark.parametrize(("launcher", "address"), [("ctl", "node01"), ("node01", "10.77.0.11")])
def test_open_mpi_on_the_same_hosts_without_slurm(login, rig, require_programs, launcher, address):
    require_programs("mpirun.openmpi")
    shell = login.folder / "remote-shell"
    shell.write_text(f'#!/bin/sh\nhost=$1; shift\nexec bash {HERE}/rig.sh {rig} on "$host" sh -c "$*"\n')
    shell.chmod(0o755)
    mpirun = f"mpirun.openmpi --mca plm_rsh_agent {shell} --bind-to none --map-by node -H node01:2,node02:2 {REPORT}"
    output = login.run(shell, launcher, mpirun, env=AS_ROOT)
    assert [(rank["host"], rank["num_nodes"], rank["main_address"]) for rank in reports(output)] == [
        (host, 2, address) for host in ("node01", "node02") * 2
    ]
    assert len({rank["main_port"] for rank in reports(output)}) == 1


def test_run_takes_only_a_lone_task_for_a_node(login):
    script = shlex.quote(str(HERE / "report.py"))
    lines = [f"{RUN} {script}", f"srun {RUN} {script}", f"srun -n2 --ntasks-per-node=1 {RUN} {script}"]
    output = batch(login, "; echo NEXT; ".join(lines), "-N2", "--ntasks-per-node=2", "--gres=gpu:2")
    in_the_body, beside_siblings, alone = output.split("NEXT")
    assert "put `srun --ntasks-per-node=1` in front" in in_the_body
    assert beside_siblings.count("tasks share a node") == 4
    assert_true_to_the_hosts(alone, "distcore", "1122")  # a worker for each GPU


def test_submit_applies_its_options_and_carries_text_as_typed(login):
    name = "a \"b\" 'c' #d \\ $(touch x)"
    note = "it's $(touch x)\n#SBATCH --nodes=1"
    arguments = ["a b", "", ":", note, "`touch x`", "\udcff"]
    slurm = {"partition": "long", "time": "12:00:00", "cpus_per_task": 3, "gpus_per_node": 2, "setup": ["echo set up"]}
    slurm["options"] = {"comment": name, "output": "my log.%j", "export": "ALL"}
    config = {"slurm": slurm, "env": {"NOTE": note}, "resources": {"nodes": 2, "procs_per_node": 2}}
    (login.folder / "job.json").write_text(json.dumps(config))
    words = ("--name", name, "-c", "job.json", HERE / "report.py", *arguments)
    job, process = login.submit(*words, env={"SBATCH_PARTITION": "debug", "MASTER_ADDR": "localhost"})
    output = login.finish(process)
    ranks = assert_true_to_the_hosts(output, "distcore", "1122")
    assert [(rank["arguments"], rank["note"], rank["job_id"]) for rank in ranks] == [(arguments, note, job)] * 4
    assert len(ranks) == 4
    for rank in ranks:
        gloo_interface, nccl_interface = rank["interfaces"]
        assert gloo_interface == "eth0"
        assert nccl_interface is None  # NCCL chooses better by itself
    assert "set up\n" in output
    assert {path.name for path in login.folder.iterdir()} == {"job.json", f"my log.{job}"}
    logs = re.search(r"logs +tail -F (.*)", output)[1]
    assert login.run("bash", "-c", f"cat {logs}") == (login.folder / f"my log.{job}").read_text()

    # sbatch's own reading of the dry run's directives, with none on its command line.
    script = login.run(sys.executable, "-m", "distcore", "submit", "--to", "slurm", "--dry-run", *words)
    (login.folder / "job.sh").write_text(script)
    by_hand = login.run("sbatch", "--parsable", "--hold", "job.sh").strip()
    for shown in (login.show(job), login.show(by_hand)):
        for field in (f"JobName={name}\n", f"Comment={name}", "Partition=long", "TimeLimit=12:00:00", "CPUs/Task=3"):
            assert field in shown
        assert "gpu:2" in shown
    login.run("scancel", by_hand)


def test_sbatchs_refusal_is_quoted(login):
    words = ("submit", "--to", "slurm", "--set", "slurm.partition=nowhere", HERE / "report.py")
    assert "invalid partition" in login.run(sys.executable, "-m", "distcore", *words, code=1)


def test_wait_gives_the_code_of_the_rank_that_failed(login):
    program = "import os, time\nif os.environ['RANK'] == '1':\n    raise SystemExit(7)\ntime.sleep(600)"
    (login.folder / "fail.py").write_text(program)
    job, process = login.submit("--nodes", 2, "-n", 1, "--set", "slurm.requeue=true", "fail.py")
    assert "exited with code 7" in login.finish(process, code=7)
    assert "Restarts=0" in login.show(job)


def poll(login, behaviour, *flags):
    return login.submit("--set", "slurm.requeue=true", *flags, HERE / "poll.py", behaviour)


def test_only_the_signalled_task_of_an_array_is_requeued(login):
    job, process = poll(
        login, "stops", "--set", "slurm.options.array=1-2", "--set", "slurm.options.output=log-%N-%4A-%2a-%5j"
    )
    login.wait_for("ready1", process)
    login.wait_for("ready2", process)
    # The last task has the array's own id. --batch signals only the script, which must pass it on.
    login.run("scancel", "--signal=USR1", "--batch", f"{job}_2")
    while "Restarts=1" not in login.show(f"{job}_2"):
        assert process.poll() is None, login.finish(process, None)
        login.run("sleep", 0.2)
    (login.folder / "finish").touch()
    output = login.finish(process)
    assert [output.count(line) for line in ("attempt 0\n", "saved\n", "attempt 1\n")] == [2, 1, 1]


def test_a_cancelled_job_saves_and_is_not_requeued(login):
    job, process = poll(login, "stops")
    login.wait_for("ready", process)
    login.run("scancel", job)
    assert "saved\n" in login.finish(process, code=None)
    assert process.returncode != 0
    assert re.search(r"JobState=CANCELLED.*Restarts=0", login.show(job), re.DOTALL)


def test_a_job_that_finishes_after_its_warning_is_not_requeued(login):
    job, process = poll(login, "finishes")
    login.wait_for("ready", process)
    login.run("scancel", "--signal=USR1", job)
    (login.folder / "finish").touch()
    login.finish(process)
    assert "Restarts=0" in login.show(job)
