"""Context and expert parallelism on real ranks, against one plain process."""

import json

import pytest

pytestmark = [pytest.mark.framework, pytest.mark.same_answer]

CONTEXT = {"context_parallel": 2}
EXPERTS = {"expert_parallel": 2}
FSDP = {"zero_stage": 3}
CLIPPED = {"gradient_clipping": 0.5}
COMPILED = {"torch": {"compile": True, "recompute": True}}
ON_TWO = {
    "context": {"model": "llama", "parallel": CONTEXT, "generates": True},
    "context, packed": {"model": "mistral", "parallel": CONTEXT | FSDP, "form": "packed", "recompute": True},
    "context, one key head": {"model": "one key head", "parallel": CONTEXT | {"zero_stage": 1}, "config": CLIPPED},
    "context, eager": {"model": "gemma2", "parallel": CONTEXT, "keywords": {"attn_implementation": "eager"}},
    "context, learned positions": {"model": "gpt2", "parallel": CONTEXT, "loss": "own"},
    "context, states reshaped": {"model": "gpt2", "parallel": CONTEXT},
    "context, states hooked": {"model": "llama", "parallel": CONTEXT, "loss": "hooked"},
    "context, LoRA": {"model": "qwen3", "parallel": CONTEXT | FSDP, "change": "lora", "recompute": "Qwen3Attention"},
    "context, two calls": {"model": "llama", "parallel": CONTEXT, "change": "checkpointing", "loss": "two calls"},
    "context, compiled": {"model": "llama", "parallel": CONTEXT | FSDP, "config": COMPILED},
    "context, sinks and routers": {"model": "gpt_oss", "parallel": CONTEXT},
    "context, own model": {"model": "own", "parallel": CONTEXT | FSDP, "loss": "own", "recompute": True},
    "context, then none": {"model": "llama", "parallel": CONTEXT | FSDP, "resume_in": {}},
    "experts": {"model": "mixtral", "parallel": EXPERTS},
    "experts, sharded": {"model": "qwen3_moe", "parallel": EXPERTS | FSDP, "config": CLIPPED, "recompute": True},
    "experts with no tokens": {"model": "unbalanced", "parallel": EXPERTS | {"zero_stage": 1}, "change": "lopsided"},
    "experts, generating": {"model": "unbalanced", "parallel": EXPERTS, "generates": True},
    "experts, then none": {"model": "mixtral", "parallel": EXPERTS | FSDP, "resume_in": {}},
    "experts and context": {"model": "mixtral", "parallel": EXPERTS | CONTEXT, "form": "packed"},
}
ON_FOUR = {
    "four context ranks": {"model": "llama", "parallel": {"context_parallel": 4}, "config": CLIPPED},
    "context and data": {"model": "mistral", "parallel": CONTEXT | FSDP, "config": CLIPPED, "form": "packed"},
    "context and tensors": {"model": "qwen3", "parallel": CONTEXT | FSDP | {"model_parallel": 2}, "config": CLIPPED},
    "context and stages": {"model": "llama", "parallel": CONTEXT | {"pipeline_stage": 2}},
    "four expert ranks": {"model": "mixtral", "parallel": {"expert_parallel": 4}, "resume_in": EXPERTS | FSDP},
    "experts and ZeRO-1": {"model": "qwen3_moe", "parallel": EXPERTS | {"zero_stage": 1}, "config": CLIPPED},
    "experts, hybrid": {"model": "gpt_oss", "parallel": EXPERTS | FSDP | {"shard_size": 2}, "config": CLIPPED},
    "experts, context and data": {"model": "mixtral", "parallel": EXPERTS | CONTEXT | FSDP, "recompute": True},
    "experts and tensors": {"model": "mixtral", "parallel": EXPERTS | FSDP | {"model_parallel": 2}, "config": CLIPPED},
    "experts and stages": {"model": "unbalanced", "parallel": EXPERTS | {"pipeline_stage": 2}, "config": CLIPPED},
}
KERNELS = ("flex_attention", "flash_attention_2")
OTHERS = {"dropout": {"dropout": True}, **{name: {"attention": name} for name in KERNELS}}
#: By the words that the refusal must have.
REFUSED = {
    "Lfm2ForCausalLM has a convolution": {"model": "lfm2", "parallel": CONTEXT},
    "MambaForCausalLM has a convolution": {"model": "mamba", "parallel": CONTEXT},
    "cannot share 3 attention heads": {"model": "three heads", "parallel": CONTEXT},
    "blocks.0 (Block) mixes tokens": {"model": "own", "parallel": CONTEXT, "loss": "own", "change": "own attention"},
    "or uses their places": {"model": "own", "parallel": CONTEXT, "loss": "own", "change": "positions"},
    "LlamaForCausalLM has no ep_plan": {"model": "llama", "parallel": EXPERTS},
    "cannot share the 3 experts": {"model": "three experts", "parallel": EXPERTS},
}


