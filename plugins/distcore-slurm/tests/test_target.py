"""What is rendered and sent, with small shell scripts standing in for Slurm's programs."""

import json
import os
import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distcore
from distcore.testing import TargetSuite
from distcore_slurm.options import seconds_in
from distcore_slurm.script import read_directives
from distcore_slurm.target import SlurmTarget


def render(slurm=None, arguments=("train.py",), name="job", procs=2, text="{}", **config):
    config = {"slurm": slurm or {}, "resources": {"nodes": 2, "procs_per_node": procs}} | config
    plan = distcore.get_strategy("torch", config).plan
    job = distcore.Job(name=name, plan=plan, nodes=2, procs_per_node=procs, arguments=tuple(arguments), config=text)
    return SlurmTarget(plan.sections["slurm"]).render(job)


def bash(script):
    return subprocess.run(["bash"], input=script.encode(), capture_output=True, timeout=60)


class TestContract(TargetSuite):
    name = "slurm"


def test_every_option_reaches_the_header():
    extra = {"exclusive": "yes", "--mem": "64G", "mail_type": "END,FAIL", "nice": 5, "hold": False, "comment": "a #b"}
    slurm = {"partition": "gpu", "account": 123, "time": "1-12", "gpus_per_node": "a100:2", "cpus_per_task": "16"}
    script = render(slurm | {"options": extra, "requeue": "yes"}).text
    assert read_directives(script) == [
        *("--job-name=job", "--nodes=2", "--ntasks-per-node=1", "--partition=gpu", "--account=123", "--time=1-12"),
        *("--gpus-per-node=a100:2", "--cpus-per-task=16", "--requeue", "--open-mode=append", "--signal=USR1@120"),
        *("--mem=64G", "--mail-type=END,FAIL", "--nice=5", "--comment=a #b", "--exclusive"),
    ]
    assert "--cpus-per-task=16" in next(line for line in script.splitlines() if line.startswith("srun"))


def test_each_worker_gets_a_cpu_and_a_gpu_by_default():
    resources = {"nodes": 2, "procs_per_node": 2, "accelerator": "gpu"}
    assert {"--cpus-per-task=2", "--gpus-per-node=2"} <= set(read_directives(render(resources=resources).text))
    text = render({"options": {"gres": "gpu:2", "exclusive": True}}, resources=resources).text
    assert "cpus-per-task" not in text
    assert "gpus-per-node" not in text
    unsized = render(procs=None, resources={"nodes": 2, "accelerator": "gpu"})
    assert [finding.code for finding in unsized.warnings] == ["no-gpus-requested"]


@pytest.mark.parametrize(
    ("options", "procs", "cpus"),
    [
        ({}, 2, ["--cpus-per-task=2"]),
        ({"exclusive": "user"}, 2, ["--cpus-per-task=2"]),
        ({"gres": "gpu:a100:8", "extra": "a=1"}, None, ["--cpus-per-task=8"]),
        ({"gpus": 16}, None, ["--cpus-per-task=8"]),
        ({"gres": "gpu:2", "cpus-per-gpu": 4}, 2, ["--cpus-per-gpu=4"]),
    ],
)
def test_workers_never_have_to_share_one_cpu(options, procs, cpus):
    assert [word for word in read_directives(render({"options": options}, procs=procs).text) if "cpus" in word] == cpus


def test_a_container_goes_to_srun_with_the_job_folder_and_the_snapshot(cli, programs, tmp_path):
    programs(srun='printf "%s\\n" "$@"')
    (tmp_path / "train.py").touch()

    def srun_words(**slurm):
        config = {"DISTCORE_CONFIG": json.dumps({"slurm": slurm})}
        done = cli("submit", "--to=slurm", "--dry-run", "--json", "--snapshot", "train.py", env=config)
        report = json.loads(done.stdout)
        assert [word for word in read_directives(report["text"]) if "container" in word] == []
        return bash(report["text"]).stdout.decode().splitlines(), report["snapshot"]["folder"]

    container = {"image": "example.com#team/a:1 $(touch x)", "mounts": ["/data", "/a:/b:ro"]}
    words, folder = srun_words(container=container, srun_options={"mpi": "pmix", "no_container_mount_home": True})
    assert set(words) >= {
        f"--container-image={container['image']}",
        f"--container-workdir={tmp_path}",
        f"--container-mounts={tmp_path}:{tmp_path},/data:/data,/a:/b:ro,{folder}:{folder}",
        *("--mpi=pmix", "--no-container-mount-home"),
    }
    assert words[-5:] == ["python", "-m", "distcore", "run", f"{folder}/train.py"]
    words, folder = srun_words(options={"container-image": "a.sqsh", "container-mounts": "/a:/b"})
    assert set(words) >= {"--container-image=a.sqsh", f"--container-mounts=/a:/b,{folder}:{folder}"}


