"""What saving a state of over 1 GB costs the torch backend: the pause of a background save, and the checksums.

The model has 100 million fp32 parameters and AdamW, in one process. The sides take turns, and medians are printed.
"""

import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed.checkpoint as dcp

import distcore

ROUNDS = 5
WIDTH = int(sys.argv[1]) if sys.argv[1:] else 2048


def seconds(action):
    os.sync()
    start = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - start
    del result  # freeing a copy is no part of making it
    return elapsed


def extra_memory(action):
    """The most that the process's resident size grows during ``action``."""
    process = psutil.Process()
    is_done = threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not is_done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    action()
    is_done.set()
    watcher.join()
    return max(sizes) - sizes[0]


def measure(strategy, folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(24)))
    engine = strategy.engine(model, lambda model: torch.optim.AdamW(model.parameters()), lambda m, x: m(x).mean())
    engine.step(torch.randn(2, WIDTH))
    moments = [value for state in engine.optimizer.state.values() for value in state.values()]
    tensors = {str(number): tensor.detach() for number, tensor in enumerate([*model.parameters(), *moments])}
    size = sum(tensor.nbytes for tensor in tensors.values())

    def without_checksums():
        with mock.patch("distcore.training.checkpoint.checksums.checksum", return_value="0"):
            engine.save(folder)

    sides = {
        "copy in memory": lambda: [tensor.clone() for tensor in tensors.values()],
        "pause of save(wait=False)": lambda: engine.save(folder, wait=False),
        "torch's dcp.save": lambda: dcp.save(tensors, checkpoint_id=folder),
        "save() without checksums": without_checksums,
        "save()": lambda: engine.save(folder),
    }
    times = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, action in sides.items():
            times[name].append(seconds(action))
            engine._saver.wait()
            shutil.rmtree(folder, ignore_errors=True)
    growth = extra_memory(lambda: (engine.save(folder, wait=False), engine._saver.wait()))
    return size, {name: statistics.median(values) for name, values in times.items()}, growth


if __name__ == "__main__":
    # Not in /tmp, which may be in memory.
    with distcore.get_strategy("torch", {}) as strategy, tempfile.TemporaryDirectory(dir=".") as scratch:
        size, medians, growth = measure(strategy, Path(scratch, "checkpoint"))
    print(f"state: {size / 1e9:.2f} GB")
    for name, median in medians.items():
        print(f"{name:28}{median:7.3f} s")
    print(f"pause / copy: {medians['pause of save(wait=False)'] / medians['copy in memory']:.2f} (target: at most 2)")
    print(f"checksums add {medians['save()'] / medians['save() without checksums'] - 1:.1%} (target: at most 10%)")
    print(f"extra host memory: {growth / size:.2f} copies of the state (target: 1)")
