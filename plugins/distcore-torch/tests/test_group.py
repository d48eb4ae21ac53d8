"""Joining and leaving the process group."""

import json
import os
import subprocess
import sys

import pytest

import distcore

pytestmark = pytest.mark.framework

TWICE = [[[0, 1], 1.5, 2], False] * 2


def results(folder, ranks):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("launcher", [("distcore", "run", "--preload", "torch"), ("torch.distributed.run",)], ids=str)
def test_joins_twice_reuses_groups_stops_together_and_shares_a_scripts_own_group(launcher, scripts, tmp_path):
    command = [sys.executable, "-m", *launcher, "--standalone", "--nproc-per-node", "2", scripts / "group.py", tmp_path]
    subprocess.run([*command, "twice", "nested", "stop", "inside_the_scripts_own_group"], check=True, timeout=300)
    expected = {"twice": TWICE, "nested": [0, 0, 0], "stop": [2, 2], "inside_the_scripts_own_group": [[0, 1], True]}
    assert results(tmp_path, 2) == [expected] * 2


def test_listens_only_on_loopback_times_out_in_every_group_and_is_destroyed_at_exit(cli, scripts, tmp_path):
    cases = ("listeners", "timeouts", "never_torn_down")
    done = cli("run", "-n", 2, "--preload", "torch", scripts / "group.py", tmp_path, *cases)
    assert results(tmp_path, 2) == [{"listeners": ["127.0.0.1"], "timeouts": [7], "never_torn_down": None}] * 2
    assert done.stdout.count("initialised at exit: False") == 2


def test_seven_ranks_that_connect_lazily_exchange_in_few_hops_and_bounded_memory(cli, scripts, tmp_path):
    cli("run", "-n", 7, "--preload", "torch", scripts / "exchanges.py", tmp_path, env={"TORCH_GLOO_LAZY_INIT": "1"})
    ranks = results(tmp_path, 7)
    for rank in ranks:
        assert rank["sums"] == ranks[0]["sums"]
        assert rank["sums"] == pytest.approx([7, 127, 2.1])
        assert rank["sends"] <= 3
        assert rank["min"] == -1.5
        assert rank["max"] == 4.5
        assert rank["received_mebibytes"] == 20
        assert rank["grown_mebibytes"] < 5 * 20
        assert rank["open_files"] > 1024


def test_a_lone_process_trains_locally(scripts, tmp_path):
    subprocess.run([sys.executable, scripts / "group.py", tmp_path, "twice", "stop"], check=True, timeout=300)
    assert results(tmp_path, 1) == [{"twice": [[[0], 0.5, 1], False] * 2, "stop": [2, 2]}]


@pytest.mark.parametrize(("rank", "words"), [(0, "rank 1, 2 did not join within 1 s"), (1, "in vain for rank 0")])
def test_a_rank_that_never_joins_is_named(rank, words, monkeypatch):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(distcore.free_port())}
    environment = distcore.get_environment(environ={"RANK": str(rank), "WORLD_SIZE": "3", **place})
    monkeypatch.setenv("DISTCORE_JOIN_TIMEOUT", "1")
    strategy = distcore.get_strategy("torch", {"resources": {"accelerator": "cpu"}}, environment=environment)
    with pytest.raises(distcore.LaunchError, match=words):
        strategy.setup()
    assert "RANK" not in os.environ


def test_a_missing_device_is_named(monkeypatch):
    import torch

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    with pytest.raises(distcore.LaunchError, match="needs cuda device 0, but torch sees 0"):
        distcore.get_strategy("torch", {"resources": {"accelerator": "gpu"}}).setup()


def test_the_default_group_is_bound_to_the_ranks_device(monkeypatch):
    import torch

    calls = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, **given: calls.append((name, given)))
    with distcore.get_strategy("torch", {}):
        assert [(name, given["device_id"]) for name, given in calls] == [("nccl", torch.device("cuda", 0))]


def test_an_old_torch_is_refused_by_name(monkeypatch):
    import torch

    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    with pytest.raises(distcore.PluginError, match=r"needs torch 2\.\d+ or newer, and this is 2\.6\.0"):
        distcore.get_strategy("torch", {}).setup()
