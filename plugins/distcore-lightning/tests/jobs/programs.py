"""What runs on Lightning's own strategies, on two ranks and beside one process of plain PyTorch."""

import copy
import os
from functools import partial
from unittest import mock

import cases
import lightning_fabric
import pytorch_lightning as pl
import resumed
import sequels
import stored
import torch
import torchmetrics
import toy
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distcore
from distcore.testing import weight_difference

SHARDED = ("fsdp2", "deepspeed_stage_2", "deepspeed_stage_3")


class Polyak(torch.optim.Optimizer):
    """Its step size is the loss over the gradient's squared norm."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        loss = closure()
        parameters = self.param_groups[0]["params"]
        with torch.no_grad():
            size = 0.01 * float(loss) / float(sum(parameter.grad.square().sum() for parameter in parameters))
            for parameter in parameters:
                parameter.add_(parameter.grad, alpha=-size)
        return loss


@torch.library.custom_op("programs::halve", mutates_args=())
def halve(gradient: torch.Tensor) -> torch.Tensor:
    return gradient / 2


halve.register_fake(torch.empty_like)


class OwnKernel(torch.optim.SGD):
    """It uses an operation that DTensor does not have."""

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = halve(parameter.grad)
        super().step()


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=2, history_size=1, line_search_fn="strong_wolfe")


def plain_loss(layers, batch):
    return toy.loss_of(layers, batch)


def penalised_loss(layers, batch):
    """Before the forward pass, and after it; and on rank 1's samples more than on rank 0's."""
    penalty = sum(parameter.abs().sum() for parameter in layers.parameters())
    loss = toy.loss_of(layers, batch)
    return loss + 0.1 * penalty + (layers[0].weight.T @ layers[0].weight).norm() * batch[0].square().mean()


class Module(pl.LightningModule):
    def __init__(self, loss=plain_loss, make_optimizer=toy.optimizer_for, lr=0.01):
        super().__init__()
        self.save_hyperparameters("lr")
        self.layers = toy.network()
        self.loss = loss
        self.make_optimizer = make_optimizer
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch):
        loss = self.loss(self.layers, batch)
        self.error(loss.detach(), torch.zeros(()))
        return loss

    def validation_step(self, batch):
        self.log("loss", self.loss(self.layers, batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def loader(count=48, micro_size=2):
    data = TensorDataset(*(tensor[:count] for tensor in toy.samples()))
    rank = distcore.get_environment().global_rank
    return DataLoader(data, micro_size, sampler=DistributedSampler(data, 2, rank, shuffle=False))


def trainer_for(preset, accumulation=2, **keywords):
    strategy = cases.strategy_for(preset, batch={"accumulation": accumulation})
    return toy.trainer_for(pl, **strategy.trainer_kwargs(), **keywords)


def plain_steps(count=48, global_size=8, loss=plain_loss, make_optimizer=toy.optimizer_for):
    """The network after each update."""
    layers = toy.network()
    optimizer = make_optimizer(layers.parameters())
    steps = []
    for batch in zip(*(tensor[:count].split(global_size) for tensor in toy.samples()), strict=True):

        def closure(batch=batch):
            optimizer.zero_grad()
            value = loss(layers, batch)
            value.backward()
            return value

        optimizer.step(closure)
        steps.append(copy.deepcopy(layers))
    return steps


def difference(layers, expected):
    weights = {name: toy.whole(parameter) for name, parameter in layers.named_parameters()}
    return {"difference": weight_difference(weights, expected.state_dict(), toy.network().state_dict())}


def train(preset, count=48, micro_size=2, accumulation=2, **script):
    module = Module(**script)
    trainer_for(preset, accumulation, limit_val_batches=1).fit(module, loader(count, micro_size), loader())
    return difference(module.layers, plain_steps(count, 2 * micro_size * accumulation, **script)[-1])


@mock.patch.dict(os.environ, DISTCORE_ALLOW_UNTRIED_OPTIMIZER="1")
def polyak_without_a_trial():
    return train("deepspeed_stage_2", make_optimizer=Polyak)


def penalty_with_manual_optimization():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

    module = Manual(penalised_loss)
    trainer_for("fsdp2", accumulation=1).fit(module, loader(micro_size=4))
    return difference(module.layers, plain_steps(loss=penalised_loss)[-1])


def under_fabric(preset, loss=plain_loss, make_optimizer=toy.optimizer_for):
    strategy = cases.strategy_for(preset, batch={"accumulation": 1})
    fabric = lightning_fabric.Fabric(**strategy.fabric_kwargs(package="lightning_fabric"))
    fabric.launch()
    layers = toy.network()
    model, optimizer = fabric.setup(layers, make_optimizer(layers.parameters()))
    for batch in loader(micro_size=4):

        def closure(batch=batch):
            optimizer.zero_grad()
            value = loss(model, batch)
            fabric.backward(value)
            return value

        optimizer.step(closure)
    return difference(layers, plain_steps(loss=loss, make_optimizer=make_optimizer)[-1])


def penalty_after_forward(layers, batch):
    return toy.loss_of(layers, batch) + 0.1 * sum(parameter.abs().sum() for parameter in layers.parameters())


def penalty_on_partitioned_weights():
    config = {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}
    strategy = cases.strategy_for("deepspeed_stage_3", deepspeed=config)
    toy.trainer_for(pl, **strategy.trainer_kwargs()).fit(Module(penalty_after_forward), loader())


def tied_by_memory(preset):
    module = Module()
    module.mirror = torch.nn.Parameter(next(module.parameters()).T)
    toy.trainer_for(pl, **cases.strategy_for(preset).trainer_kwargs()).fit(module, loader())


def plateau_on_each_ranks_own_loss():
    """Only rank 1's loss gets worse, and by less than rank 0's improves."""

    class Plateau(Module):
        def validation_step(self, batch):
            self.log("loss", 10.0 + self.current_epoch * (-2, 1)[self.global_rank])

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    trainer = trainer_for("ddp", max_epochs=3, limit_val_batches=1)
    trainer.fit(Plateau(), loader(8), loader())
    return {"lr": trainer.optimizers[0].param_groups[0]["lr"]}


def best_checkpoint(preset):
    """The checkpoint is from the third of six updates."""
    saves = pl.callbacks.ModelCheckpoint(toy.OUT / f"best {preset}", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = trainer_for(preset, callbacks=[saves], enable_checkpointing=True)
    trainer.fit(Module(), loader())
    path = saves.best_model_path.replace("step=6", "step=3")
    saves.best_model_path = path
    expected = plain_steps()[2]
    (tested,) = trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    (elsewhere,) = trainer_for("ddp").test(Module(), loader(), ckpt_path=path, verbose=False)
    loaded = Module.load_from_checkpoint(path)
    losses = {"tested": tested["loss"], "tested under ddp": elsewhere["loss"]}
    return difference(loaded.layers, expected) | losses | {"plain": plain_loss(expected, toy.samples()).item()}


class Tied(Module):
    """It has a tied weight, a frozen one and a buffer, each of which DeepSpeed stores in a way of its own."""

    def __init__(self, lr=0.01):
        super().__init__()
        self.layers.insert(3, torch.nn.Linear(16, 16))
        self.layers[3].weight = self.layers[2].weight
        self.layers[0].weight.requires_grad_(False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def on_before_optimizer_step(self, optimizer):
        self.updates += 1


def loaded_in_bf16(preset):
    path = toy.OUT / f"tied {preset}.ckpt"
    strategy = cases.strategy_for(preset, precision="bf16")
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs())
    module = Tied()
    trainer.fit(module, loader(16, 4))
    trainer.save_checkpoint(path)
    loaded = Tied.load_from_checkpoint(path)
    pairs = zip(loaded.parameters(), module.parameters(), strict=True)
    is_same = all(torch.equal(ours.bfloat16(), toy.whole(trained).bfloat16()) for ours, trained in pairs)
    return {"is_same": is_same, "updates": int(loaded.updates)}


class Adversaries(pl.LightningModule):
    """Two optimizers, whose passes call different units."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.generator = toy.network()
        self.critic = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    def critic_loss(self, batch):
        return self.critic(self.generator(batch[0]).detach()).mean() - self.critic(batch[1]).mean()

    def generator_loss(self, batch):
        return -self.critic(self.generator(batch[0])).mean()

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (self.critic_loss, self.generator_loss), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss(batch))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [toy.optimizer_for(part.parameters()) for part in (self.critic, self.generator)]


