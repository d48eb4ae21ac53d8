"""train.py OUT [plain]: train each case and save the weights. With "plain", distcore is not involved."""

import json
import os
import sys
import time
from pathlib import Path

import habits
import mindspore
import numpy as np
from mindspore import nn

BATCH = 16
STEPS = 12
RATE = 0.05
NORM = 0.5
CASES = {"simple": (1, None), "clipped": (1, NORM), "accumulated": (2, None)}
HABITS = habits.cases(*map(int, os.environ["SEEDS"].split(":")))
out = Path(sys.argv[1])


def build(seed):
    random = np.random.default_rng(seed)
    network = nn.SequentialCell(nn.Dense(4, 8), nn.Tanh(), nn.Dense(8, 1))
    for parameter in network.trainable_params():
        parameter.set_data(mindspore.Tensor(random.normal(size=parameter.shape).astype(np.float32) / 2))
    return nn.WithLossCell(network, nn.MSELoss()), nn.SGD(network.trainable_params(), learning_rate=RATE)


def batches(share=slice(None)):
    random = np.random.default_rng(7)
    for _ in range(STEPS):
        inputs = random.normal(size=(BATCH, 4)).astype(np.float32)[share]
        yield mindspore.Tensor(inputs), mindspore.Tensor(inputs.sum(axis=1, keepdims=True))


def weights(model):
    return {str(index): parameter.tolist() for index, parameter in enumerate(model.trainable_params())}


def train_plainly(norm):
    model, optimizer = build(0)
    differentiate = mindspore.value_and_grad(model, None, optimizer.parameters)
    for batch in batches():
        loss, gradients = differentiate(*batch)
        total = np.sqrt(sum(np.square(gradient.asnumpy()).sum() for gradient in gradients))
        scale = min(1.0, float((norm or np.inf) / total))
        optimizer(tuple(gradient * scale for gradient in gradients))
    return {"weights": weights(model), "loss": float(loss)}


def train(mode, accumulation, norm):
    config = {
        "batch": {"global_size": BATCH, "accumulation": accumulation},
        "gradient_clipping": norm,
        "mindspore": {"mode": mode},
    }
    with distcore.get_strategy("mindspore", config) as strategy:
        assert (
            mindspore.get_context("mode") == {"graph": mindspore.GRAPH_MODE, "pynative": mindspore.PYNATIVE_MODE}[mode]
        )
        model, optimizer = build(strategy.environment.global_rank)  # so the ranks start with different weights
        step, _ = strategy.prepare(model, optimizer)
        assert isinstance(step, nn.TrainOneStepCell)
        for batch in batches(slice(strategy.data_rank, None, strategy.plan.parallel.data_parallel)):
            loss = step(*batch)
        return {"weights": weights(model), "loss": strategy.all_reduce(float(loss), "mean")}


def try_collectives():
    with distcore.get_strategy("mindspore", {}) as strategy:
        if not strategy.is_main:
            time.sleep(1)
            (out / "arrived").touch()
        strategy.barrier()
        has_waited = (out / "arrived").exists()
        rank = strategy.environment.global_rank
        sizes = [len(text) for text in strategy.all_gather("é" * 100_003 * rank)]

        model, optimizer = build(rank)
        for name in ("bool_", "uint8", "int64", "float16", "bfloat16", "float64"):
            value = mindspore.Tensor(np.array([1 - rank, 1, rank], np.float32), getattr(mindspore, name))
            setattr(model, f"state_{name}", mindspore.Parameter(value, name=name, requires_grad=False))
        strategy.prepare(model, optimizer)
        states = {tuple(parameter.float().asnumpy().tolist()) for parameter in model.untrainable_params()}
        return {"waited": has_waited, "sizes": sizes, "states": sorted(states)}


if sys.argv[2:] == ["plain"]:
    name = "plain"
    results = {case: train_plainly(norm) for case, (_, norm) in CASES.items()}
    results["untrained"] = {"weights": weights(build(0)[0])}
    results["habits"] = {name: habits.train_plainly(case) for name, case in HABITS.items()}
else:
    import distcore

    name = distcore.get_environment().global_rank
    results = {"collectives": try_collectives()}
    results |= {f"{mode} {case}": train(mode, *CASES[case]) for mode in ("graph", "pynative") for case in CASES}
    results["habits"] = {name: habits.train(case, out / name) for name, case in HABITS.items()}
    results["batch norm"] = habits.train_with_batch_norm(out)
(out / f"{name}.json").write_text(json.dumps(results))
