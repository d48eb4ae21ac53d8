"""A Trainer that stops goes on exactly where it was, or says that it cannot."""

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6
LOADERS = ("shuffled", "workers", "own generator", "weighted", "stream", "stateful", "stateful stream", "two loaders")
#: Each way to stop, and the epoch and batch that the resumed job must train on first.
FIRST_BATCH = {
    "saved inside a window": "1 4",
    "should_stop": "1 2",
    "max_steps": "0 6",
    "saved by ModelCheckpoint": "2 0",
    "saved before the last validation": "2 0",
    "saved before and after the last validation": "2 0",
}


@pytest.fixture(scope="module")
def on_one_device(alone, by_case):
    return lambda name, error=None: by_case(alone, name, error)[0]


def assert_as_if_never_stopped(result):
    assert result["has_same_samples"]
    assert result["missing steps"] == 0
    assert result["difference"] < EXACT
    assert result["warnings"] == []


@pytest.mark.parametrize("way", FIRST_BATCH)
@pytest.mark.parametrize("loader", LOADERS)
def test_one_device_ends_where_lightnings_own_trainer_does_without_a_stop(on_one_device, loader, way):
    result = on_one_device(f"resumed {loader}, {way}")
    assert_as_if_never_stopped(result)
    assert result["first batch"] == FIRST_BATCH[way]


@pytest.mark.parametrize(
    "way", ["saved after the last batch", "should_stop", *(way for way in FIRST_BATCH if FIRST_BATCH[way] == "2 0")]
)
def test_a_scheduler_that_waits_for_validation_misses_no_epoch(on_one_device, way):
    assert_as_if_never_stopped(on_one_device(f"resumed plateau, {way}"))


@pytest.mark.parametrize(
    "name", ["after a crash", "after a validation", "with a progress bar", "with reloading", "with a limit"]
)
def test_the_trainers_other_options_do_not_move_the_place(on_one_device, name):
    assert_as_if_never_stopped(on_one_device(f"resumed {name}"))


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{preset} {loader}"
            for preset in ("ddp", "fsdp2", "deepspeed_stage_2")
            for loader in ("weighted", "stream")
        ),
        "ddp stateful stream",
        "fsdp2 shuffled",
        "deepspeed_stage_3 shuffled",
    ],
)
def test_every_rank_goes_on_at_its_own_place(programs, by_case, name):
    for result in by_case(programs, f"resumed {name}"):
        assert_as_if_never_stopped(result)


@pytest.mark.parametrize("way", ["saved inside a window", "should_stop", "max_steps"])
def test_a_loader_that_cannot_repeat_its_order_is_refused(on_one_device, way):
    on_one_device(f"resumed unrepeatable, {way}", error="accept it with trainer_kwargs(exact_resume=False)")


@pytest.mark.parametrize("name", ["resumed inexactly", "resumed without a position"])
def test_an_inexact_resume_that_is_allowed_warns(on_one_device, name):
    result = on_one_device(name)
    (warning,) = result["warnings"]
    assert "repeat some samples and miss others" in warning
    assert result["steps"] == 24


@pytest.mark.parametrize("name", ["requeued", "requeued without checkpointing"])
def test_a_requeued_job_finds_its_last_checkpoint_under_the_default_logger(on_one_device, name):
    stopped, requeued, after_the_end = on_one_device(name)["first steps"]
    assert stopped == 0
    assert requeued == 3
    assert after_the_end == 0


def test_another_runs_checkpoint_is_not_taken_for_the_last(on_one_device):
    on_one_device("requeued with other arguments", error="version_0/checkpoints/last.ckpt; pass that path")


@pytest.mark.parametrize("preset", ["ddp", "fsdp2"])
def test_one_rank_continues_what_two_began(on_one_device, preset):
    assert on_one_device(f"one rank {preset}")["difference"] < EXACT


@pytest.mark.parametrize(
    ("name", "words"), [("deepspeed_stage_2", "with a world size of 2"), ("ddp from fsdp2", "saved under fsdp2")]
)
def test_an_optimizer_state_that_does_not_fit_is_refused(on_one_device, name, words):
    assert "load_from_checkpoint()" in on_one_device(f"one rank {name}", error=words)["error"]


def test_a_trainer_on_two_ranks_can_be_pickled_while_it_trains(programs, by_case):
    assert by_case(programs, "pickled on two ranks") == [{"pickles": 2}] * 2
