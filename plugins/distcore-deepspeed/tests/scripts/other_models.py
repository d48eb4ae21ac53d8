"""Scripts that need models of their own, such as a GAN or batch normalisation."""

import copy
import warnings
from unittest import mock

import deepspeed
import schedulefree
import torch
from scenarios import WIDTH, batch, distance, loss_fn, share
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import distcore
import distcore_deepspeed
from distcore.testing.weights import weight_difference


def small_model(seed, inputs, outputs):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def distance_after_training(config, make, loss=loss_fn, make_optimizer=sgd):
    """Gives the distance from plain PyTorch after a few steps of SGD."""
    plain = make()
    optimizer = make_optimizer(plain)
    with distcore.get_strategy("deepspeed", config) as strategy:
        engine = strategy.engine(make, make_optimizer, loss)
        for x, y in map(batch, range(4)):
            engine.step(share(engine, x), share(engine, y))
            plain.zero_grad()
            loss(plain, x, y).backward()
            optimizer.step()
        return distance(engine, plain.state_dict())


def adversaries(config):
    """The generator's backward pass runs through the critic, whose weights are clamped as in a WGAN."""

    def critic_loss(critic, real, fake):
        return critic(fake).mean() - critic(real).mean()

    generator = small_model(0, 4, 2)
    critic = small_model(1, 2, 1)
    with distcore.get_strategy("deepspeed", config) as strategy:
        critics = strategy.engine(small_model(1, 2, 1), sgd, critic_loss)
        generators = strategy.engine(small_model(0, 4, 2), sgd, lambda model, z: -critics.model(model(z)).mean())
        for noise, real in map(batch, range(4)):
            critic.zero_grad()
            critic_loss(critic, real, generator(noise).detach()).backward()
            sgd(critic).step()
            with torch.no_grad():
                fake = generators.model(share(generators, noise))
            critics.step(share(critics, real), fake)
            for parameter in (*critic.parameters(), *critics.model.parameters()):
                parameter.data.clamp_(-0.4, 0.4)
            generator.zero_grad()
            (-critic(generator(noise)).mean()).backward()
            sgd(generator).step()
            generators.step(share(generators, noise))
        return max(distance(critics, critic.state_dict()), distance(generators, generator.state_dict()))


def teacher_and_average(config, path):
    """Two engines with no optimizer: a frozen teacher, and a moving average of the student."""

    def distil(teacher):
        return lambda model, x: functional.mse_loss(model(x), teacher(x).detach())

    @torch.no_grad()
    def follow_student(average, student):
        for mean, parameter in zip(average.parameters(), student.parameters(), strict=True):
            mean.lerp_(parameter, 0.3)

    teacher = small_model(1, 4, 2)
    student = small_model(0, 4, 2)
    average = small_model(0, 4, 2)
    with distcore.get_strategy("deepspeed", config) as strategy:
        teachers = strategy.engine(lambda: small_model(1, 4, 2).requires_grad_(False))
        students = strategy.engine(lambda: small_model(0, 4, 2), sgd, distil(teachers.model))
        averages = strategy.engine(lambda: small_model(0, 4, 2))
        for x, _ in map(batch, range(4)):
            student.zero_grad()
            distil(teacher)(student, x).backward()
            sgd(student).step()
            follow_student(average, student)
            students.step(share(students, x))
            follow_student(averages.model, students.model)
            (output,) = averages.predict([x])
        averages.save(path)
        teachers.load(path)
        weight = teachers.model[0].weight
        distances = [distance(students, student.state_dict()), (output - average(x)).abs().max().item()]
        distances += [distance(engine, average.state_dict()) for engine in (averages, teachers)]
        return {"distance": max(distances), "held": weight.numel()}


def batch_norm(config):
    """A filler must not count as a pass, and evaluate() must agree with the exported model."""

    def make():
        torch.manual_seed(0)
        layers = [layer for _ in range(2) for layer in (nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))]
        return nn.Sequential(*layers)

    def loss(model, x):
        return (model(x).float() - 1).square().mean()

    with distcore.get_strategy("deepspeed", {"batch": {"accumulation": 2}, **config}) as strategy:
        engine = strategy.engine(make, sgd, loss)
        x = batch(0)[0].view(2, 4, 4)
        engine.step(x + 5 * strategy.data_rank)
        engine.step(x[:1] - strategy.data_rank)  # one real micro-batch, and a filler
        live = engine.evaluate([x])
        state = engine.full_state()
        exported = make().eval()
    if not state:
        return None
    exported.load_state_dict(state)
    passes = {int(state[f"{index}.num_batches_tracked"]) for index in (1, 3)}
    return {"passes": sorted(passes), "live loss": live, "exported loss": loss(exported, x).item()}


