"""Save under FSDP2 in the background, damage the newest save, and resume under DDP, in the bucket that argv names."""

import sys
import warnings

import fsspec
import safetensors.torch
import toy
import version_1 as job
from toy_checkpoints import steps_in

import distcore
from distcore.testing import weight_difference

PATH = f"{sys.argv[2]}/job"


def plain_weights(steps):
    model = job.make_model(0)
    optimizer, scheduler = job.make_optimizer(model)
    for step in range(steps):
        optimizer.zero_grad()
        job.loss_fn(model, job.global_batch(step)).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def resumed():
    store = fsspec.filesystem("s3", use_listings_cache=False)
    with distcore.get_strategy("torch", {"parallel": {"zero_stage": 3}}) as strategy:
        engine = strategy.engine(job.make_model(0), job.make_optimizer, job.loss_fn)
        engine.load(PATH, missing_ok=True)
        for step in (1, 2, 3):
            job.train(engine, step)
            engine.save(PATH, wait=False)
    with distcore.get_strategy("torch", {}) as strategy:
        result = {"kept": steps_in(PATH)}
        if strategy.is_main:
            (file,) = store.glob(f"{PATH}/save-3-*/state/__1_0.distcp")
            store.pipe_file(file, store.cat_file(file)[::-1])
        engine = strategy.engine(job.make_model(1), job.make_optimizer, job.loss_fn)
        with warnings.catch_warnings(record=True) as caught:
            engine.load(PATH, missing_ok=True)
        result |= {"resumed_at": engine.steps, "warning": " ".join(str(warning.message) for warning in caught)}
        job.train(engine, 4)
        engine.save(PATH)
        result["exported"] = engine.export(f"{sys.argv[2]}/tuned")
        state = engine.full_state()
    if state:
        exported = safetensors.torch.load(store.cat_file(result["exported"]))
        result["difference"] = weight_difference(state, plain_weights(4))
        result["export_difference"] = weight_difference(exported, plain_weights(4))
        result["state"] = {name: tensor.tolist() for name, tensor in state.items()}
    return result


toy.report({"resumed": resumed})
