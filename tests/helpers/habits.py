"""Seeded training scripts with the habits of real ones, and the weights that one plain PyTorch process ends with.

A backend on torch draws a script with ``draw(seed)``, adds a layout, and checks ``difference(script, ...)``.
"""

import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from distcore.testing import weight_difference

VOCABULARY = 14
WIDTH = 8
HEAD_SIZE = 3
STEPS = 5
HABITS = {
    "tied": "The embedding and the output layer share a weight.",
    "unused": "A layer is never called.",
    "branch": "Each sample goes through one of two layers, so ranks differ, and some steps use only one.",
    "head_gain": "Every head shares a vector, between the two layers that tensor parallelism splits, as in Qwen3.",
    "bf16_weights": "The model was stored in bf16.",
    "compiled": "The model comes inside torch.compile's wrapper.",
    "factory": "The script passes a function that makes the model.",
    "recompute": "The blocks' activations are recomputed.",
    "thaw": "A block that the optimizer holds is frozen until step 2.",
    "add_group": "A frozen block joins through add_param_group at step 2.",
    "freeze": "A block is frozen at step 1, and thawed again at step 3.",
    "clamp": "A weight is clamped between steps.",
    "stray_backward": "A backward pass between steps leaves gradients behind.",
    "peek": "The model is called without gradients between steps.",
    "evaluate": "The script evaluates between steps, on uneven shares.",
    "nan": "One sample of step 1 gives a NaN gradient.",
    "short_batch": "Step 3 has hardly more than one sample for each data rank.",
    "own_loop": "The script calls backward() and update().",
    "scheduler": "The learning rate decays.",
    "resume": "The job is saved at step 3, and a new Engine continues from there.",
}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    "fused_sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9, fused=True),
    # The usual eps would turn the rounding of a gradient near zero into a whole step.
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-2, weight_decay=0.1),
    "fused_adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-2, fused=True),
}


@dataclass(frozen=True)
class Script:
    seed: int = 0
    habits: tuple = ()
    optimizer: str = "sgd"
    clipping: float | None = None
    rows: int = 16
    accumulation: int = 2
    #: Whether the sequences are padded, and the loss is (sum, weight); otherwise it is a mean.
    is_padded: bool = True

    @property
    def config(self):
        return {
            "batch": {"global_size": self.rows, "accumulation": self.accumulation},
            "gradient_clipping": self.clipping,
        }


def draw(seed, without=()):
    """``without`` names the habits that the layout cannot have."""
    chance = random.Random(seed)
    habits = {name for name in chance.sample(list(HABITS), chance.randint(2, 7)) if name not in without}
    if "add_group" in habits:  # torch's schedulers take no new group
        habits -= {"scheduler", "thaw"}
    optimizer = chance.choice(["sgd", *OPTIMIZERS])
    if optimizer == "fused_sgd":  # it fails on a parameter that joins a group late, in plain torch too
        habits -= {"thaw"}
    accumulation = chance.choice([1, 2, 3])
    return Script(
        seed=seed,
        habits=tuple(sorted(habits)),
        optimizer=optimizer,
        clipping=chance.choice([None, None, 0.3]),
        rows=8 * accumulation,
        accumulation=accumulation,
        is_padded=chance.random() < 0.5,
    )


class Embed(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.table.weight, std=0.3)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * ("branch" in habits)))
        self.unused = nn.Linear(WIDTH, WIDTH) if "unused" in habits else None

    def forward(self, tokens):
        x = self.table(tokens)
        for parity, branch in enumerate(self.branches):
            is_chosen = tokens[:, 0] % 2 == parity
            if is_chosen.any():
                x = torch.where(is_chosen[:, None, None], x + branch(x), x)
        return x


class Experts(nn.Module):
    """In the form that Transformers gives them, for a test that adds the habit "experts" to a script."""

    def __init__(self):
        super().__init__()
        self.num_experts = 4
        self.weight = nn.Parameter(torch.randn(self.num_experts, WIDTH, WIDTH) / 4)

    def forward(self, tokens, choices, weights):
        return torch.einsum("tkoi,ti,tk->to", self.weight[choices], tokens, weights)


class Block(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * HEAD_SIZE)
        self.down = nn.Linear(4 * HEAD_SIZE, WIDTH)
        self.gain = nn.Parameter(torch.ones(HEAD_SIZE)) if "head_gain" in habits else None
        self.router = nn.Linear(WIDTH, 4) if "experts" in habits else None
        self.experts = Experts() if "experts" in habits else None

    def forward(self, x):
        if self.experts is not None:
            weights, choices = self.router(x.flatten(0, 1)).softmax(-1).topk(2)
            x = x + self.experts(x.flatten(0, 1), choices, weights).view_as(x)
        hidden = self.up(self.norm(x))
        if self.gain is not None:
            hidden = (hidden.unflatten(-1, (-1, HEAD_SIZE)) * self.gain).flatten(-2)
        return x + self.down(hidden.tanh())


class Model(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, habits):
        super().__init__()
        self.ep_plan = {"blocks.*.experts": "ep_dispatch_experts", "blocks.*.experts.weight": "grouped_gemm"}
        self.embed = Embed(habits)
        self.blocks = nn.ModuleList(Block(habits) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if "tied" in habits:
            self.head.weight = self.embed.table.weight
        self.blocks[1].requires_grad_(not {"thaw", "add_group"} & set(habits))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) + 0  # FSDP2 warns of a view