def a_nan_in_batch_norm(config):
    """Gives the entries of the state that a skipped step has changed."""

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2), nn.BatchNorm1d(2))

    with distcore.get_strategy("deepspeed", config) as strategy, warnings.catch_warnings():
        warnings.simplefilter("ignore", distcore.DistcoreWarning)
        engine = strategy.engine(make, sgd, loss_fn)
        x, y = batch(0)
        engine.step(share(engine, x), share(engine, y))
        before = engine.full_state()
        x[0] = torch.nan
        engine.step(share(engine, x), share(engine, y))
        return [name for name, value in engine.full_state().items() if not torch.equal(value, before[name])]


class Recurrent(nn.Module):
    """Under reentrant checkpointing, the shared layer's gradient arrives twice in one backward pass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, WIDTH)
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return self.last(x) * self.gain


def recurrent(config, has_penalty=False):
    def loss(model, x, y):
        return loss_fn(model, x, y) + (0.1 * model.last.weight.square().sum() if has_penalty else 0)

    return distance_after_training(config, Recurrent, loss)


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x.tanh(), use_reentrant=True)


def recomputed_in_a_pipeline(config):
    """The second stage begins with a layer under re-entrant checkpointing."""

    def make():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(4, WIDTH), Recomputed(WIDTH, WIDTH), Recomputed(WIDTH, WIDTH), Recomputed(WIDTH, 2)
        )

    return distance_after_training(config | {"batch": {"accumulation": 2}}, make)


def edits_of_a_large_layer(config):
    """Gives the edits that an update with no learning rate has undone. The layer fills over 32 fingerprint rows."""
    edits = {
        "the last bit": lambda weight: weight[3, 5].copy_(weight[3, 5].nextafter(torch.tensor(9.0).to(weight))),
        "two signs": lambda weight: weight[400, 1:4:2].neg_(),
        "every sign": lambda weight: weight.neg_(),
        "two rows swapped": lambda weight: weight.copy_(weight[[1, 0, *range(2, len(weight))]]),
    }
    edits |= {f"row {row}": lambda weight, row=row: weight[row, 7].add_(1) for row in range(5, 1501, 100)}
    with distcore.get_strategy("deepspeed", config) as strategy:
        model = nn.Sequential(nn.Linear(4, 1501), nn.Linear(1501, 1501), nn.Linear(1501, 2))
        engine = strategy.engine(model, lambda model: torch.optim.SGD(model.parameters(), lr=0.0), loss_fn)
        undone = []
        for name, edit in edits.items():
            edit(model[1].weight.data)
            expected = model[1].weight.detach().clone()
            engine.step(*(tensor.to(expected.dtype) for tensor in batch(0)))
            if not torch.equal(model[1].weight, expected):
                undone.append(name)
    return undone


def with_an_anchor(layer):
    layer.register_buffer("anchor", layer.weight.detach().sum(1))
    layer.register_forward_hook(lambda layer, _, output: output + layer.anchor)
    return layer


REPARAMETRIZED = {
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm by a hook": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "weight norm by a hook": nn.utils.weight_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", amount=0.3),
    "a buffer made from a weight": with_an_anchor,
}


def reparametrized(config, kind):
    def make():
        model = small_model(0, 4, 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            REPARAMETRIZED[kind](model[0])
            REPARAMETRIZED[kind](model[2])
        return model

    return distance_after_training(config, make)


def clamped_in_forward(config, layer):
    """The first layer's call clamps a layer's weight. Gives the distance from plain PyTorch, or the refusal."""

    def make():
        def clamp(*_):
            model[layer].weight.data.clamp_(-0.01, 0.01)

        model = small_model(0, 4, 2)
        model[0].register_forward_pre_hook(clamp)
        return model

    try:
        return distance_after_training(config, make)
    except distcore.DistcoreError as error:
        return str(error)


def shrunk_by_a_hook(config, through):
    """A hook shrinks the weights after each step. It reaches them through the model or the optimizer's groups."""

    def make_optimizer(model):
        def shrink(optimizer, *_):
            for parameter in model.parameters() if through == "model" else optimizer.param_groups[0]["params"]:
                parameter.data.mul_(0.9)

        optimizer = sgd(model)
        optimizer.register_step_post_hook(shrink)
        return optimizer

    return distance_after_training(config, lambda: small_model(0, 4, 2), make_optimizer=make_optimizer)


def initialised_late(config, edit):
    def make_optimizer(model):
        if edit == "zeros":
            nn.init.zeros_(model[2].weight)
        elif edit == "scale":
            model[2].weight.data.mul_(0.5)
        else:
            model[2].weight.data = torch.ones(2, WIDTH)
        return sgd(model)

    return distance_after_training(config, lambda: small_model(0, 4, 2), make_optimizer=make_optimizer)


def tied_by_memory(config):
    def make():
        model = small_model(0, 2, 2)
        model[2].weight = nn.Parameter(model[0].weight.T)
        return model

    with distcore.get_strategy("deepspeed", config) as strategy:
        strategy.engine(make, sgd, loss_fn)


