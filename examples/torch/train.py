"""Teach a small network to count, in whichever layout the config names. Stop it, and it resumes where it was.

distcore run -n 2 -c examples/torch/train.yaml examples/torch/train.py
distcore run -n 2 -c examples/torch/train.yaml --set parallel.zero_stage=3 examples/torch/train.py
distcore run -n 2 -c examples/torch/deepspeed.yaml examples/torch/train.py
distcore run -n 4 -c examples/torch/train.yaml --set parallel.model_parallel=2 --set parallel.pipeline_stage=2 ...
"""

import argparse
import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import distcore

NUMBERS, LENGTH, WIDTH, PADDING = 32, 12, 32, -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(NUMBERS, WIDTH), Block(), Block(), nn.Linear(WIDTH, NUMBERS))


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def loss_fn(model, tokens, labels):
    """The sequences differ in length, so it gives a sum and the number of its terms, rather than a mean."""
    total = functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
    return total, (labels != PADDING).sum()


def make_data(size, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(NUMBERS, (size, LENGTH), generator=generator)
    is_padding = torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (size, 1), generator=generator)
    return TensorDataset(tokens, ((tokens + 1) % NUMBERS).masked_fill(is_padding, PADDING))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", default="checkpoint", help="the folder to resume from and to save in")
    arguments = parser.parse_args()

    with distcore.get_strategy() as strategy:
        engine = strategy.prepare(
            make_model, make_optimizer, loss_fn, units=Block, tensor_plan={"*.up": "colwise", "*.down": "rowwise"}
        )
        share = strategy.plan.batch.global_size // strategy.plan.parallel.data_parallel
        train, test = make_data(1024, seed=1), make_data(101, seed=2)
        sampler = strategy.sampler(train)
        loader = DataLoader(train, share, sampler=sampler)

        def batches():
            """Every epoch in turn, from where the checkpoint left off."""
            first, done = divmod(engine.steps, len(loader))
            for epoch in itertools.count(first):
                sampler.set_epoch(epoch)
                yield from itertools.islice(loader, done if epoch == first else 0, None)

        engine.load(arguments.checkpoint, missing_ok=True)
        for batch in itertools.islice(batches(), max(arguments.steps - engine.steps, 0)):
            loss = engine.step(*batch)
            if strategy.is_main and engine.steps % 10 == 0:
                print(f"step {engine.steps}: loss {loss:.4f}, gradient norm {engine.grad_norm:.3f}")
            if strategy.should_stop():
                break
        engine.save(arguments.checkpoint)

        loss = engine.evaluate(DataLoader(test, share, sampler=strategy.sampler(test, shuffle=False, pad=False)))
        if strategy.is_main:
            print(f"test loss {loss:.4f} after {engine.steps} steps")


if __name__ == "__main__":
    main()
