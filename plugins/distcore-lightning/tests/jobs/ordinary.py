"""Ordinary things that scripts do, each compared with the same script in one process of plain PyTorch."""

import functools
import os
import signal
import warnings
from unittest import mock

import cases
import drawn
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
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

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
        model.requires_grad_(True) if step == 2 else None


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
        model.left.requires_grad_(False) if step == 2 else None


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


class Reordered(Scheduled):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        optimizer.param_groups[1:] = optimizer.param_groups[:0:-1]
        return optimizer


HABITS = [DifferentHeads, UnusedHead, Thawed, AddedGroup, Frozen, Clamped, NotFinite, HalfCheckpoint, Scheduled]


def shuffled_loader(rank, epoch=0, ranks=2, micro_size=2, **keywords):
    data = TensorDataset(*toy.samples())
    sampler = DistributedSampler(data, ranks, rank)
    sampler.set_epoch(epoch)
    return DataLoader(data, micro_size, sampler=sampler, **keywords)


def plain(habit, epochs=1, clipping=None):
    model, step = habit.model().float(), 0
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
            model.zero_grad()
            scheduler and scheduler.step()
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
        return result | {"warnings": [str(each.message) for each in caught if "distcore" in str(each.category)]}

    return run


class Module(pl.LightningModule):
    def __init__(self, habit, **loader_options):
        super().__init__()
        self.habit, self.network, self.loader_options = habit, habit.model(), loader_options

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


@with_warnings
def under_trainer(preset, habit):
    module = Module(habit())
    trainer_for(preset).fit(module)
    return compare(module.network, habit())


def fabric_for(preset, batch=BATCH, **config):
    strategy = cases.strategy_for(preset, batch=batch, **config)
    fabric = lightning_fabric.Fabric(**strategy.fabric_kwargs(package="lightning_fabric"))
    fabric.launch()
    return strategy, fabric


