"""Work so small that the host's share is most of it, beside a loop on ``DistributedGradReducer``. Two ranks.

Each side clips, steps Adam and reports the global loss, in PyNative mode. The Engine's step includes should_stop().
"""

from __future__ import annotations

import in_turn
import mindspore
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.dataset.dataloader import DataLoader

import distcore

RANKS = 2
ROWS = 16
CLIP = 1.0
BATCHES = 4


def make_model(width: int, layers: int) -> nn.Cell:
    weights = np.random.default_rng(0).normal(0, width**-0.5, (layers, width, width)).astype(np.float32)
    return nn.SequentialCell([nn.Dense(width, width, Tensor(array), "zeros", activation="tanh") for array in weights])


def make_optimizer(model: nn.Cell) -> nn.Cell:
    return nn.Adam(model.trainable_params(), 1e-4)


def loss_fn(model: nn.Cell, inputs: Tensor, labels: Tensor) -> Tensor:
    return ops.cross_entropy(model(inputs), labels)


def global_mean(value: Tensor) -> float:
    return ops.AllReduce()(value.reshape(1)).item() / RANKS


def compare(strategy: distcore.Strategy, name: str, width: int, layers: int, work: str, rounds: int) -> list[str]:
    samples = BATCHES * ROWS * RANKS
    inputs = np.random.default_rng(0).normal(size=(samples, width)).astype(np.float32)
    dataset = list(zip(inputs, np.arange(samples, dtype=np.int32) % width, strict=True))
    loader = DataLoader(dataset[strategy.data_rank :: RANKS], ROWS)
    batch = tuple(next(iter(loader)))
    model = make_model(width, layers).set_train()
    optimizer = make_optimizer(model)
    reducer = nn.DistributedGradReducer(optimizer.parameters, mean=True, degree=RANKS)
    differentiate = mindspore.value_and_grad(lambda *batch: loss_fn(model, *batch), None, optimizer.parameters)
    engine = strategy.engine(make_model(width, layers), make_optimizer, loss_fn)
    evaluated = tuple(tensor.copy() for tensor in batch)

    def step(inputs: Tensor, labels: Tensor) -> float:
        loss, gradients = differentiate(inputs, labels)
        optimizer(ops.clip_by_global_norm(reducer(gradients), CLIP))
        optimizer.parameters[-1].data_ptr()  # waits for the update, which would otherwise run in the other side's time
        return global_mean(loss)

    def engine_step() -> float:
        loss = engine.step(*evaluated)
        strategy.should_stop()
        return loss

    def evaluate() -> float:
        model.set_train(False)
        total = sum(loss_fn(model, *evaluated) for _ in range(BATCHES))
        model.set_train()
        return global_mean(total / BATCHES)

    sides = {
        "step": (lambda: step(*batch), engine_step),
        "evaluate": (evaluate, lambda: engine.evaluate([evaluated] * BATCHES)),
        "train": (
            lambda: sum(step(*loaded) for loaded in loader) / BATCHES,
            lambda: sum(done.loss for done in engine.train(dataset, shuffle=False, progress=False)) / BATCHES,
        ),
    }
    return in_turn.compare_small(name, *sides[work], rounds)


def measure() -> list[list[str]]:
    with distcore.get_strategy("mindspore", {"batch.global_size": ROWS * RANKS, "gradient_clipping": CLIP}) as strategy:
        return [
            compare(strategy, "Small step", 64, 3, "step", 12),
            compare(strategy, f"{BATCHES} small batches evaluated", 64, 3, "evaluate", 6),
            compare(strategy, f"An epoch of {BATCHES} small steps by train()", 64, 3, "train", 3),
        ]


if __name__ == "__main__":
    in_turn.main_small(__file__, "mindspore", measure)
