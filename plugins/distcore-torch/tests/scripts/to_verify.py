"""An attention layer under Adam, with dropout and no seed. argv names the mistakes to make, or a habit."""

import os
import shutil
import sys

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import distcore

MISTAKES = sys.argv[1:]
WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)  # its bias has no true gradient, so Adam moves it by rounding alone
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + functional.scaled_dot_product_attention(self.query(x), self.key(x), x)
        return x + self.down(functional.dropout(self.up(x).relu(), 0.1, self.training))


def make_model():
    return nn.Sequential(nn.Embedding(32, WIDTH), Block(), Block(), nn.Linear(WIDTH, 32))


def make_optimizer(model):
    rate = 1e-2 * strategy.plan.world_size if "rate" in MISTAKES else 1e-2
    decay = 0.1 * strategy.plan.world_size if "decay" in MISTAKES else 0.0
    return torch.optim.Adam(model.parameters(), lr=rate, eps=1e-10, weight_decay=decay)


def loss_fn(model, tokens):
    loss = functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1, 1).flatten())
    if "rank" in MISTAKES:
        return loss * (1 + strategy.environment.global_rank / 100)
    if "teacher" in MISTAKES:
        return loss * (1 + teacher[0] / 100)
    if "counter" in MISTAKES:
        return loss * (1 + steps_since_start / 100)
    return loss


class Files(torch.utils.data.IterableDataset):
    """Each data rank reads whole files of its own."""

    def __iter__(self):
        for file in rows.chunk(4)[strategy.data_rank :: strategy.plan.parallel.data_parallel]:
            yield from file


seed = int.from_bytes(os.urandom(4), "big") if "entropy" in MISTAKES else 0
generator = None if "unseeded" in MISTAKES else torch.Generator().manual_seed(seed)
rows = torch.randint(32, (256, 8), generator=generator)
if "set" in MISTAKES:
    rows = torch.tensor([int(word) for word in {str(number) for number in range(32)}])[rows]
teacher = torch.rand(1)
steps_since_start = 0
torch.distributed.init_process_group("gloo")  # as scripts that come from torchrun do

with distcore.get_strategy() as strategy:
    plan = {"*.up": "colwise", "*.down": "rowwise"}
    engine = strategy.engine(make_model, make_optimizer, loss_fn, units=Block, tensor_plan=plan)
    if "no-load" not in MISTAKES and os.path.exists("checkpoint"):
        engine.load("checkpoint")
    if "schedule" in MISTAKES:
        engine.optimizer.param_groups[0]["lr"] = 1e-2
    if "momentum" in MISTAKES:
        engine.optimizer.state.clear()
    if strategy.is_main:
        shutil.rmtree("logs", ignore_errors=True)
    for tokens in engine.batches(Files() if "shards" in MISTAKES else list(rows)):
        if engine.steps == 8:
            break
        engine.step(tokens)
        steps_since_start += 1
        if "schedule" in MISTAKES:
            engine.optimizer.param_groups[0]["lr"] *= 1 - 1e-9  # as a long schedule begins
        state = engine.full_state()
        if strategy.is_main:
            torch.save(state, "best.pt")
            safetensors.torch.save_file(torch.load("best.pt", mmap=True), "best.safetensors")
            assert torch.equal(safetensors.torch.load_file("best.safetensors")["0.weight"], state["0.weight"])
        if "no-stop" not in MISTAKES and strategy.should_stop():
            break
    engine.save("checkpoint")
