"""Ranks whose passes differ, and what it costs them to stay in agreement."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import deepspeed
import torch
import torchmetrics
from other_models import sgd
from scenarios import distance
from torch import nn
from torch.utils.checkpoint import checkpoint

import distcore
import distcore_deepspeed
from distcore.testing.weights import weight_difference

WIDTH = 6


class Routed(nn.Module):
    """It calls the layers that ``route`` lists, and shares one activation among them."""

    def __init__(self, depth=6, is_reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.activation = nn.Tanh()
        self.is_reentrant = is_reentrant

    def forward(self, x, route):
        x = self.first(x)
        for index in route:
            layer = self.layers[index]
            x = x + self.activation(checkpoint(layer, x, use_reentrant=True) if self.is_reentrant else layer(x))
        return x


def rows(*seed):
    return torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(hash(seed)))


def loss_on(model, x, route):
    return model(x, route).square().mean() / 10


@contextmanager
def counting_exchanges(strategy):
    """Gives a list that grows with each host collective."""
    made = []

    def counted(name):
        original = getattr(strategy, name)
        return mock.patch.object(strategy, name, lambda *given: made.append(name) or original(*given))

    with counted("sum_over_ranks"), counted("all_gather"), counted("all_reduce"), counted("broadcast"):
        yield made


def exchanges(config, depth, accumulation, model_calls=1):
    """The host exchanges of a step in the steady state, and of the third step after an evaluation."""

    def loss(model, x):
        with torch.no_grad():
            model(x, range(depth))
        return sum(loss_on(model, x * (call + 1), range(depth)) for call in range(model_calls))

    with distcore.get_strategy("deepspeed", config | {"batch": {"accumulation": accumulation}}) as strategy:
        engine = strategy.engine(lambda: Routed(depth), sgd, loss)
        counts = {}
        for moment, steps in (("steady", 5), ("after an evaluation", 3)):
            for _ in range(steps):
                with counting_exchanges(strategy) as made:
                    engine.step(rows(0).repeat(accumulation, 1))
            counts[moment] = len(made)
            engine.evaluate([rows(1)])
        return counts


def random_route(*seed):
    """Layers are left out, repeated and reordered."""
    generator = random.Random(repr(seed))
    return generator.choices(range(6), k=generator.randrange(7))


def random_routes(config, differs_by_rank, is_reentrant=False, is_own_engine=False):
    """Each micro-batch takes a route of its own. Gives the distance from plain PyTorch."""
    plain = Routed(is_reentrant=is_reentrant)
    batch = {"batch": {"global_size": 8, "accumulation": 2}}
    with distcore.get_strategy("deepspeed", config | batch) as strategy:
        model = copy.deepcopy(plain)
        if is_own_engine:
            native = deepspeed.initialize(model=model, optimizer=sgd(model), config=strategy.native)[0]
            distcore_deepspeed.ZeroGuard(native, strategy)
        else:
            engine = strategy.engine(model, sgd)
        for step in range(6):
            plain.zero_grad()
            for part in range(2):
                work = [
                    (rows(step, part, rank), random_route(step, part, rank if differs_by_rank else 0))
                    for rank in range(2)
                ]
                (sum(loss_on(plain, *own) for own in work) / 4).backward()
                if is_own_engine:
                    native.backward(loss_on(native, *work[strategy.data_rank]))
                    native.step()
                else:
                    engine.backward(loss_on(model, *work[strategy.data_rank]))
            sgd(plain).step()
            if not is_own_engine:
                engine.update()
        if not is_own_engine:
            return distance(engine, plain.state_dict())
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return weight_difference(model.state_dict(), plain.state_dict())


def with_a_metric(config):
    """A Metric's hash changes with its state. Gives the mean that it has kept."""

    def loss(model, x):
        model.mean(torch.tensor(3.0))
        return loss_on(model, x, [0])

    model = Routed(depth=1)
    model.mean = torchmetrics.MeanMetric()
    with distcore.get_strategy("deepspeed", config) as strategy:
        engine = strategy.engine(model, sgd, loss)
        for step in range(3):
            engine.step(rows(step))
        return engine.model.mean.compute().item()


def one_rank_looks_alone(config):
    """The main rank alone calls a model that is kept whole, as to print a sample."""
    plain = Routed()
    with distcore.get_strategy("deepspeed", config) as strategy:
        engine = strategy.engine(Routed, sgd, lambda model, x: loss_on(model, x, [0]))
        for step in range(6):
            engine.step(rows(step))
            plain.zero_grad()
            loss_on(plain, rows(step), [0]).backward()
            sgd(plain).step()
            if strategy.is_main and step == 3:
                with torch.no_grad():
                    torch.testing.assert_close(engine.model(rows(9), [0]), plain(rows(9), [0]))
        return distance(engine, plain.state_dict())


def one_rank_skips_a_layer(config):
    """The other rank keeps to the usual order, and so goes on into a collective. It ends the job."""
    with distcore.get_strategy("deepspeed", config) as strategy:
        route = [0, 1, 2]
        engine = strategy.engine(Routed, sgd, lambda model, x: loss_on(model, x, route))
        for step in range(5):
            if step == 4 and strategy.data_rank == 1:
                route.remove(1)
            engine.step(rows(step))
