"""What release 0.1 stored about a job, in ``released/``, opens whole. Never rewrite those files."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import distcore
from distcore.jobs import records

RELEASED = Path(__file__).parent / "released"
(RECORD,) = RELEASED.glob("*.json")


@pytest.fixture
def stored():
    """The released record, where this user's records are kept."""
    records.records_folder().mkdir(parents=True)
    return Path(shutil.copy(RECORD, records.records_folder()))


def test_a_released_record_is_found_and_listed_with_every_field(stored, cli):
    written = json.loads(RECORD.read_text())
    del written["version"]
    written |= written.pop("outcome")
    (listed,) = json.loads(cli("jobs", "--json").stdout)["jobs"]
    assert {name: listed[name] for name in written} == written
    assert distcore.find_job("4711").name == "pinned"


def test_a_field_that_is_added_later_needs_a_default():
    for kind, required in ((records.Record, {"id", "target"}), (distcore.JobStatus, {"state"})):
        without_default = {
            field.name
            for field in dataclasses.fields(kind)
            if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        }
        assert without_default == required


def test_a_record_may_lack_fields_or_have_those_of_a_later_release(stored):
    outcome = {"state": "succeeded", "later": 1}
    stored.write_text(json.dumps({"version": 1, "id": "4711", "target": "slurm", "later": 1, "outcome": outcome}))
    assert records.load(stored) == records.Record(
        id="4711", target="slurm", outcome=distcore.JobStatus(state="succeeded")
    )


@pytest.mark.parametrize(
    "text",
    ["[" * 200_000, "[]", "null", "\xff", '{"version": 1, "id": "1", "target": ["a"]}'],
    ids=["nested", "a list", "null", "not JSON", "a wrong type"],
)
def test_a_bad_record_is_named_and_hides_no_other(stored, text):
    stored.with_name("1-bad.json").write_text(text)
    warnings = []
    assert [record.id for _, record in records.load_all(None, warnings.append)] == ["4711"]
    (warning,) = warnings
    assert "1-bad.json" in warning


def test_a_released_snapshot_is_unpacked_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))  # so that it is put back
    Path("image").mkdir()
    monkeypatch.chdir("image")
    distcore.Snapshot.enter(RELEASED / "snapshot.tar.gz", tmp_path / "node")
    assert subprocess.check_output([sys.executable, "alias.py", "code"], text=True) == "frozen code\n"
