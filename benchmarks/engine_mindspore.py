"""A step of the Engine and of ``prepare``'s cell, each beside plain MindSpore's, in one process.

An argument sets the number of rounds.
"""

import sys
from collections.abc import Callable

import in_turn
import mindspore
import numpy
from mindspore import Tensor, nn, ops

import distcore

WIDTH = 1024
LAYERS = 4
BATCH = 512


def make_inputs() -> Tensor:
    return Tensor(numpy.random.default_rng(0).normal(size=(BATCH, WIDTH)).astype(numpy.float32))


def make_model() -> nn.Cell:
    weights = numpy.random.default_rng(1).normal(0, WIDTH**-0.5, (LAYERS, WIDTH, WIDTH)).astype(numpy.float32)
    return nn.SequentialCell([nn.Dense(WIDTH, WIDTH, Tensor(array), "zeros", activation="relu") for array in weights])


def make_optimizer(model: nn.Cell) -> nn.Cell:
    return nn.Momentum(model.trainable_params(), 1e-3, 0.9)


def loss_fn(model: nn.Cell, inputs: Tensor) -> Tensor:
    return ops.mse_loss(model(inputs), inputs)


def hand_written(inputs: Tensor, max_norm: float | None) -> in_turn.Step:
    model = make_model().set_train()
    optimizer = make_optimizer(model)

    def forward(inputs: Tensor) -> Tensor:
        return loss_fn(model, inputs)

    differentiate = mindspore.value_and_grad(forward, None, optimizer.parameters)

    def step() -> float:
        loss, gradients = differentiate(inputs)
        optimizer(ops.clip_by_global_norm(gradients, max_norm) if max_norm else gradients)
        optimizer.parameters[-1].data_ptr()  # waits for the update, which would otherwise run in the other side's time
        return float(loss)

    return step


def through_cell(inputs: Tensor, make_cell: Callable[[nn.Cell, nn.Cell], nn.Cell]) -> in_turn.Step:
    model = make_model()
    optimizer = make_optimizer(model)
    cell = make_cell(nn.WithLossCell(model, nn.MSELoss()), optimizer).set_train()

    def step() -> float:
        loss = cell(inputs, inputs)
        optimizer.parameters[-1].data_ptr()
        return float(loss)

    return step


def cell_times(mode: str, rounds: int) -> in_turn.Times:
    with distcore.get_strategy("mindspore", {"mindspore.mode": mode}) as strategy:
        inputs = make_inputs()
        prepared = through_cell(inputs, lambda network, optimizer: strategy.prepare(network, optimizer)[0])
        return in_turn.step_times(
            {"MindSpore": through_cell(inputs, nn.TrainOneStepCell), "distcore": prepared}, rounds
        )


def engine_times(mode: str, max_norm: float | None, rounds: int) -> in_turn.Times:
    with distcore.get_strategy("mindspore", {"mindspore.mode": mode, "gradient_clipping": max_norm}) as strategy:
        inputs = make_inputs()
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        sides = {"MindSpore": hand_written(inputs, max_norm), "distcore": lambda: engine.step(inputs)}
        return in_turn.step_times(sides, rounds)


def main(rounds: int) -> None:
    times = {}
    for mode in ("pynative", "graph"):
        times[f"Engine, {mode}"] = engine_times(mode, None, rounds)
        times[f"Engine, {mode}, clipped"] = engine_times(mode, 0.01, rounds // 10)  # it is far beyond the noise
        times[f"prepare, {mode}"] = cell_times(mode, rounds)
    in_turn.print_times(times)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 60)
