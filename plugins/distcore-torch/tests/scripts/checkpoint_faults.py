"""What can happen to a checkpoint's folder, on two ranks. argv names the folder for results, and one to work in."""

import json
import os
import resource
import shutil
import signal
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import torch
import toy
import version_1 as job

import distcore
from distcore.testing import weight_difference

ROOT = Path(sys.argv[2])
RELEASED = Path(__file__).parents[1] / "released"


def strategy_for(zero_stage=3, **config):
    return distcore.get_strategy("torch", {"parallel": {"zero_stage": zero_stage}, **config})


def new_engine(strategy, seed=1, make_optimizer=job.make_optimizer):
    return strategy.engine(job.make_model(seed), make_optimizer, job.loss_fn)


def difference_from_plain(engine):
    model = job.make_model(0)
    optimizer, scheduler = job.make_optimizer(model)
    for step in range(engine.steps):
        optimizer.zero_grad()
        job.loss_fn(model, job.global_batch(step)).backward()
        optimizer.step()
        scheduler.step()
    state = engine.full_state()
    initial = job.make_model(0).state_dict()
    return engine.strategy.broadcast(state and weight_difference(state, model.state_dict(), initial))


def on_main(strategy, action):
    strategy.barrier()
    return strategy.broadcast(action() if strategy.is_main else None)


def saved_steps(path):
    return sorted(int(folder.name.split("-")[1]) for folder in path.glob("save-*"))


def with_warnings(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning)


def save_steps(strategy, path, steps, **keywords):
    engine = new_engine(strategy, seed=0)
    for step in range(1, steps + 1):
        job.train(engine, step)
        engine.save(path, **keywords)
    return engine


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 4
    file.write_bytes(content)


def version_1(name, zero_stage, layers=(0, 2)):
    path = ROOT / f"released-{name}-{zero_stage}-{layers[0]}"
    with strategy_for(zero_stage) as strategy:
        on_main(strategy, lambda: shutil.copytree(RELEASED / name, path))
        engine = new_engine(strategy, make_optimizer=partial(job.make_optimizer, layers=layers))
        extra = engine.load(path)
        job.train(engine, 4)
        engine.save(path, keep=2)
        kept = saved_steps(path)
        job.train(engine, 5)
        engine.save(path, keep=2)
        stages = [extra["plan"].parallel.zero_stage, extra["parallel"].zero_stage]
        return {"difference": difference_from_plain(engine), "stages": stages, "kept": [kept, saved_steps(path)]}


def groups_in_another_order(zero_stage):
    with strategy_for(zero_stage) as strategy:
        save_steps(strategy, ROOT / "groups", 2, overwrite=True)
        engine = new_engine(strategy, make_optimizer=partial(job.make_optimizer, layers=(2, 0)))
        engine.load(ROOT / "groups")
        job.train(engine, 5)
        return difference_from_plain(engine)


def regrouped():
    def make_optimizer(model):
        first, *others = model.parameters()
        optimizer = torch.optim.SGD([{"params": [first]}, {"params": others}], lr=0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)

    with strategy_for() as strategy:
        return toy.refusal(lambda: new_engine(strategy, make_optimizer=make_optimizer).load(ROOT / "groups"))


def every_file_damaged():
    with strategy_for() as strategy:
        path = ROOT / "damaged"
        refusals = {}
        engine = save_steps(strategy, path, 1)
        for file in sorted(file for file in path.glob("*/**/*") if file.is_file()):
            on_main(strategy, partial(flip_a_bit, file))
            refusals[file.name] = toy.refusal(lambda: engine.load(path, missing_ok=True))
            on_main(strategy, partial(flip_a_bit, file))
        return refusals


def falling_back():
    with strategy_for() as strategy:
        path = ROOT / "kept"
        save_steps(strategy, path, 5, keep=3)
        kept = saved_steps(path)
        engine = new_engine(strategy)
        on_main(strategy, lambda: flip_a_bit(next(path.glob("save-5-*/state/__1_*"))))
        warning = with_warnings(lambda: engine.load(path))
        resumed_at = engine.steps
        job.train(engine, 6)
        engine.save(path, keep=2)
        result = {"kept": [kept, saved_steps(path)], "warning": warning, "difference": difference_from_plain(engine)}
        engine.load(next(path.glob("save-4-*")))
        return result | {"steps": [resumed_at, engine.steps]}


