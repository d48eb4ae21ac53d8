"""Damage, released checkpoints, kept saves and saves in the background."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    """A file system of 2 MiB, or None where we may not mount one."""
    folder = tmp_path_factory.mktemp("disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
        yield None
        return
    yield str(folder)
    subprocess.run(["umount", folder], check=True)


@pytest.fixture(scope="module")
def cases(launch, tmp_path_factory, small_disk):
    return launch("checkpoint_faults.py", 2, tmp_path_factory.mktemp("checkpoints"), json.dumps(small_disk))


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(("name", "saved_stage"), [("ddp", 0), ("fsdp", 3)])
def test_a_checkpoint_of_version_1_trains_on_exactly(cases, name, saved_stage, stage):
    for rank in cases[f"version 1 {name} at stage {stage}"]:
        assert rank["difference"] < EXACT
        assert rank["stages"] == [saved_stage] * 2, "its extra holds a pickled Plan and ParallelConfig"
        assert rank["kept"] == [[2, 4], [4, 5]]


def test_groups_in_another_order_keep_their_own_learning_rates(cases):
    assert cases["version 1 reordered"][0]["difference"] < EXACT
    for stage in (0, 1, 3):
        assert cases[f"groups at stage {stage}"][0] < EXACT


def test_other_groups_are_refused(cases):
    assert all("groups 0.bias with other parameters" in refusal for refusal in cases["regrouped"])


def test_a_flipped_bit_in_any_file_is_refused_on_every_rank(cases):
    for refusals in cases["every_file_damaged"]:
        state = {".metadata", "values.pickle", "__0_0.distcp", "__1_0.distcp"}
        assert refusals.keys() == {"save.json", "rank-0.pt", "rank-1.pt", *state}
        assert [name for name, refusal in refusals.items() if f"{name} does not match" not in (refusal or "")] == []


def test_a_damaged_save_gives_way_to_an_older_one_and_is_not_kept(cases):
    result = cases["falling_back"][0]
    assert "is damaged" in result["warning"]
    assert "resuming from save-4-" in result["warning"]
    assert (result["kept"], result["steps"]) == ([[3, 4, 5], [4, 6]], [4, 4])
    assert result["difference"] < EXACT


def test_saves_outlive_a_lost_index(cases):
    result = cases["without_the_index"][0]
    assert "checkpoint.json is missing; resuming from save-2-" in result["warning"]
    assert result["difference"] < EXACT
    assert "but no checkpoint.json" in result["old"][0]
    assert result["old"][1] == [2, 3]


def test_the_users_folders_and_copies_are_left_alone(cases):
    assert cases["beside_the_users_folders"][0] == [2, 900, 1000]


@pytest.mark.parametrize("stage", [0, 3])
def test_a_background_save_holds_the_state_of_its_call(cases, stage):
    for rank in cases[f"background at stage {stage}"]:
        assert (rank["extra"], rank["steps"], rank["was_committed"]) == ([1], 2, False)
        assert rank["difference"] < EXACT


def test_a_background_saves_error_is_raised_on_leaving(cases):
    for refusal, kept in cases["failing_in_the_background"]:
        assert "cannot save" in refusal
        assert kept == [1]


def test_another_global_batch_is_named(cases):
    same, other = cases["another_batch_size"][0]
    assert same == ""
    assert "a global batch of 8, and this job's is 12" in other


def test_a_full_disk_is_named_and_harms_nothing(cases, small_disk, missing):
    if small_disk is None:
        missing("needs root, to mount a small file system")
    for rank in cases["full disk"]:
        assert ["the disk is full" in (refusal or "") for refusal in rank["refusals"]] == [True] * 4
        assert rank["kept"] == [1]
        assert rank["difference"] < EXACT
