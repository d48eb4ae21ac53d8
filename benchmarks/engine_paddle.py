"""The step time of the Engine and of ``train_step``, beside the same layout written directly on fleet. Two ranks."""

from __future__ import annotations

import contextlib
from typing import Any

import in_turn
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.nn import functional

import distcore

LAYOUTS = {
    "data parallel": {"batch.accumulation": 2},
    "data parallel, unclipped": {"batch.accumulation": 2, "gradient_clipping": None},
    "sharding": {"batch.accumulation": 2, "parallel.zero_stage": 1},
    "pipeline": {"batch.accumulation": 1, "parallel.pipeline_stage": 2, "parallel.micro_batch_num": 4},
}
LAYERS = 6
WIDTH = 1024
ROWS = 512
CLIPPING = 0.01
ROUNDS = 50


def make_model(is_pipeline: bool) -> nn.Layer:
    paddle.seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    if not is_pipeline:
        return nn.Sequential(*layers)
    topology = fleet.get_hybrid_communicate_group().topology()
    return fleet.meta_parallel.PipelineLayer(layers, topology=topology, loss_fn=nn.MSELoss())


def adam(model: nn.Layer, **options: Any) -> paddle.optimizer.Adam:
    return paddle.optimizer.Adam(1e-4, parameters=model.parameters(), **options)


def on_fleet(model: nn.Layer, inputs: paddle.Tensor, targets: paddle.Tensor, plan: distcore.Plan) -> in_turn.Step:
    optimizer = adam(model, grad_clip=plan.gradient_clipping and nn.ClipGradByGlobalNorm(plan.gradient_clipping))
    wrapped = fleet.distributed_model(model)
    optimizer = fleet.distributed_optimizer(optimizer)
    if isinstance(model, fleet.meta_parallel.PipelineLayer):
        return lambda: wrapped.train_batch([inputs, targets], optimizer).item()
    count = len(inputs) // plan.batch.micro_size

    def step() -> float:
        total = paddle.zeros([])
        for number, (x, y) in enumerate(zip(inputs.split(count), targets.split(count), strict=True), 1):
            is_local = isinstance(wrapped, paddle.DataParallel) and number < count
            with wrapped.no_sync() if is_local else contextlib.nullcontext():
                loss = functional.mse_loss(wrapped(x), y) / count
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.clear_grad()
        paddle.distributed.all_reduce(total)
        return total.item() / paddle.distributed.get_world_size()

    return step


def step_times(layout: dict[str, int | None]) -> in_turn.Times:
    config = {"batch.global_size": ROWS, "gradient_clipping": CLIPPING, **layout}
    with distcore.get_strategy("paddle", config) as strategy:
        plan = strategy.plan
        is_pipeline = plan.parallel.pipeline_stage > 1
        paddle.seed(1)
        inputs, targets = (paddle.randn([ROWS // plan.parallel.data_parallel, WIDTH]) for _ in range(2))
        engine = strategy.engine(make_model(is_pipeline), adam, lambda model, x, y: functional.mse_loss(model(x), y))
        model = make_model(is_pipeline)
        prepared = strategy.prepare(model, adam(model))
        sides = {
            "fleet": on_fleet(make_model(is_pipeline), inputs, targets, plan),
            "Engine": lambda: engine.step(inputs, targets),
            "train_step": lambda: strategy.train_step(*prepared, inputs, targets, functional.mse_loss),
        }
        return in_turn.step_times(sides, ROUNDS)


if __name__ == "__main__":
    in_turn.main(__file__, "paddle", lambda: {name: step_times(layout) for name, layout in LAYOUTS.items()})
