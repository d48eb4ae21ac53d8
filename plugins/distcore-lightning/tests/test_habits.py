"""What real scripts do under a Trainer or Fabric: the result is one plain process's, or a clear error."""

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6
ZERO = ("deepspeed_stage_2", "deepspeed_stage_3")
PRESETS = ("ddp", *ZERO, "fsdp2")
LOOPS = [f"trainer {{}} {preset}" for preset in PRESETS]
LOOPS += [f"fabric {{}} {preset}" for preset in PRESETS if preset != "deepspeed_stage_3"]


@pytest.fixture(scope="module")
def case(under_distcore_run, by_case):
    return lambda name, error=None: by_case(under_distcore_run, name, error)


def assert_exact(results, **expected):
    for result in results:
        assert result["difference"] < EXACT
        assert {key: result[key] for key in expected} == expected


def warnings_of(results):
    return [warning for result in results for warning in result["warnings"]]


@pytest.mark.timeout(0)  # the launch has a timeout, which grows with the seeds
def test_seeded_combinations_of_habits(under_distcore_run, case):
    results = [result for name in under_distcore_run[0] if name.startswith("drawn") for result in case(name)]
    assert results
    assert [result for result in results if not result["difference"] < EXACT] == []


@pytest.mark.parametrize("part", ["loss scale", "gradient average", "resume"])
def test_the_comparison_notices_a_fault_that_is_put_in_on_purpose(case, part):
    assert all(result["difference"] > 1e-3 for result in case(f"broken {part}"))


@pytest.mark.parametrize("loop", LOOPS)
class TestEachLoop:
    @pytest.mark.parametrize("habit", ["UnusedHead", "Frozen", "HalfCheckpoint"])
    def test_the_weights_match_one_process(self, case, loop, habit):
        assert_exact(case(loop.format(habit)))

    def test_ranks_may_use_different_parameters(self, case, loop):
        if "stage_3" in loop:
            case(loop.format("DifferentHeads"), error="DistcoreError")
        elif "fsdp2" in loop and pytest.importorskip("torch").__version__ < "2.13":
            case(loop.format("DifferentHeads"), error="use torch 2.13 or newer")
        else:
            assert_exact(case(loop.format("DifferentHeads")))

    def test_an_edited_weight_stays_edited(self, case, loop):
        assert_exact(case(loop.format("Clamped")))

    @pytest.mark.parametrize(
        ("habit", "refusal"), [("Thawed", "0.weight was thawed"), ("AddedGroup", "add_param_group()")]
    )
    def test_late_parameters_are_trained_or_refused(self, case, loop, habit, refusal):
        if "deepspeed" in loop:
            case(loop.format(habit), error=refusal)
        else:
            assert_exact(case(loop.format(habit)))

    def test_a_nan_on_one_rank_skips_the_step_on_all(self, case, loop):
        results = case(loop.format("NotFinite"))
        assert_exact(results)
        (warning,) = warnings_of(results)
        assert warning.startswith("step 3 was skipped")


@pytest.mark.parametrize("preset", PRESETS)
class TestEachPreset:
    def test_a_scheduler_advances_with_each_update_that_is_not_skipped(self, case, preset):
        assert_exact(case(f"scheduled {preset}"))
        if preset != "deepspeed_stage_3":
            assert_exact(case(f"fabric scheduled {preset}"))

    def test_every_rank_validates_with_the_statistics_that_rank_0_saves(self, case, preset):
        assert_exact(case(f"batch norm {preset}"))

    def test_the_finetuning_callback(self, case, preset):
        if preset in ZERO:
            case(f"finetuning {preset}", error="does not support running with the DeepSpeed strategy")
        else:
            assert_exact(case(f"finetuning {preset}"))

    def test_manual_optimization_with_several_backward_passes_and_clipping(self, case, preset):
        assert_exact(case(f"manual {preset}"))

    def test_fabric_steps_on_a_short_last_window(self, case, preset):
        assert_exact(case(f"fabric last window {preset}"))

    def test_a_resume_inside_a_window_repeats_and_skips_nothing(self, case, preset):
        assert_exact(case(f"inside a window {preset}"), steps=18, warnings=[])

    @pytest.mark.parametrize("loop", ["", "fabric "])
    def test_a_resume_with_reordered_groups_is_refused(self, case, preset, loop):
        case(f"{loop}reordered {preset}", error="right.weight was in")

    def test_fabric_warns_of_another_global_batch(self, case, preset):
        results = case(f"fabric larger batch {preset}")
        (warning,) = warnings_of(results)
        assert "global batches of 8 samples, and this job's have 12" in warning
        assert not any(result["has_own_keys"] for result in results)


