"""One training loop for every backend. Only the model, the optimizer and the loss are the framework's own.

    distcore run -n 2 --backend torch --strategy fsdp -c examples/one_loop/train.yaml examples/one_loop/train.py

Stop it with TERM, USR1 or ``--stop-at``, and start it again on any number of ranks: it goes on where it left off.
"""

import argparse
import importlib

import numpy

import distcore

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", default="checkpoint")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--stop-at", type=int, help="save and stop at this step")
arguments = parser.parse_args()

# NumPy draws the data and the first weights, so that every framework starts from the same numbers.
generator = numpy.random.default_rng(0)
inputs = generator.normal(size=(150, 8)).astype("float32")
targets = numpy.sin(inputs[:, :2] + inputs[:, 2:4])
shapes = {"w1": (16, 8), "b1": (16,), "w2": (2, 16), "b2": (2,)}
weights = {name: generator.normal(scale=0.3, size=shape).astype("float32") for name, shape in shapes.items()}

with distcore.get_strategy() as strategy:
    framework = importlib.import_module(f"on_{strategy.name if strategy.name in ('paddle', 'mindspore') else 'torch'}")
    training = framework.make_dataset(inputs[:125], targets[:125])
    held_out = framework.make_dataset(inputs[125:], targets[125:])

    engine = strategy.engine(lambda: framework.make_model(weights), framework.make_optimizer, framework.loss_fn)
    for step in engine.train(
        training, epochs=arguments.epochs, steps=arguments.stop_at, checkpoints=arguments.checkpoint, progress=False
    ):
        if step.number % 10 == 0 and strategy.is_main:
            print(f"step {step.number}: loss {step.loss:.4f}; {engine.metrics}")

    held_out_loss = engine.evaluate(engine.batches(held_out))
    state = engine.full_state()
    if strategy.is_main:
        print(f"held-out loss {held_out_loss:.6f} after {engine.steps} steps")
        numpy.savez(f"{arguments.checkpoint}/weights.npz", **framework.read_weights(state))