@pytest.fixture(scope="module")
def on_two(launch):
    return launch("split_models.py", 2, json.dumps(ON_TWO | REFUSED | OTHERS))


@pytest.fixture(scope="module")
def on_four(launch):
    return launch("split_models.py", 4, json.dumps(ON_FOUR))


@pytest.fixture
def ranks_of(splits_experts):
    """Each rank's result for a case. On an older Transformers, one with experts must be refused, and is skipped."""

    def look_up(results, case):
        if not splits_experts and "expert_parallel" in (ON_TWO | ON_FOUR | REFUSED)[case]["parallel"]:
            assert "needs parts of Transformers 5.27" in results[case][0]["refusal"]
            pytest.skip("this Transformers has no expert dispatch")
        return results[case]

    return look_up


def assert_same_as_one_process(ranks):
    """The figures are each step's loss and gradient norm, and then an evaluation."""
    assert ranks[0]["difference"] < 1e-6
    for rank in ranks:
        assert rank["figures"] == pytest.approx(ranks[0]["expected"], rel=1e-5)


@pytest.mark.parametrize("case", ON_TWO)
def test_two_ranks_end_like_one_process(on_two, ranks_of, case):
    assert_same_as_one_process(ranks_of(on_two, case))


@pytest.mark.parametrize("case", ON_FOUR)
def test_four_ranks_end_like_one_process(on_four, ranks_of, case):
    assert_same_as_one_process(ranks_of(on_four, case))


def test_two_ranks_each_run_the_layers_on_half_of_a_row(on_two):
    """The longest row has 13 tokens."""
    for case in ("context", "context, eager", "context, learned positions", "context, two calls"):
        assert [rank["most tokens"] for rank in on_two[case]] == [7, 7]
    assert on_two["context, own model"][0]["most tokens"] == 8  # in the trial of its first block


@pytest.mark.parametrize("case", ["context", "experts, generating"])
def test_two_ranks_generate_like_one_process(on_two, ranks_of, case):
    main, other = ranks_of(on_two, case)
    assert main["generated"] == other["generated"] == main["expected generated"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_two_ranks_use_the_models_own_attention_on_padded_and_packed_rows(on_two, kernel):
    for rank in on_two[kernel]:
        assert rank["found"] == pytest.approx([rank["expected"]] * 4, rel=1e-6)


def test_two_ranks_draw_their_own_dropout_and_recompute_the_same(on_two):
    first, second = on_two["dropout"]
    assert first["dropped"] != second["dropped"]
    assert first["recomputed"] == pytest.approx(first["kept"], rel=1e-6)


def test_two_ranks_each_read_half_of_the_experts(on_two, ranks_of):
    experts = 8  # in both layers
    numbers_in_expert = 3 * 32 * 48
    for rank in ranks_of(on_two, "experts"):
        assert rank["expert numbers read"] == experts * numbers_in_expert / 2


@pytest.mark.parametrize("words", REFUSED)
def test_two_ranks_refuse_by_name_what_they_cannot_split(on_two, ranks_of, words):
    for rank in ranks_of(on_two, words):
        assert words in rank["refusal"]
