"""``check`` knows which layouts only a loop of the script's own can apply."""

import pytest

SCRIPT = "import distcore\nwith distcore.get_strategy() as strategy:\n    strategy.engine(model)\n"


@pytest.mark.parametrize(
    ("backend", "key", "words"),
    [
        ("deepspeed", "context_parallel", "the Engine cannot apply context_parallel"),
        ("paddle", "context_parallel", "Paddle's Engine has data parallelism"),
        ("mindspore", "expert_parallel", "MindSpore has no Engine"),
    ],
)
def test_a_layout_that_the_engine_lacks_is_shown_and_fails_on_request(cli, backend, key, words):
    flags = ["--backend", backend, "-n", 4, f"--set=parallel.{key}=2"]
    assert words in cli("check", *flags).stdout
    assert words in cli("check", "--engine", *flags, code=1).stdout.partition("error: ")[2]


def test_torchs_engine_has_every_degree(cli):
    degrees = [f"--set=parallel.{key}_parallel=2" for key in ("context", "expert", "model")]
    assert "engine" not in cli("check", "--engine", "--backend", "torch", "-n", 8, *degrees).stdout


def test_run_refuses_an_engine_script_before_it_starts(cli, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    done = cli("run", "--backend", "deepspeed", "-n", 2, "--set=parallel.context_parallel=2", script, code=None)
    assert "the Engine cannot apply context_parallel" in done.stderr
    assert "[rank" not in done.stderr
