"""engine.batches: its order, resuming, and streams."""

import pytest

import distcore
from distcore.training.data.order import Permutation

pytestmark = pytest.mark.framework

EXACT = 1e-6
SIZE = 37


@pytest.fixture(scope="module")
def worlds(launch, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {2: launch("data.py", 2, root, "first"), 3: launch("data.py", 3, root, "later")}


@pytest.fixture(scope="module")
def order(worlds):
    return worlds[2]["uninterrupted"][0]["seen"]


def samples_of(batches):
    return sorted(number for batch in batches for number in batch)


def test_each_epoch_has_every_sample_once_in_a_new_order(order):
    assert [len(batch) for batch in order] == [12, 12, 12, 1] * 2
    assert samples_of(order[:4]) == samples_of(order[4:]) == list(range(SIZE))
    assert order[0] not in (order[4], list(range(12)))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["uninterrupted", "indexed", "workers"])
def test_the_global_batches_depend_on_neither_the_world_nor_a_resume(worlds, order, name, ranks):
    result = worlds[ranks][name][0]
    assert result["seen"] == order
    assert result["difference"] < EXACT


def test_what_a_resume_skips_is_not_loaded(worlds):
    # The rank that has no share of an epoch's last batch loads one sample, to have something to collate.
    # Each rank also loads eight samples, by which it knows the dataset.
    assert worlds[2]["indexed"][0]["loaded"] == 2 * SIZE - 24 + 2 + 2 * 8
    assert worlds[2]["uneven"][0]["loaded"] == 2 * 36 - 12


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_split_stream_resumes_on_any_world(worlds, ranks):
    result = worlds[ranks]["split stream"][0]
    assert result["seen"] == [list(range(start, min(start + 12, SIZE))) for start in range(0, SIZE, 12)] * 2
    assert result["difference"] < EXACT


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("uneven", (27, 9)),
        ("uneven after one has ended", (27, 9)),
        ("uneven without state", (9, 27)),
        ("uneven with workers", (27, 9)),
        ("one empty", (0, 27)),
    ],
)
def test_streams_of_different_lengths_end_together_and_resume(worlds, name, lengths):
    result = worlds[2][name][0]
    assert samples_of(result["seen"]) == sorted([*range(lengths[0]), *range(100, 100 + lengths[1])] * 2)
    assert result["difference"] < EXACT


def test_a_batch_that_the_collate_function_has_shortened_is_not_the_streams_last(worlds):
    kept = [number for number in (*range(27), *range(100, 109)) if number % 5]
    assert samples_of(worlds[2]["filtered"][0]["seen"]) == sorted(kept * 2)


def test_an_empty_share_is_empty_whatever_the_collate_function_makes_of_a_sample(worlds):
    assert worlds[2]["rows_of_two_views"] == [[12, 2], [12, 0]]


def test_streams_that_are_read_at_the_same_time_keep_their_own_positions(worlds):
    assert worlds[2]["streams_side_by_side"][0] == [[0, 20, 8], [6, 21, 8]]


def test_a_streams_workers_resume_in_their_turn(worlds):
    assert worlds[2]["uneven with workers"][0]["seen"] == worlds[2]["workers, to the end"][0]["seen"]


def test_each_ranks_own_stream_cannot_resume_on_another_world(worlds):
    assert all("positions of 2 streams" in refusal for refusal in worlds[3]["uneven elsewhere"])


@pytest.mark.parametrize("name", ["an_epoch_a_call", "rolled_back"])
def test_other_shapes_of_loop_get_the_same_batches(worlds, order, name):
    assert worlds[2][name][0]["seen"] == order
    assert worlds[2][name][0]["difference"] < EXACT


@pytest.mark.parametrize("stage", [0, 3])
def test_uneven_and_empty_shares_are_weighed_in_any_loop_and_any_engine(worlds, stage):
    assert [difference < EXACT for difference in worlds[2][f"by hand at stage {stage}"][0]] == [True, True]


def test_validation_reads_its_data_whole_in_the_middle_of_an_epoch(worlds):
    assert worlds[2]["an_epoch_a_call"][0]["counts"] == [5, SIZE]


def test_a_resumed_job_draws_the_same_dropout_masks(worlds):
    assert worlds[2]["with_dropout"][0] == 0


def test_mistakes_are_named(worlds):
    assert {words: text for words, text in worlds[2]["messages"][0].items() if words not in (text or "")} == {}


def test_metrics_count_the_whole_jobs_samples_and_the_wait_for_data(worlds):
    for before, metrics, text in worlds[2]["metrics"]:
        assert before == 0
        assert metrics["samples_per_second"] * metrics["seconds_per_step"] == pytest.approx(12)
        assert 0.05 <= metrics["data_wait_fraction"] * metrics["seconds_per_step"] < metrics["seconds_per_step"]
        assert metrics["peak_memory_bytes"] > 2**26
        assert "samples/s" in text


@pytest.mark.parametrize("size", [33, 1000, 4097, 10**12])
def test_the_order_computed_in_bulk_is_the_stored_one(size):
    import numpy  # noqa: F401  # the core uses it only once the framework has imported it

    order = Permutation(size, "0/3")
    spans = [range(min(size, 2000)), range(size - 5, size)]
    assert order.take(spans) == [order[place] for span in spans for place in span]


@pytest.mark.parametrize("normal_draws", [0, 1, 2])
def test_numpys_generator_is_put_back_with_any_spare_normal_number(normal_draws):
    import numpy

    def draws(is_disturbed):
        numpy.random.seed(0)
        numpy.random.randn(normal_draws)
        if is_disturbed:
            put_back = distcore.RandomGenerator.standard()["numpy"].remember()
            numpy.random.seed(1)
            numpy.random.randn(701)
            put_back()
        return numpy.random.randn(701).tolist()

    assert draws(is_disturbed=True) == draws(is_disturbed=False)


def test_a_batch_that_is_taken_in_bulk_is_the_one_that_collating_gives():
    import torch
    from torch.utils.data import Subset, TensorDataset, default_collate

    from distcore_torch.data.loaders import TorchLoaders

    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    images = torch.rand(9, 3, 2, 2).to(memory_format=torch.channels_last)
    whole = TensorDataset(images, torch.arange(9), torch.rand(4, 9).T)
    indices = [2, 0, 2]
    for dataset in (whole, Subset(whole, torch.tensor([7, 1, 4]))):
        expected = default_collate([dataset[index] for index in indices])
        torch.testing.assert_close(TorchLoaders().collate_in_bulk(dataset, indices), expected, check_stride=True)
    assert TorchLoaders().collate_in_bulk(Doubled(images), indices) is None