@pytest.mark.parametrize("name", ["manual deepspeed_stage_1", "two backward passes", "direct backward"])
def test_other_ways_to_run_several_backward_passes(case, name):
    assert_exact(case(name))


def test_a_norm_between_split_layers_gets_its_whole_gradient(case):
    assert_exact(case("norm between split layers"))


def test_configure_optimizers_may_freeze_and_thaw(case):
    assert_exact(case("chosen with the optimizer"))


def test_discarded_gradients_are_not_applied(case):
    assert_exact(case("discarded ddp"))
    assert_exact(case("discarded deepspeed_stage_1"))
    case("discarded deepspeed_stage_2", error="zero_grad() was called between a backward pass and the update")


@pytest.mark.parametrize("name", ["other micro size", "resume with workers"])
def test_a_resume_with_another_loader_keeps_its_place(case, name):
    assert_exact(case(name), steps=18, warnings=[])


def test_a_trainer_warns_of_another_global_batch(case):
    (warning,) = warnings_of(case("larger batch on resume"))
    assert "global batches of 8 samples, and this job's have 12" in warning


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("keeps meeting nan", "NaN or infinite in 10 of the last 10 steps"),
        ("missing group", "had 2 groups, and this one has 1"),
        ("compiled layer", "network.left is wrapped by torch.compile()"),
        ("returns none", "returning None in distributed training is not supported"),
        ("different units", "the ranks differ in their calls of network.heads.0"),
        ("different units later", "the ranks differ in their calls of network.heads.0"),
        ("gradient norms", "get_total_norm(gradients).full_tensor()"),
        ("split ranks with their own batches", "tensor-parallel group have different losses"),
    ],
)
def test_what_cannot_give_the_same_answer_is_refused(case, name, words):
    case(name, error=words)


def test_the_ranks_may_change_their_units_together(case):
    assert_exact(case("other units later"))


@pytest.mark.parametrize(("preset", "count"), [("ddp", 1), ("fsdp2", 2)])
def test_an_updates_exchanges_do_not_grow_with_its_accumulation(case, preset, count):
    assert set(case(f"exchanges {preset}")) == {count}


@pytest.mark.parametrize("preset", ["ddp", "fsdp2"])
def test_torch_compile_is_applied_and_changes_no_name(case, preset):
    assert_exact(case(f"compiled {preset}"), is_compiled=True)


@pytest.mark.parametrize(("name", "seconds"), [("default timeouts", 1800), ("timeouts", 1234)])
def test_every_group_has_the_collective_timeout(case, name, seconds):
    for timeouts in case(name):
        assert timeouts == {"data_parallel": seconds, "tensor_parallel": seconds}


def test_a_trainer_reports_its_progress_and_slow_work(case):
    training = ["step 0", "step 1", "step 1", "step 2"]
    for events in case("reports"):
        assert events == ["preparing", *training, "ending an epoch", "evaluating", "a batch", "saving"]


@pytest.mark.parametrize("preset", ["ddp", "deepspeed_stage_3", "fsdp2"])
def test_a_signal_saves_and_exits_and_the_resumed_job_loses_nothing(case, preset):
    stops = [{"step": 1, "code": None}, {"step": 9, "code": None}]
    assert_exact(case(f"preempted {preset}"), stops=stops, files=["last.ckpt"])
