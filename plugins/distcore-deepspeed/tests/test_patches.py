"""Another release of DeepSpeed gives an error, and never a job that trains wrongly."""

import re

import pytest
from zero_layouts import layout

pytestmark = pytest.mark.framework

#: What distcore assigns, by its owner and its name, with a layout in which it does so.
PATCHED = {
    "engine.allreduce_gradients": layout(0),
    "engine._take_model_step": layout(0),
    "optimizer.overlap_comm": layout(1),
    "optimizer.use_grad_accum_attribute": layout(1),
    "optimizer.process_gradients": layout(2),
    "optimizer.overlapping_partition_gradients_reduce_epilogue": layout(2),
    "optimizer.finalize_gradient_accumulation_boundary": layout(2),
    "optimizer.custom_loss_scaler": layout(2),
    "optimizer.external_loss_scale": layout(2),
    "optimizer.unscale_and_clip_grads": layout(2),
    "optimizer.overflow": layout(2),
    "optimizer.check_grad_overflow": layout(2, "cpu"),
    "optimizer.check_overflow": layout(2, "cpu"),
    "optimizer.update_offload_overflow_tracker": layout(2, "cpu"),
    "engine._is_gradient_accumulation_boundary": layout(2, "cpu"),
    "optimizer.reduce_ready_partitions_and_remove_grads": layout(3),
    "optimizer._partition_all_parameters": layout(3),
    "optimizer._leaf_module_hooks": layout(3),
    "optimizer._can_copy_back_from_cpu_adam": layout(3),
    "optimizer.swap_optimizer": layout(3),
    "offload.pre_sub_module_forward_function": layout(3),
    "offload.pre_sub_module_backward_function": layout(3),
    "offload.post_sub_module_forward_function": layout(3),
    "coordinator.fetch_sub_module": layout(3),
    "coordinator.reset_step": layout(3),
}
#: What has stopped working, with its layout and what the Engine's check then says.
BROKEN = {
    "no parameter counts as used": (layout(2) | {"precision": "bf16"}, "has not moved on rank"),
    "gradients are not averaged": (layout(0), "on rank 1 differs from rank 0"),
    "weights are not gathered": (layout(1), "on rank 1 differs from rank 0"),
    "master weights are not copied back": (
        layout(3) | {"precision": "bf16"},
        "differs from its master weights on rank",
    ),
}
UNTESTED = ("0.19.9", "0.21.0", "1.20.0")


@pytest.fixture(scope="module")
def results(launch):
    cases = {
        "allowed": ["on_another_release", {"version": "0.21.0", "is_allowed": True}],
        "a patch release": ["on_another_release", {"version": "0.20.9+abc"}],
    }
    for version in UNTESTED:
        cases[version] = ["refusal", {"action": "on_another_release", "version": version}]
    for target, config in PATCHED.items():
        owner, name = target.split(".")
        cases[target] = ["refusal", {"action": "without_a_name", "config": config, "owner": owner, "name": name}]
    for kind, (config, _) in BROKEN.items():
        cases[kind] = ["refusal", {"action": "with_a_breakage", "config": config, "kind": kind}]
    return launch(2, cases)


@pytest.mark.parametrize("target", PATCHED)
def test_a_patch_of_a_renamed_attribute_raises(results, target):
    _, name = target.split(".")
    for message in results[target]:
        assert f".{name}, which distcore depends on" in message


@pytest.mark.parametrize("kind", BROKEN)
def test_the_engines_check_catches_what_has_stopped_working_under_its_old_name(results, kind):
    _, finding = BROKEN[kind]
    for message in results[kind]:
        assert finding in message
        assert re.search(r"\b0\.(left|right)\b", message), "it does not name the first parameter"


@pytest.mark.parametrize("version", UNTESTED)
def test_an_untested_minor_release_is_refused_with_the_ways_on(results, version):
    for message in results[version]:
        assert f"this is {version}; run pip install 'deepspeed==0.20.*'" in message
        assert "DISTCORE_ALLOW_UNTESTED_DEEPSPEED=1" in message


@pytest.mark.parametrize("case", ["allowed", "a patch release"])
def test_the_variable_or_a_patch_release_trains(results, case):
    assert results[case][0] < 1e-6
