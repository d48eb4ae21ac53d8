"""Submitting from Python, the records of jobs, and finding a job again."""

import array
import collections
import fractions
import json
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import distcore
from distcore.jobs.flags import LAUNCHER_OPTIONS
from distcore.jobs.records import records_folder

pytestmark = pytest.mark.usefixtures("queue")


def test_every_launcher_flag_is_passed_on(queue):
    for option in LAUNCHER_OPTIONS:
        value = True if option.is_flag else getattr(option.type, "choices", ["7"])[0]
        job = distcore.submit("train.py", to="folder", config={"resources": {"nodes": 2}}, **{option.name: value})
        (word,) = json.loads((queue / job.id / "job").read_text())[0][3:-1]
        assert word.partition("=")[0] in option.opts
    with pytest.raises(TypeError, match="did you mean 'max_restarts'"):
        distcore.submit("train.py", to="folder", max_restart=1)


def test_a_sweep_may_use_other_libraries_numbers_and_lists(queue):
    # Like NumPy's values, an array has tolist(). Like OmegaConf's list, a UserList is a sequence but not a list.
    section = {"sizes": array.array("i", [1, 2]), "names": collections.UserList(["a"])}
    with pytest.warns(distcore.DistcoreWarning, match="unused-section"):
        job = distcore.submit(
            "train.py", fractions.Fraction(4), config={"backend": "toy", "paddle": section}, to="folder"
        )
    arguments, config = json.loads((queue / job.id / "job").read_text())
    assert arguments[-1] == "4"
    assert json.loads(config)["paddle"] == {"sizes": [1, 2], "names": ["a"]}


def test_the_record_has_the_job_and_no_secret():
    arguments = ["--lr", "0.1", "--api-key", "hunter2", "--password=hunter2 hunter2", "db.passwd=hunter2"]
    arguments += ["postgres://me:hunter2@db/x", "--tokenizer", "gpt2", "login --token hunter2 && export PW='a hunter2'"]
    env = {"HF_TOKEN": "hunter2", "WANDB_KEY": "hunter2", "NCCL_DEBUG": "INFO"}
    config = {"strategy": "sharded", "toy": {"password": "${env:PW}"}, "env": env}
    arguments += ["wandb.key=hunter2", "--sort-key", "hunter2"]
    with pytest.warns(distcore.DistcoreWarning, match="literal-secret"):
        distcore.submit("train.py", *arguments, config=config, to="folder", grace=3, allow_secrets=True)
    (path,) = records_folder().iterdir()
    assert "hunter2" not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0
    record = json.loads(path.read_text())
    assert record["command"][:7] == ["distcore", "run", "--grace=3.0", "train.py", "--lr", "0.1", "--api-key"]
    assert record["version"] == 1
    assert "gpt2" in record["command"]
    assert record["directory"] == os.getcwd()
    assert record["config"]["parallel"] == {"zero_stage": 2}
    assert record["config"]["toy"] == config["toy"]
    assert record["config"]["env"]["NCCL_DEBUG"] == "INFO"


OTHER_BACKEND = """
class OtherOptions(distcore.Options):
    magic_word: distcore.Secret | None = None

class Other(distcore.Strategy):
    name = "other"
    Options = OtherOptions

@distcore.hookimpl
def distcore_strategies():
    return [Other]
"""


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ({"other": {"magic_word": "hunter2"}}, "other.magic_word"),
        ({"paddle": {"fs_client": {"passwd": 1234}}}, "paddle.fs_client.passwd"),
        ({"paddle": {"fs_client": {"uri": "hdfs://me:hunter2@host"}}}, "paddle.fs_client.uri"),
    ],
)
def test_a_literal_secret_is_refused_in_an_unused_section_or_one_without_its_plugin(install, section, key):
    install("other", OTHER_BACKEND)
    with pytest.raises(distcore.ConfigError) as caught:
        distcore.submit("train.py", config={"backend": "toy", **section}, to="folder")
    (error,) = [finding for finding in caught.value.findings if finding.severity == "error"]
    assert error.code == "literal-secret"
    assert error.key == key


def test_jobs_are_found_again_and_their_ends_outlive_the_clusters_memory(queue, cli):
    failed, cancelled, running = (distcore.submit("train.py", to="folder") for _ in range(3))
    with pytest.raises(TimeoutError, match="still running"):
        failed.wait(timeout=0.01)
    (queue / failed.id / "state").write_text('{"state": "failed", "exit_code": 3}')
    assert failed.wait() == 3
    (queue / failed.id / "state").unlink()
    done = cli("cancel", "typo", cancelled.id, failed.id, code=1)
    assert done.stdout == f"cancelled {cancelled.id}\n{failed.id} has already ended\n"
    assert "'typo'" in done.stderr
    assert str(cancelled.status()) == "cancelled"
    assert distcore.find_job(failed.id).wait() == 3
    assert running.logs() == "a False\n"
    assert cli("logs", "-f", running.id).stdout == "a True\n"

    (records_folder() / "1-cut-off.json").write_text("{")
    (records_folder() / "2-newer.json").write_text('{"version": 2}')
    done = cli("jobs", "--json")
    assert [(job["id"], job["state"]) for job in json.loads(done.stdout)["jobs"]] == [
        *((failed.id, "failed"), (cancelled.id, "cancelled"), (running.id, "running"))
    ]
    assert "cut-off" in done.stderr
    assert "upgrade distcore" in done.stderr


@pytest.mark.slow
def test_a_target_that_fails_does_not_hide_the_other_jobs(queue, cli):
    broken, running = (distcore.submit("train.py", to="folder") for _ in range(2))
    (queue / broken.id / "state").write_text("not JSON, so the plugin crashes")
    assert re.search(rf"{broken.id} .* unknown .*JSONDecodeError.*\n{running.id} .* running", cli("jobs").stdout)
    (queue / "down").touch()
    assert "the queue is down" in cli("jobs").stdout


