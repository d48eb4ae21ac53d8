"""Run the cases that argv gives as JSON, in one process group, and write this rank's results into argv's folder."""

import errno
import gc
import json
import math
import os
import signal
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import agreement
import model as toy
import other_models
import patches
import saved_state
import scenarios
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

import distcore
from distcore.testing.weights import weight_difference
from distcore.training.checkpoint import checksums


def after_a_trial_pass(build):
    model = build()
    model.trial = toy.loss_fn(model, toy.BATCHES[0])[0]
    model.trial.backward(retain_graph=True)
    return model


@contextmanager
def prepared(parallel=(), factory=False, hidden=11, optimizer="adam", seed=0, recompute=False, tried=False, **config):
    defaults = {"gradient_clipping": toy.CLIP, "batch": {"global_size": toy.ROWS, "accumulation": 2}}
    backend = config.pop("backend", "deepspeed")
    with distcore.get_strategy(backend, {"parallel": dict(parallel), **defaults, **config}) as strategy:
        build = partial(toy.seeded, seed + dist.get_rank(), hidden)  # only rank 0 draws the reference's weights
        build = partial(after_a_trial_pass, build) if tried else build
        model = build if factory else build()
        keywords = {"stages": toy.Model.layers, "recompute": recompute}
        engine = strategy.engine(model, getattr(toy, optimizer), toy.loss_fn, **keywords)
        yield engine
        if backend == "deepspeed":
            engine.native.destroy()


def share(engine, batch):
    strategy = engine.strategy
    return {key: value[strategy.data_rank :: strategy.plan.parallel.data_parallel] for key, value in batch.items()}


def distance(engine, reference):
    state = engine.full_state()
    expected = reference.state_dict()
    if not engine.strategy.is_main:
        return len(state)
    assert list(state) == list(expected)
    assert state["head.weight"] is state["embed.weight"]
    initial = toy.seeded(hidden=reference.blocks[0].up.out_features).state_dict()
    return weight_difference(state, expected, initial if math.isfinite(engine.grad_norm) else None)


def own_loop(engine, batch):
    """Three backward passes, where the config has two."""
    for start in range(3):
        part = {key: value[start::3] for key, value in batch.items()}
        with engine.autocast():
            loss = toy.loss_fn(engine.model, part)
        engine.backward(loss)
    return engine.update()


def train(is_own_loop=False, **keywords):
    clips = [keywords.get("gradient_clipping", toy.CLIP)] * 4
    expected, expected_log = toy.plain(
        getattr(toy, keywords.get("optimizer", "adam")), keywords.get("hidden", 11), clips
    )
    tests = [toy.global_batch(10 + number, rows=3 + number) for number in range(3)]
    sums = torch.tensor([[number.item() for number in toy.loss_fn(expected, batch)] for batch in tests]).sum(0)
    with prepared(**keywords) as engine:
        strategy = engine.strategy
        native = engine.native
        log = []
        take_step = partial(own_loop, engine) if is_own_loop else engine.step
        for number, batch in enumerate(toy.BATCHES):
            log += [take_step(share(engine, batch)), engine.grad_norm]
            if number == 0:
                calls = engine.model.blocks[0].calls
                engine.evaluate([toy.global_batch(9)])
        # The first data rank has two batches, the second has one, and any others have none.
        own_tests = (
            tests if strategy.plan.parallel.data_parallel == 1 else [tests[:2], tests[2:], [], []][strategy.data_rank]
        )
        groups = {"data": native.data_parallel_group}
        if strategy.plan.parallel.pipeline_stage > 1:
            groups["pipeline"] = native.grid.get_pipe_parallel_group()
        weight = engine.model.blocks[0].up.weight
        swap_folder = Path(keywords.get("deepspeed", {}).get("nvme_path", os.devnull))
        return {
            "log": [log, expected_log],
            "evaluation": [engine.evaluate(own_tests), (sums[0] / sums[1]).item()],
            "distance": distance(engine, expected),
            "calls": calls,
            "dtype": str(weight.dtype),
            "held": weight.ds_tensor.ds_numel
            if hasattr(weight, "ds_tensor")
            else weight.numel() * (not weight.is_meta),
            "moments": sum(state["exp_avg"].numel() for state in engine.optimizer.state.values() if "exp_avg" in state),
            "is_offloaded": bool(native.zero_use_cpu_optimizer()),
            "swap_files": sorted({file.parts[-3] for file in swap_folder.glob("*/*/*/*.swp")}),
            "groups": [
                [
                    dist.get_process_group_ranks(group),
                    next(g for g in strategy.plan.layout.groups(axis) if dist.get_rank() in g),
                ]
                for axis, group in groups.items()
            ],
        }


def save(path, in_background=False, **keywords):
    with prepared(**keywords) as engine, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in toy.BATCHES[:2]:
            engine.step(share(engine, batch))
        engine.save(path, extra={"position": 2}, wait=not in_background)
        if in_background:  # the save must not see this step
            engine.step(share(engine, toy.BATCHES[2]))
    return [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning]


