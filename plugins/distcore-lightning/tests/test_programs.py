"""What runs on Lightning's own strategies gives one process's result, or an error with the way that works."""

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6
ZERO = ("deepspeed_stage_2", "deepspeed_stage_3")
PRESETS = ("ddp", "fsdp2", *ZERO)


@pytest.fixture(scope="module")
def program(programs, by_case):
    def results(name, error=None):
        if name.startswith("averaging"):  # WeightAveraging is new in Lightning 2.6
            pytest.importorskip("pytorch_lightning", minversion="2.6")
        return by_case(programs, f"program {name}", error)

    return results


@pytest.mark.parametrize(
    "name",
    [
        *(f"short window {preset}" for preset in PRESETS),
        *("lbfgs ddp", "polyak ddp", "polyak fsdp2", "polyak fabric"),
        *("penalty fsdp2", "penalty manual", "penalty fabric"),
        *("averaging ddp", "averaging deepspeed_stage_2"),
        *("adversaries ddp", "adversaries fsdp2"),
        "command line",
    ],
)
def test_every_rank_ends_with_one_processs_weights(program, name):
    for result in program(name):
        assert result["difference"] < EXACT


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((f"lbfgs {preset}", "use the preset ddp") for preset in ("fsdp2", *ZERO)),
        *((f"polyak {preset}", "use the preset ddp") for preset in ZERO),
        ("polyak without a trial", "this optimizer reads the loss"),
        *((f"lr_find {preset}", "run lr_find() with the preset ddp or fsdp2") for preset in ZERO),
        *((f"averaging {preset}", "use the preset ddp") for preset in ("fsdp2", "deepspeed_stage_3")),
        ("penalty deepspeed_stage_3", "use the optimizer's weight_decay, or use zero_stage 2"),
        *((f"memory {preset}", "are two parameters in the same memory") for preset in ("fsdp2", *ZERO)),
        ("adafactor", "Adafactor makes another update"),
        ("own kernel", "OwnKernel cannot update the shards of a parameter"),
        ("accumulated lbfgs", "set the accumulation to 1"),
    ],
)
def test_what_a_layout_cannot_do_is_refused(program, name, words):
    program(name, error=words)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_checkpoint_can_be_tested_and_loaded_whole(program, preset):
    for result in program(f"best {preset}"):
        assert result["tested"] == pytest.approx(result["plain"], rel=EXACT)
        assert result["tested under ddp"] == pytest.approx(result["plain"], rel=EXACT)
        assert result["difference"] < EXACT


@pytest.mark.parametrize("preset", ["fsdp2", *ZERO])
def test_tied_and_frozen_weights_and_buffers_are_loaded_from_a_bf16_job(program, preset):
    for result in program(f"tied {preset}"):
        assert result == {"is_same": True, "updates": 2}


def test_lr_find_sets_the_same_rate_when_sharded_and_leaves_no_other_trace(program):
    for whole, sharded in zip(program("lr_find ddp"), program("lr_find fsdp2"), strict=True):
        assert sharded["lr"] == whole["lr"] != 0.01
        assert whole["difference"] < EXACT
        assert sharded["difference"] < EXACT


def test_a_plateau_is_judged_by_the_mean_of_the_ranks(program):
    for result in program("plateau"):
        assert result["lr"] == 0.01


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "script",
    [
        "early stopping",
        "plateau",
        "plateau saved after its validation",
        "combined loaders",
        "teacher",
        "preempted",
        "stages",
    ],
)
def test_a_script_that_is_resumed_or_fits_again_ends_as_under_lightnings_own_ddp(programs, by_case, script, preset):
    for result in by_case(programs, f"sequel {script} {preset}"):
        assert result["difference"] < EXACT


def test_a_step_that_reads_its_own_batches_is_not_resumed_at_a_guess(programs, by_case):
    by_case(programs, "sequel dataloader_iter", error="had read from dataloader_iter")


@pytest.mark.parametrize("preset", PRESETS)
def test_uneven_prediction_is_refused_only_where_it_would_hang(programs, by_case, preset):
    error = "1 to 2 batches to predict" if preset in ("fsdp2", "deepspeed_stage_3") else None
    by_case(programs, f"sequel uneven prediction {preset}", error)
