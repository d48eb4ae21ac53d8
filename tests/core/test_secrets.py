"""Passwords that no option marks as secret: in URLs, and in malformed lines."""

import json
from pathlib import Path

import pytest

import distcore
from distcore.redact import hide_url_passwords

pytestmark = pytest.mark.usefixtures("toy")
URL = "hdfs://me:hunter2@host/data"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (URL, "hdfs://me:********@host/data"),
        ("redis://:hunter2@host:6379", "redis://:********@host:6379"),
        ("https://me@corp:p@ss/w:rd@host/x and more", "https://me@corp:********@host/x and more"),
        ("s3://${env:USER}:12345@host", "s3://${env:USER}:********@host"),
        ("jdbc:mysql://host/db?user=me&password=hunter2&ssl=1", "jdbc:mysql://host/db?user=me&password=********&ssl=1"),
        ("hdfs://me:${env:PW}@host", None),
        ("hdfs://${env:USER}@host", None),
        ("https://me:$TOKEN@host", None),
        ("http://host:8080/path@v2", None),
        ("http://[::1]:80/a@b", None),
        ("ssh://git@host:22/repo", None),
        ("docker://ubuntu:22.04@sha256:abc", None),
    ],
)
def test_only_a_urls_literal_password_is_masked(url, shown):
    assert hide_url_passwords(url) == (shown or url)


def test_a_urls_password_reaches_the_framework_and_nothing_else(cli):
    strategy = distcore.get_strategy("toy", {"toy": {"path": URL}})
    assert strategy.native.path == distcore.expand(strategy.describe())["path"] == URL
    shown = [json.dumps(strategy.describe()), repr(strategy.plan), str(distcore.LaunchError(f"cannot reach {URL}"))]
    shown += [cli("check", *flags, "--set", f"toy.path={URL}").stdout for flags in ([], ["--json"])]
    assert all("me:********@host" in text for text in shown)
    shown += [distcore.check({"precision": URL + "x" * 50}), distcore.check(URL), distcore.check({"toy": {URL: 1}})]
    assert "hunter2" not in repr(shown)


def test_submit_refuses_a_urls_password(cli):
    Path("train.py").touch()
    done = cli("submit", "--dry-run", "--to", "toyqueue", "--set", f"toy.path={URL}", "train.py", code=1)
    assert "literal-secret" in done.stderr
    assert "hunter2" not in (done.stdout + done.stderr)


@pytest.mark.parametrize(
    "text",
    [
        "toy: {path: x, password:hunter2}",
        "toy: {pin=hunter2}",
        "toy: {password hunter2}",
        "toy:\n  password:hunter2",
        "toy:\n  password=hunter2: x",
        "toy:\n  servers: 2\n    password hunter2",
        "toy:\n  password: !hunter2!x",
        "parallel:\n  pin:hunter2",
        "env: {HF_PIN=hunter2: 1}",
        "password=hunter2: 1\nname: x",
        '{"toy": {"password": HUNTER2}}',
        '{"toy": {"password:hunter2": 1}}',
        "[toy]\npassword = hunter2",
    ],
)
def test_a_malformed_line_is_reported_without_its_password(text):
    own_name = {"{": "job.json", "[": "job.toml"}.get(text[0], "job.yaml")
    findings = {}
    for name in ("job.yaml", "job.json", "job.toml"):
        Path(name).write_text(text)
        findings[name] = distcore.check(name)
    assert [finding.severity for finding in findings[own_name]] == ["error"]
    assert "hunter2" not in repr(findings).lower()


@pytest.mark.parametrize("text", ["""'{"toy": {"password": "hunter2"}}'""", "toy:\n  password: hunter2"])
def test_a_config_in_place_of_its_path_is_not_printed(text, monkeypatch):
    monkeypatch.setenv("DISTCORE_CONFIG", text)
    for config in (None, text):
        with pytest.raises(distcore.ConfigError, match="unreadable-file") as caught:
            distcore.get_strategy("toy", config)
        assert "hunter2" not in repr(caught.value.findings)


@pytest.mark.parametrize("setting", ["toy.password:hunter2", "toy.password hunter2", "toy.password:hunter2=="])
def test_a_malformed_flag_is_reported_without_its_password(cli, setting):
    output = cli("check", "--set", setting, code=1).stdout
    assert "toy.password" in output
    assert "hunter2" not in output
