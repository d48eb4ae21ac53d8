"""Each backend's example, which every cluster must train unchanged on two ranks, and what it must come to."""

import math
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def number(pattern, output):
    match = re.search(pattern, output)
    assert match, output
    return float(match[1])


@dataclass(frozen=True)
class Example:
    """One that ends with the loss of a lone process. ``result`` finds the loss, with ``{}`` for the number of ranks."""

    virtualenv: str
    script: Path
    result: str

    @property
    def config(self):
        return self.script.with_suffix(".yaml")

    def command(self, folder):
        return [str(self.script)]

    def loss_alone(self, python, folder):
        environ = {**os.environ, "OMP_NUM_THREADS": "1", "DISTCORE_CONFIG": str(self.script.with_suffix(".yaml"))}
        command = [python, *self.command(folder / "alone")]
        done = subprocess.run(command, env=environ, cwd=folder, capture_output=True, text=True, timeout=300)
        return number(self.result.format(1), done.stdout + done.stderr)

    def assert_trained(self, outputs, python, folder):
        losses = [number(self.result.format(2), output) for output in outputs]
        assert losses == [pytest.approx(self.loss_alone(python, folder), abs=1e-4)] * len(outputs)


class Unsaved(Example):
    """Each run of it must train from the start, so it keeps no checkpoint."""

    def command(self, folder):
        return [str(self.script), "--checkpoint="]


class Sharded(Example):
    """DeepSpeed's stage 3 on the cluster, against the torch backend in one process."""

    config = EXAMPLES / "torch/deepspeed.yaml"

    def command(self, folder):
        return [str(self.script), f"--checkpoint={folder / 'checkpoint'}"]

    def assert_trained(self, outputs, python, folder):
        super().assert_trained(outputs, python, folder)
        assert any(folder.glob("checkpoint/save-*/state/__1_0.distcp"))


class Shuffled(Example):
    """Its batches depend on the number of ranks, so it is held to its accuracy."""

    def assert_trained(self, outputs, python, folder):
        assert min(number(self.result.format(2), output) for output in outputs) > 90


class Asynchronous(Example):
    def command(self, folder):
        return [str(self.script), "--steps=2000"]

    def assert_trained(self, outputs, python, folder):
        for output in outputs:
            assert number(self.result.format(2), output) < number(r"first loss ([\d.]+)", output) / 2


LIGHTNING = Shuffled("lightning", EXAMPLES / "lightning/digits.py", r"held-out digits: ([\d.]+)% \({} processes\)")
DEEPSPEED = Sharded("deepspeed", EXAMPLES / "torch/train.py", r"test loss ([\d.]+) after 30 steps")
PADDLE = Unsaved("paddle", EXAMPLES / "paddle/collective.py", r"final loss ([\d.]+) on {} rank")
MINDSPORE = Unsaved("mindspore", EXAMPLES / "mindspore/data_parallel.py", r"world {}: .* final loss ([\d.]+)")
SERVERS = Asynchronous("paddle-ps", EXAMPLES / "paddle/click_model.py", r"final loss ([\d.]+) on {} trainer")
#: Those that any rank launcher can start. Only ``distcore run`` starts servers.
COLLECTIVE = (LIGHTNING, DEEPSPEED, PADDLE, MINDSPORE)


def each_of(*examples):
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.virtualenv)


def plain_weights():
    """The 20 steps of examples/ddp/train.py on whole batches, with no framework."""
    rows = [[math.sin(row * column) for column in (1, 2, 3)] for row in range(24)]
    weights = [0.0] * 3
    truth = [0.5, -0.25, 0.125]
    for _ in range(20):
        errors = [sum(x * (w - t) for x, w, t in zip(row, weights, truth, strict=True)) for row in rows]
        slopes = [2 * sum(error * row[n] for error, row in zip(errors, rows, strict=True)) / 24 for n in range(3)]
        weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]
    return weights
