"""Train in each layout that argv gives, and compare with one process of plain Paddle on the same global batches."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import distcore
from distcore.testing import weight_difference

BATCHES = np.random.default_rng(0).normal(size=(8, 32, 7)).astype("float32")


def make_layers():
    paddle.seed(0)
    return [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1)]


def split(batch):
    return paddle.to_tensor(batch[:, :6]), paddle.to_tensor(batch[:, 6:])


def weights(layers):
    return [parameter for layer in layers for parameter in layer.parameters()]


def plain(clipping):
    model = nn.Sequential(*make_layers())
    clip = clipping and nn.ClipGradByGlobalNorm(clipping)
    optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters(), grad_clip=clip)
    for inputs, labels in map(split, BATCHES):
        nn.MSELoss()(model(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
    return [parameter.numpy() for parameter in model.parameters()]


def distance(ours, theirs):
    return weight_difference(dict(enumerate(ours)), dict(enumerate(theirs)))


def train(name, config):
    with distcore.get_strategy("paddle", config) as strategy:
        plan = strategy.plan
        layers = make_layers()
        first = [parameter.numpy().copy() for parameter in weights(layers)]
        nn.Sequential(*layers)(split(BATCHES[0])[0]).sum().backward()  # a trial pass must leave no trace
        if "pipeline" in name:
            if plan.parallel.zero_stage:
                with pytest.raises(distcore.ConfigError, match="topology="):
                    strategy.prepare(fleet.meta_parallel.PipelineLayer(layers, num_stages=2), None)
            topology = fleet.get_hybrid_communicate_group().topology()
            model = fleet.meta_parallel.PipelineLayer(layers, topology=topology, loss_fn=nn.MSELoss())
        else:
            model = nn.Sequential(*layers)
        own = [index for index, weight in enumerate(weights(layers)) if any(weight is p for p in model.parameters())]
        inner = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
        model, optimizer = strategy.prepare(model, inner)
        for batch in BATCHES:
            share = np.split(batch, plan.parallel.data_parallel)[strategy.data_rank]
            strategy.train_step(model, optimizer, *split(share), nn.MSELoss())
        ours = [weights(layers)[index].numpy() for index in own]
        references = {"error": plain(plan.gradient_clipping), "from_unclipped": plain(None), "moved": first}
        groups = fleet.get_hybrid_communicate_group()
        return strategy.all_gather(
            {name: distance(ours, [arrays[index] for index in own]) for name, arrays in references.items()}
            | {
                "model": type(model).__name__,
                "parameters": len(own),
                "velocities": sum("velocity" in name for name in inner.state_dict()),
                "replicate": groups.get_data_parallel_group().ranks,
                "shard": groups.get_sharding_parallel_group().ranks,
                "pipeline": groups.get_pipe_parallel_group().ranks,
            }
        )


if __name__ == "__main__":
    chance = paddle.rand([]).item()
    results = {name: train(name, config) for name, config in json.loads(sys.argv[2]).items()}
    Path(sys.argv[1], f"{distcore.get_environment().global_rank}.json").write_text(json.dumps([chance, results]))
