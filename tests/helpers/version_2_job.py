"""The jobs whose checkpoints commit ce69eab wrote, on two ranks, for the torch Engine and for Lightning's.

``version_2_job.py BACKEND FOLDER`` wrote them, and each folder was then packed. Its samples.json has the samples of
every step of that commit's uninterrupted run, so a resumed run is compared with plain PyTorch on those.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

import distcore
from distcore.testing import weight_difference

#: For each backend and checkpoint, the config and the kind of data.
JOBS = {
    "torch": {
        "ddp-shuffled": ({}, "shuffled"),
        "ddp-stream": ({}, "stream"),
        "fsdp-in-order": ({"parallel": {"zero_stage": 3}}, "in order"),
        "fsdp-split-stream": ({"parallel": {"zero_stage": 3}}, "split stream"),
    },
    "lightning": {
        "ddp-split-stream": ({}, "split stream"),
        "fsdp-shuffled": ({"strategy": "fsdp"}, "shuffled"),
        "zero-in-order": ({"strategy": "deepspeed_stage_3"}, "in order"),
    },
}
#: An epoch has five steps, so the save is in the middle of the second of three.
SAVED_AT = 7
EPOCHS = 3
ROWS = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def make_optimizer(model):
    groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters(), "weight_decay": 0.1}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_fn(model, samples):
    return nn.functional.mse_loss(model(ROWS[samples, :3]), ROWS[samples, 3:])


def batches(engine, kind):
    samples = list(range(len(ROWS)))
    if kind == "stream":
        return engine.batches(StatefulStream(samples[engine.strategy.data_rank :: 2]), epochs=EPOCHS)
    if kind == "split stream":
        return engine.batches(Stream(samples), epochs=EPOCHS, split_stream=True, seed=3)
    return engine.batches(samples, epochs=EPOCHS, shuffle=kind == "shuffled", seed=5)


def train(engine, kind):
    """Yield the samples of each global batch, once it has been trained on."""
    for batch in batches(engine, kind):
        engine.step(batch)
        yield sorted(sample for share in engine.strategy.all_gather(batch.tolist()) for sample in share)


def strategy_for(backend, config):
    return distcore.get_strategy(backend, {**config, "batch": {"global_size": 4}})


def plain_weights(steps):
    model = make_model(0)
    optimizer, scheduler = make_optimizer(model)
    for samples in steps:
        optimizer.zero_grad()
        loss_fn(model, torch.tensor(samples)).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def resume(backend, name, fixtures, scratch):
    """Train on from a copy of a stored checkpoint, and say what came back."""
    config, kind = JOBS[backend][name]
    with strategy_for(backend, config) as strategy:
        if strategy.is_main:
            shutil.unpack_archive(fixtures / f"{name}.tar.gz", scratch / name)
        strategy.barrier()
        expected = json.loads((scratch / name / "samples.json").read_text())
        engine = strategy.engine(make_model(1), make_optimizer, loss_fn)
        extra = engine.load(scratch / name)
        result = {
            "steps": engine.steps,
            "has_own_extra": extra["rank"] == strategy.environment.global_rank,
            "has_tensor": extra["tensor"].tolist() == [0, 1, 2],
            "has_plan": extra["plan"].parallel == strategy.plan.parallel and extra["plan"].batch.global_size == 4,
            "has_random_state": torch.rand(()).item() == extra["next_draw"],
            "has_same_samples": list(train(engine, kind)) == expected[SAVED_AT:],
        }
        state = engine.full_state()
        difference = state and weight_difference(state, plain_weights(expected), make_model(0).state_dict())
        engine.save(scratch / name)
        engine.load(scratch / name)
        return result | {"steps_at_the_end": engine.steps, "is_within_1e-6": strategy.broadcast(difference) < 1e-6}


#: What ``resume`` returns on every rank.
WHOLE = {
    "steps": SAVED_AT,
    "has_own_extra": True,
    "has_tensor": True,
    "has_plan": True,
    "has_random_state": True,
    "has_same_samples": True,
    "steps_at_the_end": 15,
    "is_within_1e-6": True,
}


def write(backend, name, fixtures):
    config, kind = JOBS[backend][name]
    with strategy_for(backend, config) as strategy:
        rank = strategy.environment.global_rank
        engine = strategy.engine(make_model(0), make_optimizer, loss_fn)
        steps = []
        for samples in train(engine, kind):
            steps.append(samples)
            if engine.steps == SAVED_AT:
                torch.manual_seed(100 + rank)
                next_draw = torch.rand((), generator=torch.Generator().manual_seed(100 + rank)).item()
                extra = {"plan": strategy.plan, "rank": rank, "tensor": torch.arange(3), "next_draw": next_draw}
                engine.save(fixtures / name, extra)
        if strategy.is_main:
            (fixtures / name / "samples.json").write_text(json.dumps(steps) + "\n")


if __name__ == "__main__":
    with distcore.get_strategy("torch", {}):
        for job in JOBS[sys.argv[1]]:
            write(sys.argv[1], job, Path(sys.argv[2]))