def adversaries(preset):
    module = Adversaries()
    trainer_for(preset, accumulation=1).fit(module, loader(micro_size=4))
    plain = Adversaries()
    optimizers = plain.configure_optimizers()
    for batch in zip(*(tensor.split(8) for tensor in toy.samples()), strict=True):
        for optimizer, loss in zip(optimizers, (plain.critic_loss, plain.generator_loss), strict=True):
            plain.zero_grad()
            loss(batch).backward()
            optimizer.step()
    return difference(module.generator, plain.generator)


def weight_averaging(preset):
    """It is saved after the third update, and resumed."""
    path = toy.OUT / f"averaged {preset}.ckpt"
    for ckpt_path, steps in ((None, 3), (path, 6)):
        module = Module()
        save = pl.callbacks.ModelCheckpoint(path.parent, path.stem, every_n_train_steps=3, enable_version_counter=False)
        callbacks = [pl.callbacks.WeightAveraging(), save]
        trainer = trainer_for(preset, callbacks=callbacks, enable_checkpointing=True, max_steps=steps)
        trainer.fit(module, loader(), ckpt_path=ckpt_path)
    average = torch.optim.swa_utils.AveragedModel(toy.network())
    for layers in plain_steps():
        average.update_parameters(layers)
    return difference(module.layers, average.module)


