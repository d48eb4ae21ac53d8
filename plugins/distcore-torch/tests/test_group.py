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


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_group_is_bound_to_the_ranks_device_if_it_has_peers(monkeypatch, ranks):
    import torch

    calls = []
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    monkeypatch.setattr(os, "environ", os.environ | {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr("distcore_torch.strategy.store.wait_for_all_ranks", lambda *_: torch.distributed.HashStore())
    monkeypatch.setattr("distcore_torch.strategy.group.ProcessGroupStrategy.is_alone", lambda self: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, **given: calls.append((name, given)))
    with distcore.get_strategy("torch", {}):
        ((library, given),) = calls
    assert library == "nccl"
    assert given["device_id"] == (torch.device("cuda", 0) if ranks > 1 else None)


@pytest.mark.parametrize("pending", ["nccl:coalesced", "nccl:all_reduce", "nccl:recv 0<-2"])
def test_a_hang_is_not_named_after_the_send_of_a_batch_that_has_finished(monkeypatch, pending):
    from distcore_torch.strategy import internals

    names = ["nccl:send 0->1", "nccl:recv 0<-1", pending]
    entries = [{"profiling_name": name, "collective_seq_id": 7, "retired": False} for name in names]
    monkeypatch.setattr(internals, "_RECORDERS", [lambda **_: json.dumps({"entries": entries})])
    assert internals._pending_by_entries() == f"{pending} (collective 7 of its group)"


def test_an_old_torch_is_refused_by_name(monkeypatch):
    import torch

    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    with pytest.raises(distcore.PluginError, match=r"needs torch 2\.\d+ or newer, and this is 2\.6\.0"):
        distcore.get_strategy("torch", {}).setup()
