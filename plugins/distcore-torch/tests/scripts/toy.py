"""A small language model with tied weights, its padded batches, and how plain PyTorch trains it."""

import json
import os
import sys
import traceback

import torch
from torch import nn
from torch.nn import functional

import distcore
from distcore.testing import weight_difference

VOCABULARY = 22
WIDTH = 8
ROWS = 16
CLIP = 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 12)
        self.down = nn.Linear(12, WIDTH)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Model(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)
        self.blocks[0].norm.weight.requires_grad_(False)
        self.blocks[2].register_buffer("noise", torch.rand(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


KEYWORDS = {
    "tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"},
    "stages": lambda model: [model.embed, *model.blocks, model.head],
}


def make_optimizer(model, **options):
    named = list(model.named_parameters())
    groups = [
        {"params": [parameter for name, parameter in named if "embed" in name], "weight_decay": 0.0},
        {"params": [parameter for name, parameter in named if "embed" not in name]},
    ]
    # The usual eps would turn the rounding of a gradient near zero into a whole step.
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, **options)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss_fn(model, batch):
    logits = model(batch["tokens"])
    labels = batch["labels"]
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels >= 0).sum()


def global_batch(step, rows=ROWS):
    """Its sequences have different numbers of tokens, and its padded length changes from step to step."""
    generator = torch.Generator().manual_seed(step)
    length = 5 + step // 2
    tokens, labels = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
    counts = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return {"tokens": tokens, "labels": labels.masked_fill(torch.arange(length) >= counts, -100)}


def share(strategy, batch):
    return {key: value[strategy.data_rank :: strategy.plan.parallel.data_parallel] for key, value in batch.items()}


def seeded(seed=0):
    torch.manual_seed(seed)
    return Model()


def plain(batches):
    """One process, no distcore. Gives the model, and each step's loss and gradient norm."""
    model = seeded()
    log = []
    optimizer, scheduler = make_optimizer(model)
    for batch in batches:
        loss = functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        log += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, log


def distance(state, model):
    expected = model.state_dict()
    assert list(state) == list(expected)
    return weight_difference(state, expected)


def strategy_for(parallel=(), **config):
    defaults = {"gradient_clipping": CLIP, "batch": {"global_size": ROWS, "accumulation": 2}}
    return distcore.get_strategy("torch", {"parallel": dict(parallel), **defaults, **config})


def refusal(action):
    try:
        action()
    except distcore.DistcoreError as error:
        return str(error)
    return None


def disguise_gloo():
    """Give the default group another backend's name, so that the job makes side groups, as it does on GPUs."""
    torch.distributed.Backend.register_backend("device", torch.distributed.ProcessGroupGloo, devices=["cpu"])
    torch.distributed.Backend.default_device_backend_map["cpu"] = "device"


def report(cases):
    """Run each case in one process group, and write this rank's results into the folder that argv names."""
    results = {}
    if os.environ.get("DISTCORE_TEST_SIDE_GROUPS"):
        disguise_gloo()
    with distcore.get_strategy("torch", {}):
        for name, case in cases.items():
            try:
                results[name] = case()
            except Exception:
                sys.exit(f"in the case {name}:\n{traceback.format_exc()}")
    with open(os.path.join(sys.argv[1], f"{os.environ.get('RANK', 0)}.json"), "w") as file:
        json.dump(results, file)
