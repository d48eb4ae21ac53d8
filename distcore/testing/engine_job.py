"""The job that ``EngineSuite`` launches, and the same training in plain Python to compare it with.

It imports nothing of ``distcore.testing``, so that the ranks need not load pytest.
"""

from __future__ import annotations

import itertools
import json
import math
import random
import runpy
import shutil
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import distcore
from distcore.training.data.order import Permutation

Rows = Sequence[Sequence[float]]
Weights = dict[str, Any]
#: An epoch's last batch has one sample, so on two data ranks one of them has none.
SAMPLES = 25
GLOBAL_SIZE = 8
MICRO_SIZE = 2
EPOCHS = 2
SAVED_AT = 2
LEARNING_RATE = 0.02
MOMENTUM = 0.5
CLIPPING = 0.5
_INPUTS = 4
_HIDDEN = 6
_OUTPUTS = 2
_SUM_FACTOR = 0.05


def _random_rows(generator: random.Random, rows: int, columns: int, spread: int) -> list[list[float]]:
    """Multiples of 1/64, which fp32 holds exactly."""
    return [[generator.randint(-spread, spread) / 64 for _ in range(columns)] for _ in range(rows)]


def initial_weights(seed: int) -> Weights:
    generator = random.Random(seed)
    return {
        "w1": _random_rows(generator, _HIDDEN, _INPUTS, 40),
        "b1": _random_rows(generator, 1, _HIDDEN, 40)[0],
        "w2": _random_rows(generator, _OUTPUTS, _HIDDEN, 40),
        "b2": _random_rows(generator, 1, _OUTPUTS, 40)[0],
    }


def samples() -> tuple[Rows, Rows]:
    generator = random.Random(100)
    return _random_rows(generator, SAMPLES, _INPUTS, 128), _random_rows(generator, SAMPLES, _OUTPUTS, 256)


def _affine(matrix: Rows, bias: Sequence[float], vector: Sequence[float]) -> list[float]:
    return [sum(w * x for w, x in zip(row, vector, strict=True)) + b for row, b in zip(matrix, bias, strict=True)]


def forward(weights: Weights, row: Sequence[float]) -> tuple[list[float], list[float]]:
    hidden = [math.tanh(value) for value in _affine(weights["w1"], weights["b1"], row)]
    return hidden, _affine(weights["w2"], weights["b2"], hidden)


def _add(first: Any, second: Any, factor: float) -> Any:
    """``first + factor * second``, for numbers in nested lists and dicts."""
    if isinstance(first, dict):
        return {name: _add(first[name], second[name], factor) for name in first}
    if isinstance(first, list):
        return [_add(one, other, factor) for one, other in zip(first, second, strict=True)]
    return first + factor * second


def _squared_norm(value: Any) -> float:
    if isinstance(value, dict | list):
        return sum(map(_squared_norm, value.values() if isinstance(value, dict) else value))
    return float(value * value)


def loss_and_gradient(weights: Weights, inputs: Rows, targets: Rows) -> tuple[float, Weights]:
    loss = 0.0
    gradient = _add(weights, weights, -1)
    count = len(inputs) * _OUTPUTS
    for row, target in zip(inputs, targets, strict=True):
        hidden, output = forward(weights, row)
        errors = _add(output, target, -1)
        back = [sum(e * w[n] for e, w in zip(errors, weights["w2"], strict=True)) for n in range(_HIDDEN)]
        slopes = [value * (1 - h * h) for value, h in zip(back, hidden, strict=True)]
        w1 = [[slope * x for x in row] for slope in slopes]
        w2 = [[error * h for h in hidden] for error in errors]
        gradient = _add(gradient, {"w1": w1, "b1": slopes, "w2": w2, "b2": errors}, 2 / count)
        loss += _squared_norm(errors) / count
    return loss, gradient


@dataclass(frozen=True)
class Trained:
    weights: Weights
    losses: list[float]
    norms: list[float]


