"""Models under FSDP2 whose calls of their units depend on the batch, on two ranks."""

from functools import partial
from unittest import mock

import torch
import toy
from small import against, descend, energy, rows, sgd, share
from torch import nn

import distcore

USUAL = [0, 1, 2]
OTHER = [0, 2, 2, 1, 3]
#: What rank 1 calls where rank 0 calls USUAL.
DIFFERENCES = {"skips": [0, 2], "stops early": [0, 1], "calls one more": [0, 1, 2, 3], "calls another": [3, 1, 2]}


class Routed(nn.Module):
    """Its units differ in size, so that gloo would abort the job if their all-gathers were mismatched."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.units = nn.ModuleList(nn.Sequential(nn.Linear(4, n), nn.Tanh(), nn.Linear(n, 4)) for n in (4, 6, 8, 10))
        self.head = nn.Linear(4, 4)
        self.route = USUAL

    def forward(self, x):
        for index in self.route:
            x = x + self.units[index](x)
        return self.head(x) + 0  # FSDP2 warns of a view


def train(stage, steps, evaluations=0, **parallel):
    """Each step is a pair of routes, one for each rank. One plain process skips the steps whose routes differ."""
    expected = Routed()
    messages = []
    config = {"parallel": {"zero_stage": stage, **parallel}, "batch": {"global_size": 8, "micro_size": 2}}
    with distcore.get_strategy("torch", config) as strategy:
        engine = strategy.engine(Routed, sgd, energy, units=nn.Sequential)
        for number, routes in enumerate(steps):
            engine.model.route = routes[strategy.data_rank]
            expected.route = routes[0]
            batch = share(strategy, rows(number))
            action = partial(engine.evaluate, [batch]) if number < evaluations else partial(engine.step, batch)
            message = toy.refusal(action)
            if message:
                messages.append(message)
            if routes[0] == routes[1] and number >= evaluations:
                descend(expected, energy(expected, rows(number)))
        return {"messages": messages, "distance": against(engine, expected, Routed())}


def exchanges(parallel, accumulation):
    """Count the exchanges on the host in the last of five steps, with the stop flag."""
    config = {"parallel": parallel, "batch": {"global_size": 16, "accumulation": accumulation}}
    with distcore.get_strategy("torch", config) as strategy:
        engine = strategy.engine(toy.seeded, sgd, toy.loss_fn, **toy.KEYWORDS)
        batch = toy.share(strategy, toy.global_batch(0))
        exchange = strategy.exchange()
        for _ in range(5):
            with (
                mock.patch.object(exchange, "reduce", wraps=exchange.reduce) as reductions,
                mock.patch.object(strategy, "all_gather", wraps=strategy.all_gather) as gathers,
            ):
                engine.step(batch)
                strategy.should_stop()
    return reductions.call_count + gathers.call_count


SETTLED = [(USUAL, USUAL)] * 2
CASES = {
    **{
        f"branching, stage {stage}, {name}": partial(train, stage, [*SETTLED, (USUAL, route), (USUAL, USUAL)])
        for name, route in DIFFERENCES.items()
        for stage in (2, 3)
    },
    "branching, hybrid": partial(train, 3, [*SETTLED, (USUAL, [0, 2]), (USUAL, USUAL)], shard_size=1),
    "branching, at once": partial(train, 3, [(USUAL, [0, 2]), (USUAL, USUAL)]),
    "branching, in evaluation": partial(train, 3, [*SETTLED, (USUAL, [0, 2]), (USUAL, USUAL)], evaluations=3),
    **{
        f"branching, stage {stage}, together": partial(
            train, stage, [*SETTLED, *[(OTHER, OTHER)] * 2, ([0], [0]), *SETTLED]
        )
        for stage in (2, 3)
    },
    **{
        f"exchanges, {name}": partial(exchanges, parallel, 4)
        for name, parallel in {"ddp": {}, "fsdp": {"zero_stage": 3}, "pipeline": {"pipeline_stage": 2}}.items()
    },
}
