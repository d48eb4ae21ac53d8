"""Optimizers of every kind in every layout, against one plain process."""

import math
import os
import sys
from functools import partial
from unittest import mock

import torch
import toy
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import distcore
import distcore_torch

STEPS = 3
CLIP = 0.2
KEYWORDS = {"tensor_plan": {"0": "colwise", "2": "rowwise"}}
ON_TWO_RANKS = {
    "ddp": {},
    "zero1": {"zero_stage": 1},
    "fsdp": {"zero_stage": 3},
    "tensor": {"model_parallel": 2},
    "pipeline": {"pipeline_stage": 2},
}


def make_model(outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))


def loss_fn(model, x):
    return (model(x) - x[:, :1]).square().mean()


def batch(step):
    return torch.randn(16, 6, generator=torch.Generator().manual_seed(step))


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


def vectors(model):
    return [parameter for parameter in model.parameters() if parameter.ndim < 2]


class Layerwise(torch.optim.Optimizer):
    """Scales each tensor's update by its norm. A constructor's argument that is not in the defaults turns that on."""

    def __init__(self, parameters, is_adaptive):
        super().__init__(parameters, {"lr": 0.05})
        self.is_adaptive = is_adaptive

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                trust = parameter.norm() / parameter.grad.norm() if self.is_adaptive else 1.0
                parameter.sub_(group["lr"] * trust * parameter.grad)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


class SlowToAdapt(torch.optim.SGD):
    """Like D-Adaptation, it sums over all parameters from the start, and acts on the sum only after many steps."""

    def step(self):
        (group,) = self.param_groups
        group["total"] = group.get("total", 0.0) + sum(parameter.grad.sum().item() for parameter in group["params"])
        super().step()


class Projecting(torch.optim.SGD):
    """Like AdamP, it keeps nothing, and acts on a tensor's statistic only for unusual gradients."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad.norm() < 1e-9:
                parameter.mul_(0.5)
        super().step()


class Waiting(Layerwise):
    """Like AdaShift, it moves nothing in its first ten steps."""

    steps = 0

    def step(self):
        self.steps += 1
        if self.steps > 10:
            super().step()


class Sharing(torch.optim.SGD):
    """Like the first distributed Muon, it takes every rank to hold every parameter."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            torch.distributed.broadcast(parameter.data, 0)


class Counting(torch.optim.SGD):
    """Like MADGRAD, it keeps a count beside its parameters' state."""

    def step(self):
        self.state.setdefault("count", torch.zeros(1)).add_(1)
        super().step()


class ForOneModel(torch.optim.SGD):
    """Like DeMo, it prepares for its very parameters when it is made."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.scales = {id(parameter): 1.0 for parameter in self.param_groups[0]["params"]}

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.scales[id(parameter)]
        super().step()


class Lookahead:
    """A wrapper that is no Optimizer, and makes state of its own when it is made."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = {parameter: {"slow": parameter.detach().clone()} for parameter in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter, state in self.state.items():
            parameter.copy_(state["slow"].lerp_(parameter, 0.5))


def sgd_and_adamw(model, **options):
    sgd = torch.optim.SGD(matrices(model), lr=0.5, momentum=0.9, **options)
    adamw = torch.optim.AdamW(vectors(model), lr=0.01, eps=1e-2, **options)
    return [sgd, adamw], [ExponentialLR(adamw, 0.5), ExponentialLR(sgd, 0.8)]


def muon_and_adamw(model):
    return [torch.optim.Muon(matrices(model), lr=0.02), torch.optim.AdamW(vectors(model), lr=0.01, eps=1e-2)], []


def alone(kind, **options):
    return lambda model: ([kind(model.parameters(), **options)], [])


def warming_up(make):
    def make_with_warm_up(model):
        optimizers, _ = make(model)
        return optimizers, [LambdaLR(optimizers[0], lambda step: step / 10)]

    return make_with_warm_up


def schedule_free(model):
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.05, eps=1e-2)
    optimizer.train()
    return [optimizer], []


