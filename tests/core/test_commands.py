import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

pytestmark = pytest.mark.usefixtures("toy")


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    Path("good.yaml").write_text(
        "backend: toy\nprecision: bf16\nbatch: {global_size: 8}\nresources: {procs_per_node: 4}"
    )
    Path("warns.yaml").write_text("parallel: {pipeline_stage: 8}")
    Path("bad.yaml").write_text("\nprecision: fp8")


def test_check_as_json(cli):
    report = json.loads(cli("check", "--json", "--set", "parallel.tensor_parallel=2", "good.yaml").stdout)
    head = [report[key] for key in ("ok", "backend", "world_size", "world_source", "precision", "findings")]
    assert head == [True, "toy", 4, "resources", "bf16", []]
    assert report["parallel"]["data_parallel"] == 2
    assert report["native"]["degrees"] == [0, 2]
    assert report["batch"] == {"global_size": 8, "micro_size": 4, "accumulation": 1, "reseed": True}


def test_several_files_give_one_summary(cli):
    report = json.loads(cli("check", "--json", "good.yaml", "bad.yaml", "absent", code=1).stdout)
    assert report["ok"] is False
    assert [result["ok"] for result in report["results"]] == [True, False, False]
    assert set(report["results"][1]["findings"][0]) == {"severity", "code", "key", "message", "hint", "file", "line"}
    text = cli("check", "good.yaml", "bad.yaml", "warns.yaml", code=1).stdout
    assert "bad.yaml:2: error: precision:" in text
    assert text.endswith("failed: 2 of 3 files passed, 1 error(s), 1 warning(s)\n")


def test_strict_and_ignore(cli):
    assert "pipeline-bubble" in cli("check", "warns.yaml").stdout
    cli("check", "--strict", "warns.yaml", code=1)
    assert "pipeline-bubble" not in cli("check", "--strict", "--ignore", "pipeline-bubble", "warns.yaml").stdout


def test_the_picture_shows_nodes_and_axes_and_stays_short(cli):
    text = cli("check", "--nodes", "2", "-n", "4", "--set", "parallel.model_parallel=2").stdout
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[rows.index("node 1 rank 4 5 6 7") :][1:3] == ["data 2 2 3 3", "model 0 1 0 1"]
    large = cli("check", "--nodes", "1000", "-n", "100").stdout
    assert "99999" in large
    assert len(large) < 2000


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["check", "--nope"], 2),
        (["nope"], 2),
        (["run"], 2),
        (["run", "--grace", "nan", "good.yaml"], 2),
        (["run", "--join-timeout", "-1", "good.yaml"], 2),
        (["check", "--set", "novalue"], 1),
        (["check", "-n", "-1"], 1),
        (["run", "-n", "0", "good.yaml"], 1),
        (["run", "-c", "bad.yaml", "good.yaml"], 1),
        (["submit", "--to", "slurm", "x.py"], 1),
        (["new-plugin", "../up", "--kind", "backend"], 2),
        (["new-plugin", "slurm", "--kind", "environment"], 1),
    ],
    ids=str,
)
def test_no_mistake_prints_a_traceback(cli, arguments, code):
    done = cli(*arguments, code=code)
    assert "error" in (done.stdout + done.stderr).lower()
    assert "Traceback" not in done.stderr


def test_env_says_where_values_came_from_and_why_others_were_not_chosen(cli):
    variables = {"TOY_JOB": "9", "TOY_NODES": "2", "RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    report = json.loads(cli("env", "--json", env=variables).stdout)
    assert report["name"] == "torchrun"
    assert report["global_rank"] == 1
    assert report["sources"]["job_id"] == "TOY_JOB"
    assert report["others"]["toycluster"] == "torchrun is the inner launcher"
    assert "from TOY_JOB" in cli("env", env=variables).stdout
    assert "RANK" in json.loads(cli("env", "--json", env={"RANK": "x"}, code=1).stdout)["error"]


def test_the_schema_has_the_plugins_sections(cli):
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"parallel": {"tensor_parallel": 2, "data_parallel": "auto"}, "toy": {"tuning": {"mode": "fast"}}})
    for config in ({"toy": {"tuning": {"mode": "x"}}}, {"parallel": {"model_parallel": 0}}, {"precison": "bf16"}):
        assert not is_valid(config)


def test_submit_sends_what_the_dry_run_prints(cli):
    arguments = [
        "--to",
        "toyqueue",
        "-c",
        "good.yaml",
        "--nodes",
        "2",
        "--grace",
        "3",
        "-m",
        "My.Train",
        "--lr",
        "$(x) y",
    ]
    printed = cli("submit", "--dry-run", *arguments).stdout
    assert not Path("sent").exists()
    assert cli("submit", "--wait", *arguments, code=5).stdout.split() == [
        "submitted",
        "job-1",
        "status",
        "toystat",
        "job-1",
    ]
    assert Path("sent").read_text() == printed
    job = json.loads(printed)
    assert job["name"] == "my-train"
    assert job["nodes"] == 2
    assert job["procs_per_node"] == 4
    assert job["arguments"] == ["-m", "distcore", "run", "--grace=3.0", "--module", "My.Train", "--lr", "$(x) y"]
    assert json.loads(job["config"])["resources"] == {"nodes": 2, "procs_per_node": 4}


def test_a_submitted_job_runs_as_rendered(cli, script):
    body = script("import distcore; print(distcore.get_strategy().plan.batch.micro_size, sys.argv[1:])")
    job = json.loads(
        cli("submit", "--dry-run", "--to", "toyqueue", "-c", "good.yaml", "-n", "2", "--no-prefix", body, "-n").stdout
    )
    assert cli(*job["arguments"][2:], env={"DISTCORE_CONFIG": job["config"]}).stdout == "4 ['-n']\n" * 2


@pytest.mark.parametrize("setting", ["precision=fp8", "toy.password=hunter2"])
def test_submit_sends_nothing_on_an_error_or_a_literal_secret(cli, setting):
    done = cli("submit", "--to", "toyqueue", "-c", "good.yaml", "--set", setting, "x.py", code=1)
    assert Path("sent").exists() is False
    assert "hunter2" not in done.stdout + done.stderr


def test_submit_keeps_a_reference(cli):
    arguments = ["--dry-run", "--to", "toyqueue", "-c", "good.yaml", "--set", "toy.password=${env:PW}", "x.py"]
    printed = cli("submit", *arguments, env={"PW": "hunter2"}).stdout
    assert "${env:PW}" in printed
    assert "hunter2" not in printed


def test_importing_the_core_is_light():
    probe = "import sys, distcore; print([name for name in ('pydantic', 'click', 'ruamel') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"
