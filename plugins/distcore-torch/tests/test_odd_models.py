"""Models that recompute re-entrantly, do things to their own weights, or have a ``to`` of their own."""

import pytest

pytestmark = pytest.mark.framework

LAYOUTS = ["ddp", "fsdp", "tensor", "pipeline"]


@pytest.fixture(scope="module")
def cases(launch):
    return launch("odd_models.py", 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_goes_to_its_device_by_its_own_method(cases, layout):
    for rank in cases[f"recurrent, {layout}"]:
        assert rank["was_moved"]
        assert rank["distance"] < 1e-6


@pytest.mark.parametrize(("with_parameters", "parameters_device"), [(True, "meta"), (False, "cpu")])
def test_only_the_parameters_of_a_model_to_split_stay_behind(with_parameters, parameters_device):
    import torch

    from distcore_torch.layout import moving

    class WithMetric(torch.nn.BatchNorm1d):
        total = torch.zeros(())

        def _apply(self, function):  # as torchmetrics does
            self.total = function(self.total)
            return super()._apply(function)

    model = torch.nn.Sequential(WithMetric(2))
    moving.to_device(model, torch.device("meta"), with_parameters=with_parameters)
    assert model[0].total.is_meta
    assert model[0].running_mean.is_meta
    assert model[0].weight.device.type == parameters_device


@pytest.mark.parametrize(
    "case", [*(f"one call, {layout}" for layout in LAYOUTS), "two calls, fsdp", "two calls, tensor"]
)
def test_reentrant_checkpointing_trains(cases, case):
    assert cases[case][0]["distance"] < 1e-6


def test_ddp_names_a_parameter_that_two_reentrant_passes_reach(cases):
    for rank in cases["two calls, ddp"]:
        assert rank["refusal"].startswith(("4.weight ", "4.bias "))
        assert "use_reentrant=False" in rank["refusal"]


@pytest.mark.parametrize("case", ["Clamped, ddp", "Reassigned, ddp", "NeverClamped, fsdp"])
def test_a_forward_pass_may_edit_a_weight(cases, case):
    assert cases[case][0]["distance"] < 1e-6


@pytest.mark.parametrize("case", ["Clamped, fsdp", "Reassigned, fsdp"])
def test_an_edit_that_fsdp2_would_lose_is_refused(cases, case):
    for rank in cases[case]:
        assert "the forward pass changes 2.weight" in rank["refusal"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
@pytest.mark.parametrize("layer", ["Masked", "Marked", "RandomFeatures", "RandomClosure", "RandomOrder"])
def test_hooks_attributes_and_random_constants_survive_the_layout(cases, layer, layout):
    assert cases[f"{layer}, {layout}"][0]["distance"] < 1e-6


def test_a_reference_to_a_parameter_that_sharding_has_replaced_is_refused(cases):
    for rank in cases["Listed, fsdp"]:
        assert "the loss uses 4.weight through a reference from before" in rank["refusal"]


@pytest.mark.parametrize(
    "case", ["Mirrored, fsdp", "Mirrored and made, fsdp", "Mirrored, tensor", "Mirrored, pipeline", "Windows, fsdp"]
)
def test_parameters_that_share_memory_are_refused_where_the_layout_would_part_them(cases, case):
    for rank in cases[case]:
        assert "2.weight and 2.back are two parameters in the same memory" in rank["refusal"]


@pytest.mark.parametrize("case", ["Mirrored, ddp", "Halves, fsdp"])
def test_other_views_train(cases, case):
    assert cases[case][0]["distance"] < 1e-6


def test_sharded_modules_keep_their_class_names(cases):
    assert cases["classes"][0] == ["Moved", "Linear", "Linear", "Marked", "Linear", "Marked"]
