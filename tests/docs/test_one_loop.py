"""examples/one_loop on every backend: stopped on two ranks, resumed on one, and compared with plain PyTorch."""

import json
import subprocess

import pytest
from pages import ROOT

from distcore.testing import weight_difference

pytestmark = pytest.mark.framework

EXAMPLE = ROOT / "examples/one_loop"
READ = "import json, sys, numpy; print(json.dumps({k: v.tolist() for k, v in numpy.load(sys.argv[1]).items()}))"
PLAIN = """
import json, numpy, torch, on_torch
from distcore.training.data.order import Permutation

generator = numpy.random.default_rng(0)
inputs = generator.normal(size=(150, 8)).astype("float32")
data = on_torch.make_dataset(inputs, numpy.sin(inputs[:, :2] + inputs[:, 2:4]))
shapes = {"w1": (16, 8), "b1": (16,), "w2": (2, 16), "b2": (2,)}
first = {name: generator.normal(scale=0.3, size=shape).astype("float32") for name, shape in shapes.items()}
model = on_torch.make_model(first)
optimizer = on_torch.make_optimizer(model)
for epoch in range(3):
    order = Permutation(125, f"0/{epoch}")
    for rows in torch.tensor([order[place] for place in range(125)]).split(16):
        optimizer.zero_grad()
        on_torch.loss_fn(model, *data[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
states = [{k: v.tolist() for k, v in state.items()} for state in (on_torch.read_weights(model.state_dict()), first)]
print(json.dumps([*states, on_torch.loss_fn(model, *data[125:]).item()]))
"""


def output_of(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def plain(python_with):
    return json.loads(output_of(python_with("torch"), "-c", PLAIN, cwd=EXAMPLE))


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        ("torch", ["--strategy=fsdp", "--preload=torch._dynamo"]),
        ("deepspeed", ["--strategy=ddp", "--preload=deepspeed"]),
        ("lightning", ["--strategy=fsdp2", "--preload=lightning_fabric"]),
        ("paddle", ["--set=parallel.zero_stage=1"]),
        ("mindspore", ["--strategy=ddp"]),
    ],
    ids=["torch", "deepspeed", "lightning", "paddle", "mindspore"],
)
def test_the_same_loop_gives_the_same_weights(backend, flags, plain, python_with, tmp_path):
    python = python_with(backend)
    (expected, initial, held_out_loss) = plain
    run = (python, "-m", "distcore", "run", "--backend", backend, *flags, "-c", EXAMPLE / "train.yaml")
    assert "samples/s" in output_of(*run, "-n", "2", EXAMPLE / "train.py", "--stop-at=11", cwd=tmp_path)
    output = output_of(*run, "-n", "1", EXAMPLE / "train.py", cwd=tmp_path)
    assert "step 10:" not in output, "it started again"
    assert float(output.partition("held-out loss ")[2].split()[0]) == pytest.approx(held_out_loss, abs=2e-6)
    weights = json.loads(output_of(python, "-c", READ, "checkpoint/weights.npz", cwd=tmp_path))
    assert weight_difference(weights, expected, initial) < 1e-6
