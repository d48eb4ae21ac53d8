"""generate() gives one plain process's tokens, however the ranks' work differs."""

import pytest

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def cases(launch):
    return launch("generation.py", 2)


@pytest.mark.parametrize(
    "case",
    [
        *(f"llama, {layout}" for layout in ("ddp", "zero2", "zero3", "tensor")),
        *(f"{model}, zero3" for model in ("lora", "t5", "whisper")),
        "lora, zero2",
        "synced, ddp",
        "row by row, zero3",
        "by hand, zero3",
    ],
)
def test_each_rank_gets_its_own_tokens(cases, case):
    for rank in cases[case]:
        assert rank["results"]
        assert rank["results"] == rank["expected"]


@pytest.mark.parametrize("model", ["lora", "t5"])
def test_a_script_may_generate_between_steps(cases, model):
    for rank in cases[f"between steps, {model}"]:
        assert rank["results"] == rank["expected"]
        assert rank["distance"] < 1e-6


def test_ranks_that_finish_apart_meet_at_the_scripts_own_collective(cases):
    lengths_by_rank = [6, 9]
    for results in cases["collective"]:
        assert results == [lengths_by_rank]


def test_a_pipeline_refuses_to_generate(cases):
    for refusal in cases["pipeline"]:
        assert "generate() calls the model once for each token" in refusal
