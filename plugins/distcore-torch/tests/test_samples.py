"""No sample is lost or repeated in silence: each habit gives the right samples, or an error that names the fix."""

import itertools

import pytest

pytestmark = pytest.mark.framework

#: The samples of each habit that resumes exactly; None where they are drawn at random.
RESUMED = {
    "prefetched": range(22),
    "prefetched to a device": range(22),
    "listed": range(22),
    "unseedable noise": range(16),
    "set_epoch": [100 * epoch + index for epoch in range(3) for index in range(8)],
    "set_epoch in workers": [100 * epoch + index for epoch in range(3) for index in range(8)],
    "weighted": None,
    "weighted, own generator": None,
    "length-grouped": [*range(16)] * 2,
    "own epochs": [*range(8)] * 5,
    "own epochs, from the first": [*range(8)] * 5,
    "the same calls": [*range(8)] * 5,
    "shuffled, then sharded": range(32),
    "the same calls, reporting": [*range(8)] * 5,
    "the same calls, from 1": [*range(8)] * 5,
    "buffered, then sharded": [*range(48)] * 2,
    "buffered by torch, then sharded": range(48),
    "buffered, then sharded by worker": range(48),
    "buffered, then sharded, in a generator": range(48),
    "shuffled by file, then sharded": range(48),
    "shuffled and split": range(32),
    "stream in workers": range(32),
    "datasets": range(32),
    "datasets in workers": range(32),
    "datasets, split": range(32),
    "datasets, second epoch": [*range(32)] * 2,
    "webdataset": range(32),
    "None": [*range(8), *range(12, 32)],
}


@pytest.fixture(scope="module")
def ranks(launch, tmp_path_factory):
    return launch("samples.py", 2, tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def results(ranks):
    return {name: main for name, (main, _) in ranks.items()}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_job_trains_on_what_an_uninterrupted_one_does(results, name):
    runs = results[name]
    assert 0 < len(runs["first"]) < len(runs["whole"])
    assert runs["second"] == runs["whole"][len(runs["first"]) :]
    assert runs["first"] == runs["whole"][: len(runs["first"])]
    if RESUMED[name] is not None:
        assert sorted(runs["whole"]) == sorted(RESUMED[name])


@pytest.mark.parametrize("name", ["weighted", "weighted, own generator"])
def test_a_weighted_sampler_draws_anew_in_each_epoch(results, name):
    drawn = results[name]["whole"]
    assert len(drawn) == 3 * 12
    assert max(drawn) < 8
    assert drawn[:12] != drawn[12:24] != drawn[24:]


def test_other_data_of_the_same_length_starts_at_its_beginning(results):
    assert results["other_data"][1] == list(range(100, 116))
    assert results["two_datasets_in_turn"] == [[*range(8), *range(100, 104)], list(range(104, 108))]


def test_a_rare_augmentation_that_cannot_be_seeded_is_not_taken_for_other_data(results):
    assert set(results["rarely flipped"]) == {16}


def test_another_stream_starts_at_its_beginning(results):
    assert sorted(results["other_streams"]["after the end"]) == list(range(100, 112))
    assert sorted(results["other_streams"]["in the middle"]) == list(range(2000, 2012))


def test_a_dataset_that_has_grown_finishes_its_epoch_with_the_new_samples(results):
    before, after = results["grown"]
    second_epoch = before[16:] + after[:14]
    assert sorted(second_epoch) == sorted(after[14:]) == list(range(22))


def test_a_skipped_batch_does_not_come_again(results):
    before, after = results["skipped"]
    assert before == [*range(4), *range(8, 12)]
    assert after == list(range(12, 22))


def test_a_stream_that_makes_its_samples_up_is_not_taken_for_a_copy(results):
    samples = results["made_up"]
    assert len(samples) == 32
    assert len(set(samples[1:])) == 31


def test_a_stream_that_shares_its_shuffle_still_has_noise_of_its_own(ranks):
    first, second = ranks["noise after a shuffle"]
    assert sorted(first["samples"] + second["samples"]) == list(range(48))
    alike = [abs(one - other) < 1e-5 for one, other in zip(first["noise"], second["noise"], strict=True)]
    assert not any(alike[1:])


def test_predict_reads_a_whole_stream_in_the_middle_of_training_on_it(results):
    first, second = results["predicted_after_a_resume"]
    assert sorted(first["predicted"]) == sorted(second["predicted"]) == list(range(32))
    assert sorted(first["trained"] + second["trained"]) == list(range(32))


def test_a_stream_in_another_order_resumes_only_where_that_is_accepted(results):
    _, refused, accepted = results["reshuffled"]
    assert "exact_resume=False" in refused
    assert set(accepted) <= set(range(32))
    assert accepted


def test_a_generator_goes_on_where_the_last_call_left_it(results):
    assert sorted(results["generator"]) == list(range(20))


def test_another_world_size_needs_the_global_batch_in_the_config(results):
    assert "set batch.global_size to 4 to keep it" in results["smaller world"]["only micro_size"]
    assert results["smaller world"]["with global_size"] is None


def test_ranks_that_split_one_model_load_the_same_inputs(ranks):
    first, second = ranks["ranks_of_one_model"]
    assert first["inputs"] == second["inputs"]
    assert "have loaded different inputs" in first["refusal"]


def test_a_stream_adds_no_exchange_to_a_step(results):
    def last_steps(counts):
        return [later - earlier for earlier, later in itertools.pairwise(counts[-8:])]

    counts = results["exchanges_of_a_stream"]
    assert last_steps(counts["stream"]) == last_steps(counts["indexed"])
    assert min(last_steps(counts["stream"])) > 0


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (["random_split"], "seed a random split"),
        (["counted twice", "second"], "pass epoch="),
        (["counted from the steps", "second"], "pass epoch="),
        (["counted from the steps, from 1", "second"], "pass epoch="),
        (["changed on the way", "second"], "remove the prefetcher"),
        (["cycled", 1], "pass epochs="),
        (["in_a_thread"], "pass num_workers="),
        (["bad_samplers", "changed"], "no longer gives the order"),
        (["bad_samplers", "distributed"], "gives the whole order"),
        (["copies", "ranks"], "split_stream=True"),
        (["copies", "ranks, with noise"], "split_stream=True"),
        (["copies", "ranks, shuffled"], "split_stream=True"),
        (["copies", "workers"], "get_worker_info()"),
        (["copies", "split, but sharded"], "remove split_stream"),
        (["unseeded webdataset", "second"], "seed its shuffling"),
        (["None on one rank", 0], "return another sample"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
def test_what_cannot_be_made_right_is_refused_on_every_rank(ranks, path, words):
    name, *keys = path
    for found in ranks[name]:
        for key in keys:
            found = found[key]
        assert words in found