@with_warnings
def under_fabric(preset, habit):
    (strategy, fabric), habit = fabric_for(preset), habit()
    network = habit.model()
    scheduler = habit.scheduler(optimizer := habit.optimizer(network))
    model, optimizer = fabric.setup(network, optimizer)
    for index, batch in enumerate(shuffled_loader(fabric.global_rank)):
        if index % 2 == 0:
            habit.before_step(network, optimizer, index // 2)
        loss = functools.partial(habit.loss, model, batch, index // 2, fabric.global_rank)
        strategy.fabric_step(fabric, model, optimizer, loss)
        if scheduler and index % 2:
            scheduler.step()
    return compare(network, habit)


def finetuning_callback(preset):
    """It thaws a layer after a validation, which leaves FSDP2's parameters gathered."""

    class Thaw(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            pass

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.network.left, optimizer, lr=0.001)

    class Late(AddedGroup):
        def before_step(self, model, optimizer, step):
            super().before_step(model, optimizer, step - 4)

    module = Module(AddedGroup())
    module.on_train_batch_start = lambda *_: None
    trainer_for(preset, config={"gradient_clipping": 0.5}, callbacks=[Thaw()], max_epochs=2, limit_val_batches=1).fit(
        module
    )
    return compare(module.network, Late(), epochs=2, clipping=0.5)


def manual_optimization(preset):
    """Two backward passes in each of a step's two batches, and the module's own clipping."""

    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            for half in zip(*(tensor.split(1) for tensor in batch), strict=True):
                self.manual_backward(super().training_step(half) / 4)
            if index % 2:
                self.clip_gradients(self.optimizers(), 3.0, "norm")
                self.optimizers().step()
                self.optimizers().zero_grad()

    module = Manual(Habit())
    trainer_for(preset, batch={}).fit(module)
    return compare(module.network, Habit(), clipping=3.0)


def discarded_gradients(preset):
    (_, fabric), habit = fabric_for(preset, batch={}), Habit()
    model, optimizer = fabric.setup(network := habit.model(), habit.optimizer(network))
    for batch in shuffled_loader(fabric.global_rank, micro_size=4):
        fabric.backward(model(batch[0], ("left", "right")).sum())
        optimizer.zero_grad()
        fabric.backward(habit.loss(model, batch, 0, 0))
        optimizer.step()
    return compare(network, habit)


def two_backward_passes_for_one_forward():
    (_, fabric), habit = fabric_for("ddp", batch={}), Habit()
    model, optimizer = fabric.setup(network := habit.model(), habit.optimizer(network))
    for batch in shuffled_loader(fabric.global_rank, micro_size=4):
        loss = habit.loss(model, batch, 0, 0)
        fabric.backward(loss / 4, retain_graph=True)
        fabric.backward(loss * 3 / 4)
        optimizer.step()
        optimizer.zero_grad()
    return compare(network, habit)


def fabric_short_last_window(preset):
    strategy, fabric = fabric_for(preset, batch={"micro_size": 2, "accumulation": 5})
    model, optimizer = fabric.setup(network := toy.network(), toy.optimizer_for(network.parameters()))
    for _ in range(2):
        for index, batch in enumerate(loader := toy.loader(2, 2, fabric.global_rank), 1):
            loss = functools.partial(toy.loss_of, model, batch)
            strategy.fabric_step(fabric, model, optimizer, loss, last=index == len(loader))
    return toy.compare(network, epochs=2, global_size=20)


@with_warnings
def fabric_resume(preset, habit=Scheduled, batch=BATCH):
    path = toy.OUT / f"fabric-{preset}.ckpt"
    for script, terms, action in ((Scheduled(), BATCH, "save"), (habit(), batch, "load")):
        fabric = fabric_for(preset, terms)[1]
        model, optimizer = fabric.setup(network := script.model(), script.optimizer(network))
        remainder = getattr(fabric, action)(path, {"model": model, "optimizer": optimizer})
    return {"has_own_keys": any("distcore" in key for key in remainder)}


@with_warnings
def resume_inside_a_window(preset, habit=Scheduled, batch=BATCH, **loader_options):
    """The checkpoint is from the first half of the second epoch's third step."""
    module, path = Module(Scheduled()), toy.OUT / f"window-{preset}.ckpt"

    def save(outputs, batch, index):
        if (module.current_epoch, index) == (1, 4):
            module.trainer.save_checkpoint(path)

    module.on_train_batch_end = save
    if not path.exists():
        trainer_for(preset, max_epochs=2).fit(module)
    module = Module(habit(), micro_size=batch["micro_size"], **loader_options)
    (trainer := trainer_for(preset, batch, max_epochs=3)).fit(module, ckpt_path=path)
    return compare(module.network, Scheduled(), epochs=3) | {"steps": trainer.global_step}


def preempted(preset, name):
    """The script knows nothing of signals. One rank gets one before the first step, and again in the second epoch."""
    folder, stops = toy.OUT / f"preempted-{preset}-{name}", []

    def send_signal(*_):
        is_due = (len(stops), module.global_step) in ((0, 0), (1, 8))
        if is_due and module.global_rank == 1:
            os.kill(os.getpid(), getattr(signal, name))

    while True:
        module = Module(Scheduled())
        setattr(module, "on_after_backward" if stops else "on_fit_start", send_signal)
        checkpoint = pl.callbacks.ModelCheckpoint(folder, save_top_k=0)
        trainer = trainer_for(preset, max_epochs=3, enable_checkpointing=True, callbacks=[checkpoint])
        try:
            trainer.fit(module, ckpt_path="last")
        except SystemExit as stop:
            stops.append([trainer.global_step, stop.code])
        else:
            return compare(module.network, Scheduled(), epochs=3) | {"stops": stops, "files": os.listdir(folder)}


def reports():
    """What a Trainer tells the launcher."""
    strategy, events = cases.strategy_for("ddp", batch=BATCH), []
    activity = strategy.activity
    strategy.heartbeat = lambda step=None: events.append(step)
    strategy.activity = lambda name: events.append(name) or activity(name)
    trainer = toy.trainer_for(
        pl, **strategy.trainer_kwargs(), limit_train_batches=4, limit_val_batches=1, num_sanity_val_steps=0
    )
    trainer.fit(Module(Habit()))
    trainer.save_checkpoint(toy.OUT / "reports.ckpt")
    return events


def keeps_meeting_nan():
    class Diverged(Habit):
        def loss(self, *arguments):
            return super().loss(*arguments) * float("inf")

    trainer_for("ddp", max_epochs=2).fit(Module(Diverged()))


def returns_none(preset):
    module = Module(Habit())
    module.training_step = lambda batch: None
    trainer_for(preset).fit(module)


def different_units():
    class Branches(Network):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

        def forward(self, inputs, heads):
            return self.heads[heads == ("right",)](self.body(inputs))

    habit = DifferentHeads()
    habit.model = Branches
    trainer_for("fsdp2").fit(Module(habit))


def norm_between_split_layers():
    """As Qwen3's q_norm does, it sees only this rank's heads."""

    class PerHeadNorm(nn.RMSNorm):
        def forward(self, hidden):
            return super().forward(hidden.unflatten(-1, (-1, 4))).flatten(-2)

    strategy = cases.strategy_for(**cases.SPLIT)
    model = cases.model_for(strategy)
    model.layers[1] = PerHeadNorm(4)
    toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(model)


def compiled(preset):
    """The compiler is dynamo with a backend that counts graphs, since inductor would take a minute."""
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    module = Module(Habit())
    with mock.patch("torch.compile", functools.partial(compile_, backend=backend)):
        trainer_for(preset, config={"torch": {"compile": True}}).fit(module)
    return compare(module.network, Habit()) | {"is_compiled": bool(graphs)}


def timeouts(**config):
    strategy = cases.strategy_for(**cases.SPLIT, **config)
    (trainer := toy.trainer_for(pl, **strategy.trainer_kwargs(), max_steps=1)).fit(cases.model_for(strategy))
    groups = trainer.strategy.device_mesh.get_all_groups()
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


def all_cases():
    partial, families = functools.partial, ("ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2")
    # This comes first: DeepSpeed's engines leave so much address space reserved that forking can fail after them.
    result = {"resume with workers": partial(resume_inside_a_window, "ddp", num_workers=2, persistent_workers=True)}
    result |= drawn.all_cases()
    for preset in families:
        for habit in HABITS:
            result[f"trainer {habit.__name__} {preset}"] = partial(under_trainer, preset, habit)
            if preset != "deepspeed_stage_3":
                result[f"fabric {habit.__name__} {preset}"] = partial(under_fabric, preset, habit)
        result |= {
            f"finetuning {preset}": partial(finetuning_callback, preset),
            f"manual {preset}": partial(manual_optimization, preset),
            f"fabric last window {preset}": partial(fabric_short_last_window, preset),
            f"fabric reordered {preset}": partial(fabric_resume, preset, Reordered),
            f"fabric larger batch {preset}": partial(fabric_resume, preset, batch=BATCH | {"accumulation": 3}),
            f"inside a window {preset}": partial(resume_inside_a_window, preset),
            f"reordered {preset}": partial(resume_inside_a_window, preset, Reordered),
        }
    return result | {
        "manual deepspeed_stage_1": partial(manual_optimization, "deepspeed_stage_1"),
        **{f"discarded {each}": partial(discarded_gradients, each) for each in ("deepspeed_stage_1", *families[:2])},
        "two backward passes": two_backward_passes_for_one_forward,
        "other micro size": partial(resume_inside_a_window, "ddp", batch={"micro_size": 1, "accumulation": 4}),
        "larger batch on resume": partial(resume_inside_a_window, "ddp", batch=BATCH | {"accumulation": 3}),
        "reports": reports,
        "keeps meeting nan": keeps_meeting_nan,
        "returns none": partial(returns_none, "deepspeed_stage_2"),
        "different units": different_units,
        "norm between split layers": norm_between_split_layers,
        **{f"compiled {preset}": partial(compiled, preset) for preset in ("ddp", "fsdp2")},
        "default timeouts": timeouts,
        "timeouts": partial(timeouts, collective_timeout=1234),
        "preempted deepspeed_stage_3": partial(preempted, "deepspeed_stage_3", "SIGUSR1"),
        "preempted fsdp2": partial(preempted, "fsdp2", "SIGUSR1"),
        "preempted ddp": partial(preempted, "ddp", "SIGTERM"),
    }


if __name__ == "__main__":
    toy.run_cases(all_cases())
