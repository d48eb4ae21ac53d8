"""distcore rehearse, against peaks that were measured on an H200 and against arithmetic."""

import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "scripts" / "to_rehearse.py"
#: Rank 0 of plain torch 2.11 with a fake process group: fp32 weights, default AdamW, two steps.
MEASURED = [json.loads(line) for line in Path(__file__).with_name("h200_peaks.jsonl").read_text().splitlines()]
GIB = 2**30
WEIGHTS = 2 * GIB  # of to_rehearse.py


@pytest.fixture
def rehearse(cli, tmp_path):
    (tmp_path / "best.pt").write_text("the user's own")

    def run(*arguments, code=0, **settings):
        flags = [f"--set={key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()]
        report = json.loads(cli("rehearse", "--json", *flags, *arguments, code=code, cwd=tmp_path, timeout=500).stdout)
        assert report["ok"] == (code == 0)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"best.pt": "the user's own"}
        return report

    return run


@pytest.mark.framework
@pytest.mark.parametrize("case", [MEASURED[0], MEASURED[3], MEASURED[10]], ids=lambda case: case["model"])
def test_the_peak_is_the_one_that_was_measured(rehearse, case):
    """Attention in fp32, FSDP2 and dropout. benchmarks/rehearsal.py has all eleven."""
    report = rehearse(
        *("-n", case["world"], SCRIPT.with_name("causal_lm.py"), json.dumps(case["config"]), case["length"]),
        backend="torch",
        precision=case["precision"],
        batch__micro_size=case["micro_size"],
        parallel__zero_stage=case["zero_stage"],
        torch__cast_parameters=case["cast_parameters"],
    )
    assert report["peak_bytes"] / GIB == pytest.approx(case["allocated_gib"], rel=0.03)
    assert sum(report["parts"].values()) == report["peak_bytes"]


@pytest.mark.framework
@pytest.mark.parametrize(
    ("parallel", "ranks", "parameters", "optimizer"),
    [
        ({"zero_stage": 1}, [0], 1, 1 / 8),
        ({"zero_stage": 3, "offload": "cpu"}, [0], 0, 0),
        ({"zero_stage": 3, "shard_size": 2, "model_parallel": 2}, [0], 1 / 4, 1 / 4),
        ({"pipeline_stage": 2}, [0, 4], 1 / 2, 1 / 2),
    ],
    ids=["zero1", "offload", "hsdp and tensor", "pipeline"],
)
@pytest.mark.usefixtures("rehearsable")
def test_each_layout_holds_its_share(rehearse, parallel, ranks, parameters, optimizer):
    report = rehearse("-n", 8, SCRIPT, parallel=parallel, batch__global_size=64)
    assert [rank["rank"] for rank in report["ranks"]] == ranks
    for rank in report["ranks"]:
        assert rank["parts"]["parameters"] == WEIGHTS * parameters
        assert rank["parts"]["optimizer"] == pytest.approx(WEIGHTS * optimizer, abs=2**20)


@pytest.mark.framework
def test_a_job_that_does_not_fit_gets_flags_that_do(rehearse):
    flags = ("--device-memory", "12GiB", "--backend", "torch", "--strategy", "ddp", "-n", 2)
    batch = {"global_size": 128, "micro_size": 64}
    report = rehearse(*flags, SCRIPT, code=1, batch=batch)
    assert [finding["code"] for finding in report["findings"]] == ["does-not-fit"]
    assert report["parts"]["gradients"] >= WEIGHTS
    first = report["suggestions"][0]
    assert "parallel.offload" not in first["set"]
    assert first["set"]["batch.micro_size"] * first["set"]["batch.accumulation"] == 64
    assert (
        rehearse(*flags[:2], *first["flags"], *flags[2:], SCRIPT, **{"batch.global_size": 128})["peak_bytes"]
        == first["peak_bytes"]
    )


@pytest.mark.framework
@pytest.mark.parametrize(
    ("model", "length", "key"),
    [("llama", 32768, "parallel.context_parallel"), ("mixtral", 128, "parallel.expert_parallel")],
)
def test_long_rows_and_many_experts_get_the_layout_that_splits_them(rehearse, splits_experts, model, length, key):
    if model == "mixtral" and not splits_experts:
        pytest.skip("this Transformers has no expert dispatch")
    config = {"model_type": model, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 8, "vocab_size": 64}
    memory = "4GiB" if model == "llama" else "1.5GiB"
    script = SCRIPT.with_name("long_rows.py")
    arguments = ("--device-memory", memory, "-n", 2, script, json.dumps(config), length)
    report = rehearse(*arguments, code=1, backend="torch", batch={"global_size": 2, "micro_size": 1})
    assert any(suggestion["set"].get(key) == 2 for suggestion in report["suggestions"]), report


@pytest.mark.framework
@pytest.mark.parametrize(
    ("mistake", "code", "words"),
    [
        ("shape", "script-failed", "4097"),
        ("plan", "invalid-value", "no submodule matches '*.dwon'"),
        ("branch", "needs-real-values", "item()"),
        ("mask", "needs-real-values", "depends on a tensor's values"),
        ("cuda", "needs-real-device", "uses CUDA directly"),
        ("check", "script-failed", "needs a GPU"),
        ("backend", "no-rehearsal", "the backend deepspeed"),
    ],
)
def test_a_mistake_is_reported_with_its_line(rehearse, mistake, code, words):
    split = 2 if mistake == "plan" else 1
    report = rehearse("-n", 2, SCRIPT, mistake, code=1, batch__global_size=4, parallel__model_parallel=split)
    (finding,) = report["findings"]
    lines = SCRIPT.read_text().splitlines()
    assert finding["code"] == code
    assert finding["file"] == str(SCRIPT)
    assert report["peak_bytes"] is None
    assert words in finding["message"]
    assert ("would fail here too" in finding["hint"]) == (mistake == "shape")
    assert lines[finding["line"] - 1].endswith(f"# line: {mistake}")


@pytest.mark.framework
def test_a_script_reads_back_its_saves_and_is_told_where_it_stopped(rehearse):
    """The script also asserts that its packed rows' masks take up no real memory."""
    script = SCRIPT.with_name("to_rehearse_saves.py")
    report = rehearse("--device-memory", "80GiB", "-n", 2, script, backend="torch", batch__global_size=2)
    line = script.read_text().splitlines()[report["stopped_at"]["line"] - 1]
    assert line.endswith("# line: step")
    assert report["parts"]["activations"] > GIB
    assert "the rest of the script was not rehearsed" in report["findings"][-1]["message"]


@pytest.mark.framework
@pytest.mark.parametrize("loop", ["trainer", "plain"])
def test_a_script_without_an_engine_is_not_blamed(rehearse, loop):
    report = rehearse("-n", 2, SCRIPT.with_name("without_an_engine.py"), loop, code=1, backend="torch")
    (finding,) = report["findings"]
    assert finding["code"] == "no-steps"
    assert "the job itself may be fine" in finding["hint"]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--backend", "paddle"], "no-rehearsal"),
        (["-n", "6", "--set", "parallel.model_parallel=4"], "world-mismatch"),
        (["-n", "gpu"], "invalid-flag"),
    ],
)
def test_what_needs_no_run_is_refused_at_once(rehearse, flags, code):
    assert [finding["code"] for finding in rehearse(*flags, SCRIPT, code=1)["findings"]] == [code]


def test_a_size_needs_its_unit(cli):
    assert "such as 80GiB" in cli("rehearse", "--device-memory", "80", SCRIPT, code=2).stderr
