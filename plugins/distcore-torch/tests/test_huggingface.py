"""Hugging Face models in every layout by config alone, on real ranks, against one process of plain Transformers."""

import json
import os

import pytest

pytestmark = pytest.mark.framework

FSDP = {"zero_stage": 3}
TENSOR = {"model_parallel": 2}
PIPELINE = {"pipeline_stage": 2}
SPLITS = {"fsdp": FSDP, "tensor": TENSOR, "pipeline": PIPELINE}
PRELOAD = "torch.distributed.fsdp,torch.distributed.pipelining,transformers.models.llama.modeling_llama,peft"


def case(model, parallel, change=None, keywords=(), **config):
    return {"model": model, "config": {"parallel": parallel, **config}, "change": change, "keywords": dict(keywords)}


ON_TWO = {
    **{
        f"{model}, {name}": case(model, parallel)
        for model in ("llama", "qwen3", "mixtral")
        for name, parallel in ({"ddp": {}} | SPLITS).items()
    },
    **{f"lora, {name}": case("llama", parallel, "lora") for name, parallel in SPLITS.items()},
    **{f"{model}, fsdp": case(model, FSDP) for model in ("gemma2", "gpt2", "gpt_neox")},
    **{f"{model}, tensor": case(model, TENSOR) for model in ("gemma2", "granite", "phi", "phi3")},
    **{f"{model}, pipeline": case(model, PIPELINE) for model in ("gemma2", "granite", "phi")},
    "stored in bf16, fsdp": case("bf16", FSDP),
    "edited by the factory, fsdp": case("llama", FSDP, "edit"),
    "recomputed, pipeline": case("qwen3", PIPELINE, torch={"recompute": True}),
    "compiled, tensor": case("llama", TENSOR, torch={"compile": True}) | {"compiler": "aot_eager"},
    "loaded whole, fsdp": case("llama", FSDP, keywords={"weights_only": True}),
}
ON_FOUR = {
    "qwen3, fsdp x tensor": case("qwen3", FSDP | TENSOR),
    "qwen3, fsdp x pipeline": case("qwen3", FSDP | PIPELINE),
    "mixtral, tensor x pipeline": case("mixtral", TENSOR | PIPELINE),
    "four stages": case("deep", {"pipeline_stage": 4}),
    "mixtral, fsdp on more ranks than experts": case("mixtral", FSDP),
}
IN_BF16 = {"mixed precision, fsdp": case("gemma2", FSDP, precision="bf16")}
COMPILED = {
    name: case("llama", parallel, torch={"compile": True, "recompute": name == "fsdp"})
    for name, parallel in ({"ddp": {}} | SPLITS).items()
}
REFUSED = {
    "the tp_plan of GPT2LMHeadModel does not say": case("gpt2", TENSOR),
    "the pp_plan of GPT2LMHeadModel does not name": case("gpt2", PIPELINE),
    "num_key_value_heads is 1": case("one head", TENSOR),
    "beside model.layers.0.self_attn.q_layernorm.weight": case("phi with norms", TENSOR),
}


@pytest.fixture(scope="module")
def tuned(launch):
    on_two = launch(
        "pretrained_models.py", 2, json.dumps(ON_TWO | IN_BF16 | REFUSED), "torch", flags=("--preload", PRELOAD)
    )
    return on_two | launch("pretrained_models.py", 4, json.dumps(ON_FOUR), "torch", flags=("--preload", PRELOAD))


def assert_same_as_one_process(ranks):
    main = ranks[0]
    assert main.get("refusal") is None
    assert main["difference"] < 1e-6
    for rank in ranks:
        assert rank["losses"] == pytest.approx(main["expected"], rel=2e-6)


@pytest.mark.same_answer
@pytest.mark.parametrize("name", ON_TWO | ON_FOUR)
def test_the_export_has_the_weights_of_one_plain_process(tuned, name):
    assert_same_as_one_process(tuned[name])
    assert len(tuned[name][0]["warnings"]) == ("loaded whole" in name)


