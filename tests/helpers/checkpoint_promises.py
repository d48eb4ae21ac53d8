"""What checkpoints promise on every backend, as a job on EngineSuite's adapter and the checks of its results.

Usage: distcore run -n 2 checkpoint_promises.py BACKEND ADAPTER FOLDER
"""

import json
import os
import random
import runpy
import sys
import types
from pathlib import Path

import distcore

RATE = 0.1


class Trap:
    """Reading it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


def numbers(rows, columns, seed):
    generator = random.Random(seed)
    return [[generator.uniform(-1, 1) for _ in range(columns)] for _ in range(rows)]


def refusal(action):
    try:
        action()
    except distcore.DistcoreError as error:
        return str(error)
    return None


def run_job(backend, adapter, folder):
    dataset = adapter.make_dataset(numbers(32, 4, 1), numbers(32, 2, 2))
    with distcore.get_strategy(backend, config={"batch": {"global_size": 8}}) as strategy:

        def make_engine(seed, rate=RATE):
            weights = {"w1": numbers(6, 4, seed), "b1": [0.0] * 6, "w2": numbers(2, 6, seed + 1), "b2": [0.0] * 2}
            model = adapter.make_model(weights)
            return strategy.engine(model, lambda model: adapter.make_optimizer(model, rate, 0.9), adapter.loss_fn)

        def train(engine, steps):
            for batch in engine.batches(dataset):
                engine.step(*batch)
                if engine.steps == steps:
                    break
            return batch

        def weights_of(engine):
            state = engine.full_state()
            return {name: value.tolist() for name, value in adapter.read_weights(state).items()} if state else None

        first = make_engine(seed=3)
        inputs, _ = train(first, 2)
        url = f"local://{folder}/bucket"
        first.save(url, extra={"tensor": inputs})
        first.export(folder / "by-script.safetensors", dtype="float16")
        result = {"saved": weights_of(first)}
        train(first, 4)
        result["uninterrupted"] = weights_of(first)

        resumed = make_engine(seed=5)
        result["has_extra"] = resumed.load(url)["tensor"].tolist() == inputs.tolist()
        train(resumed, 4)
        result["resumed"] = weights_of(resumed)

        fresh = make_engine(seed=7, rate=2 * RATE)
        result["changed_rate"] = refusal(lambda: fresh.load(url))
        fresh.load(url, only="model")
        result["only_model"] = weights_of(fresh)
        result["steps_after_only_model"] = fresh.steps

        resumed.save(folder / "trapped", extra=Trap(folder / "sprung"))
        result["untrusted"] = refusal(lambda: make_engine(seed=5).load(folder / "trapped"))
        result["is_sprung"] = (folder / "sprung").exists()
        diverging = make_engine(seed=5, rate=1e39)
        diverging.save(folder / "diverged")
        train(diverging, 1)
        result["not_finite"] = refusal(lambda: diverging.save(folder / "diverged"))
        result["broadcast_length"] = len(strategy.broadcast("x" * 5000 if strategy.data_rank else None, source=1))
        if strategy.is_main:
            (folder / "result.json").write_text(json.dumps(result))


def check(cli, backend, adapter, folder):
    """Run the job on two ranks, and check what it found."""
    from safetensors.numpy import load_file

    cli("run", "-n", 2, "--preload", backend, __file__, backend, adapter, folder)
    result = json.loads((folder / "result.json").read_text())
    assert result["saved"] != result["uninterrupted"]
    assert result["resumed"] == result["uninterrupted"]
    assert result["has_extra"]
    assert "learning rate" in result["changed_rate"]
    assert result["only_model"] == result["saved"]
    assert result["steps_after_only_model"] == 0
    assert "trusted=True" in result["untrusted"]
    assert not result["is_sprung"]
    assert "0.bias" in result["not_finite"]
    assert result["broadcast_length"] == 5000

    cli("checkpoint", "export", "--dtype", "float16", folder / "bucket", folder / "by-command.safetensors")
    by_script = load_file(folder / "by-script.safetensors")
    by_command = load_file(folder / "by-command.safetensors")
    assert by_command.keys() == by_script.keys()
    for name, array in by_command.items():
        assert array.dtype == "float16"
        assert array.tolist() == by_script[name].tolist()


if __name__ == "__main__":
    run_job(sys.argv[1], types.SimpleNamespace(**runpy.run_path(sys.argv[2])), Path(sys.argv[3]))
