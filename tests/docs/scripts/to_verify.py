"""A network with no seed, Adam and dropout, for any backend. Given ``rank``, its loss comes to depend on the rank."""

import sys

import numpy

import distcore

inputs = numpy.random.default_rng(0).normal(size=(128, 8)).astype("float32")

with distcore.get_strategy() as strategy:
    if strategy.name == "paddle":
        import paddle
        from paddle import nn

        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8))
        make_optimizer = lambda model: paddle.optimizer.Adam(0.01, parameters=model.parameters())  # noqa: E731
    elif strategy.name == "mindspore":
        from mindspore import nn

        model = nn.SequentialCell(nn.Dense(8, 16), nn.Dropout(p=0.2), nn.Dense(16, 8))
        make_optimizer = lambda model: nn.Adam(model.trainable_params(), 0.01)  # noqa: E731
    else:
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8))
        make_optimizer = lambda model: torch.optim.Adam(model.parameters(), 0.01)  # noqa: E731

    def loss_fn(model, batch):
        factor = 1 + strategy.data_rank if "rank" in sys.argv and engine.steps else 1
        return ((model(batch) - batch) ** 2).mean() * factor

    engine = strategy.engine(model, make_optimizer, loss_fn)
    engine.load("checkpoint", missing_ok=True)
    for batch in engine.batches(list(inputs)):
        engine.step(batch)
        if strategy.should_stop():
            break
    engine.save("checkpoint")
