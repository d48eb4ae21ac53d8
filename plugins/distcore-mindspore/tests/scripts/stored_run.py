"""The job that wrote released/engine. argv has ``write`` or ``resume``, the checkpoint, and a file for the results.

``write`` saves in the middle of the second epoch and trains on, so its results are those of a run that never stopped.
"""

import json
import sys
from pathlib import Path

import mindspore
import numpy as np
from mindspore import nn, ops

import distcore

action, checkpoint, output = sys.argv[1:]
SAVED_STEP = 7
rows = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
dataset = [(row[:3], row[3:]) for row in rows]


def make_optimizer(model):
    rates = [0.1 * 0.5 ** (step // 3) for step in range(15)]
    return nn.Momentum(model.trainable_params(), rates, 0.9)


def loss_fn(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)


with distcore.get_strategy("mindspore", {"batch": {"global_size": 4}}) as strategy:
    mindspore.set_seed(0 if action == "write" else 1)
    engine = strategy.engine(nn.SequentialCell(nn.Dense(3, 4), nn.Tanh(), nn.Dense(4, 1)), make_optimizer, loss_fn)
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