def reference(clipping: float | None, is_summed: bool = False) -> Trained:
    """The expected result: the same training in plain Python."""
    weights = initial_weights(0)
    inputs, targets = samples()
    losses = []
    norms = []
    velocity = zero = _add(weights, weights, -1)
    for epoch, start in itertools.product(range(EPOCHS), range(0, SAMPLES, GLOBAL_SIZE)):
        order = Permutation(SAMPLES, f"0/{epoch}")
        batch = [order[place] for place in range(start, min(start + GLOBAL_SIZE, SAMPLES))]
        loss, gradient = loss_and_gradient(weights, [inputs[n] for n in batch], [targets[n] for n in batch])
        if is_summed:
            loss *= len(batch) * _OUTPUTS * _SUM_FACTOR
            gradient = _add(zero, gradient, len(batch) * _OUTPUTS * _SUM_FACTOR)
        losses.append(loss)
        norms.append(math.sqrt(_squared_norm(gradient)))
        factor = min(clipping / norms[-1], 1.0) if clipping else 1.0
        velocity = _add(_add(zero, velocity, MOMENTUM), gradient, factor)
        weights = _add(weights, velocity, -LEARNING_RATE)
    return Trained(weights, losses, norms)


class _Run:
    """One Engine, from the adapter's parts."""

    def __init__(self, adapter: Mapping[str, Any], strategy: distcore.Strategy, seed: int) -> None:
        self._adapter = adapter
        self._strategy = strategy
        self._micro_batch_sizes = [0]
        self.dataset = adapter["make_dataset"](*samples())
        # Only the main rank has the right weights, so an Engine that fails to share them goes wrong.
        weights = initial_weights(seed if strategy.is_main else 7)
        self.engine = strategy.engine(
            lambda: adapter["make_model"](weights),
            lambda model: adapter["make_optimizer"](model, LEARNING_RATE, MOMENTUM),
            self._loss,
            **adapter.get("KEYWORDS", {}),
        )
        if "check_layout" in adapter or (strategy.is_distributed and _is_split(strategy.plan.parallel)):
            assert "check_layout" in adapter, "the adapter needs check_layout(), to show that the model is laid out"
            adapter["check_layout"](self.engine)

    def _loss(self, model: object, inputs: Any, targets: Any) -> object:
        self._micro_batch_sizes.append(inputs.shape[0])
        return self._adapter["loss_fn"](model, inputs, targets)

    def weights(self) -> Weights:
        state = self.engine.full_state()
        read = self._adapter["read_weights"](state) if self._strategy.is_main else {}
        return {name: value.tolist() for name, value in read.items()}

    def train(self, checkpoint: Path | None = None) -> dict[str, object]:
        losses = []
        norms = []
        for batch in self.engine.batches(self.dataset, epochs=EPOCHS):
            losses.append(self.engine.step(*batch))
            norms.append(self.engine.grad_norm)
            if checkpoint and self.engine.steps == SAVED_AT:
                self.engine.save(checkpoint, wait=False)
        log = {"losses": losses, "norms": norms, "largest_micro_batch": max(self._micro_batch_sizes)}
        return {"weights": self.weights(), "steps": self.engine.steps, **log}


class _SummedRun(_Run):
    """Its loss is a sum over the samples."""

    def _loss(self, model: Any, inputs: Any, targets: Any) -> object:
        errors = model(inputs) - targets
        return (errors * errors * _SUM_FACTOR).sum()


