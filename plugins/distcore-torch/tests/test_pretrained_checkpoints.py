"""Saves that refer to a pretrained model's files, and exports of Transformers and PEFT models."""

import pytest

pytestmark = pytest.mark.framework

EXACT = 1e-6


@pytest.fixture(scope="module")
def cases(launch, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        by_rank = launch("pretrained_checkpoints.py", 2, tmp_path_factory.mktemp("pretrained"))
    return {name: results[0] for name, results in by_rank.items()}


@pytest.mark.parametrize("name", ["lora from ddp", "lora from fsdp"])
def test_a_lora_save_refers_to_its_base_model_and_resumes_from_any_copy_of_it(cases, name):
    result = cases[name]
    assert len(result["stored"]) == 4, "two matrices, and the momentum of each"
    assert all(".lora_" in key for key in result["stored"])
    assert result["difference"] < EXACT
    assert "have changed since" in result["refusal"]
    assert result["edit_difference"] == 0, "a frozen weight that the script has edited is saved"


@pytest.mark.parametrize(("name", "dtype"), [("tied", "float32"), ("experts", "bfloat16"), ("adapter", "float32")])
def test_the_command_exports_what_the_engine_would_have(cases, name, dtype):
    assert cases[name] == {"differing": [], "types": [f"torch.{dtype}"], "loaded_as": f"torch.{dtype}"}


def test_an_export_spares_the_base_model_and_replaces_an_adapter(cases):
    result = cases["into_used_folders"]
    assert all("holds the pretrained model" in refusal for refusal in result["refusals"])
    assert result["is_base_whole"]
    assert result["files"] == ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert result["modes"] == [True]


def test_an_interrupted_export_leaves_the_old_model_or_the_new(cases):
    result = cases["interrupted_exports"]
    assert result["found"] == sorted(result["found"], reverse=True)
    assert set(result["found"]) == {"old", "new"}
    shards = [name for name in result["files"] if name.endswith(".safetensors")]
    assert shards == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def test_copies_of_a_model_that_differ_between_nodes_are_refused(cases):
    refusals = cases["copies_on_each_node"]
    assert refusals["same"] is None
    assert "rank 1's copy of" in refusals["other weights"]
    assert "rank 1's copy of" in refusals["other config"]


def test_every_rank_reads_the_commit_that_rank_0_has_resolved(cases):
    assert cases["caches_of_different_ages"] == 0


@pytest.mark.parametrize("name", ["bf16 under ddp", "bf16 under fsdp", "bf16 by from_pretrained"])
def test_an_fp32_job_gets_the_model_that_from_pretrained_makes_in_fp32(cases, name):
    assert cases[name] < EXACT
