"""Seeded scripts whose results depend on the micro-batches and their random numbers, and one plain process's answer.

The plain process knows only the order and the seeds that a run is promised, which stored runs rely on.
"""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from distcore.testing import weight_difference
from distcore.training.data.order import Permutation
from distcore.training.randomness import Seeds, run_seed_from
from distcore_torch.data.randomness import generators

SIZE = 22
GLOBAL_SIZE = 8
MICRO_SIZE = 2
EPOCHS = 2
CONFIG = {"batch": {"global_size": GLOBAL_SIZE, "micro_size": MICRO_SIZE}}
HABITS = {
    "dropout": "The first layer drops some of its inputs.",
    "batch_norm": "The model normalises over each micro-batch.",
    "augmentation": "The dataset draws from Python's, NumPy's and torch's generators.",
    "noise": "The loss function adds noise to its inputs.",
    "negatives": "The other samples of a micro-batch are each one's negatives.",
    "recompute": "The blocks' activations are recomputed.",
    "workers": "Loader workers load the samples.",
    "by_hand": "The script calls batches() and step().",
    "resume": "The job is saved at step 2, and a new Engine continues from there.",
}


@dataclass(frozen=True)
class Script:
    seed: int = 0
    habits: tuple = tuple(HABITS)


def draw(seed):
    chance = random.Random(seed)
    return Script(seed, tuple(sorted(chance.sample(list(HABITS), chance.randint(3, 7)))))


@dataclass(frozen=True)
class Pairs:
    script: Script

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        row = torch.randn(4, generator=torch.Generator().manual_seed(index))
        if "augmentation" not in self.script.habits:
            return row.flip(0), row
        view = row.flip(0) if random.random() < 0.5 else row
        return view + 0.1 * torch.randn(4) + 0.1 * float(np.random.randn()), row


class Block(nn.Module):
    def __init__(self, dropout, has_norm):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(4, eps=0.1) if has_norm else nn.Identity()
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(self.dropout(x))).tanh())


def make_model(script):
    torch.manual_seed(script.seed)
    has_norm = "batch_norm" in script.habits
    return nn.Sequential(Block(0.3 if "dropout" in script.habits else 0.0, has_norm), Block(0.0, has_norm))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5)


def loss_fn(script, model, views, rows):
    outputs = model(views + 0.1 * torch.randn_like(views) if "noise" in script.habits else views)
    if "negatives" in script.habits:
        return functional.cross_entropy(outputs @ rows.T, torch.arange(len(rows), device=rows.device))
    return functional.mse_loss(outputs, rows)


def plain(script):
    """The first and the last parameters of one process that accumulates the micro-batches."""
    model = make_model(script)
    initial = {name: value.clone() for name, value in model.named_parameters()}
    own = generators(torch.device("cpu"))
    seeds = Seeds(tuple(own.values()), run_seed_from(own))
    optimizer = make_optimizer(model)
    starts = [(epoch, start) for epoch in range(EPOCHS) for start in range(0, SIZE, GLOBAL_SIZE)]
    for step, (epoch, start) in enumerate(starts):
        order = Permutation(SIZE, f"0/{epoch}")
        batch = [order[place] for place in range(start, min(start + GLOBAL_SIZE, SIZE))]
        optimizer.zero_grad()
        for number, indices in enumerate(torch.tensor(batch).split(MICRO_SIZE)):
            seeds.start(f"loading/0/{SIZE} samples shuffled with seed 0/{epoch}/{start}/{number}")
            micro_batch = default_collate([Pairs(script)[index] for index in indices.tolist()])
            seeds.start(f"step {step}/{number}")
            (loss_fn(script, model, *micro_batch) * len(indices) / len(batch)).backward()
        optimizer.step()
    return initial, dict(model.named_parameters())


def through_engine(script, strategy, folder):
    options = {"num_workers": 2} if "workers" in script.habits else {}
    keywords = {"units": Block, "recompute": "recompute" in script.habits}
    keywords["tensor_plan"] = {"*.up": "colwise", "*.down": "rowwise"}
    last_steps = [2, None] if "resume" in script.habits else [None]
    for last_step in last_steps:
        engine = strategy.engine(partial(make_model, script), make_optimizer, partial(loss_fn, script), **keywords)
        if "by_hand" not in script.habits:
            list(engine.train(Pairs(script), epochs=EPOCHS, steps=last_step, checkpoints=folder, **options))
            continue
        engine.load(folder, missing_ok=True)
        for batch in engine.batches(Pairs(script), epochs=EPOCHS, **options):
            engine.step(*batch)
            if engine.steps == last_step:
                engine.save(folder)
                break
    return engine.full_state()


def difference(script, strategy, folder):
    """How far the Engine's parameters end from the plain process's. Running statistics are each rank's own."""
    state = through_engine(script, strategy, folder)
    initial, expected = plain(script)
    return weight_difference({name: state[name] for name in expected}, expected, initial) if strategy.is_main else 0.0