@pytest.mark.slow
def test_several_processes_submit_at_once(queue):
    Path("train.py").touch()
    sweep = "import distcore\nfor n in range(25): distcore.submit('train.py', n, to='folder', snapshot=True)"
    sweeps = [subprocess.Popen([sys.executable, "-c", sweep]) for _ in range(4)]
    assert [process.wait(200) for process in sweeps] == [0, 0, 0, 0]
    assert len({json.loads(path.read_text())["id"] for path in records_folder().iterdir()}) == 100
    assert len(list((queue / "snapshots").iterdir())) == 1


def test_a_target_with_only_the_required_methods_works(cli):
    job = distcore.submit("train.py", to="toyqueue")
    assert job.status().state == "unknown"
    assert "toystat job-1" in job.status().reason
    assert "does not implement logs" in cli("logs", "job-1", code=1).stderr
    assert distcore.find_job("job-1").wait() == 5
    assert job.status().state == "failed"


def test_a_target_with_status_and_logs_needs_no_wait_of_its_own(queue, capsys):
    job = distcore.submit("train.py", to="folder")
    target = job._target
    state = queue / job.id / "state"
    state.write_text('{"state": "failed", "exit_code": 3, "reason": "out of memory"}')
    assert distcore.Target.wait(target, job.id) == 3
    assert capsys.readouterr() == ("a True\n", f"distcore: job {job.id} failed: out of memory\n")
    state.unlink()
    with pytest.raises(distcore.SubmitError, match="cannot tell how"):
        distcore.Target.wait(target, job.id)


def test_json_is_alone_on_stdout(cli):
    done = cli("submit", "--to=folder", "--json", "--wait", "train.py", code=4)
    assert distcore.find_job(json.loads(done.stdout)["id"]).name == "train"
    assert done.stderr == "its output\n"
    report = json.loads(cli("submit", "--to=folder", "--json", "--set=precision=fp7", "train.py", code=1).stdout)
    assert not report["ok"]
    assert report["findings"][0]["key"] == "precision"


def test_a_job_is_not_lost_for_want_of_a_state_folder(monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("a-file"))
    with pytest.warns(distcore.DistcoreWarning, match="was submitted, but"):
        assert distcore.submit("train.py", to="folder").status().state == "running"


def test_importing_the_core_loads_nothing_of_jobs():
    probe = "import sys, distcore; print([m for m in sys.modules if m.split('.')[1:2] in (['jobs'], ['launch'], ['cli']) and m.startswith('distcore')])"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"


def test_a_job_is_found_by_its_name_and_cancelled_only_if_that_is_clear(queue, cli):
    older, newer = (distcore.submit("train.py", to="folder", name="sweep") for _ in range(2))
    assert distcore.find_job("sweep").id == newer.id
    assert f"by id: {older.id} {newer.id}" in cli("cancel", "sweep", code=1).stderr
    (queue / newer.id / "state").write_text('{"state": "succeeded", "exit_code": 0}')
    assert cli("cancel", "sweep").stdout == f"cancelled {older.id}\n"


def test_a_job_that_never_ran_has_no_exit_code(queue):
    job = distcore.submit("train.py", to="folder")
    (queue / job.id / "state").write_text('{"state": "pending"}')
    assert job.cancel()
    assert job.status() == distcore.JobStatus(state="cancelled", exit_code=None)
    assert job.wait() == 1


LOG = "[rank 1] a\n[rank 10] b\ndistcore: c\n[rank 1] 50%\r[rank 1] 99%\n[algo-2] [rank 1] d\n[rank 0] e [rank 1] \n"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_logs_are_cut_to_a_rank_and_a_tail_however_they_arrive(monkeypatch, capsys, size):
    def logs(self, job, follow=False):
        text = LOG + "[rank 1] later" if follow else LOG
        return [text[start : start + size] for start in range(0, len(text), size)]

    job = distcore.submit("train.py", to="folder", config={"resources": {"nodes": 2, "procs_per_node": 8}})
    monkeypatch.setattr(type(job._target), "logs", logs)
    assert job.logs(rank=1) == "[rank 1] a\n[rank 1] 50%\r[rank 1] 99%\n[algo-2] [rank 1] d\n"
    assert job.logs(tail=2) == "[algo-2] [rank 1] d\n[rank 0] e [rank 1] \n"
    assert job.logs(tail=0) == ""
    assert job.logs(tail=99) == LOG
    assert job.logs(follow=True, tail=1, rank=1) == "[algo-2] [rank 1] d\n[rank 1] later"
    with pytest.raises(distcore.SubmitError, match="its ranks are 0 to 15"):
        job.logs(rank=16)


def test_the_only_process_of_a_job_is_rank_0(cli):
    job = distcore.submit("train.py", to="folder")
    assert cli("logs", "--rank", 0, "--tail", 1, job.name).stdout == "a False\n"


@pytest.mark.parametrize("ending", ["\n", ""], ids=["many lines", "one line"])
def test_a_long_log_is_read_in_bounded_memory(monkeypatch, ending):
    job = distcore.submit("train.py", to="folder", config={"resources": {"procs_per_node": 2}})
    pieces = (f"[rank {number % 2}] {'x' * 2**18}{ending}" for number in range(800))  # 200 MiB
    monkeypatch.setattr(type(job._target), "logs", lambda *_: pieces)
    tracemalloc.start()
    try:
        assert job.logs(tail=1, rank=0).endswith(f"xxx{ending}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 * 2**20
