"""Train a small network to count, in whichever layout the config names. If it is stopped, it resumes where it was.

distcore run -n 2 -c examples/torch/train.yaml examples/torch/train.py
distcore run -n 2 -c examples/torch/train.yaml --set parallel.zero_stage=3 examples/torch/train.py
distcore run -n 2 -c examples/torch/deepspeed.yaml examples/torch/train.py
distcore run -n 4 -c examples/torch/train.yaml --set parallel.model_parallel=2 --set parallel.pipeline_stage=2 ...
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import distcore

NUMBERS = 32
LENGTH = 12
WIDTH = 32
PADDING = -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(NUMBERS, WIDTH), Block(), Block(), nn.Linear(WIDTH, NUMBERS))


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def loss_fn(model, tokens, labels):
    """The sequences differ in length, so return a sum and the number of its terms, rather than a mean."""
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
        engine = strategy.engine(
            make_model, make_optimizer, loss_fn, units=Block, tensor_plan={"*.up": "colwise", "*.down": "rowwise"}
        )
        for step in engine.train(make_data(1024, seed=1), steps=arguments.steps, checkpoints=arguments.checkpoint):
            if step.number % 10 == 0:
                engine.log(validation_loss=engine.evaluate(engine.batches(make_data(32, seed=3))))

        loss = engine.evaluate(engine.batches(make_data(101, seed=2), shuffle=False))
        if strategy.is_main:
            print(f"test loss {loss:.4f} after {engine.steps} steps")


if __name__ == "__main__":
    main()
