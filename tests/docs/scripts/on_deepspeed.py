import torch
from page import run

import distcore

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss_fn(model, inputs):
    return model(inputs).square().mean()


assert run("backends/deepspeed.md", 0)["engine"].zero_optimization_stage() == 2


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 4)


dataset = torch.utils.data.TensorDataset(torch.randn(8, 4))
with distcore.get_strategy("deepspeed", {"strategy": "fsdp", "batch": {"global_size": 8}}) as strategy:
    names = run("backends/deepspeed.md", 1)
    trained, averaged = (names[name].model.bias for name in ("engine", "average"))
    assert torch.allclose(averaged, make_model().bias.lerp(trained, 0.01))
    assert not torch.equal(averaged, make_model().bias)