KEYWORDS = {
    "tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"},
    "stages": lambda model: [model.embed, *model.blocks, model.head],
}


def make_model(script):
    torch.manual_seed(script.seed)
    model = Model(script.habits)
    return model.bfloat16() if "bf16_weights" in script.habits else model


def make_optimizer(script, model):
    late = set(model.blocks[1].parameters()) if "add_group" in script.habits else set()
    optimizer = OPTIMIZERS[script.optimizer]([param for param in model.parameters() if param not in late])
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) if "scheduler" in script.habits else None


def loss_fn(script, model, batch):
    labels = batch["labels"]
    losses = functional.cross_entropy(model(batch["tokens"]).transpose(1, 2), labels, reduction="none") * batch["scale"]
    return (losses.sum(), (labels >= 0).sum()) if script.is_padded else losses.mean()


def mean_loss(script, model, batch):
    loss = loss_fn(script, model, batch)
    return loss[0] / loss[1] if script.is_padded else loss


def global_batch(script, step):
    rows = 5 if step == 3 and "short_batch" in script.habits else script.rows
    generator = torch.Generator().manual_seed(100 * script.seed + step)
    tokens, labels = torch.randint(VOCABULARY, (2, rows, 4), generator=generator)
    tokens[:, 0] = tokens[:, 0] // 2 * 2 + (torch.arange(rows) % 2 if step % 2 == 0 else 0)
    if script.is_padded:
        labels[torch.arange(4) >= torch.randint(1, 5, (rows, 1), generator=generator)] = -100
    scale = torch.ones(rows, 1)
    scale[-1] = torch.nan if step == 1 and "nan" in script.habits else 1.0
    return {"tokens": tokens, "labels": labels, "scale": scale}


def change_what_is_trained(script, step, model, optimizer):
    if step == 2 and {"thaw", "add_group"} & set(script.habits):
        model.blocks[1].requires_grad_(True)
        if "add_group" in script.habits:
            optimizer.add_param_group({"params": list(model.blocks[1].parameters()), "lr": 0.02})
    if step in (1, 3) and "freeze" in script.habits:
        model.blocks[2].requires_grad_(step == 3)


def before_step(script, step, model, optimizer, batch):
    """What the script does between steps. It is the same code in the plain process and on every rank."""
    if "stray_backward" in script.habits:
        model(batch["tokens"]).square().mean().backward()
    if "peek" in script.habits:
        with torch.no_grad():
            model(batch["tokens"])
    if "clamp" in script.habits:
        with torch.no_grad():
            model.head.weight.clamp_(-0.25, 0.25)
    change_what_is_trained(script, step, model, optimizer)


def plain(script):
    """One process, without distcore. Returns the first state, the last state, and the applied steps' losses."""
    model = make_model(script).float()
    losses = []
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer, scheduler = make_optimizer(script, model)
    for step in range(STEPS):
        batch = global_batch(script, step)
        before_step(script, step, model, optimizer, batch)
        model.zero_grad()
        loss = mean_loss(script, model, batch)
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), script.clipping or torch.inf).isfinite():
            losses.append(loss.item())
            optimizer.step()
            if scheduler:
                scheduler.step()
    return initial, model.state_dict(), losses


def make_engine(script, strategy):
    def build():
        model = make_model(script)
        return torch.compile(model, backend="eager") if "compiled" in script.habits else model

    def optimizer_of(model):
        optimizer, scheduler = make_optimizer(script, model)
        return (optimizer, scheduler) if scheduler else optimizer

    model = build if "factory" in script.habits else build()
    recompute = "recompute" in script.habits
    return strategy.engine(model, optimizer_of, partial(loss_fn, script), recompute=recompute, **KEYWORDS)


def through_engine(script, strategy, folder):
    """The last state, which only the main rank gets, and the finite losses. ``folder`` is for a checkpoint."""
    engine = make_engine(script, strategy)
    losses = []
    ranks = strategy.plan.layout.size("data")
    for step in range(STEPS):
        if step == 3 and "resume" in script.habits:
            engine.save(folder)
            engine = make_engine(script, strategy)
            for earlier in range(step):
                change_what_is_trained(script, earlier, engine.model, engine.optimizer)
            engine.load(folder)
        whole = global_batch(script, step)
        batch = {key: value[strategy.data_rank :: ranks].to(strategy.device) for key, value in whole.items()}
        if step == 2 and "evaluate" in script.habits:
            engine.evaluate([batch] * (strategy.data_rank == ranks - 1))
        before_step(script, step, engine.model, engine.optimizer, batch)
        if "own_loop" in script.habits:
            loss = loss_fn(script, engine.model, batch)
            engine.backward(loss if script.is_padded else (loss * len(batch["tokens"]), len(batch["tokens"])))
            losses.append(engine.update())
        else:
            losses.append(engine.step(batch))
    return engine.full_state(), [loss for step, loss in enumerate(losses) if step != 1 or "nan" not in script.habits]


def difference(script, strategy, folder):
    """How far the Engine ends from the plain process, in its weights and, relatively, in its losses."""
    with torch.compiler.set_stance("force_eager"):  # the habit is the wrapper, and tracing takes seconds
        state, losses = through_engine(script, strategy, folder)
    initial, expected, expected_losses = plain(script)
    loss_errors = torch.tensor(losses, dtype=torch.float64) / torch.tensor(expected_losses) - 1
    return {
        "weights": weight_difference(state, expected, initial) if strategy.is_main else 0.0,
        "losses": loss_errors.abs().max().item(),
    }
