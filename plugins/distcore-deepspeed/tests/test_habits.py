"""What ordinary scripts do, in every layout, against plain PyTorch in one process. One launch runs every case.

DISTCORE_TEST_SEEDS=FIRST:COUNT draws that many cases at random, for a longer run.
"""

import os
import random

import pytest
from zero_layouts import layout

pytestmark = pytest.mark.framework

LAYOUTS = {
    "stage 0": layout(0),
    "stage 1": layout(1, round_robin_gradients=True),
    "stage 2": layout(2, parameter_alignment=True),
    "stage 3": layout(3),
    "stage 1, cpu": layout(1, "cpu"),
    "stage 2, cpu, small buckets": layout(2, "cpu", reduce_bucket_size=100),
    "stage 3, cpu, small buckets": layout(3, "cpu", reduce_bucket_size=100, sub_group_size=30),
    "pipeline": layout(0, pipeline=2),
    "stage 2, small buckets": layout(2, reduce_bucket_size=40),
    "pipeline, stage 1": layout(1, pipeline=2),
    "stage 3, all whole": layout(3, stage3_param_persistence_threshold=1000),
}
BF16 = {
    **{f"stage {stage}": layout(stage) for stage in range(4)},
    "stage 2, cpu": layout(2, "cpu"),
    "stage 1, fp32 gradients": layout(1, config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "pipeline": layout(0, pipeline=2),
}
BF16_WITH_NO_FILLERS = {name: BF16[name] for name in ("stage 0", "stage 1", "stage 1, fp32 gradients")}
OPTIMIZERS = ("adamw", "momentum", "adamw", "nadam", "momentum", "sgd", "adagrad")
NAMES = list(LAYOUTS)


def following(index):
    """Each layout resumes in the one before it. A third of them clip, which would hide a wrong scale in the rest."""
    clipping = {"gradient_clipping": 0.3 if index % 3 == 2 else None}
    first = LAYOUTS[NAMES[index]] | clipping
    second = LAYOUTS[NAMES[index - 1]] | clipping
    return {"config": first, "resumed_config": second, "optimizer": OPTIMIZERS[index % len(OPTIMIZERS)]}


def drawn(seed):
    config = random.Random(seed).choice(list(LAYOUTS.values()))
    without = ["branch", "own_loop"] if config["parallel"]["zero_stage"] == 3 else []
    if config["parallel"]["pipeline_stage"] > 1:
        without = ["stray_backward", "peek", "own_loop"]
    return {"config": config, "seed": seed, "without": without}


FIRST, COUNT = map(int, os.environ.get("DISTCORE_TEST_SEEDS", "0:8").split(":"))
SEEDS = range(FIRST, FIRST + COUNT)
REPARAMETRIZED = (
    *("spectral norm", "spectral norm by a hook", "weight norm", "weight norm by a hook", "pruning"),
    "a buffer made from a weight",
)
SCHEDULE_FREE = ("stage 0", "stage 1", "stage 2, cpu, small buckets", "stage 3, cpu, small buckets", "pipeline")
#: Each with the error that is allowed, as a share of the update. Without the scale, it would be a half.
SHORT_WINDOWS = {
    **{f"stage {stage}": (layout(stage), 1e-5) for stage in range(4)},
    **{f"bf16, {name}": (config | {"precision": "bf16"}, 0.05) for name, config in BF16_WITH_NO_FILLERS.items()},
}
#: A layout for two optimizers, and the one that resumes it.
SEVERAL = {
    "stage 0": (layout(0), layout(3)),
    "stage 2, cpu": (layout(2, "cpu"), layout(1, pipeline=2)),
    "stage 3": (layout(3), layout(0)),
    "pipeline": (layout(1, pipeline=2), layout(2)),
}
HOOKED = ("stage 0", "stage 1", "stage 2", "stage 3", "stage 3, cpu, small buckets", "stage 3, all whole")
INITIALISERS = ("zeros", "scale", "assign")
LEAF = layout(3, leaf_module={"classes": ["scenarios.Experts"]})


@pytest.fixture(scope="module")
def results(launch, tmp_path_factory):
    def path():
        return {"path": str(tmp_path_factory.mktemp("checkpoint"))}

    cases = {name: ["follow", following(index) | path()] for index, name in enumerate(NAMES)}
    cases |= {f"draw {seed}": ["drawn", drawn(seed) | path()] for seed in SEEDS}
    for name, config in BF16.items():
        cases[f"bf16, {name}"] = ["in_half_precision", {"config": config | {"precision": "bf16"}} | path()]
    cases |= {f"empty share, {name}": ["empty_share", {"config": LAYOUTS[name]}] for name in NAMES[:7]}
    for name, config in BF16_WITH_NO_FILLERS.items():
        cases[f"empty share, bf16, {name}"] = ["empty_share", {"config": config | {"precision": "bf16"}}]
    for precision in ("fp32", "bf16"):
        cases[f"large edits, {precision}"] = [
            "edits_of_a_large_layer",
            {"config": layout(2) | {"precision": precision}},
        ]
    for stage in range(4):
        cases[f"adversaries {stage}"] = ["adversaries", {"config": layout(stage)}]
    for stage in (1, 2, 3):
        cases[f"own loop {stage}"] = ["under_a_loop_of_deepspeeds", {"config": layout(stage)}]
    for name, (config, _) in SHORT_WINDOWS.items():
        cases[f"short window, {name}"] = ["a_short_window", {"config": config}]
    for stage in (2, 3):
        cases[f"teacher {stage}"] = ["teacher_and_average", {"config": layout(stage)} | path()]
    for name in ("stage 3", "pipeline"):
        cases[f"inference, {name}"] = ["load_for_inference", {"config": LAYOUTS[name]} | path()]
    for name in ("stage 2", "stage 3", "pipeline"):
        cases[f"batch norm, {name}"] = ["batch_norm", {"config": LAYOUTS[name]}]
        cases[f"nan in batch norm, {name}"] = ["a_nan_in_batch_norm", {"config": LAYOUTS[name]}]
    cases["modules, stage 2"] = ["expert_modules", {"config": layout(2)}]
    for stage in (2, 3):
        cases[f"recurrent {stage}"] = ["recurrent", {"config": layout(stage, reduce_bucket_size=100)}]
    cases["recomputed"] = ["recomputed_in_a_pipeline", {"config": layout(1, pipeline=2)}]
    for name, (config, resumed_config) in SEVERAL.items():
        cases[f"several, {name}"] = [
            "several_optimizers",
            {"config": config, "resumed_config": resumed_config} | path(),
        ]
    with_muon = {"resumed_config": layout(0), "first": "Muon"}
    cases["muon, stage 0"] = ["several_optimizers", {"config": layout(0)} | with_muon | path()]
    cases["muon, stage 2"] = ["refusal", {"action": "several_optimizers", "config": layout(2)} | with_muon | path()]
    cases["wrapped"] = ["refusal", {"action": "wrapped_optimizer", "config": layout(0)}]
    cases["penalty"] = ["refusal", {"action": "recurrent", "config": layout(3), "has_penalty": True}]
    cases["modules, leaf"] = ["expert_modules", {"config": LEAF}]
    for kind, stage in (("outside", 2), ("late", 3)):
        cases[kind] = ["refusal", {"action": "unusual_optimizers", "config": layout(stage), "kind": kind}]
    for steps, name in ((0, "stage 3"), (3, "stage 3, all whole")):
        cases[f"modules {steps}"] = ["refusal", {"action": "expert_modules", "config": LAYOUTS[name], "warm_up": steps}]
    for kind in REPARAMETRIZED:
        cases[kind] = ["reparametrized", {"config": layout(3), "kind": kind}]
    for name in ("stage 3", "stage 3, all whole"):
        for layer in (0, 2):
            cases[f"clamped {layer}, {name}"] = ["clamped_in_forward", {"config": LAYOUTS[name], "layer": layer}]
    for name in HOOKED:
        cases[f"hook, {name}"] = ["shrunk_by_a_hook", {"config": LAYOUTS[name], "through": "model"}]
    cases["hook on groups"] = ["refusal", {"action": "shrunk_by_a_hook", "config": layout(2), "through": "groups"}]
    for edit in INITIALISERS:
        cases[f"{edit} 2"] = ["initialised_late", {"config": layout(2), "edit": edit}]
        cases[f"{edit} 3"] = [
            "refusal",
            {"action": "initialised_late", "config": layout(3), "edit": edit},
        ]
    for stage in (0, 3):
        cases[f"memory {stage}"] = ["refusal", {"action": "tied_by_memory", "config": layout(stage)}]
    for name in SCHEDULE_FREE:
        cases[f"schedule-free, {name}"] = ["schedule_free", {"config": LAYOUTS[name]} | path()]
    for name, config in BF16.items():
        cases[f"moved, {name}"] = ["types_moved_to_the_device", {"config": config | {"precision": "bf16"}}]
    return launch(2, cases)


@pytest.mark.parametrize("name", NAMES)
def test_habits_give_plain_pytorchs_weights_and_resume_in_another_layout(results, name):
    distances = results[name][0]
    assert "resume" in distances
    assert {habit: distance for habit, distance in distances.items() if distance >= 1e-6} == {}


@pytest.mark.parametrize("name", NAMES[:7])
def test_a_rank_with_no_sample_adds_nothing(results, name):
    assert results[f"empty share, {name}"][0] < 1e-6


@pytest.mark.parametrize("name", BF16_WITH_NO_FILLERS)
def test_a_rank_with_no_sample_adds_nothing_in_bf16(results, name):
    assert results[f"empty share, bf16, {name}"][0] < 2e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_smallest_edit_of_a_large_layer_is_kept(results, precision):
    for undone_edits in results[f"large edits, {precision}"]:
        assert undone_edits == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_script_gives_plain_pytorchs_weights(results, seed):
    main = results[f"draw {seed}"][0]
    assert main["weights"] < 1e-6, main["script"]
    assert main["losses"] < 1e-5, main["script"]


@pytest.mark.parametrize("name", BF16)
def test_bf16_keeps_exact_master_weights(results, name):
    main = results[f"bf16, {name}"][0]
    trained = ["0.left", "0.right", "10.bias", "10.weight", "8.bias", "8.weight"]
    assert not set(main["rounded"]) & set(trained)
    assert main["step"] == trained
    assert main["a_nan_on_one_rank"] == []
    assert main["an_unused_expert"] == trained[1:]
    assert main["thaw"] == sorted([*trained, "2.bias", "2.weight"])
    assert 0.29 < main["largest"] < 0.33
    assert main["resume"] == 0


@pytest.mark.parametrize("stage", range(4))
def test_two_models_do_not_take_each_others_gradients(results, stage):
    assert results[f"adversaries {stage}"][0] < 1e-6


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_guard_corrects_an_engine_that_the_script_drives(results, stage):
    for distance, message in results[f"own loop {stage}"]:
        assert distance < 1e-6
        assert "2.weight was thawed" in message


@pytest.mark.parametrize(("stage", "held"), [(2, 36), (3, 18)])
def test_a_teacher_and_a_moving_average_need_no_optimizer(results, stage, held):
    for rank in results[f"teacher {stage}"]:
        assert rank == {"distance": pytest.approx(0, abs=1e-6), "held": held}


@pytest.mark.parametrize("name", ["stage 3", "pipeline"])
def test_an_engine_with_no_optimizer_loads_a_training_checkpoint(results, name):
    for distance in results[f"inference, {name}"]:
        assert distance == 0


@pytest.mark.parametrize("name", ["stage 2", "stage 3", "pipeline"])
def test_batch_norm_counts_real_passes_and_evaluates_as_exported(results, name):
    main = results[f"batch norm, {name}"][0]
    assert main["passes"] == [3]
    assert main["live loss"] == pytest.approx(main["exported loss"], rel=1e-6)


@pytest.mark.parametrize("name", ["stage 2", "stage 3", "pipeline"])
def test_a_skipped_step_leaves_batch_norms_statistics_as_they_were(results, name):
    changed = results[f"nan in batch norm, {name}"][0]
    assert changed == []


@pytest.mark.parametrize("name", ["stage 2", "leaf"])
def test_ranks_may_call_different_modules(results, name):
    assert results[f"modules, {name}"][0] < 1e-6


@pytest.mark.parametrize("steps", [0, 3])
def test_stage_3_names_the_modules_that_differ(results, steps):
    for message in results[f"modules {steps}"]:
        assert "rank 0 reached 0.left where rank 1 reached 0.right" in message
        assert "leaf_module" in message


@pytest.mark.parametrize("stage", [2, 3])
def test_a_gradient_may_arrive_twice(results, stage):
    assert results[f"recurrent {stage}"][0] < 1e-6


def test_a_pipeline_trains_under_reentrant_checkpointing(results):
    assert results["recomputed"][0] < 1e-6


@pytest.mark.parametrize("name", SEVERAL)
def test_two_optimizers_share_one_norm_and_resume_in_another_layout(results, name):
    near_zero = pytest.approx(0, abs=1e-6)
    assert results[f"several, {name}"][0] == {"trained": near_zero, "resumed": near_zero}


def test_muon_trains_beside_adamw_at_stage_0_and_is_refused_under_zero(results):
    # Muon rounds to bf16, so a gradient's last bit can change its update by a part in 256.
    assert results["muon, stage 0"][0]["resumed"] < 1e-3
    for message in results["muon, stage 2"]:
        assert "a flat slice of the parameters" in message
        assert "Muon" in message


def test_an_optimizer_whose_groups_cannot_be_replaced_is_refused(results):
    assert all("which Wrapper does not allow" in message for message in results["wrapped"])


def test_stage_3_explains_a_loss_that_uses_a_shard(results):
    assert all("whole only while its module runs" in message for message in results["penalty"])


def test_parameters_that_would_not_be_trained_are_refused(results):
    assert all("shape (3,) that was not a parameter of the model" in message for message in results["outside"])
    assert all("2.weight was thawed" in message for message in results["late"])


@pytest.mark.parametrize("kind", REPARAMETRIZED)
def test_stage_3_trains_a_layer_that_computes_with_its_own_weights(results, kind):
    assert results[kind][0] < 1e-6


@pytest.mark.parametrize("layer", [0, 2])
def test_stage_3_keeps_or_refuses_an_edit_in_a_forward_pass(results, layer):
    assert results[f"clamped {layer}, stage 3, all whole"][0] < 1e-6
    for message in results[f"clamped {layer}, stage 3"]:
        assert f"the forward pass changes {layer}.weight" in message


@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_after_the_optimizers_step_may_edit_the_weights(results, name):
    assert results[f"hook, {name}"][0] < 1e-6


def test_a_hook_that_would_edit_zeros_slices_is_refused(results):
    assert all("use model.parameters()" in message for message in results["hook on groups"])


@pytest.mark.parametrize("edit", INITIALISERS)
def test_an_edit_in_make_optimizer_is_kept_or_refused(results, edit):
    assert results[f"{edit} 2"][0] < 1e-6
    named = "a weight" if edit == "scale" else "2.weight"  # torch stops that edit, and does not say of which tensor
    for message in results[f"{edit} 3"]:
        assert f"it changes {named}, which has no values there" in message


@pytest.mark.parametrize("stage", [0, 3])
def test_parameters_that_share_memory_are_refused(results, stage):
    for message in results[f"memory {stage}"]:
        assert "0.weight and 2.weight are two parameters in the same memory" in message


@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_a_schedule_free_optimizers_eval_mode_reaches_the_model(results, name):
    near_zero = pytest.approx(0, abs=1e-6)
    assert results[f"schedule-free, {name}"][0] == {"loss": near_zero, "weights": near_zero, "resumed": near_zero}


@pytest.mark.parametrize("name", [name for name in BF16 if name != "stage 3"])
def test_weights_are_halved_before_they_go_to_the_device(results, name):
    for types in results[f"moved, {name}"]:
        assert types == ["torch.bfloat16"]


@pytest.mark.parametrize("name", SHORT_WINDOWS)
def test_the_guard_scales_the_next_update(results, name):
    _, allowed = SHORT_WINDOWS[name]
    assert results[f"short window, {name}"][0] < allowed
