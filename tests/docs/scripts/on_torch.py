import contextlib
import functools
import json
import os
import signal

import torch
from page import run
from torch import nn
from torch.distributed.fsdp import fully_shard  # noqa: F401
from torch.nn.functional import cross_entropy, mse_loss  # noqa: F401

import distcore

TOKENS = torch.arange(24).view(4, 6) % 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.head = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, tokens):
        return self.head(self.blocks[1](self.blocks[0](self.embed(tokens))))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batch_for(step):
    """The job is warned during its third step."""
    if step == 2:
        os.kill(os.getpid(), signal.SIGUSR1)
    return TOKENS, TOKENS


class Rows:
    """Two batches an epoch. The job is warned while it reads the second, after eight samples to know it by."""

    reads = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == 8 + 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return TOKENS[index % 4], TOKENS[index % 4]


padded_loss = run("training-loop.md", 1)["loss_fn"]

model = Network()
total = 5
assert run("launcher.md", 0)["engine"].steps == 3
assert run("launcher.md", 0)["engine"].steps == 5


os.environ["DISTCORE_CONFIG"] = json.dumps({"backend": "torch", "batch": {"global_size": 4}})
make_model = Network
dataset = Rows()
with contextlib.suppress(SystemExit):
    run("training-loop.md", 0)
assert globals()["engine"].steps == 2
assert not os.path.exists("tuned")
assert run("training-loop.md", 0)["engine"].steps == 6
assert os.path.exists("tuned")
with distcore.get_strategy() as strategy:
    for _ in range(2):
        engine = strategy.engine(make_model, make_optimizer, padded_loss)
        assert run("training-loop.md", 2)["engine"].steps == 6


def my_loss(model, batch):
    return padded_loss(model, *batch)


with distcore.get_strategy() as strategy:
    engine = strategy.engine(model, make_optimizer)
    micro_batches = [batch_for(0)] * 2
    assert run("training-loop.md", 3)["global_loss"] > run("training-loop.md", 3)["global_loss"]
    test_set = torch.utils.data.TensorDataset(TOKENS[:3], TOKENS[:3])
    expected = (model(TOKENS[:3]).argmax(-1) == TOKENS[:3]).sum().item() / 18
    assert abs(run("training-loop.md", 4)["accuracy"] - expected) < 1e-6

with distcore.get_strategy("torch", {"parallel": {"pipeline_stage": 2}}) as strategy:
    model = Network()
    engine = run("training-loop.md", 5)["engine"]
    assert engine.step(*batch_for(0)) > engine.step(*batch_for(0))
    assert model.head.weight.is_meta == strategy.is_main


def make_linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(2, 2)


def critic_loss(model, real, fake):
    return (model(fake) - model(real)).mean()


make_model = make_linear
make_teacher = make_critic = make_generator = functools.partial(make_linear, 1)
dataset = torch.utils.data.TensorDataset(TOKENS[:3, :2] / 8)
pairs = [(torch.ones(1, 2), torch.zeros(1, 2))] * 2
with distcore.get_strategy("torch", {"strategy": "fsdp", "batch": {"global_size": 2}}) as strategy:
    names = run("training-loop.md", 6)
    first = make_model().bias
    averaged = names["average"].model.bias.full_tensor()
    trained = names["student"].model.bias.full_tensor()
    assert 0 < (averaged - first).norm() < (trained - first).norm() / 10
    assert run("training-loop.md", 7)["generator"].steps == 2

model = Network()
count = torch.ones(1)
run("backends/torch.md", 0)
assert count == 2
assert hasattr(model.head.weight, "placements")