def test_a_missing_script_is_refused_unless_it_may_yet_appear(cli, programs, tmp_path):
    programs(sbatch="touch sent; echo 1")
    assert "error: there is no script 'trian.py'" in cli("submit", "--to=slurm", "trian.py", code=1).stderr
    assert "warning: there is no script" in cli("submit", "--to=slurm", "--dry-run", "trian.py").stderr
    assert not (tmp_path / "sent").exists()
    assert "warning: there is no script" in cli("submit", "--to=slurm", "--set=slurm.setup=cd ..", "trian.py").stderr


def warnings_of_submitting(programs, *arguments, **keywords):
    programs(sbatch="echo 1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        distcore.submit(*arguments, to="slurm", **keywords)
    return "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(("partition", "is_warned"), [("Default=YES", True), ("Default=YES DefCpuPerGPU=4", False)])
def test_a_site_that_gives_each_gpu_one_cpu_is_warned_of(programs, tmp_path, partition, is_warned):
    programs(sbatch="echo 1", scontrol=f"echo PartitionName=main {partition} State=UP")
    (tmp_path / "train.py").touch()
    command = [sys.executable, "-m", "distcore", "submit", "--to=slurm", "--set=slurm.gpus_per_node=2", "train.py"]
    submitted = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert ("set slurm.cpus_per_task to 4 or more" in submitted.stderr) == is_warned


def test_code_or_a_config_that_a_job_would_read_outside_its_snapshot_is_warned_of(programs, tmp_path):
    for name in ("train.py", "run.sh", "model.yaml", "data.csv"):
        (tmp_path / name).touch()
    assert "'run.sh'" in warnings_of_submitting(programs, "bash", "run.sh", no_python=True, snapshot=True)
    assert "'model.yaml'" in warnings_of_submitting(programs, "train.py", "--config=model.yaml", snapshot=True)
    assert warnings_of_submitting(programs, "train.py", "data.csv", "results.json", snapshot=True) == ""
    assert warnings_of_submitting(programs, "train.py", "model.yaml") == ""


def test_a_log_in_a_missing_folder_is_warned_of(programs, tmp_path):
    def submit(output):
        return warnings_of_submitting(programs, __file__, config={"slurm": {"options": {"output": output}}})

    assert "mkdir -p logs" in submit("logs/%j.out")
    (tmp_path / "logs").mkdir()
    assert submit("logs/%j.out") == submit("%x/%j.out") == ""


def test_a_short_job_is_not_warned_as_soon_as_it_starts():
    assert "--signal=USR1@60" in read_directives(render({"time": 4, "requeue": True}).text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.yaml", "slurm:\n  time: 12:00:00\n"),
        ("job.yaml", "slurm: {time: 12:00:00}\n"),
        ("job.yaml", '\ufeffslurm:\r\n  time: "12:00:00"\r\n  setup:\r\n  options:\r\n'),
        ("job.toml", "[slurm]\ntime = 12:00:00\n"),
    ],
)
def test_an_unquoted_time_is_not_a_number(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    script = cli("submit", "--to", "slurm", "--dry-run", "-c", tmp_path / name, "train.py").stdout
    assert "#SBATCH --time=12:00:00\n" in script
    assert sys.executable in script


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("90", 5400),
        ("12:30", 750),
        ("1:02:03", 3723),
        ("1-2", 93600),
        ("1-0:5", 86700),
        ("0", None),
        ("INFINITE", None),
    ],
)
def test_time_formats(time, seconds):
    assert seconds_in(time) == seconds


