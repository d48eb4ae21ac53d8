"""What a checkpoint holds beside the weights and the moments."""

import math

import torch
from other_models import small_model
from scenarios import batch, distance, loss_fn, share

import distcore

STAGE_3 = {
    "parallel": {"zero_stage": 3},
    "deepspeed": {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 10}}},
}


def make_model():
    return small_model(0, 4, 2)


def adamw(decay=0.1):
    return lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=decay)


def train(engine, steps):
    for x, y in map(batch, steps):
        engine.step(share(engine, x), share(engine, y))


def loss_scale_across_backends(path):
    def fp16(power):
        return {"precision": "fp16", "deepspeed": {"config": {"fp16": {"initial_scale_power": power}}}}

    scales = {}
    with distcore.get_strategy("deepspeed", STAGE_3 | fp16(9)) as strategy:
        engine = strategy.engine(make_model, adamw(), loss_fn)
        train(engine, range(2))
        scales["saved"] = engine.native.optimizer.loss_scale
        engine.save(path)
    with distcore.get_strategy("torch", {"precision": "fp16"}) as strategy:
        engine = strategy.engine(make_model, adamw(), loss_fn)
        engine.load(path)
        train(engine, [2])
        engine.save(path)
    with distcore.get_strategy("deepspeed", {"parallel": {"zero_stage": 2}} | fp16(4)) as strategy:
        engine = strategy.engine(make_model, adamw(), loss_fn)
        engine.load(path)
        return scales | {"after the round trip": engine.native.optimizer.loss_scale}


class SlowingSGD(torch.optim.Optimizer):
    """It counts its steps outside its state, and adds that count to its state_dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.2})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad, alpha=group["lr"] / self.count)

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def an_optimizers_own_state(path):
    plain = make_model()
    optimizer = SlowingSGD(plain.parameters())
    for x, y in map(batch, range(4)):
        plain.zero_grad()
        loss_fn(plain, x, y).backward()
        optimizer.step()
    with distcore.get_strategy("deepspeed", STAGE_3) as strategy:
        for steps in (range(2), range(2, 4)):
            engine = strategy.engine(make_model, lambda model: SlowingSGD(model.parameters()), loss_fn)
            engine.load(path, missing_ok=True)
            train(engine, steps)
            engine.save(path)
        return distance(engine, plain.state_dict())


def a_changed_decay(path):
    with distcore.get_strategy("deepspeed", STAGE_3) as strategy:
        engine = strategy.engine(make_model, adamw(decay=0.1), loss_fn)
        train(engine, [0])
        engine.save(path)
        engine = strategy.engine(make_model, adamw(decay=0.3), loss_fn)
        engine.load(path)
        return engine.optimizer.param_groups[0]["weight_decay"]


def weights_that_are_not_finite(path):
    """Only one rank's shard has the NaN."""
    with distcore.get_strategy("deepspeed", STAGE_3) as strategy:
        engine = strategy.engine(make_model, adamw(), loss_fn)
        engine.save(path)
        if strategy.data_rank == 1:
            engine.model[0].weight.data[0] = math.nan
        engine.save(path)
