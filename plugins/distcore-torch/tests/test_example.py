"""examples/torch, as its docstring runs it."""

import re
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "torch"


@pytest.mark.framework
def test_ends_with_one_loss_whether_or_not_it_changes_layout_on_the_way(cli, tmp_path):
    def train(ranks, folder, steps, *settings):
        flags = ["-n", ranks, "-c", EXAMPLE / "train.yaml", "--preload", "torch._dynamo,torch.distributed.checkpoint"]
        flags += [f"--set=parallel.{setting}" for setting in settings]
        script = [EXAMPLE / "train.py", "--checkpoint", tmp_path / folder, "--steps", steps]
        output = cli("run", *flags, "--set=resources.accelerator=cpu", *script).stdout
        assert steps < 10 or "samples/s" in output
        return float(re.findall(rf"test loss (\S+) after {steps} steps", output)[0])

    straight = train(1, "straight", 20)
    assert train(2, "moved", 7, "zero_stage=3") > straight
    assert train(4, "moved", 20, "model_parallel=2", "pipeline_stage=2") == pytest.approx(straight, abs=1e-4)
    assert straight < 1
