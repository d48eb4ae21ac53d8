"""Work so small that the host's share is most of it, beside a loop on ``paddle.DataParallel``. Two ranks.

Each side clips, steps AdamW and reports the global loss. The Engine's step includes should_stop().
"""

from __future__ import annotations

import in_turn
import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.functional import cross_entropy

import distcore

RANKS = 2
ROWS = 16
CLIP = 1.0
BATCHES = 20


def make_model(width: int, layers: int) -> nn.Layer:
    paddle.seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


def make_optimizer(model: nn.Layer, clip: nn.ClipGradByGlobalNorm | None = None) -> paddle.optimizer.AdamW:
    return paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)


def loss_fn(model: nn.Layer, inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model(inputs), labels)


def global_mean(value: Tensor) -> float:
    total = value.detach().clone()
    paddle.distributed.all_reduce(total)
    return float(total) / RANKS


def compare(strategy: distcore.Strategy, name: str, width: int, layers: int, work: str, rounds: int) -> list[str]:
    generator = np.random.default_rng(0)
    samples = BATCHES * ROWS * RANKS
    dataset = list(
        zip(generator.normal(size=(samples, width)).astype("float32"), np.arange(samples) % width, strict=True)
    )
    sampler = paddle.io.DistributedBatchSampler(dataset, ROWS)
    loader = paddle.io.DataLoader(dataset, batch_sampler=sampler)
    batch = tuple(next(iter(loader)))
    model = paddle.DataParallel(make_model(width, layers))
    optimizer = make_optimizer(model, nn.ClipGradByGlobalNorm(CLIP))
    engine = strategy.engine(make_model(width, layers), make_optimizer, loss_fn)

    def step(inputs: Tensor, labels: Tensor) -> float:
        loss = loss_fn(model, inputs, labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return global_mean(loss)

    def engine_step() -> float:
        loss = engine.step(*batch)
        strategy.should_stop()
        return loss

    def evaluate() -> float:
        model.eval()
        with paddle.no_grad():
            total = sum(loss_fn(model, *batch) for _ in range(BATCHES))
        model.train()
        return global_mean(total / BATCHES)

    sides = {
        "step": (lambda: step(*batch), engine_step),
        "evaluate": (evaluate, lambda: engine.evaluate([batch] * BATCHES)),
        "train": (
            lambda: sum(step(*loaded) for loaded in loader) / BATCHES,
            lambda: sum(done.loss for done in engine.train(dataset, shuffle=False, progress=False)) / BATCHES,
        ),
    }
    return in_turn.compare_small(name, *sides[work], rounds)


def measure() -> list[list[str]]:
    with distcore.get_strategy("paddle", {"batch.global_size": ROWS * RANKS, "gradient_clipping": CLIP}) as strategy:
        return [
            compare(strategy, "Small step", 64, 3, "step", 150),
            compare(strategy, "Step of 600 tensors", 16, 300, "step", 12),
            compare(strategy, f"{BATCHES} small batches evaluated", 64, 3, "evaluate", 40),
            compare(strategy, "The same, 8 times as wide", 512, 3, "evaluate", 20),
            compare(strategy, f"An epoch of {BATCHES} small steps by train()", 64, 3, "train", 8),
        ]


if __name__ == "__main__":
    in_turn.main_small(__file__, "paddle", measure)