def schedule_free(config, path):
    """Gives the distances from plain PyTorch in eval mode, and after training on from a save made in that mode."""

    def make_model():
        model = small_model(0, 4, 2)
        model[0].unused = nn.Parameter(torch.ones(WIDTH))
        return model

    def make_optimizer(model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        return schedulefree.AdamWScheduleFree(groups, lr=0.05, eps=1e-3, warmup_steps=4)

    def train(engine, steps):
        engine.optimizer.train()
        optimizer.train()
        for x, y in map(batch, steps):
            engine.step(share(engine, x), share(engine, y))
            plain.zero_grad()
            loss_fn(plain, x, y).backward()
            optimizer.step()
        engine.optimizer.eval()
        optimizer.eval()

    plain = make_model()
    optimizer = make_optimizer(plain)
    distances = {}
    with distcore.get_strategy("deepspeed", config) as strategy:
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        train(engine, range(3))
        distances["loss"] = abs(engine.evaluate([batch(9)]) - loss_fn(plain, *batch(9)).item())
        distances["weights"] = distance(engine, plain.state_dict())
        engine.save(path)
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        engine.load(path)
        train(engine, range(3, 5))
        distances["resumed"] = distance(engine, plain.state_dict())
    return distances


class Wrapper(torch.optim.Optimizer):
    """Like pytorch-optimizer's Lookahead, it shows the groups of the optimizer that it wraps."""

    def __init__(self, model):
        self.inner = sgd(model)

    @property
    def param_groups(self):
        return self.inner.param_groups


def wrapped_optimizer(config):
    with distcore.get_strategy("deepspeed", config) as strategy:
        strategy.engine(small_model(0, 4, 2), Wrapper, loss_fn)


def types_moved_to_the_device(config):
    """The types that the parameters have whenever a module is moved."""
    types = set()
    move = nn.Module.to

    def watched(module, *arguments, **keywords):
        types.update(str(parameter.dtype) for parameter in module.parameters())
        return move(module, *arguments, **keywords)

    with distcore.get_strategy("deepspeed", config) as strategy, mock.patch.object(nn.Module, "to", watched):
        strategy.engine(lambda: small_model(0, 4, 2), sgd, loss_fn)
    return sorted(types)


def a_short_window(config):
    """ZeroGuard weighs one backward pass as a whole update of two. Gives the error, as a share of the change."""
    plain = small_model(0, 4, 2)
    initial = copy.deepcopy(plain.state_dict())
    x, y = batch(0)
    loss_fn(plain, x, y).backward()
    sgd(plain).step()
    with distcore.get_strategy("deepspeed", {"batch": {"accumulation": 2}, **config}) as strategy:
        model = small_model(0, 4, 2)
        native = deepspeed.initialize(model=model, optimizer=sgd(model), config=strategy.native)[0]
        guard = distcore_deepspeed.ZeroGuard(native, strategy)
        x = x.to(next(model.parameters()).dtype)
        native.backward(loss_fn(native, x, y))
        native.step()
        native.backward(0 * loss_fn(native, x, y))
        guard.scale_next_update(2.0)
        native.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return weight_difference(model.state_dict(), plain.state_dict()) / weight_difference(
                initial, plain.state_dict()
            )


def several_optimizers(config, resumed_config, path, first="SGD"):
    """Each has its own scheduler, and one gains a group. Gives the distance after a resume in another layout."""

    def make_model():
        model = nn.Sequential(*small_model(0, 4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2))
        model[4].bias.requires_grad_(False)
        return model

    def make_optimizers(model):
        matrices = getattr(torch.optim, first)([model[0].weight, model[2].weight], lr=0.05, momentum=0.9)
        others = torch.optim.AdamW([model[0].bias, model[2].bias, model[4].weight], lr=0.01, eps=1e-3)
        decay = torch.optim.lr_scheduler.ExponentialLR
        return [matrices, others], [decay(matrices, 0.9), decay(others, 0.6)]

    def add_the_bias(model, optimizers):
        optimizers[0 if first == "SGD" else 1].add_param_group({"params": [model[4].bias.requires_grad_(True)]})

    def train(engine, steps):
        for x, y in map(batch, steps):
            engine.step(share(engine, x), share(engine, y))
            plain.zero_grad()
            loss_fn(plain, x, y).backward()
            assert nn.utils.clip_grad_norm_(plain.parameters(), 0.2) > 0.2
            for part in (*optimizers, *schedulers):
                part.step()

    plain = make_model()
    optimizers, schedulers = make_optimizers(plain)
    with distcore.get_strategy("deepspeed", config | {"gradient_clipping": 0.2}) as strategy:
        engine = strategy.engine(make_model, make_optimizers, loss_fn)
        train(engine, range(2))
        add_the_bias(engine.model, engine.optimizers)
        add_the_bias(plain, optimizers)
        train(engine, range(2, 4))
        distances = {"trained": distance(engine, plain.state_dict())}
        if not path:
            return distances
        engine.save(path)
    with distcore.get_strategy("deepspeed", resumed_config | {"gradient_clipping": 0.2}) as strategy:
        engine = strategy.engine(make_model, make_optimizers, loss_fn)
        add_the_bias(engine.model, engine.optimizers)
        engine.load(path)
        train(engine, range(4, 6))
        return distances | {"resumed": distance(engine, plain.state_dict())}