def without_the_index():
    with strategy_for() as strategy:
        path = ROOT / "no index"
        old = ROOT / "no index, version 1"
        save_steps(strategy, path, 2, keep=2)
        on_main(strategy, lambda: shutil.copytree(RELEASED / "fsdp", old))
        on_main(strategy, lambda: [os.remove(folder / "checkpoint.json") for folder in (path, old)])
        engine = new_engine(strategy)
        warning = with_warnings(lambda: engine.load(path, missing_ok=True))
        refusal = toy.refusal(lambda: engine.load(old, missing_ok=True))
        job.train(engine, 3)
        engine.save(old)
        return {"warning": warning, "difference": difference_from_plain(engine), "old": [refusal, saved_steps(old)]}


def beside_the_users_folders():
    with strategy_for() as strategy:
        path = ROOT / "mine"
        on_main(strategy, lambda: (path / "save-1000-20261225/notes").mkdir(parents=True))
        save_steps(strategy, path, 1)
        on_main(strategy, lambda: shutil.copytree(next(path.glob("save-1-*")), path / "save-900-20261224"))
        save_steps(strategy, path, 2, keep=1, overwrite=True)
        return saved_steps(path)


def in_the_background(zero_stage):
    """The writing is held back until training has changed the weights again."""
    path = ROOT / f"background-{zero_stage}"
    has_trained_on = threading.Event()

    def hold_back(event, arguments):
        if event == "open" and str(path) in str(arguments[0]) and ".distcp" in str(arguments[0]):
            assert has_trained_on.wait(120)

    with strategy_for(zero_stage) as strategy:
        engine = new_engine(strategy, seed=0)
        extra = [1]
        job.train(engine, 1)
        engine.save(ROOT / f"earlier-{zero_stage}", wait=False)  # the memory that it is copied to is used again below
        job.train(engine, 2)
        sys.addaudithook(hold_back)
        engine.save(path, extra, wait=False)
        extra.append(2)
        job.train(engine, 4)
        was_committed = (path / "checkpoint.json").exists()
        strategy.barrier()
        has_trained_on.set()
    with strategy_for(zero_stage) as strategy:
        engine = new_engine(strategy)
        result = {"extra": engine.load(path), "steps": engine.steps, "was_committed": was_committed}
        job.train(engine, 5)
        return result | {"difference": difference_from_plain(engine)}


def failing_in_the_background():
    """The kernel refuses rank 1's state file, and leaving the strategy raises that on both ranks."""
    path = ROOT / "failing"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def limit_files(event, arguments):
        if event == "open" and "failing/save-2-" in str(arguments[0]) and "__1_0.distcp" in str(arguments[0]):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    def save_and_leave():
        with strategy_for() as strategy:
            engine = save_steps(strategy, path, 1)
            job.train(engine, 2)
            sys.addaudithook(limit_files)
            engine.save(path, wait=False)

    refusal = toy.refusal(save_and_leave)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with strategy_for() as strategy:
        return [refusal, on_main(strategy, lambda: saved_steps(path))]


def another_batch_size():
    with strategy_for(batch={"global_size": 8}) as strategy:
        engine = save_steps(strategy, ROOT / "batch", 1)
        same = with_warnings(lambda: engine.load(ROOT / "batch"))
    with strategy_for(batch={"global_size": 12}) as strategy:
        return [same, with_warnings(lambda: new_engine(strategy).load(ROOT / "batch"))]


def on_a_full_disk(disk):
    with strategy_for() as strategy:
        path = Path(disk, "checkpoint")
        engine = save_steps(strategy, path, 1)
        refusals = []
        for room in (0, 8192, 49152, 57344):  # the disk fills up at a different file each time
            on_main(strategy, lambda: Path(disk, "ballast").unlink(missing_ok=True))
            on_main(
                strategy,
                lambda room=room: Path(disk, "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - room)),
            )
            refusals.append(toy.refusal(lambda: engine.save(path)))
        engine = new_engine(strategy)
        engine.load(path)
        return {"refusals": refusals, "kept": saved_steps(path), "difference": difference_from_plain(engine)}


CASES = {
    **{f"version 1 {name} at stage {n}": partial(version_1, name, n) for name in job.LAYOUTS for n in (0, 3)},
    "version 1 reordered": partial(version_1, "fsdp", 3, (2, 0)),
    **{f"groups at stage {n}": partial(groups_in_another_order, n) for n in (0, 1, 3)},
    **{f"background at stage {n}": partial(in_the_background, n) for n in (0, 3)},
    **{case.__name__: case for case in (regrouped, every_file_damaged, falling_back, without_the_index)},
    **{case.__name__: case for case in (beside_the_users_folders, failing_in_the_background, another_batch_size)},
}
disk = json.loads(sys.argv[3])
if disk:
    CASES["full disk"] = partial(on_a_full_disk, disk)
toy.report(CASES)