def die_while_saving(path, **keywords):
    """Save, go on, and be killed once this rank has written the first file of the next save."""
    with prepared(**keywords) as engine:
        for batch in toy.BATCHES[:2]:
            engine.step(share(engine, batch))
        engine.save(path, extra={"position": 2})
        engine.step(share(engine, toy.BATCHES[2]))
        write = checksums.write

        def write_and_die(*arguments, **options):
            write(*arguments, **options)
            os.kill(os.getpid(), signal.SIGKILL)

        checksums.write = write_and_die
        engine.save(path, extra={"position": 3})


def resume(path, is_used=False, **keywords):
    clips = [toy.CLIP] * 2 + [keywords.get("gradient_clipping", toy.CLIP)] * 2
    expected = toy.plain(getattr(toy, keywords.get("optimizer", "adam")), keywords.get("hidden", 11), clips)[0]
    with prepared(seed=100, **keywords) as engine:
        if is_used:
            engine.step(share(engine, toy.BATCHES[0]))
        for batch in toy.BATCHES[engine.load(path)["position"] :]:
            engine.step(share(engine, batch))
        return {"distance": distance(engine, expected), "steps": engine.steps}


def start_from_the_weights(path, **keywords):
    """Gives the distance from a new plain optimizer that has taken one step from the saved weights."""
    hidden = keywords.get("hidden", 11)
    expected, _ = toy.plain(hidden=hidden, clips=[toy.CLIP] * 2, batches=toy.BATCHES[:2])
    optimizer, _ = toy.adam(expected)
    total, count = toy.loss_fn(expected, toy.BATCHES[2])
    (total / count).backward()
    torch.nn.utils.clip_grad_norm_(expected.parameters(), toy.CLIP)
    optimizer.step()
    with prepared(seed=100, **keywords) as engine:
        engine.load(path, only="model")
        engine.step(share(engine, toy.BATCHES[2]))
        return {"distance": distance(engine, expected), "steps": engine.steps}


def finish_the_epoch(path, **keywords):
    """Resume a checkpoint of write_version_2.py."""
    order = json.loads(Path(path).with_name("order.json").read_text())
    batches = [torch.utils.data.default_collate([toy.DATASET[index] for index in step]) for step in order]
    expected, _ = toy.plain(batches=batches)
    with prepared(seed=100, **keywords) as engine:
        saved_plan = engine.load(path)["plan"]
        for batch in engine.batches(toy.DATASET, seed=5):
            engine.step(batch)
        return {"distance": distance(engine, expected), "steps": engine.steps, "saved on": saved_plan.world_size}


def from_json(config):
    """Train from a file of DeepSpeed's own. Gives the learning rates, and the warnings of engine()."""
    with warnings.catch_warnings(record=True) as caught, distcore.get_strategy(config=config) as strategy:
        caught.clear()
        engine = strategy.engine(toy.Model, toy.sgd, toy.loss_fn)
        rates = []
        for batch in toy.BATCHES[:3]:
            engine.step(share(engine, batch))
            rates.append(engine.optimizer.param_groups[0]["lr"])
    return rates, [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning]


def fail_to_write(path, rank, **keywords):
    """One rank's disk is full. Gives the error, and the distance after training on and saving again."""
    with prepared(**keywords) as engine:
        for batch in toy.BATCHES[:2]:
            engine.step(share(engine, batch))
        full_disk = mock.patch.object(checksums, "write", side_effect=OSError(errno.ENOSPC, "No space left on device"))
        try:
            with full_disk if dist.get_rank() == rank else nullcontext():
                engine.save(path)
        except distcore.DistcoreError as error:
            message = str(error)
        engine.step(share(engine, toy.BATCHES[2]))
        engine.save(path, extra={"position": 3})
    return message, resume(path, **keywords)["distance"]


def timeouts():
    """The timeouts of the groups that are made for a pipeline with tied weights."""
    before = set(dist.distributed_c10d._world.pg_map)
    with prepared({"pipeline_stage": 2}, collective_timeout=321):
        made = set(dist.distributed_c10d._world.pg_map) - before
        return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in made]


def find(name):
    modules = (sys.modules[__name__], scenarios, other_models, saved_state, agreement, patches)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def refusal(action, **keywords):
    try:
        find(action)(**keywords)
    except distcore.DistcoreError as error:
        return str(error)
    return None


if __name__ == "__main__":
    results = {}
    gc.collect = lambda: 0  # DeepSpeed calls it several times for each engine, which would double the run's time
    # DeepSpeed allows fp16 only on a CPU with instructions for it, though torch computes it on any.
    type(get_accelerator()).is_fp16_supported = lambda self: True
    with distcore.get_strategy("deepspeed", {}):
        for name, (function, keywords) in json.loads(sys.argv[2]).items():
            print(f"case {name}", file=sys.stderr)
            results[name] = find(function)(**keywords)
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(results))
