"""All plugins at once, with no framework."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import distcore
from distcore.interfaces.first_party import first_party

ROOT = Path(__file__).parents[2]
BACKENDS = [name for name, facts in first_party().items() if facts["kind"] == "backend"]


def test_all_load_and_none_has_its_framework(cli):
    entries = json.loads(cli("plugins", "--json").stdout)["plugins"]
    assert {entry["name"]: entry["error"] for entry in entries} == dict.fromkeys(first_party())
    assert {entry["name"] for entry in entries if entry["framework_installed"] is False} == set(BACKENDS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_job_is_checked_here_and_its_framework_is_asked_for(backend):
    assert distcore.check({"resources": {"nodes": 64, "procs_per_node": 8}}, backend) == []
    strategy = distcore.get_strategy(backend)
    with pytest.raises(distcore.PluginError, match=rf"pip install .*distcore-{backend}\[framework\]"), strategy:
        strategy.native  # noqa: B018


@pytest.mark.parametrize("flags", [[], ["--backend", "torch"]], ids=["no backend", "torch"])
def test_run_loads_no_heavy_module(flags):
    command = [sys.executable, "-X", "importtime", "-m", "distcore", "run", *flags, "--no-python", "true"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [name for name in ("pydantic", "ruamel", "asyncio") if name in imported] == []


def test_the_examples_configs_pass_the_check_and_the_schema(cli):
    paths = [path for path in ROOT.glob("examples/*/*.yaml") if "backend:" in path.read_text()]
    assert len(paths) > 5
    cli("check", *paths)
    schema = json.loads(cli("schema").stdout)
    for path in paths:
        jsonschema.validate(YAML(typ="safe").load(path), schema)


def test_the_whole_corpus_in_one_command(cli, test_data):
    paths = sorted((test_data / "configs").glob("*/*"))
    results = json.loads(cli("check", "--json", *paths, code=1).stdout)["results"]
    failed = {Path(result["file"]).name: result["findings"][0] for result in results if not result["ok"]}
    assert set(failed) == {path.name for path in paths if "TEMPLATE" in path.name}
    assert all(finding["line"] for finding in failed.values())
    assert all(result["backend"] for result in results if result["ok"])


@pytest.mark.slow
def test_the_corpus_means_the_same_however_an_editor_saved_it(cli, test_data, tmp_path):
    ways = {
        "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        "commented": lambda text: f"# the team's config\n\n{text.rstrip()}".encode(),
    }
    originals = [path for path in sorted((test_data / "configs").glob("*/*")) if "TEMPLATE" not in path.name]
    for way, save in ways.items():
        for number, path in enumerate(originals):
            (tmp_path / f"{way}-{number:03}{path.suffix}").write_bytes(save(path.read_text(encoding="utf-8")))

    def plans(paths):
        results = json.loads(cli("check", "--json", *paths).stdout)["results"]
        return [
            result | {"file": None, "findings": sorted(finding["code"] for finding in result["findings"])}
            for result in results
        ]

    expected = plans(originals)
    for way in ways:
        assert plans(sorted(tmp_path.glob(f"{way}-*"))) == expected, way