def lr_find(preset):
    """The search leaves no trace but the learning rate."""

    def adam(parameters, lr):
        return torch.optim.Adam(parameters, lr, eps=1e-2)

    module = Module(make_optimizer=lambda parameters: adam(parameters, module.hparams.lr))
    trainer = trainer_for(preset, default_root_dir=toy.OUT, max_epochs=3)
    Tuner(trainer).lr_find(module, loader(), min_lr=1e-4, max_lr=0.05, num_training=14, early_stop_threshold=None)
    trainer.fit_loop.max_epochs = 1
    trainer.fit(module, loader())
    expected = plain_steps(make_optimizer=partial(adam, lr=module.hparams.lr))[-1]
    return difference(module.layers, expected) | {"lr": module.hparams.lr}


def command_line():
    strategy = cases.strategy_for("fsdp2", **cases.ACCUMULATED)

    class Regression(toy.module_class(pl)):
        def __init__(self, micro_size: int = 1):
            super().__init__(micro_size)

    class CLI(LightningCLI):
        def instantiate_trainer(self, **keywords):
            return super().instantiate_trainer(strategy=strategy.native, **keywords)

    quiet = [f"--trainer.{name}=false" for name in ("logger", "enable_checkpointing", "enable_progress_bar")]
    arguments = ["fit", "--model.micro_size=2", "--trainer.max_epochs=1", "--trainer.limit_val_batches=0", *quiet]
    cli = CLI(Regression, args=arguments, save_config_callback=None, seed_everything_default=False)
    return toy.compare(cli.model, clipping=0.5)


def all_cases():
    result = {
        "program command line": command_line,
        "program plateau": plateau_on_each_ranks_own_loss,
        "program penalty fsdp2": partial(train, "fsdp2", loss=penalised_loss),
        "program penalty manual": penalty_with_manual_optimization,
        "program penalty fabric": partial(under_fabric, "fsdp2", penalty_after_forward),
        "program polyak fabric": partial(under_fabric, "ddp", make_optimizer=Polyak),
        "program polyak without a trial": polyak_without_a_trial,
        "program adafactor": partial(train, "deepspeed_stage_2", make_optimizer=torch.optim.Adafactor),
        "program own kernel": partial(train, "fsdp2", make_optimizer=OwnKernel),
        "program accumulated lbfgs": partial(train, "ddp", make_optimizer=lbfgs),
    }
    result |= {f"program adversaries {preset}": partial(adversaries, preset) for preset in ("ddp", "fsdp2")}
    result |= {f"program memory {preset}": partial(tied_by_memory, preset) for preset in SHARDED}
    result |= {f"program tied {preset}": partial(loaded_in_bf16, preset) for preset in SHARDED}
    for preset in ("ddp", *SHARDED):
        result |= {
            # The last window has one whole batch and one of a single sample, in place of three whole ones.
            f"program short window {preset}": partial(train, preset, count=42, accumulation=3),
            f"program polyak {preset}": partial(train, preset, make_optimizer=Polyak),
            f"program lbfgs {preset}": partial(train, preset, 16, micro_size=4, accumulation=1, make_optimizer=lbfgs),
            f"program best {preset}": partial(best_checkpoint, preset),
            f"program averaging {preset}": partial(weight_averaging, preset),
            f"program lr_find {preset}": partial(lr_find, preset),
        }
    return result | {"program penalty deepspeed_stage_3": penalty_on_partitioned_weights}


if __name__ == "__main__":
    toy.run_cases(stored.all_cases() | resumed.on_two_ranks() | sequels.all_cases() | all_cases())
