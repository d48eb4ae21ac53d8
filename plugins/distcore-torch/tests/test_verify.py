"""distcore verify passes a script that is right, and names the first step and the cause where one is not."""

import json
from pathlib import Path

import pytest

from distcore.api import examine
from distcore.rehearsal.verification import checks
from distcore.rehearsal.verification.runs import Runs

SCRIPT = Path(__file__).parent / "scripts" / "to_verify.py"
JOB = ("--backend=torch", "-n", 2, "--set=batch.global_size=16", "--set=batch.micro_size=4")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def verify(cli, tmp_path):
    def run(*mistakes, flags=(), code=0):
        before = contents(tmp_path)
        done = cli("verify", "--json", *JOB, *flags, SCRIPT, *mistakes, code=code, cwd=tmp_path, timeout=550)
        report = json.loads(done.stdout)
        assert report["ok"] == (code == 0)
        assert contents(tmp_path) == before
        findings = {finding["code"]: finding["message"] for finding in report["findings"]}
        findings.pop("unguarded-programs", None)
        return report["passed"], findings

    return run


@pytest.fixture(scope="module")
def forked_runs(tmp_path_factory):
    """One import of torch for many verifications."""
    config = {"backend": "torch", "batch": {"global_size": 16, "micro_size": 4}, "resources": {"procs_per_node": 2}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        with Runs.started(examine([config], {}).require_plan()) as runs:
            patch.setattr(runs, "run_afresh", runs.run)
            yield runs


@pytest.mark.framework
def test_a_finished_job_is_verified_from_its_start_and_keeps_its_files(verify, cli, tmp_path):
    cli("run", *JOB, "--preload=torch._dynamo", SCRIPT, cwd=tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "old").write_text("real")
    passed, findings = verify(flags=["--strategy=fsdp"])
    assert findings == {}
    assert passed["layout"]["loss"]["difference"] < 1e-6
    assert passed["restart"]["weights"]["difference"] == 0


@pytest.mark.framework
def test_half_precision_dropout_and_no_seed_are_no_faults(verify):
    passed, findings = verify(flags=["--set=precision=bf16", "--set=parallel.model_parallel=2"])
    assert set(passed) == {"layout", "restart"}
    assert set(findings) == {"without-dropout"}


@pytest.mark.framework
@pytest.mark.parametrize(
    ("mistakes", "expected"),
    [
        (
            ["rank", "no-stop"],
            {"layout-differs": ("at step 1,", "depends on the rank"), "never-saves": ("signal at step 3",)},
        ),
        (["rate"], {"layout-differs": ("at step 1, the learning rate", "depends on the number of ranks")}),
        (["decay", "no-load"], {"layout-differs": ("at step 2,", "an update"), "never-resumes": ("began at step 1",)}),
        (["counter"], {"resume-differs": ("the loss reads is not in the checkpoint",)}),
        (["schedule"], {"resume-differs": ("its schedule is not in the checkpoint",)}),
        (["momentum"], {"resume-differs": ("an update reads is not in the checkpoint",)}),
        (["teacher"], {"not-repeatable": ("each rank has drawn for itself",)}),
        (["shards"], {}),
        (["shards", "rank"], {"layout-differs": ("at step 1, the loss", "depends on the rank")}),
        (["entropy"], {"not-repeatable": ("at step 1,", "the data differs between runs")}),
        (["unseeded"], {"not-repeatable": ("a generator that has no seed",)}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_is_named_and_a_habit_is_not(forked_runs, mistakes, expected):
    report = checks.verify(forked_runs, [str(SCRIPT), *mistakes], steps=6)
    errors = {finding.code: finding.message for finding in report.findings if finding.severity == "error"}
    assert set(errors) == set(expected)
    for code, phrases in expected.items():
        for phrase in phrases:
            assert phrase in errors[code]


@pytest.mark.framework
def test_the_order_of_a_set_is_noticed_although_forks_share_it(verify, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    _, findings = verify("set", code=1)
    assert "the data differs between runs" in findings["not-repeatable"]


def test_a_job_too_large_for_one_machine_is_refused_at_once(verify):
    _, findings = verify(flags=["--nodes=4096", "--set=batch=null"], code=1)
    assert set(findings) == {"world-too-large"}
