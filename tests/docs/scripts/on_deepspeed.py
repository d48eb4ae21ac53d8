import torch
from page import run

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss_fn(model, inputs):
    return model(inputs).square().mean()


assert run("backends/deepspeed.md", 0)["engine"].zero_optimization_stage() == 2
