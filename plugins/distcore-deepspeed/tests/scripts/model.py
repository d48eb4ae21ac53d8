"""A small language model with tied and frozen weights, its padded batches, and how plain PyTorch trains it."""

import torch
from torch import nn
from torch.nn import functional

WORDS = 21
WIDTH = 8
ROWS = 16
CLIP = 0.5


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), (tokens > 0).float()[..., None]


class Block(nn.Module):
    """It passes a mask along, which has no gradient."""

    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.register_buffer("shift", torch.rand(WIDTH) / 10)
        self.calls = 0

    def forward(self, pair):
        self.calls += 1
        x, mask = pair
        change = self.down(torch.tanh(self.up(self.norm(x))) * (11 / self.up.out_features) ** 0.5) + self.shift
        return x + (change * mask).to(x.dtype), mask


class Head(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0])


class Model(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, hidden=11):
        super().__init__()
        self.embed = Embed(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(size) for size in (hidden, 11, 11))
        self.head = Head(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.5)
        self.blocks[1].up.weight.requires_grad_(False)
        self.blocks[2].up.weight.data = self.blocks[2].up.weight.data.t().contiguous().t()  # as channels_last strides

    def layers(self):
        return [self.embed, *self.blocks, self.head]

    def forward(self, tokens):
        for layer in self.layers():
            tokens = layer(tokens)
        return tokens


def seeded(seed=0, hidden=11):
    torch.manual_seed(seed)
    return Model(hidden)


def adam(model):
    """The first group is empty on a pipeline's last stage."""
    first = list(model.blocks[0].parameters())
    others = [parameter for parameter in model.parameters() if parameter not in set(first)]
    groups = [{"params": first, "weight_decay": 0.1, "lr": 0.005}, {"params": others}]
    # The usual eps would turn the rounding of a gradient near zero into a whole step.
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.7**step, lambda step: 0.9**step])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), None


def by_shape(model):
    """Only matrices decay. Adagrad also makes its state before the first step."""
    groups = [
        [parameter for parameter in model.parameters() if (parameter.ndim > 1) == is_matrix]
        for is_matrix in (True, False)
    ]
    groups = [{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}]
    return torch.optim.Adagrad(groups, lr=0.01, initial_accumulator_value=0.01), None


def adafactor(model):
    return torch.optim.Adafactor(model.parameters()), None


def loss_fn(model, batch):
    logits = model(batch["tokens"]).float()
    labels = batch["labels"]
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels >= 0).sum()


def global_batch(step, rows=ROWS):
    """Its sequences have different numbers of tokens, and its padded length changes between steps."""
    generator = torch.Generator().manual_seed(step)
    length = 4 + step % 3
    tokens, labels = torch.randint(WORDS, (2, rows, length), generator=generator)
    counts = torch.randint(1, length + 1, (rows, 1), generator=generator)
    return {"tokens": tokens, "labels": labels.masked_fill(torch.arange(length) >= counts, -100)}


#: The last is short, so that some micro-batches are smaller than others, and some are missing.
BATCHES = [*map(global_batch, range(3)), global_batch(3, rows=7)]
_SAMPLES = global_batch(20, rows=4 * ROWS) | {"index": torch.arange(4 * ROWS)}
#: One epoch of four steps.
DATASET = [{key: column[row] for key, column in _SAMPLES.items()} for row in range(4 * ROWS)]


def plain(make_optimizer=adam, hidden=11, clips=(CLIP,) * 4, batches=BATCHES):
    """One process, with no distcore and no DeepSpeed. Gives the model, and each step's loss and gradient norm."""
    model = seeded(hidden=hidden)
    log = []
    optimizer, scheduler = make_optimizer(model)
    for batch, clip in zip(batches, clips, strict=True):
        loss = functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        log += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item()]
        optimizer.step()
        if scheduler:
            scheduler.step()
        optimizer.zero_grad()
    return model, log