@pytest.mark.same_answer
@pytest.mark.skipif(
    not {"DISTCORE_TEST_GPUS", "DISTCORE_TEST_INDUCTOR"} & os.environ.keys(),
    reason="inductor takes minutes on a CPU; set DISTCORE_TEST_INDUCTOR=1, or use the gpu session",
)
@pytest.mark.timeout(0)  # the launch has its own
@pytest.mark.parametrize("name", COMPILED)
def test_a_model_compiled_by_inductor_has_the_weights_of_one_plain_process(launch, name):
    cases = json.dumps({name: COMPILED[name]})
    ranks = launch("pretrained_models.py", 2, cases, "torch", flags=("--preload", PRELOAD), timeout=900)[name]
    assert_same_as_one_process(ranks)
    assert all(rank["kernels"] for rank in ranks)


@pytest.mark.parametrize(
    "name", ["llama, fsdp", "mixtral, fsdp", "lora, fsdp", "stored in bf16, fsdp", "llama, tensor"]
)
def test_each_rank_reads_only_its_share(tuned, name):
    shares = [rank["read"] for rank in tuned[name]]
    assert shares == pytest.approx([0.5, 0.5], abs=0.13 if "mixtral" in name else 0.01)  # 3 experts split as 2 and 1


def test_mixed_precision_starts_from_the_unrounded_weights_and_stays_near(tuned):
    main = tuned["mixed precision, fsdp"][0]
    assert main["loaded"] == 0
    assert main["losses"] == pytest.approx(main["expected"], rel=0.01)
    assert 1e-6 < main["difference"] < 0.01


def test_each_stage_reads_only_its_layers(tuned):
    assert [rank["read"] for rank in tuned["llama, pipeline"]] == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_keyword_that_needs_the_whole_model_is_named(tuned):
    assert "only from_pretrained() applies weights_only" in tuned["loaded whole, fsdp"][0]["warnings"][0]


def test_an_export_is_shards_or_an_adapter(tuned):
    assert {"config.json", "model.safetensors.index.json"} < set(tuned["llama, fsdp"][0]["files"])
    assert tuned["lora, fsdp"][0]["files"] == ["README.md", "adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_plans_do_not_cover_is_refused_by_name(tuned, message):
    assert all(message in rank["refusal"] for rank in tuned[message])


@pytest.mark.parametrize("parallel", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
@pytest.mark.usefixtures("rehearsable")
def test_a_rehearsal_needs_only_the_config(cli, scripts, tmp_path, parallel):
    config = {"model_type": "llama", "vocab_size": 128000, "hidden_size": 512, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 512}))
    flags = ("--set", "backend=torch", "--set", f"parallel={json.dumps(parallel)}", "--set", "batch.micro_size=4")
    done = cli("rehearse", "--json", "-n", 2, *flags, scripts / "pretrained_steps.py", tmp_path, timeout=500)
    report = json.loads(done.stdout)
    assert report["ok"]
    assert report["parts"]["parameters"] == pytest.approx(128000 * 512 * 4, rel=0.05)
    assert report["peak_bytes"] < 4 * 2048 * 128000 * 4, "a micro-batch's logits alone would be larger"


def test_no_rank_holds_more_than_its_share_and_one_tensor(launch, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory is returned, and cannot hide a peak
    constant = 24 << 20
    results = launch("pretrained_memory.py", 2, json.dumps(SPLITS | {"ddp": {}}), flags=("--preload", PRELOAD))
    for name, ranks in results.items():
        for rank in ranks:
            assert name == "ddp" or rank["share"] + rank["largest"] + constant < 0.7 * rank["whole"]
            assert 0.9 * rank["share"] < rank["loading"] < rank["share"] + rank["largest"] + constant
            assert rank["export"] < rank["largest"] + constant