def plain(make_optimizers, outputs=4, steps=range(STEPS)):
    model = make_model(outputs)
    optimizers, schedulers = make_optimizers(model)
    for step in steps:
        model.zero_grad()
        loss_fn(model, batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for part in (*optimizers, *schedulers):
            part.step()
    return model, optimizers


def strategy_for(parallel):
    return toy.strategy_for(parallel, gradient_clipping=CLIP)


def train(engine, steps, poisoned=None):
    strategy = engine.strategy
    for step in steps:
        share = batch(step)[strategy.data_rank :: strategy.plan.parallel.data_parallel]
        engine.step(share * math.nan if step == poisoned else share)


def distance(engine, model):
    state = engine.full_state()
    return engine.strategy.broadcast(toy.distance(state, model) if state else None)


def outcome(parallel, make_optimizers, outputs=4):
    """The distance from one plain process, or the refusal."""
    with strategy_for(parallel) as strategy:
        try:
            engine = strategy.engine(make_model(outputs), make_optimizers, loss_fn, **KEYWORDS)
        except distcore.ConfigError as error:
            return {"refusal": str(error)}
        train(engine, range(STEPS))
        return {"distance": distance(engine, plain(make_optimizers, outputs)[0])}


def fused_with_a_skipped_step():
    make_optimizers = partial(sgd_and_adamw, fused=True)
    with strategy_for({}) as strategy:
        engine = strategy.engine(make_model(), make_optimizers, loss_fn)
        train(engine, range(4), poisoned=2)
        return distance(engine, plain(make_optimizers, steps=[0, 1, 3])[0])


def resumed(first, second):
    folder = os.path.join(sys.argv[1], f"{first} to {second}")
    with strategy_for(ON_TWO_RANKS[first]) as strategy:
        engine = strategy.engine(make_model(), sgd_and_adamw, loss_fn, **KEYWORDS)
        train(engine, range(2))
        engine.save(folder)
    with strategy_for(ON_TWO_RANKS[second]) as strategy:
        engine = strategy.engine(make_model(), sgd_and_adamw, loss_fn, **KEYWORDS)
        engine.load(folder)
        train(engine, range(2, 4))
        return distance(engine, plain(sgd_and_adamw, steps=range(4))[0])


def switched_to_eval(parallel):
    expected, (optimizer,) = plain(schedule_free)
    optimizer.eval()
    with strategy_for(parallel) as strategy:
        engine = strategy.engine(make_model(), schedule_free, loss_fn, **KEYWORDS)
        train(engine, range(2))
        engine.optimizer.eval()
        engine.optimizer.train()
        train(engine, [2])
        engine.model(batch(0))  # under FSDP2, it leaves gathered copies
        engine.optimizer.eval()
        output_error = (engine.model(batch(0)) - expected(batch(0))).abs().max().item()
        return {"distance": distance(engine, expected), "output_error": output_error}


def on_flat_slices():
    """What the trial makes of optimizers as DeepSpeed would step them."""
    makers = {
        "adamw": alone(torch.optim.AdamW),
        "adagrad": alone(torch.optim.Adagrad),
        "rmsprop": alone(torch.optim.RMSprop),
        "sparse": alone(torch.optim.SparseAdam),
        "schedule-free": schedule_free,
        "noisy": alone(Noisy),
        "adafactor": alone(torch.optim.Adafactor),
        "muon": muon_and_adamw,
        "prodigy": alone(Prodigy),
        "layer-wise": alone(Layerwise, is_adaptive=True),
        "projecting": alone(Projecting),
        "waiting": alone(Waiting, is_adaptive=True),
        "counting": alone(Counting),
    }
    with strategy_for({}) as strategy:
        optimizers = {name: make(make_model())[0][0] for name, make in makers.items()}
        return {
            name: toy.refusal(partial(distcore_torch.require_same_update, optimizer, strategy, "flat"))
            for name, optimizer in optimizers.items()
        }


def traces_of_a_trial():
    model = make_model()
    (optimizer,), _ = warming_up(alone(Noisy, momentum=0.9))(model)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    generator = torch.get_rng_state()
    with strategy_for({}) as strategy:
        distcore_torch.require_same_update(optimizer, strategy, "parameters")
    return {
        "calls": len(calls),
        "states": len(optimizer.state),
        "rate": optimizer.param_groups[0]["lr"],
        "weights": toy.distance(model.state_dict(), make_model()),
        "random numbers": (generator != torch.get_rng_state()).sum().item(),
    }


def untried_but_allowed():
    with mock.patch.dict(os.environ, DISTCORE_ALLOW_UNTRIED_OPTIMIZER="1"):
        return outcome(ON_TWO_RANKS["zero1"], alone(ForOneModel))


def without_its_optimizer(model):
    (sgd, _), schedulers = sgd_and_adamw(model)
    return sgd, schedulers


OPTIMIZERS = {
    "two": sgd_and_adamw,
    "muon": muon_and_adamw,
    "prodigy": warming_up(alone(Prodigy)),
    "layer-wise": alone(Layerwise, is_adaptive=True),
    "adafactor": alone(torch.optim.Adafactor),
    "wrapped": lambda model: ([Lookahead(torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-2))], []),
}

toy.report(
    {
        **{
            f"{name}, {layout}": partial(outcome, parallel, make)
            for name, make in OPTIMIZERS.items()
            for layout, parallel in ON_TWO_RANKS.items()
        },
        **{f"eval, {name}": partial(switched_to_eval, {"zero_stage": name}) for name in range(4)},
        **{
            f"{kind.__name__}, {layout}": partial(outcome, ON_TWO_RANKS[layout], alone(kind))
            for kind in (SlowToAdapt, Sharing, Counting, ForOneModel)
            for layout in ("ddp", "zero1")
        },
        "untried": untried_but_allowed,
        "one row": partial(outcome, ON_TWO_RANKS["fsdp"], muon_and_adamw, outputs=1),
        "closure": partial(outcome, {}, warming_up(alone(torch.optim.LBFGS))),
        "forgotten": partial(outcome, {}, without_its_optimizer),
        "resumed, zero1 to fsdp": partial(resumed, "zero1", "fsdp"),
        "resumed, tensor to pipeline": partial(resumed, "tensor", "pipeline"),
        "fused": fused_with_a_skipped_step,
        "flat": on_flat_slices,
        "traces": traces_of_a_trial,
    }
)
