"""Save in each layout, or resume from each, in the folder that argv names."""

import json
import os
import random
import shutil
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import toy

from distcore.training.checkpoint import sharing

ROOT = Path(sys.argv[2])
sharing._SECONDS_ON_ONE_NODE = sharing._SECONDS_ON_SEVERAL_NODES = 0.5
STOP = 2
END = 4


def prepared(strategy, seed=0, model=toy.seeded, optimizer=toy.make_optimizer):
    return strategy.prepare(partial(model, seed), optimizer, toy.loss_fn, **toy.KEYWORDS)


def train(engine, until):
    while engine.steps < until:
        engine.step(toy.share(engine.strategy, toy.global_batch(engine.steps)))


def saved_steps(path):
    return sorted(int(folder.name.split("-")[1]) for folder in path.glob("save-*"))


def save(name, parallel):
    with toy.strategy_for(parallel) as strategy:
        engine = prepared(strategy)
        missing = engine.load(ROOT / name, missing_ok=True)
        for stop in range(STOP + 1):
            train(engine, stop)
            engine.save(ROOT / name, extra={"position": torch.tensor([stop, 0])})
        return [missing, saved_steps(ROOT / name)]


def resume(name, parallel):
    expected, _ = toy.plain(map(toy.global_batch, range(END)))
    with toy.strategy_for(parallel) as strategy:
        engine = prepared(strategy, seed=1)
        position = engine.load(ROOT / name)["position"].tolist()
        steps = engine.steps
        train(engine, END)
        state = engine.full_state()
        return [position, steps, toy.distance(state, expected) if state else 0]


def draws():
    return [torch.rand(1).item(), random.random(), numpy.random.rand()]


def own_state():
    with toy.strategy_for(precision="fp16") as strategy:
        engine = prepared(strategy)
        rank = dist.get_rank()
        train(engine, 4)
        torch.manual_seed(rank)
        engine.save(ROOT / "own", extra={"rank": rank})
        before = draws()
        train(engine, 6)
    with toy.strategy_for({"zero_stage": 1}, precision="fp16") as strategy:
        again = prepared(strategy, seed=1)
        extra = again.load(ROOT / "own")
        after = draws()
        train(again, 6)
        return {"extra": extra, "draws": [before, after], "norms": [engine.grad_norm, again.grad_norm]}


def own_state_elsewhere():
    with toy.strategy_for() as strategy:
        engine = prepared(strategy)
        refusal = toy.refusal(lambda: engine.load(ROOT / "own"))
        return {"refusal": refusal, "merged": engine.load(ROOT / "own", merge=list), "draws": draws()}


def with_a_longer_buffer(seed):
    model = toy.seeded(seed)
    model.blocks[2].noise = torch.zeros(4)
    return model


def refusals():
    def load(path=ROOT / "fsdp", **changes):
        return toy.refusal(lambda: prepared(strategy, **changes).load(path))

    def load_damaged(damage):
        if strategy.is_main:
            shutil.rmtree(ROOT / "copy", ignore_errors=True)
            damage(Path(shutil.copytree(ROOT / "fsdp", ROOT / "copy")))
        strategy.barrier()
        return load(ROOT / "copy")

    def rewrite(folder, **changes):
        manifest = folder / "checkpoint.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

    with toy.strategy_for({"zero_stage": 3}) as strategy:
        engine = prepared(strategy)
        rank = dist.get_rank()
        unsaveable = threading.Lock() if rank == 1 else None
        return {
            "on rank 1: TypeError: cannot pickle": toy.refusal(lambda: engine.save(ROOT / "fsdp", extra=unsaveable)),
            "a file system that all nodes share": toy.refusal(lambda: engine.save(ROOT / f"node-{rank}")),
            "NotADirectoryError": toy.refusal(lambda: engine.save(ROOT / "fsdp" / "checkpoint.json")),
            "missing_ok=True": load(ROOT / "nowhere"),
            "its optimizer is AdamW, and this job's is SGD": load(optimizer=lambda m: torch.optim.SGD(m.parameters())),
            "its scheduler is ExponentialLR": load(optimizer=lambda model: toy.make_optimizer(model)[0]),
            "noise has the shape [3] in it, and [4] in the model": load(model=with_a_longer_buffer),
            "version 4": load_damaged(partial(rewrite, version=4)),
            "is damaged": load_damaged(lambda folder: (folder / "checkpoint.json").write_text("{")),
            "rank-1.pt": load_damaged(lambda folder: [file.unlink() for file in folder.glob("*/rank-1.pt")]),
            "cannot load": load_damaged(lambda folder: [file.write_text("") for file in folder.glob("*/state/__1*")]),
        }


def die_while_saving(folder, wait):
    """Each attempt resumes, trains a step, and is killed at a later one of the save's writes."""
    with toy.strategy_for({"zero_stage": 3}) as strategy:
        engine = prepared(strategy)
        attempt = strategy.environment.restart_count
        extra = engine.load(ROOT / folder, missing_ok=True)
        assert engine.steps == (extra["position"][0] if extra else 0)
        if not extra:
            train(engine, 1)
            engine.save(ROOT / folder, extra={"position": torch.tensor([1, 0])})
        if strategy.is_main:
            with open(ROOT / f"{folder}.attempts", "a") as log:
                print(engine.steps, file=log)
        if engine.steps == STOP:
            return saved_steps(ROOT / folder)
        train(engine, STOP)
        moments = [("open", "rank-0.pt"), ("open", ".distcp"), ("open", ".metadata"), ("open", "save.json")]
        event, name = [*moments, ("shutil.rmtree", "save-1-")][attempt]

        def kill(seen, arguments):
            if seen == event and name in str(arguments[0]) and (event != "open" or "w" in (arguments[1] or "")):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        engine.save(ROOT / folder, extra={"position": torch.tensor([STOP, 0])}, keep=1, wait=wait)


toy.report({name: partial(globals()[case], *rest) for name, (case, *rest) in json.loads(sys.argv[3]).items()})
