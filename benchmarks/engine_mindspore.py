"""A step of MindSpore's Engine beside a hand-written one, in one process. An argument sets the number of rounds."""

import itertools
import sys
import time
from collections.abc import Callable

import mindspore
import numpy
from measure import medians, print_table
from mindspore import Tensor, nn, ops

import distcore

WIDTH, LAYERS, BATCH, STEPS = 1024, 4, 512, 3


def make_model() -> nn.Cell:
    return nn.SequentialCell([nn.Dense(WIDTH, WIDTH, activation="relu") for _ in range(LAYERS)])


def make_optimizer(model: nn.Cell) -> nn.Cell:
    return nn.Momentum(model.trainable_params(), 1e-3, 0.9)


def loss_fn(model: nn.Cell, inputs: Tensor) -> Tensor:
    return ops.mse_loss(model(inputs), inputs)


def hand_written(max_norm: float | None) -> Callable[[Tensor], float]:
    model = make_model().set_train()
    optimizer = make_optimizer(model)

    def forward(inputs: Tensor) -> Tensor:
        return loss_fn(model, inputs)

    differentiate = mindspore.value_and_grad(forward, None, optimizer.parameters)

    def step(inputs: Tensor) -> float:
        loss, gradients = differentiate(inputs)
        optimizer(ops.clip_by_global_norm(gradients, max_norm) if max_norm else gradients)
        return float(loss)

    return step


def timer(step: Callable[[Tensor], float]) -> Callable[[], list[float]]:
    inputs = Tensor(numpy.random.default_rng(0).normal(size=(BATCH, WIDTH)).astype(numpy.float32))

    def run() -> list[float]:
        start = time.perf_counter()
        for _ in range(STEPS):
            step(inputs)
        return [(time.perf_counter() - start) / STEPS]

    return run


def main(rounds: int) -> None:
    rows = []
    for mode, max_norm in itertools.product(("pynative", "graph"), (None, 0.01)):
        with distcore.get_strategy("mindspore", {"mindspore.mode": mode, "gradient_clipping": max_norm}) as strategy:
            engine = strategy.engine(make_model, make_optimizer, loss_fn)
            sides = {"plain": timer(hand_written(max_norm)), "engine": timer(engine.step)}
            (plain,), (ours,) = medians(sides, rounds).values()
        name = f"{mode}, clipped" if max_norm else mode
        rows.append([name, f"{plain * 1e3:.1f} ms", f"{ours * 1e3:.1f} ms", f"{ours / plain - 1:+.1%}"])
    print_table(["Mode", "Hand-written", "Engine", "Difference"], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 15)
