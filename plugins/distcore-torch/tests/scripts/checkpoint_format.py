"""What the format on PyTorch holds and gives back. argv names the folder for results, and one to work in."""

import io
import math
import os
import pickle
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed.checkpoint as dcp
import toy
from torch import nn
from torch.optim import lr_scheduler

import distcore
from distcore.testing import weight_difference
from distcore.training.checkpoint import checksums, folder, sharing
from distcore.training.checkpoint.storage import locate
from distcore_torch.checkpoint import reading, writing

ROOT = Path(sys.argv[2])
LAYOUTS = {"ddp": {}, "zero1": {"zero_stage": 1}, "fsdp": {"zero_stage": 3}}
sharing._SECONDS_ON_ONE_NODE = sharing._SECONDS_ON_SEVERAL_NODES = 0.5


def strategy_in(layout):
    return distcore.get_strategy("torch", {"parallel": LAYOUTS[layout]})


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def loss_fn(model, rows):
    return nn.functional.mse_loss(model(rows[:, :3]), rows[:, 3:])


def global_batch(step):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(step))


def train(engine, until):
    while engine.steps < until:
        engine.step(global_batch(engine.steps)[engine.strategy.data_rank :: 2])
    return engine


def train_plainly(model, parts, steps):
    for step in steps:
        model.zero_grad()
        loss_fn(model, global_batch(step)).backward()
        for part in parts:
            part.step()


def difference(engine, model):
    state = engine.full_state()
    return engine.strategy.broadcast(state and weight_difference(state, model.state_dict()))


def adamw(model, **settings):
    return [torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-3, **settings})]


def scheduled(model, gamma=0.9, **settings):
    (optimizer,) = adamw(model, **settings)
    return [optimizer, lr_scheduler.ExponentialLR(optimizer, gamma)]


def two_optimizers(model):
    first = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
    (second,) = adamw(model[2])
    return [first, second, lr_scheduler.StepLR(first, 3, 0.5), lr_scheduler.ExponentialLR(second, 0.8)]


class Combined(torch.optim.Optimizer):
    """Keeps the state of two optimizers, and a count, where only its own ``state_dict`` finds them."""

    def __init__(self, model):
        self.parts = two_optimizers(model)[:2]
        self.count = 0
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure=None):
        self.count += 1
        self.parts[0].step()
        if self.count % 3 == 0:
            self.parts[1].step()

    def state_dict(self):
        return super().state_dict() | {"parts": [part.state_dict() for part in self.parts], "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(saved)


def resumed(name, before, after, first, second=None, edit=lambda parts: None):
    """Save at step 4 and go on to step 7. The plain run gets ``edit`` where the script changes to ``second``."""
    with strategy_in(before) as strategy:
        train(strategy.engine(make_model, first, loss_fn), 4).save(ROOT / name)
    with strategy_in(after) as strategy:
        engine = strategy.engine(partial(make_model, 1), second or first, loss_fn)
        refusal = toy.refusal(lambda: engine.load(ROOT / name))
        if refusal:
            return refusal
        model = make_model()
        parts = first(model)
        train_plainly(model, parts, range(4))
        edit(parts)
        train_plainly(model, parts, range(4, 7))
        return difference(train(engine, 7), model)


def in_inference_mode(layout):
    """As in a function that validates the model and keeps the best."""
    path = ROOT / f"inference-{layout}"
    with strategy_in(layout) as strategy:
        first = train(strategy.engine(make_model, adamw, loss_fn), 2)
        second = strategy.engine(partial(make_model, 1), adamw, loss_fn)
        with torch.inference_mode():
            first.save(path, wait=False)
            first.export(f"{path}.safetensors")
            first.full_state()
        train(first, 3).save(path, wait=False)
        with torch.inference_mode():
            first._wait_for_save()
            second.load(path)
        model = make_model()
        train_plainly(model, adamw(model), range(5))
        return difference(train(second, 5), model)


def rate_moved_by_hand():
    with strategy_in("ddp") as strategy:
        engine = strategy.engine(make_model, adamw, loss_fn)
        engine.optimizer.param_groups[0]["lr"] = 0.002
        train(engine, 1).save(ROOT / "by hand")
        same = strategy.engine(make_model, adamw, loss_fn)
        same.load(ROOT / "by hand")
        other = strategy.engine(make_model, partial(adamw, lr=0.5), loss_fn)
        return {
            "rate": same.optimizer.param_groups[0]["lr"],
            "refusal": toy.refusal(lambda: other.load(ROOT / "by hand")),
        }


def only_the_model():
    def sgd(model):
        return [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)]

    with strategy_in("fsdp") as strategy:
        train(strategy.engine(make_model, scheduled, loss_fn), 3).save(ROOT / "only", extra=Payload("only"))
        engine = strategy.engine(partial(make_model, 1), sgd, loss_fn)
        result = {"extra": engine.load(ROOT / "only", only="model"), "steps": engine.steps}
        model = make_model()
        train_plainly(model, scheduled(model), range(3))
        train_plainly(model, sgd(model), range(2))
        result["difference"] = difference(train(engine, 2), model)
        return result | {"refusal": toy.refusal(lambda: engine.save(ROOT / "only"))}