class _Augmented:
    """A dataset whose inputs are scaled at random."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        inputs, targets = self._dataset[index]
        return inputs * random.uniform(0.5, 1.5), targets


class _NoisyRun(_Run):
    """Trains with ``engine.train``, with random numbers in the loading and in the loss."""

    def __init__(self, adapter: Mapping[str, Any], strategy: distcore.Strategy, seed: int) -> None:
        super().__init__(adapter, strategy, seed)
        self._draws: set[float] = set()

    def _loss(self, model: object, inputs: Any, targets: Any) -> object:
        draw = random.uniform(0.5, 1.5)
        self._draws.add(draw)
        if "dropout" in self._adapter:
            inputs = self._adapter["dropout"](inputs)
        return super()._loss(model, inputs * draw, targets)

    def train_noisily(self, **options: Any) -> dict[str, object]:
        logged: list[dict[str, float]] = []
        training = self.engine.train(
            _Augmented(self.dataset), epochs=EPOCHS, log=lambda values, step: logged.append(values), **options
        )
        steps = [step.number for step in training]
        return {"weights": self.weights(), "steps": steps, "draws": sorted(self._draws), "logged": logged}


def _train_noisily(adapter: Mapping[str, Any], config: Mapping[str, Any], checkpoint: Path) -> dict[str, object]:
    """Two ranks train through, and also stop early. One process trains through, and also goes on from their stop."""
    config = {**config, "batch": {"global_size": GLOBAL_SIZE, "micro_size": MICRO_SIZE}}
    with distcore.get_strategy(config=config) as strategy:
        generators = _Run(adapter, strategy, seed=0).engine._backend.random_generators().values()

        def seeded_run(seed: int) -> _NoisyRun:
            for generator in generators:
                generator.seed(seed)
            return _NoisyRun(adapter, strategy, seed)

        results: dict[str, object] = {"noisy": seeded_run(0).train_noisily()}
        if strategy.is_distributed:
            seeded_run(0).train_noisily(steps=SAVED_AT, checkpoints=checkpoint)
        else:
            results["noisy_resumed"] = seeded_run(1).train_noisily(checkpoints=checkpoint)
    return results


def _is_split(parallel: distcore.ParallelConfig) -> bool:
    return parallel.zero_stage > 0 or parallel.model_parallel > 1 or parallel.pipeline_stage > 1


def _train_in_bf16(adapter: Mapping[str, Any], config: Mapping[str, Any]) -> object:
    config = {**config, "batch": {"global_size": GLOBAL_SIZE}, "precision": "bf16"}
    if any(finding.severity == "error" for finding in distcore.check(config)):
        return None
    with distcore.get_strategy(config=config) as strategy:
        return _Run(adapter, strategy, seed=0).train()["weights"]


def _train_evaluate_and_meet_a_nan(adapter: Mapping[str, Any], strategy: distcore.Strategy) -> dict[str, object]:
    run = _Run(adapter, strategy, seed=0)
    engine = run.engine
    results = {"plain": run.train(), "micro_size": strategy.plan.batch.micro_size}
    outputs = engine.predict(engine.batches(run.dataset, shuffle=False), lambda model, inputs, _: model(inputs))
    evaluation = engine.evaluate(engine.batches(run.dataset))
    inputs, targets = samples()
    poisoned = adapter["make_dataset"](inputs[:GLOBAL_SIZE], [[math.nan] * _OUTPUTS, *targets[1:GLOBAL_SIZE]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step(*next(engine.batches(poisoned)))
        assert not math.isfinite(engine.grad_norm or 0.0), "grad_norm hides a NaN"
    return results | {
        "data_rank": strategy.data_rank,
        "predictions": [row for output in outputs for row in output.tolist()],
        "evaluation": evaluation,
        "after_nan": run.weights(),
        "nan_warnings": [str(found.message) for found in caught if found.category is distcore.DistcoreWarning],
    }


def _load_damaged(run: _Run, checkpoint: Path) -> str:
    strategy = run.engine.strategy
    copy = checkpoint.with_suffix(".damaged")
    if strategy.is_main:
        files = [file for file in shutil.copytree(checkpoint, copy).glob("*/state/**/*") if file.is_file()]
        largest = max(files, key=lambda file: file.stat().st_size)
        content = bytearray(largest.read_bytes())
        content[len(content) // 2] ^= 1
        largest.write_bytes(content)
    strategy.barrier()
    try:
        run.engine.load(copy)
    except distcore.DistcoreError as error:
        return str(error)
    return ""


def _run_layout(adapter: Mapping[str, Any], config: Mapping[str, Any], checkpoint: Path) -> dict[str, object]:
    config = {**config, "batch": {"global_size": GLOBAL_SIZE, "accumulation": 2}}
    results = {}
    is_first_launch = distcore.get_environment().world_size > 1
    if is_first_launch:
        with distcore.get_strategy(config=config) as strategy:
            results = _train_evaluate_and_meet_a_nan(adapter, strategy)
            results["summed"] = _SummedRun(adapter, strategy, seed=0).train()
    with distcore.get_strategy(config=config | {"gradient_clipping": CLIPPING}) as strategy:
        if is_first_launch:
            first = _Run(adapter, strategy, seed=0)
            results["clipped"] = first.train(checkpoint)
            first.engine.load(checkpoint)  # it waits for the save
            results["damage"] = _load_damaged(first, checkpoint)
        second = _Run(adapter, strategy, seed=1)
        second.engine.load(checkpoint)
        results["resumed"] = second.train()
    return results


def main(adapter_file: str, folder: str, configs: str, runs_bf16: str) -> None:
    adapter = runpy.run_path(adapter_file)
    environment = distcore.get_environment()
    for number, config in json.loads(configs):
        results = _run_layout(adapter, config, Path(folder, f"checkpoint-{number}"))
        results |= _train_noisily(adapter, config, Path(folder, f"noisy-{number}"))
        if number == 0 and environment.world_size == 1 and json.loads(runs_bf16):
            results["bf16"] = _train_in_bf16(adapter, config)
        Path(folder, f"{number}-{environment.global_rank}-of-{environment.world_size}.json").write_text(
            json.dumps(results)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
