"""Train on the ranks that mpirun started, and again in plain PyTorch, and print how far apart the weights end."""

import copy

import torch

import distcore

torch.manual_seed(0)
batches = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(5)]
model = torch.nn.Linear(4, 1)
plain = copy.deepcopy(model)
start = model.weight.detach().clone()


def loss_of(model, inputs, targets):
    return torch.nn.functional.mse_loss(model(inputs), targets)


optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
for batch in batches:
    optimizer.zero_grad()
    loss_of(plain, *batch).backward()
    optimizer.step()

with distcore.get_strategy("torch", {"batch": {"global_size": 8}}) as strategy:
    engine = strategy.prepare(model, lambda model: torch.optim.SGD(model.parameters(), lr=0.1), loss_of)
    for batch in batches:
        engine.step(*(part.chunk(strategy.plan.world_size)[strategy.data_rank] for part in batch))
    state = engine.full_state()
    if strategy.is_main:
        moved, apart = ((state["weight"] - other).abs().max().item() for other in (start, plain.weight))
        print("RESULT", strategy.environment.name, strategy.plan.world_size, moved, apart)
