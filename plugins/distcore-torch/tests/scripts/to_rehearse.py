"""A stack of wide layers, built before the Engine as many scripts do. argv may name a mistake to make."""

import sys

import torch
from torch import nn

import distcore

WIDTH = 4096
DEPTH = 4
LENGTH = 512
MISTAKE = sys.argv[1] if sys.argv[1:] else None
losses = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        if MISTAKE == "branch" and x.mean().item() > 0:  # line: branch
            return x
        if MISTAKE == "mask":
            x = x[x.sum(-1) > 0]  # line: mask
        return self.down(self.up(x).relu())  # line: shape


def loss_fn(model, inputs):
    loss = model(inputs).sum()
    losses.append(loss.item())
    return loss


model = nn.Sequential(*(Block() for _ in range(DEPTH)))
with torch.autocast("cuda", torch.bfloat16):
    assert model[0].up(torch.ones(WIDTH).pin_memory()).dtype == torch.bfloat16
if MISTAKE == "cuda":
    model.to("cuda")  # line: cuda
assert MISTAKE != "check" or torch.cuda.is_available(), "it needs a GPU"  # line: check
plan = {"*.up": "colwise", "*.dwon" if MISTAKE == "plan" else "*.down": "rowwise"}
data = torch.utils.data.TensorDataset(torch.randn(1024, LENGTH, WIDTH + (MISTAKE == "shape")))
with distcore.get_strategy("deepspeed" if MISTAKE == "backend" else "torch") as strategy:  # line: backend
    make_optimizer = lambda model: torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)  # noqa: E731
    engine = strategy.engine(model, make_optimizer, loss_fn, units=Block, tensor_plan=plan)  # line: plan
    engine.load("checkpoint", missing_ok=True)
    try:
        for batch in engine.batches(data, epochs=1000):
            print(f"loss {engine.step(*batch):.3f}, {sum(losses) / max(len(losses), 1):.3f}; {engine.grad_norm}")
            engine.save("checkpoint")
            strategy.should_stop()
            torch.cuda.synchronize()
    finally:
        engine.export("export")
