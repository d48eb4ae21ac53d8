"""Hugging Face models under ZeRO-3, with the script that tunes them in torch's layouts."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.framework
SCRIPT = Path(__file__).parents[2] / "distcore-torch" / "tests" / "scripts" / "pretrained_models.py"
ZERO3 = {"parallel": {"zero_stage": 3}}
#: DeepSpeed keeps small parameters whole, which would be all of these models'.
ZERO3["deepspeed"] = {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}
IN_FP32 = {name: {"model": name, "config": ZERO3} for name in ("llama", "qwen3", "mixtral", "granite")}
IN_BF16 = {"mixed precision": {"model": "granite", "config": ZERO3 | {"precision": "bf16"}}}


@pytest.fixture(scope="module")
def tuned(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    preload = "deepspeed,transformers.models.llama.modeling_llama"
    cli("run", "-n", 2, "--preload", preload, SCRIPT, folder, json.dumps(IN_FP32 | IN_BF16), "deepspeed", timeout=900)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", IN_FP32)
def test_each_rank_reads_its_share_and_the_export_has_the_weights_of_one_plain_process(tuned, name):
    main = tuned[0][name]
    assert main["difference"] < 1e-6
    assert main["losses"] == pytest.approx(main["expected"], rel=2e-6)
    # Whole rows are read, and a row of Mixtral's is one of its 3 experts.
    assert [rank[name]["read"] for rank in tuned] == pytest.approx([0.5, 0.5], abs=0.13 if name == "mixtral" else 0.01)


def test_the_master_weights_are_not_rounded(tuned):
    main = tuned[0]["mixed precision"]
    assert main["loaded"] == 0
    assert main["losses"] == pytest.approx(main["expected"], rel=0.01)


def test_generate_gives_each_rank_its_own_tokens_however_their_work_differs(cli, scripts, tmp_path):
    preload = "deepspeed,peft,transformers.models.llama.modeling_llama"
    cli("run", "-n", 2, "--preload", preload, scripts / "generation.py", tmp_path, timeout=900)
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(results) == ["llama", "lora", "t5"]
        for model, result in results.items():
            assert result["tokens"] == result["expected"], model
