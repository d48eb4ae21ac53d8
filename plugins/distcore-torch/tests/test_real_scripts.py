"""What real scripts do beyond one model and one loop: metrics, several models, and compiling."""

import pytest

pytestmark = pytest.mark.framework
#: How one rank leaves the usual order of a model's units, and the unit that the error must name.
DIFFERENCES = {"skips": 1, "stops early": 2, "calls one more": 3, "calls another": 0}


@pytest.fixture(scope="module")
def cases(launch):
    return launch("real_scripts.py", 2)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_the_loss_function_sees_each_sample_once(cases, layout):
    for rank in cases[f"counted_samples, {layout}"]:
        assert rank["evaluated"] == rank["trained"] == list(range(9))
        assert rank["distance"] < 1e-6


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "recomputed"])
def test_batch_normalisation_counts_no_filler_and_no_recomputation(cases, layout):
    assert cases[f"batch_norm, {layout}"] == [{"batches": 1, "error": 0}, {"batches": 3, "error": 0}]


def test_a_rank_without_data_adds_zero_to_the_functions_own_sum(cases):
    short_rank, long_rank = cases["prediction_with_a_collective"]
    assert short_rank == [2]
    assert long_rank == [2, 1]


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_two_models_train_each_other(cases, layout):
    assert cases[f"gan, {layout}"][0] < 1e-6


@pytest.mark.parametrize("layout", ["ddp", "zero1", "fsdp", "tensor", "pipeline"])
def test_a_teacher_and_a_moving_average_need_no_optimizer(cases, layout):
    for rank in cases[f"teacher_and_average, {layout}"]:
        assert rank["distance"] < 1e-6
        assert rank["prediction"] < 1e-6
        assert "pass make_optimizer" in rank["refusal"]


def test_an_unsplit_matrix_that_feeds_split_layers_is_named_before_the_weights_change(cases):
    for rank in cases["unsplit_matrix"]:
        assert "gradients for gate.weight" in rank["message"]
        assert rank["distance"] == 0


@pytest.mark.parametrize(
    ("case", "unit"),
    [
        *((f"stage {stage}, {how}", unit) for how, unit in DIFFERENCES.items() for stage in (2, 3)),
        ("at once", 1),
        ("hybrid", 1),
        ("in evaluation", 1),
    ],
)
def test_ranks_that_call_different_units_all_get_an_error_and_can_go_on(cases, case, unit):
    for rank in cases[f"branching, {case}"]:
        (message,) = rank["messages"]
        assert f"the ranks differ in their calls of units.{unit}," in message
        assert rank["distance"] < 1e-6


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_may_change_their_calls_together(cases, stage):
    for rank in cases[f"branching, stage {stage}, together"]:
        assert rank["messages"] == []
        assert rank["distance"] < 1e-6


@pytest.mark.parametrize(("layout", "count"), [("ddp", 1), ("fsdp", 2), ("pipeline", 2)])
def test_a_steps_exchanges_do_not_grow_with_its_accumulation(cases, layout, count):
    assert set(cases[f"exchanges, {layout}"]) == {count}


@pytest.mark.parametrize("case", ["after_a_failed_step, ddp", "after_a_failed_step, fsdp", "sparse_table_on_one_rank"])
def test_a_step_is_right(cases, case):
    assert cases[case][0] < 1e-6


def test_fsdp_gathers_in_bf16_and_leaves_the_inputs_alone(cases):
    expected = {
        "input": "torch.float32",
        "weight": "torch.bfloat16",
        "unmoved": [],
        "are_alike": True,
        "autocast": False,
    }
    assert cases["gathered_in_bf16"] == [expected] * 2


@pytest.mark.parametrize(("layout", "runs"), [("ddp", 6), ("fsdp", 12), ("tensor", 6), ("pipeline", 2)])
def test_units_are_compiled_and_their_checkpoint_loads_uncompiled(cases, layout, runs):
    # Three units and two micro-batches; under FSDP2 each unit is also recomputed, and a stage has at least one.
    for rank in cases[f"compiled, {layout}"]:
        assert rank["runs"] >= runs
        assert rank["distance"] < 1e-6


@pytest.mark.parametrize("layout", ["ddp", "zero1", "fsdp", "tensor"])
def test_a_step_waits_only_for_work_that_was_queued_before_its_last_backward_pass(cases, layout):
    # The first wait is for the previous step's norm, which has long arrived. The last copy is this step's.
    for events in cases[f"host_traffic, {layout}"]:
        assert events == ["backward", "copy", "backward", "wait", "wait", "copy", "update"]


def test_training_in_eval_mode_is_warned_of_once(cases):
    (message,) = (message for rank in cases["warnings, eval mode"] for message in rank)
    assert "model.train()" in message
    assert cases["warnings, none"] == [[], []]