@pytest.mark.parametrize(
    ("slurm", "key", "code"),
    [
        ({"time": "12h"}, "time", "invalid-value"),
        ({"time": 1.5}, "time", "invalid-value"),
        ({"time": True}, "time", "invalid-value"),
        ({"partition": "a\n#SBATCH --nodes=9"}, "partition", "invalid-value"),
        ({"account": "${env:ACCOUNT}"}, "account", "invalid-value"),
        ({"cpus_per_task": True}, "cpus_per_task", "invalid-value"),
        ({"cpus_per_task": 0}, "cpus_per_task", "invalid-value"),
        ({"gpus_per_node": "a100"}, "gpus_per_node", "invalid-value"),
        ({"python": "--nodes=9"}, "python", "invalid-value"),
        ({"setup": ["true", "true\n#SBATCH --mem=1"]}, "setup.1", "invalid-value"),
        ({"options": {"comment": "a\nb"}}, "options.comment", "invalid-value"),
        ({"options": {"comment": True}}, "options.comment", "invalid-value"),
        ({"options": {"hold": "now"}}, "options.hold", "invalid-value"),
        ({"options": {"mem\n#SBATCH --nodes": 9}}, "options", "invalid-value"),
        ({"options": {"N": 9}}, "options.N", "invalid-value"),
        ({"options": {"wra": "id"}}, "options.wra", "invalid-value"),
        ({"options": {"--nodes": 9}}, "options.--nodes", "reserved-sbatch-option"),
        ({"options": {"ntasks_per_node": 9}}, "options.ntasks_per_node", "reserved-sbatch-option"),
        ({"options": {"mem": 1, "--mem": 2}}, "options.--mem", "conflicting-keys"),
        ({"requeue": True, "options": {"open-mode": "truncate"}}, "options.open-mode", "conflicting-keys"),
        ({"requeue": True, "options": {"signal": "KILL@60"}}, "options.signal", "conflicting-keys"),
        ({"cpus_per_task": 2, "options": {"cpus-per-gpu": 2}}, "options.cpus-per-gpu", "conflicting-keys"),
        ({"options": {"constriant": "a100"}}, "options.constriant", "unknown-sbatch-option"),
        ({"gpus_per_node": 1}, "gpus_per_node", "too-few-gpus"),
        ({"options": {"gpus-per-task": 1}}, "options.gpus-per-task", "too-few-gpus"),
        ({"options": {"gres": "tmp:10,gpu:a100"}}, "options.gres", "too-few-gpus"),
        ({"options": {"tres-per-task": "cpu=4,gres/gpu=1"}}, "options.tres-per-task", "too-few-gpus"),
        ({"options": {"gpus": "a100:8"}}, "options.gpus", "idle-gpus"),
        ({"srun_options": {"ntasks": 4}}, "srun_options.ntasks", "reserved-sbatch-option"),
        ({"container": "a", "options": {"container-image": "b"}}, "container", "conflicting-keys"),
        ({"gpus_per_node": 8}, "gpus_per_node", "idle-gpus"),
        ({"cpus_per_task": 1}, "cpus_per_task", "too-few-cpus"),
    ],
)
def test_findings(slurm, key, code):
    findings = distcore.check({"slurm": slurm, "resources": {"procs_per_node": 2}})
    assert [(finding.key, finding.code) for finding in findings] == [(f"slurm.{key}", code)]


@pytest.mark.parametrize(("job", "word"), [({"name": "a\n#SBATCH -N9"}, "--name"), ({"text": "x" * 140_000}, "bytes")])
def test_render_refuses_what_a_script_cannot_carry(job, word):
    with pytest.raises(distcore.ConfigError, match=word):
        render(**job)


PIECES = [*" '\"\\$`;&#:~*!\n\r\t", "$(touch x)", "\n#SBATCH --nodes=9\n", "\n\n", "é", "\u2028", "\udcff"]
TEXT = st.lists(st.sampled_from(PIECES) | st.characters(min_codepoint=1, codec="utf-8"), max_size=5).map("".join)


@pytest.mark.slow
@settings(max_examples=60)
@given(arguments=st.lists(TEXT, max_size=5), config=TEXT)
def test_text_arrives_as_typed(programs, arguments, config):
    programs(srun='while [[ $1 = --* ]]; do shift; done; exec "$@"')
    programs(**{"my python": 'printf "%s\\0" "$DISTCORE_CONFIG" "$@"'})
    script = render({"python": "my python"}, arguments, text=config).text
    assert bash(script).stdout.split(b"\0")[:-1] == [os.fsencode(word) for word in (config, *arguments)]
    assert sum(line.startswith("#SBATCH") for line in script.splitlines()) == 5


def test_setup_is_shell_code_and_its_failure_ends_the_job(programs):
    programs(srun='echo "$GREETING"; exit 3')
    done = bash(render({"setup": "export GREETING=$(echo hello)"}).text)
    assert done.stdout == b"hello\n"
    assert done.returncode == 3
    done = bash(render({"setup": ["(exit 4)", "echo unreached"]}).text)
    assert done.stdout == b""
    assert done.returncode == 4


def test_submit_sends_the_dry_run_and_prints_the_commands(cli, programs, tmp_path):
    programs(sbatch='cat >sent; env >environ; echo "42;north"')
    (tmp_path / "train.py").touch()
    arguments = ("--set", "slurm.partition=gpu", "train.py", "a b")
    outer = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_CPU": "1", "SLURM_CONF": "site.conf"}
    said = cli("submit", "--to", "slurm", *arguments, env=outer).stdout
    assert (tmp_path / "sent").read_text() == cli("submit", "--to", "slurm", "--dry-run", *arguments).stdout
    assert [line for line in (tmp_path / "environ").read_text().split() if "SLURM_" in line[:6]] == [
        "SLURM_CONF=site.conf"
    ]
    for text in ("submitted 42\n", "squeue --clusters=north -j 42", "slurm-42.out", "scancel --clusters=north 42"):
        assert text in said


def test_nothing_is_sent_on_an_error(cli, programs, tmp_path):
    programs(sbatch="touch sent")
    config = json.dumps({"slurm": {"options": {"wrap": "id"}}})
    assert "slurm.setup" in cli("submit", "--to", "slurm", "a.py", env={"DISTCORE_CONFIG": config}, code=1).stderr
    assert not (tmp_path / "sent").exists()


def test_without_sbatch_the_error_says_where_to_run(cli, tmp_path):
    assert "login node" in cli("submit", "--to", "slurm", __file__, env={"PATH": str(tmp_path)}, code=1).stderr
