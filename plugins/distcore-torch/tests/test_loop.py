"""The Engine beyond step(): other loops, precisions, odd models, and mistakes."""

import pytest

import distcore

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def cases(launch):
    return launch("loop.py", 2)


@pytest.mark.parametrize("layout", ["ddp", "zero1", "fsdp", "tensor"])
def test_a_loop_of_backward_and_update_gives_the_same_weights(cases, layout):
    for rank in cases[f"own loop, {layout}"]:
        assert rank["distance"] < 1e-6
        assert rank["losses"] == pytest.approx(rank["expected_losses"], rel=1e-6)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_means_are_weighed_by_their_samples(cases, layout):
    for rank in cases[f"means, {layout}"]:
        assert rank["distance"] < 1e-6
        assert rank["was_split"]
        assert rank["evaluation"] == pytest.approx(rank["expected_evaluation"], rel=1e-6)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "torch.bfloat16"), ("fp16", "torch.float16")])
def test_mixed_precision_stays_near_fp32(cases, layout, precision, dtype):
    main, last = cases[f"{precision}, {layout}"]
    is_gathered_in_half = precision == "bf16" and layout == "fsdp"
    weights_type = dtype if is_gathered_in_half else "torch.float32"
    assert last["types"] == [f"in {weights_type}", dtype]
    assert 1e-6 < main["distance"] < 0.01
    assert main["norm"] == pytest.approx(main["expected_norm"], rel=0.02)
    overflows = [True] if precision == "fp16" else []  # its first step is made to
    assert main["skipped"] == last["skipped"] == [*overflows, False, False]
    assert main["scheduled"] == 2


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_a_trial_pass_before_prepare_leaves_no_trace(cases, layout):
    assert cases[f"tried, {layout}"][0] < 1e-6


def test_fsdp_can_gather_in_fp32(cases):
    assert cases["cast"][0]["types"] == ["in torch.float32", "torch.bfloat16"]
    assert cases["cast"][0]["distance"] < 0.01


@pytest.mark.parametrize("layout", ["ddp", "zero1", "fsdp"])
def test_scalar_unused_and_thawed_parameters(cases, layout):
    assert cases[f"odd, {layout}"][0] < 1e-6


def test_a_factory_takes_memory_on_one_rank_and_leaves_seeded_ranks_alike(cases):
    main, other = cases["factory_memory"]
    assert main["real"] == [860]
    assert other["real"] == [0]
    assert len({*main["draws"], *other["draws"]}) == 1


def test_a_factory_may_read_its_weights(cases):
    assert cases["factory_that_reads_its_weights"][0] == 0


def test_a_tensor_group_drops_the_same_units(cases):
    first, second = cases["dropout_in_a_tensor_group"]
    assert first == second


def test_a_pipelines_probe_leaves_no_trace_in_buffers(cases):
    assert cases["batch_norm_in_a_pipeline"][0] < 1e-6


def test_a_batch_of_nothing_but_padding_does_no_harm(cases):
    assert cases["no_weight"] == [{"loss": 0, "distance": 0, "evaluates_to_nan": True}] * 2


def test_the_sampler_splits_by_data_rank(cases):
    first, second = cases["samplers"]
    assert first == {"padded": [0, 2, 4], "unpadded": [0, 2, 4], "in a tensor group": [0, 1, 2]}
    assert second == {"padded": [1, 3, 0], "unpadded": [1, 3], "in a tensor group": [0, 1, 2]}


@pytest.mark.parametrize("axis", ["context", "expert"])
def test_context_and_experts_are_mesh_axes_and_need_a_model_that_names_its_parts(cases, axis):
    for total, refusal in cases[axis]:
        assert total == 2
        assert f"parallel.{axis}_parallel" in refusal


@pytest.mark.parametrize("layout", ["fsdp", "pipeline"])
def test_export_gives_a_file_that_safetensors_loads(cases, layout):
    assert cases[f"export, {layout}"] == [{"files": ["model.safetensors"], "distance": 0}] * 2


def test_a_mistake_is_named_on_every_rank(cases):
    for rank in cases["refusals"]:
        assert {words: message for words, message in rank.items() if words not in (message or "")} == {}


def test_a_stage_may_be_frozen_or_begin_in_place(cases):
    assert max(cases["awkward_stages"][0]) < 1e-6


def test_tied_weights_may_be_split_together(cases):
    main = cases["split_vocabulary"][0]
    assert main["distance"] < 1e-6
    assert main["rows"] == 11


def test_recomputes_a_transformers_model_that_keeps_a_cache():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    def sgd(model):
        return torch.optim.SGD(model.parameters())

    def gradient_norm(**keywords):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=10, use_cache=True))
        with distcore.get_strategy("torch", {"strategy": "fsdp"}) as strategy:
            engine = strategy.prepare(model, sgd, lambda model, batch: model(**batch).loss, **keywords)
            engine.step(dict.fromkeys(("input_ids", "labels"), torch.arange(10).view(2, 5)))
            return engine.grad_norm

    assert gradient_norm(recompute=True) == pytest.approx(gradient_norm(), rel=1e-6)
