"""Ordinary things that scripts do, each compared with the same script in one process of plain PyTorch."""

import copy
from functools import partial
from unittest import mock

import cases
import drawn
import interrupted
import pytorch_lightning as pl
import scripts
import torch
import toy
import train
from scripts import (
    AddedGroup,
    Habit,
    Module,
    Network,
    compare,
    fabric_for,
    shuffled_loader,
    trainer_for,
    with_warnings,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

HABITS = ("DifferentHeads", "UnusedHead", "Thawed", "AddedGroup", "Frozen", "Clamped", "NotFinite", "HalfCheckpoint")


@with_warnings
def under_trainer(preset, habit):
    module = Module(habit())
    trainer_for(preset).fit(module)
    return compare(module.network, habit())


@with_warnings
def under_fabric(preset, habit):
    strategy, fabric = fabric_for(preset)
    habit = habit()
    network = habit.model()
    optimizer = habit.optimizer(network)
    scheduler = habit.scheduler(optimizer)
    model, optimizer = fabric.setup(network, optimizer)
    for index, batch in enumerate(shuffled_loader(fabric.global_rank)):
        if index % 2 == 0:
            habit.before_step(network, optimizer, index // 2)
        loss = partial(habit.loss, model, batch, index // 2, fabric.global_rank)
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


def direct_backward():
    """The module calls ``loss.backward()`` rather than ``manual_backward``, and then clips."""

    class Direct(Module):
        automatic_optimization = False

        def training_step(self, batch, index):
            (super().training_step(batch) / 2).backward()
            if index % 2:
                self.clip_gradients(self.optimizers(), 3.0, "norm")
                self.optimizers().step()
                self.optimizers().zero_grad()

    module = Direct(Habit())
    trainer_for("ddp", batch={}).fit(module)
    return compare(module.network, Habit(), clipping=3.0)


def batch_norm(preset):
    """How far this rank's validation is from that of a plain model with rank 0's weights and statistics."""
    habit = Habit()
    strategy = cases.strategy_for(preset, batch=scripts.BATCH)
    outputs = []
    module = Module(habit)
    inputs = toy.samples()[0]
    module.network.body[1] = nn.BatchNorm1d(8)
    plain = copy.deepcopy(module.network).eval()
    module.validation_step = lambda batch: outputs.append(module.network(inputs, ("left", "right")))
    toy.trainer_for(pl, **strategy.trainer_kwargs(), limit_val_batches=1, num_sanity_val_steps=0).fit(module)
    weights = {name: toy.whole(parameter) for name, parameter in module.network.named_parameters()}
    plain.load_state_dict(weights | strategy.broadcast(dict(module.network.named_buffers())))
    return {"difference": (outputs[0] - plain(inputs, ("left", "right"))).abs().max().item()}


def discarded_gradients(preset):
    _, fabric = fabric_for(preset, batch={})
    habit = Habit()
    network = habit.model()
    model, optimizer = fabric.setup(network, habit.optimizer(network))
    for batch in shuffled_loader(fabric.global_rank, micro_size=4):
        fabric.backward(model(batch[0], ("left", "right")).sum())
        optimizer.zero_grad()
        fabric.backward(habit.loss(model, batch, 0, 0))
        optimizer.step()
    return compare(network, habit)


def two_backward_passes_for_one_forward():
    _, fabric = fabric_for("ddp", batch={})
    habit = Habit()
    network = habit.model()
    model, optimizer = fabric.setup(network, habit.optimizer(network))
    for batch in shuffled_loader(fabric.global_rank, micro_size=4):
        loss = habit.loss(model, batch, 0, 0)
        fabric.backward(loss / 4, retain_graph=True)
        fabric.backward(loss * 3 / 4)
        optimizer.step()
        optimizer.zero_grad()
    return compare(network, habit)


def fabric_short_last_window(preset):
    strategy, fabric = fabric_for(preset, batch={"micro_size": 2, "accumulation": 5})
    network = toy.network()
    model, optimizer = fabric.setup(network, toy.optimizer_for(network.parameters()))
    for _ in range(2):
        loader = toy.loader(2, 2, fabric.global_rank)
        for index, batch in enumerate(loader, 1):
            loss = partial(toy.loss_of, model, batch)
            strategy.fabric_step(fabric, model, optimizer, loss, last=index == len(loader))
    return toy.compare(network, epochs=2, global_size=20)


def keeps_meeting_nan():
    class Diverged(Habit):
        def loss(self, *arguments):
            return super().loss(*arguments) * float("inf")

    trainer_for("ddp", max_epochs=2).fit(Module(Diverged()))


def returns_none(preset):
    module = Module(Habit())
    module.training_step = lambda batch: None
    trainer_for(preset).fit(module)


def compiled_layer_at_stage_3():
    module = Module(Habit())
    module.network.left = torch.compile(module.network.left, backend="eager")
    trainer_for("deepspeed_stage_3").fit(module)


class Branches(Network):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, inputs, heads):
        return self.heads[1 if heads == ("right",) else 0](self.body(inputs))


def branching(from_step, ranks):
    """From a step on, some ranks call another unit."""
    habit = Habit()
    habit.model = Branches
    habit.heads = lambda step, rank: ("right",) if step >= from_step and rank in ranks else ("left",)
    module = Module(habit)
    trainer_for("fsdp2", config={"gradient_clipping": 0.5}).fit(module)
    return compare(module.network, habit, clipping=0.5)


def logs_gradient_norms():
    module = Module(Habit())
    module.on_before_optimizer_step = lambda _: module.log_dict(pl.utilities.grad_norm(module, 2))
    trainer_for("fsdp2").fit(module)


def exchanges(preset, accumulation):
    """Count the exchanges on the host between the fourth update and the fifth."""
    counts = {}
    module = Module(Habit())
    module.on_before_zero_grad = lambda _: counts.setdefault(module.global_step, reductions.call_count)
    module.train_dataloader = lambda: DataLoader(TensorDataset(torch.randn(128, 8), torch.randn(128, 4)), 2)
    trainer = trainer_for(preset, batch={"accumulation": accumulation})
    job = trainer.strategy.job
    with mock.patch.object(job, "_reduce", wraps=job._reduce) as reductions:
        trainer.fit(module)
    return counts[5] - counts[4]


def norm_between_split_layers():
    """As Qwen3's q_norm does, it sees only this rank's heads."""

    class PerHeadNorm(nn.RMSNorm):
        def forward(self, hidden):
            return super().forward(hidden.unflatten(-1, (-1, 4))).flatten(-2)

    def with_norm(layers):
        layers[1] = PerHeadNorm(4)
        return layers

    strategy = cases.strategy_for(**cases.SPLIT, gradient_clipping=0.5)
    model = cases.model_for(strategy)
    with_norm(model.layers)
    toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(model)
    network = toy.network
    with mock.patch.object(toy, "network", lambda width: with_norm(network(width))):
        return toy.compare(model, clipping=0.5)


def split_ranks_with_their_own_batches():
    strategy = cases.strategy_for(**cases.SPLIT)
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    trainer.fit(cases.model_for(strategy), toy.loader(4, 2, trainer.global_rank))


def compiled(preset):
    """The compiler is dynamo with a backend that counts graphs, since inductor would take a minute."""
    graphs = []
    compile_ = torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    module = Module(Habit())
    with mock.patch("torch.compile", partial(compile_, backend=backend)):
        trainer_for(preset, config={"torch": {"compile": True}}).fit(module)
    return compare(module.network, Habit()) | {"is_compiled": bool(graphs)}


def timeouts(**config):
    strategy = cases.strategy_for(**cases.SPLIT, **config)
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs(), max_steps=1)
    trainer.fit(cases.model_for(strategy))
    mesh = trainer.strategy.device_mesh
    backends = {axis: mesh.get_group(axis)._get_backend(torch.device("cpu")) for axis in mesh.mesh_dim_names}
    return {axis: backend.options._timeout.total_seconds() for axis, backend in backends.items()}


def all_cases():
    result = {"launched": train.run, **interrupted.all_cases(), **drawn.all_cases()}
    for preset in cases.FAMILIES:
        for name in HABITS:
            result[f"trainer {name} {preset}"] = partial(under_trainer, preset, getattr(scripts, name))
            if preset != "deepspeed_stage_3":
                result[f"fabric {name} {preset}"] = partial(under_fabric, preset, getattr(scripts, name))
        if preset != "deepspeed_stage_3":
            result[f"fabric scheduled {preset}"] = partial(under_fabric, preset, scripts.Scheduled)
        result |= {
            f"scheduled {preset}": partial(under_trainer, preset, scripts.ScheduledAndNotFinite),
            f"batch norm {preset}": partial(batch_norm, preset),
            f"finetuning {preset}": partial(finetuning_callback, preset),
            f"manual {preset}": partial(manual_optimization, preset),
            f"fabric last window {preset}": partial(fabric_short_last_window, preset),
        }
    discarding = ("ddp", "deepspeed_stage_1", "deepspeed_stage_2")
    return result | {
        "manual deepspeed_stage_1": partial(manual_optimization, "deepspeed_stage_1"),
        **{f"discarded {preset}": partial(discarded_gradients, preset) for preset in discarding},
        "two backward passes": two_backward_passes_for_one_forward,
        "chosen with the optimizer": partial(under_trainer, "ddp", scripts.ChosenWithTheOptimizer),
        "direct backward": direct_backward,
        "keeps meeting nan": keeps_meeting_nan,
        "returns none": partial(returns_none, "deepspeed_stage_2"),
        "compiled layer": compiled_layer_at_stage_3,
        "different units": partial(branching, 0, ranks=[1]),
        "different units later": partial(branching, 4, ranks=[1]),
        "gradient norms": logs_gradient_norms,
        "other units later": partial(branching, 4, ranks=[0, 1]),
        **{f"exchanges {preset}": partial(exchanges, preset, 4) for preset in ("ddp", "fsdp2")},
        "norm between split layers": norm_between_split_layers,
        "split ranks with their own batches": split_ranks_with_their_own_batches,
        **{f"compiled {preset}": partial(compiled, preset) for preset in ("ddp", "fsdp2")},
        "default timeouts": timeouts,
        "timeouts": partial(timeouts, collective_timeout=1234),
    }


if __name__ == "__main__":
    toy.run_cases(all_cases())
