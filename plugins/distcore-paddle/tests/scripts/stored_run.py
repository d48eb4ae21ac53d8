"""The job that wrote released/engine. argv has ``write`` or ``resume``, the checkpoint, and a file for the results.

``write`` saves in the middle of the second epoch and trains on, so its results are those of a run that never stopped.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import distcore

action, checkpoint, output = sys.argv[1:]
CONFIG = {"parallel": {"zero_stage": 1}, "batch": {"global_size": 4}}
SAVED_STEP = 7
rows = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
dataset = [(row[:3], row[3:]) for row in rows]


def make_optimizer(model):
    scheduler = paddle.optimizer.lr.StepDecay(0.1, step_size=3, gamma=0.5)
    return paddle.optimizer.Momentum(scheduler, 0.9, parameters=model.parameters()), scheduler


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


with distcore.get_strategy("paddle", CONFIG) as strategy:
    paddle.seed(0 if action == "write" else 1)
    engine = strategy.engine(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), make_optimizer, loss_fn)
    extra = {"plan": strategy.plan, "best": 0.25} if action == "write" else engine.load(checkpoint)
    losses = {}
    for batch in engine.batches(dataset, epochs=3, seed=5):
        loss = engine.step(*batch)
        if engine.steps == SAVED_STEP and action == "write":
            engine.save(checkpoint, extra)
        elif engine.steps > SAVED_STEP or action == "resume":
            losses[engine.steps] = float(loss)
    weights = {name: tensor.tolist() for name, tensor in engine.full_state().items()}
    if strategy.is_main:
        plan = extra["plan"]
        stored = {"best": extra["best"], "backend": plan.backend, "world": plan.world_size}
        Path(output).write_text(json.dumps({"extra": stored, "losses": losses, "weights": weights}) + "\n")
