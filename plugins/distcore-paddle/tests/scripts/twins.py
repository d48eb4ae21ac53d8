"""Train a sparse embedding with each optimizer through distcore, and its twin with plain Paddle, and print both."""

import json

import numpy as np
import paddle
from paddle import nn, static

import distcore

ROWS = 40
NAMES = "Adam AdamW Adamax Adadelta ASGD NAdam RAdam Rprop Adagrad Lamb Momentum RMSProp SGD"
CASES = {name: (name, {}) for name in NAMES.split()} | {"lazy Adam": ("Adam", {"lazy_mode": True})}
# Every other batch lacks the last row, whose id is then still in memory just past the end of the gradient.
BATCHES = [np.array([*range(ROWS - 1 - step % 2, 0, -1), 1, 2])[:, None] for step in range(40)]


def attributes():
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0.1))


def dynamic(name, options, is_sparse=True, is_grouped=False, prepare=lambda *pair: pair):
    table = nn.Embedding(ROWS, 4, sparse=is_sparse, weight_attr=attributes())
    parameters = [{"params": [table.weight]} if is_grouped else table.weight]
    model, optimizer = prepare(table, getattr(paddle.optimizer, name)(0.01, parameters=parameters, **options))
    for ids in BATCHES:
        (model(paddle.to_tensor(ids)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return table.weight.numpy().tolist()


def in_a_program(name, options):
    strategy = distcore.get_strategy("paddle", {"strategy": "async"})
    with strategy, static.program_guard(static.Program(), static.Program()):
        program = static.default_main_program()
        rows = static.nn.embedding(static.data("ids", [-1, 1], "int64"), [ROWS, 4], True, param_attr=attributes())
        trainer = strategy.minimize((rows - 1).square().mean(), getattr(paddle.optimizer, name)(0.01, **options))
        trainer.train({"ids": ids} for ids in BATCHES)
        return trainer.evaluate({"ids": BATCHES[0]}, program.all_parameters()[0]).tolist()


results = {}
for case, (name, options) in CASES.items():
    twin = dynamic(name, options, is_sparse="lazy_mode" in options)
    with distcore.get_strategy("paddle") as collective:
        results[f"{case}, dynamic"] = dynamic(name, options, prepare=collective.prepare), twin
        if name == "Adam":
            results[f"{case}, in a group"] = dynamic(name, options, is_grouped=True, prepare=collective.prepare), twin
    if name != "ASGD":  # Paddle 3.3 cannot put it into any such program
        results[f"{case}, static"] = in_a_program(name, options), twin
print("tables", json.dumps(results))