class Odd(nn.Module):
    """Tensors of the types and layouts that a model may have, and state that is no tensor."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.convolution = nn.Conv2d(64, 32, 3).to(memory_format=torch.channels_last)
        self.other = nn.Linear(128, 160)
        for dtype in (torch.bfloat16, torch.bool, torch.int64, torch.float8_e4m3fn, torch.complex64):
            self.register_buffer(f"of_{dtype}".replace(".", "_"), (torch.rand(3, 2) * 2).round().to(dtype))
        self.register_buffer("scalar", torch.rand(()))
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("mask", torch.full((2,), -math.inf))
        self.notes = {"seed": seed, "tensor": torch.full((2,), seed)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def differing(state, expected):
    tensors = {name: value for name, value in expected.items() if torch.is_tensor(value)}
    return [name for name, value in tensors.items() if state[name].tolist() != value.tolist()]


@mock.patch.object(writing, "_BLOCK_BYTES", 2**14)  # so that a tensor is copied into several blocks
@mock.patch.object(reading, "_BLOCK_BYTES", 2**10)  # and a file is read by several threads
def odd_tensors(wait):
    path = ROOT / f"odd-{wait}"
    expected = Odd(3).state_dict()
    with strategy_in("ddp") as strategy:
        strategy.engine(Odd(3)).save(path, wait=wait)
    with strategy_in("ddp") as strategy:
        engine = strategy.engine(Odd(4))
        engine.load(path)
        (state,) = path.glob("save-*/state")
        by_torch = {f"model/{name}": value for name, value in Odd(5).state_dict().items() if torch.is_tensor(value)}
        dcp.load(by_torch, checkpoint_id=state)
        return {
            "differing": differing(engine.model.state_dict(), expected),
            "differing_by_torch": differing({key.removeprefix("model/"): by_torch[key] for key in by_torch}, expected),
            "notes": [engine.model.notes["seed"], engine.model.notes["tensor"].tolist()],
            "shares": [file.stat().st_size for file in sorted(state.glob("*.distcp"))],
        }


def read_by_torch():
    with strategy_in("fsdp") as strategy:
        train(strategy.engine(make_model, adamw, loss_fn), 2).save(ROOT / "by torch")
    model = make_model()
    (optimizer,) = adamw(model)
    train_plainly(model, [optimizer], range(2))
    expected = {f"model/{name}": value.detach() for name, value in model.named_parameters()}
    for name, parameter in model.named_parameters():
        expected |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state[parameter].items()}
    state = {key: torch.empty_like(value) for key, value in expected.items()}
    dcp.load(state, checkpoint_id=next(ROOT.glob("by torch/save-*/state")))
    return weight_difference(state, expected)


class Payload:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return os.makedirs, (str(ROOT / "ran" / self.name), 0o777, True)


def replace_file(path, name, content):
    """Change a file of the only save, with checksums to match."""
    (save,) = folder.scan(locate(path)).saves
    files = save.manifest["files"] | {name: checksums.write(save.folder / name, [content])}
    checksums.write(save.folder / "save.json", [folder.encode_manifest({**save.manifest, "files": files})])


def stored_code():
    zipped = io.BytesIO()
    torch.save(Payload("record"), zipped)
    plain = pickle.dumps(Payload("plain"), 2)
    files = [("state/.metadata", plain), ("state/values.pickle", plain), ("rank-1.pt", plain)]
    files.append(("rank-0.pt", zipped.getvalue()))
    refusals = []
    with strategy_in("fsdp") as strategy:
        engine = train(strategy.engine(make_model, adamw, loss_fn), 1)
        extra = {"plan": strategy.plan, "array": numpy.arange(2), "number": numpy.float32(1), "tensor": torch.ones(1)}
        with warnings.catch_warnings():
            warnings.simplefilter("error", distcore.DistcoreWarning)
            engine.save(ROOT / "code", extra)
        for number, (name, content) in enumerate(files):
            if strategy.is_main:
                replace_file(shutil.copytree(ROOT / "code", ROOT / f"code-{number}"), name, content)
            refusals.append(toy.refusal(partial(engine.load, ROOT / f"code-{number}")))
        return {"refusals": refusals, "has_run": (ROOT / "ran").exists(), "extra": sorted(engine.load(ROOT / "code"))}


def generators_in_extra():
    """For each generator, its next number after a load, and the next that the saved one gives."""
    kinds = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
    generators = {kind: numpy.random.Generator(getattr(numpy.random, kind)(3)) for kind in kinds}
    generators |= {"legacy": numpy.random.RandomState(3), "torch": torch.Generator().manual_seed(3)}

    def draw(generator):
        if isinstance(generator, torch.Generator):
            return torch.rand((), generator=generator).item()
        return generator.random()

    for generator in generators.values():
        draw(generator)
    with strategy_in("ddp") as strategy:
        engine = strategy.engine(make_model, adamw, loss_fn)
        engine.save(ROOT / "generators", generators)
        loaded = engine.load(ROOT / "generators")
    return {name: {"loaded": draw(loaded[name]), "saved": draw(generators[name])} for name in generators}


def one_shard_not_finite():
    with strategy_in("fsdp") as strategy:
        engine = strategy.engine(make_model, adamw, loss_fn)
        engine.save(ROOT / "nan", keep=1)
        if not strategy.is_main:
            engine.model[2].weight.to_local().data[0, 1] = math.nan
        return toy.refusal(lambda: engine.save(ROOT / "nan", wait=False))


def own_disks():
    with strategy_in("ddp") as strategy:
        path = ROOT / f"host-{strategy.data_rank}/run"
        return toy.refusal(lambda: strategy.engine(make_model, adamw).load(path, missing_ok=True))


def two_engines_in_one_folder():
    path = ROOT / "contested"
    with strategy_in("fsdp") as strategy:
        generator = strategy.engine(make_model, adamw, loss_fn)
        critic = strategy.engine(make_model, adamw, loss_fn)
        generator.load(path, missing_ok=True)
        train(generator, 1)
        refusal = toy.refusal(lambda: critic.load(path, missing_ok=True))
        del generator
        return {"refusal": refusal, "once_dropped": critic.load(path, missing_ok=True)}


def opened_files():
    opened = set()
    sys.addaudithook(lambda event, arguments: event == "open" and opened.add(os.path.basename(str(arguments[0]))))
    with strategy_in("fsdp") as strategy:
        engine = train(strategy.engine(make_model, torch_sgd, loss_fn), 1)
        engine.save(ROOT / "opened")
        opened.clear()
        engine.load(ROOT / "opened")
        return sorted(name for name in opened if name.endswith((".distcp", ".pt")))


def pipeline_state():
    """The most that any rank sends to be gathered, for a model of 2 MB."""

    def make_wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))

    collectives = torch.distributed.distributed_c10d
    with distcore.get_strategy("torch", {"parallel": {"pipeline_stage": 2}}) as strategy:
        engine = strategy.engine(make_wide)
        with mock.patch.object(collectives, "gather", wraps=collectives.gather) as gather:
            result = {"difference": difference(engine, make_wide())}
        return result | {"bytes": max(call.args[0].nbytes for call in gather.call_args_list)}


def torch_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def set_group(**settings):
    return lambda parts: parts[0].param_groups[0].update(settings)


def combined(model):
    return [Combined(model)]


RESUMPTIONS = {
    "two optimizers": ("zero1", "fsdp", two_optimizers),
    "own state": ("fsdp", "fsdp", combined),
    "own state, onto ddp": ("fsdp", "ddp", combined),
    "own state, onto fsdp": ("ddp", "fsdp", combined),
    "new rate": ("fsdp", "ddp", adamw, partial(adamw, lr=0.05), set_group(lr=0.05)),
    "new decay": ("ddp", "fsdp", scheduled, partial(scheduled, weight_decay=0.5), set_group(weight_decay=0.5)),
    "new gamma": (
        "ddp",
        "ddp",
        scheduled,
        partial(scheduled, gamma=0.2),
        lambda parts: vars(parts[1]).update(gamma=0.2),
    ),
    "new scheduled rate": ("ddp", "ddp", scheduled, partial(scheduled, lr=0.05)),
}
CASES = (rate_moved_by_hand, only_the_model, read_by_torch, stored_code, one_shard_not_finite, own_disks, opened_files)
toy.report(
    {
        **{name: partial(resumed, name, *arguments) for name, arguments in RESUMPTIONS.items()},
        **{f"inference mode, {layout}": partial(in_inference_mode, layout) for layout in ("ddp", "fsdp")},
        **{f"odd tensors, wait={wait}": partial(odd_tensors, wait) for wait in (True, False)},
        **{case.__name__: case for case in (*CASES, generators_in_extra, two_engines_in_one_folder, pipeline_state)},
    }
)
