"""Training scripts that a Trainer, Fabric and one process of plain PyTorch can all run."""

import functools
import warnings

import cases
import lightning_fabric
import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distcore
from distcore.testing import weight_difference

#: Each of two ranks has two micro-batches in a step, and six steps in an epoch.
BATCH = {"micro_size": 2, "accumulation": 2}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
        self.left = nn.Linear(4, 4)
        self.right = nn.Linear(4, 4)

    def forward(self, inputs, heads):
        hidden = self.body(inputs)
        return sum(getattr(self, head)(hidden) for head in heads)


class Habit:
    """A training script, as hooks that a Trainer, Fabric and the plain loop all call."""

    def model(self):
        return Network()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9, weight_decay=0.5, foreach=True)

    def scheduler(self, optimizer):
        return None

    def heads(self, step, rank):
        return ("left", "right")

    def loss(self, model, batch, step, rank):
        return nn.functional.mse_loss(model(batch[0], self.heads(step, rank)), batch[1])

    def before_step(self, model, optimizer, step):
        pass


class DifferentHeads(Habit):
    def heads(self, step, rank):
        return (("left",), ("right",))[rank]


class UnusedHead(Habit):
    def heads(self, step, rank):
        return ("left", "right") if step == 1 else ("left",)


class Thawed(Habit):
    def model(self):
        model = Network()
        model.body[0].requires_grad_(False)
        model.left.requires_grad_(False)
        return model

    def before_step(self, model, optimizer, step):
        if step == 2:
            model.requires_grad_(True)


class ChosenWithTheOptimizer(Thawed):
    """A Trainer makes the optimizer after DDP has wrapped the model."""

    def optimizer(self, model):
        model.left.requires_grad_(True)
        model.right.requires_grad_(False)
        return super().optimizer(model)


class AddedGroup(Habit):
    def optimizer(self, model):
        return super().optimizer(model.body)

    def model(self):
        model = Network()
        model.left.requires_grad_(False)
        model.right.requires_grad_(False)
        return model

    def before_step(self, model, optimizer, step):
        if step == 2:
            optimizer.add_param_group({"params": list(model.left.requires_grad_(True).parameters()), "lr": 0.001})


class Frozen(Habit):
    def before_step(self, model, optimizer, step):
        if step == 2:
            model.left.requires_grad_(False)


class Clamped(Habit):
    def before_step(self, model, optimizer, step):
        with torch.no_grad():
            model.left.weight.clamp_(-0.1, 0.1)


class NotFinite(Habit):
    def loss(self, model, batch, step, rank):
        return super().loss(model, batch, step, rank) * (float("nan") if (step, rank) == (2, 1) else 1)


class HalfCheckpoint(Habit):
    def model(self):
        return Network().bfloat16()


class Scheduled(Habit):
    def optimizer(self, model):
        groups = [{"params": model.body.parameters()}, {"params": model.left.parameters(), "lr": 0.001}]
        return torch.optim.SGD([*groups, {"params": model.right.parameters(), "lr": 0.002}], lr=0.003, momentum=0.9)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


class ScheduledAndNotFinite(Scheduled, NotFinite):
    pass


class Reordered(Scheduled):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        optimizer.param_groups[1:] = optimizer.param_groups[:0:-1]
        return optimizer


def shuffled_loader(rank, epoch=0, ranks=2, micro_size=2, **keywords):
    data = TensorDataset(*toy.samples())
    sampler = DistributedSampler(data, ranks, rank)
    sampler.set_epoch(epoch)
    return DataLoader(data, micro_size, sampler=sampler, **keywords)


def plain(habit, epochs=1, clipping=None):
    model = habit.model().float()
    step = 0
    optimizer = habit.optimizer(model)
    scheduler = habit.scheduler(optimizer)
    for epoch in range(epochs):
        shares = [list(shuffled_loader(rank, epoch)) for rank in range(2)]
        for start in range(0, 12, 2):
            habit.before_step(model, optimizer, step)
            for rank, batches in enumerate(shares):
                for batch in batches[start : start + 2]:
                    (habit.loss(model, batch, step, rank) / 4).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), clipping or float("inf")).isfinite():
                optimizer.step()
                if scheduler:
                    scheduler.step()
            model.zero_grad()
            step += 1
    return dict(model.named_parameters())


def compare(model, habit, **keywords):
    weights = {name: toy.whole(parameter) for name, parameter in model.named_parameters()}
    return {"difference": weight_difference(weights, plain(habit, **keywords), habit.model().state_dict())}


def with_warnings(case):
    @functools.wraps(case)
    def run(*arguments, **keywords):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", distcore.DistcoreWarning)
            result = case(*arguments, **keywords)
        return result | {
            "warnings": [str(warning.message) for warning in caught if "distcore" in str(warning.category)]
        }

    return run


class Module(pl.LightningModule):
    def __init__(self, habit, **loader_options):
        super().__init__()
        self.habit = habit
        self.network = habit.model()
        self.loader_options = loader_options

    def on_train_batch_start(self, batch, index):
        if index % 2 == 0:
            self.habit.before_step(self.network, self.trainer.optimizers[0], self.global_step)

    def training_step(self, batch):
        return self.habit.loss(self.network, batch, self.global_step, self.global_rank)

    def validation_step(self, batch):
        self.network(batch[0], ("left", "right"))

    def train_dataloader(self):
        return shuffled_loader(self.global_rank, **self.loader_options)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = self.habit.optimizer(self.network)
        scheduler = self.habit.scheduler(optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


def trainer_for(preset, batch=BATCH, config=None, **keywords):
    strategy = cases.strategy_for(preset, batch=batch, **config or {})
    return toy.trainer_for(pl, **strategy.trainer_kwargs(), **keywords)


def fabric_for(preset, batch=BATCH, **config):
    strategy = cases.strategy_for(preset, batch=batch, **config)
    fabric = lightning_fabric.Fabric(**strategy.fabric_kwargs(package="lightning_fabric"))
    fabric.launch()
    return strategy, fabric
