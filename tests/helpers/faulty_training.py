"""The documented training loop on torch, with faults. It ends by comparing its weights with an uninterrupted run's.

Its argument is a JSON object from a step to ``[fault, rank]``. Each fault strikes once, before that step.
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import distcore

FAULTS = {int(step): fault for step, fault in json.loads(sys.argv[1]).items()}
generator = torch.Generator().manual_seed(0)
DATASET = torch.utils.data.TensorDataset(
    torch.randn(160, 8, generator=generator), torch.randn(160, 1, generator=generator)
)


def make_engine():
    torch.manual_seed(0)
    return strategy.engine(
        torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)),
        lambda model: torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
        lambda model, inputs, targets: ((model(inputs) - targets) ** 2).mean(),
    )


def strike(fault, victim):
    is_victim = strategy.environment.global_rank == victim
    marker = Path(f"struck-{engine.steps + 1}")
    if strategy.broadcast(marker.exists()):
        return
    if fault == "signal":  # which the test sends, to every process
        strategy.barrier()
        marker.touch()
        while not strategy.should_stop():
            time.sleep(0.05)
        time.sleep(0.5)  # a loader raises at once if one of its workers has died
    if not is_victim:
        return
    marker.touch()
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "sleep":
        time.sleep(600)
    elif fault == "native code":
        ctypes.PyDLL(None).sleep(600)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
    elif fault == "other collective":
        dist.barrier(other_group)
    elif fault == "raise with a thread":
        threading.Thread(target=time.sleep, args=[600]).start()
        raise ValueError(fault)
    elif fault == "raise and save":
        try:
            raise ValueError(fault)
        finally:
            engine.save("checkpoint")


with distcore.get_strategy() as strategy:
    engine = make_engine()
    other_group = dist.new_group()
    engine.load("checkpoint", missing_ok=True)
    report = print if strategy.is_main else lambda text: None
    report(f"starting at step {engine.steps} on {strategy.plan.world_size} ranks")
    for batch in engine.batches(DATASET, epochs=3, num_workers=2):
        if engine.steps + 1 in FAULTS:
            strike(*FAULTS[engine.steps + 1])
        engine.step(*batch)
        if engine.steps % 4 == 0:
            engine.save("checkpoint", keep=2, wait=False)
        if strategy.should_stop():
            break
    engine.save("checkpoint", keep=2)
    report(f"saved step {engine.steps}")
    if not strategy.should_stop():
        uninterrupted = make_engine()
        for batch in uninterrupted.batches(DATASET, epochs=3):
            uninterrupted.step(*batch)
        ours = engine.full_state()
        theirs = uninterrupted.full_state()
        if strategy.is_main:
            report(f"difference {max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)}")
