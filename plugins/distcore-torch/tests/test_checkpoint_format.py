"""The format that the backends on PyTorch share: what it holds, what it refuses, and who can read it."""

import itertools
import math

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6


@pytest.fixture(scope="module")
def cases(launch, tmp_path_factory):
    return launch("checkpoint_format.py", 2, tmp_path_factory.mktemp("format"))


@pytest.mark.parametrize("name", ["two optimizers", "own state", "own state, onto ddp", "own state, onto fsdp"])
def test_all_of_the_optimizers_state_comes_back(cases, name):
    assert cases[name][0] < EXACT


@pytest.mark.parametrize("name", ["new rate", "new decay", "new gamma"])
def test_a_setting_that_the_script_has_changed_is_applied(cases, name):
    assert cases[name][0] < EXACT


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_script_may_save_export_and_load_in_inference_mode(cases, layout):
    assert cases[f"inference mode, {layout}"][0] < EXACT


def test_a_changed_rate_that_training_moves_is_refused(cases):
    for refusal in cases["new scheduled rate"]:
        assert "began with lr=0.01, and this script has 0.05" in refusal
    for rank in cases["rate_moved_by_hand"]:
        assert rank["rate"] == 0.002
        assert "began with lr=0.01, and this script has 0.5" in rank["refusal"]


def test_only_the_model_starts_a_new_run_with_another_optimizer(cases):
    for rank in cases["only_the_model"]:
        assert rank["extra"] is None
        assert rank["steps"] == 0
        assert rank["difference"] < EXACT
        assert "another run's" in rank["refusal"]


@pytest.mark.parametrize("wait", [True, False])
def test_every_kind_of_tensor_comes_back_and_each_replica_writes_half(cases, wait):
    for rank in cases[f"odd tensors, wait={wait}"]:
        assert rank["differing"] == rank["differing_by_torch"] == []
        assert rank["notes"] == [3, [3, 3]]
        # Two tensors, of 74 and 82 kB, make up the model but for a few small ones.
        assert [70_000 < size < 110_000 for size in rank["shares"]] == [True, True]


def test_torch_reads_the_weights_and_moments_by_parameter_name(cases):
    assert cases["read_by_torch"][0] < EXACT


def test_no_file_can_make_a_load_run_code(cases):
    for rank in cases["stored_code"]:
        assert not rank["has_run"]
        assert all("pass trusted=True" in refusal for refusal in rank["refusals"])
        assert rank["extra"] == ["array", "number", "plan", "tensor"]


def test_random_generators_in_extra_go_on_and_need_no_trust(cases):
    for rank in cases["generators_in_extra"]:
        for name, draws in rank.items():
            assert draws["loaded"] == draws["saved"], name


def test_a_nan_in_one_ranks_shard_is_refused_on_every_rank(cases):
    assert all("2.weight is no longer finite" in refusal for refusal in cases["one_shard_not_finite"])


def test_hosts_with_their_own_disks_are_refused_by_load(cases):
    assert all("a file system that all nodes share, or a bucket" in refusal for refusal in cases["own_disks"])


def test_the_second_engine_to_start_in_an_empty_folder_is_refused_by_load(cases):
    for rank in cases["two_engines_in_one_folder"]:
        assert "another Engine of this job has started afresh there" in rank["refusal"]
        assert rank["once_dropped"] is None


def test_a_rank_opens_only_its_own_files_in_the_layout_that_saved(cases):
    assert cases["opened_files"] == [["__0_0.distcp", "rank-0.pt"], ["__1_0.distcp", "rank-1.pt"]]


def test_a_pipelines_state_comes_to_the_main_rank_tensor_by_tensor(cases):
    for rank in cases["pipeline_state"]:
        assert rank["difference"] == 0
        assert rank["bytes"] < 10_000


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2), (2, 1, 3)])
def test_every_run_of_elements_is_cut_into_blocks_of_the_whole(shape):
    import torch

    from distcore_torch.checkpoint.chunks import FlatShard, chunks_of

    whole = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
        chunks = chunks_of(FlatShard(whole.view(-1)[start:stop], start, shape))
        assert [value for box in chunks for value in whole[box.region].flatten().tolist()] == list(range(start, stop))
        assert all(torch.equal(whole[box.region], chunk) for box, chunk in chunks.items())
