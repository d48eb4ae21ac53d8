"""The Engine's other ways of use, and its refusals, on two ranks."""

import copy
import math
import os
import sys
from collections import namedtuple
from functools import partial

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn import functional

Pair = namedtuple("Pair", "x y")
FSDP = {"zero_stage": 3}
TENSOR = {"model_parallel": 2}
PIPELINE = {"pipeline_stage": 2}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def data(rows=8):
    return torch.randn(2, rows, 4, generator=torch.Generator().manual_seed(rows)).unbind()


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Tanh(), nn.Linear(4, 4))


def mse(model, x, y):
    return functional.mse_loss(model(x), y)


def descend(model, loss):
    loss.backward()
    sgd(model).step()
    model.zero_grad()


def against(engine, expected):
    state = engine.full_state()
    return toy.distance(state, expected) if engine.strategy.is_main else 0.0


def own_loop(parallel):
    expected, log = toy.plain(map(toy.global_batch, range(3)))
    with toy.strategy_for(parallel) as strategy:
        engine = strategy.prepare(toy.seeded(), toy.make_optimizer, **toy.KEYWORDS)
        losses = []
        for step in range(3):
            batch = toy.share(strategy, toy.global_batch(step))
            for rows in (slice(0, 3), slice(3, None)):
                with engine.autocast():
                    loss = toy.loss_fn(engine.model, {key: value[rows] for key, value in batch.items()})
                engine.backward(loss)
            losses.append(engine.update())
        return {"distance": against(engine, expected), "losses": losses, "expected_losses": log[::2]}


def means(parallel):
    """Means of unequal shares of a nested batch, with no clipping, in a Sequential."""
    x, y = data(7)
    expected = mlp()
    descend(expected, mse(expected, x, y))
    with toy.strategy_for(parallel, gradient_clipping=None) as strategy:
        own = slice(strategy.data_rank, None, strategy.plan.parallel.data_parallel)
        seen = []

        def loss_fn(model, pair, notes):
            seen.append(len(pair.x) == len(notes["names"]) and notes["constant"] == 3)
            return mse(model, *pair)

        engine = strategy.prepare(mlp(), sgd, loss_fn)
        batch = Pair(x[own], y[own]), {"names": list("abcdefg")[own], "constant": 3}
        engine.step(*batch)
        return {
            "evaluation": engine.evaluate([list(batch)]),
            "expected_evaluation": mse(expected, x, y).item(),
            "distance": against(engine, expected),
            "was_split": all(seen),
        }


def tried_before(parallel):
    """A module, and a factory's, that comes with the gradients and the graph of a trial pass."""
    x, y = data()
    expected = mlp()
    distances = []
    descend(expected, mse(expected, x, y))

    def tried():
        model = mlp()
        model.trial = mse(model, x, y)
        model.trial.backward(retain_graph=True)
        return model

    for model in (tried(), tried):
        with toy.strategy_for(parallel, gradient_clipping=None) as strategy:
            own = slice(strategy.data_rank, None, strategy.plan.parallel.data_parallel)
            engine = strategy.prepare(model, sgd, mse)
            engine.step(x[own], y[own])
            distances.append(against(engine, expected))
    return max(distances)


def precision(name, parallel, **options):
    types = set()

    def loss_fn(model, batch):
        logits = model(batch["tokens"])
        types.add(str(logits.dtype))
        total, weight = toy.loss_fn(lambda _: logits, batch)
        overflows = name == "fp16" and not norms
        return (total * 1e6 if overflows else total), weight

    with toy.strategy_for(parallel, precision=name, torch=options) as strategy:
        engine = strategy.prepare(toy.seeded(), toy.make_optimizer, loss_fn, **toy.KEYWORDS)
        norms = []
        engine.model.blocks[2].up.register_forward_pre_hook(lambda module, _: types.add(f"in {module.weight.dtype}"))
        for _ in range(3 if name == "fp16" else 2):
            engine.step(toy.share(strategy, toy.global_batch(0)))
            norms.append(engine.grad_norm)
        expected, log = toy.plain([toy.global_batch(0)] * 2)
        return {
            "distance": against(engine, expected),
            "norm": norms[-1],
            "expected_norm": log[-1],
            "types": sorted(types),
            "skipped": [not math.isfinite(norm) for norm in norms],
            "scheduled": engine.scheduler.last_epoch,
        }


def factory_memory():
    real = []

    def build():
        model = toy.Model()
        real.append(sum(parameter.numel() for parameter in model.parameters() if not parameter.is_meta))
        return model

    with toy.strategy_for(FSDP) as strategy:
        torch.manual_seed(0)
        strategy.prepare(build, sgd)
        drawn = torch.rand(1).item()
        toy.seeded()
        return {"real": real, "draws": [drawn, torch.rand(1).item()]}


def factory_that_reads_its_weights():
    def build():
        model = mlp()
        model[0].bias.data /= model[0].weight.norm().item()
        return model

    with toy.strategy_for(FSDP) as strategy:
        return against(strategy.prepare(build, sgd), build())


def dropout_in_a_tensor_group():
    with toy.strategy_for(TENSOR) as strategy:
        model = mlp(nn.Dropout(0.5), nn.Linear(4, 4))
        torch.manual_seed(dist.get_rank())
        strategy.prepare(model, sgd, mse, tensor_plan={"2": "colwise", "4": "rowwise"}).step(*data())
        return model[0].weight.tolist()


def batch_norm_in_a_pipeline():
    x, y = data()
    expected = mlp(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = copy.deepcopy(expected)
    descend(expected, sum(mse(expected, *part) for part in zip(x.chunk(2), y.chunk(2), strict=True)) / 2)
    with toy.strategy_for(PIPELINE, gradient_clipping=None, batch={}) as strategy:
        engine = strategy.prepare(model, sgd, mse)
        engine.step(x, y)
        return against(engine, expected)


def awkward_stages():
    """A frozen first stage, given by names; then a second stage that begins with an operation in place."""
    x, y = data()
    expected = mlp(nn.ReLU(inplace=True))
    expected[0].requires_grad_(False)
    distances = []
    for is_by_name in (True, False):
        with toy.strategy_for(PIPELINE, gradient_clipping=None) as strategy:
            model = copy.deepcopy(expected)
            layers = [lambda x: x * 1, "0", "1", "2", "3"] if is_by_name else [model[0], model[1:]]
            engine = strategy.prepare(model, sgd, mse, stages=layers)
            engine.step(x, y)
            descend(expected, mse(expected, x, y))
            distances.append(against(engine, expected))
            expected[0].requires_grad_(True)
    return distances


def split_vocabulary():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    plan = {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    with toy.strategy_for(TENSOR) as strategy:
        engine = strategy.prepare(toy.seeded(), toy.make_optimizer, toy.loss_fn, tensor_plan=plan)
        engine.step(toy.global_batch(0))
        expected, _ = toy.plain([toy.global_batch(0)])
        return {"distance": against(engine, expected), "rows": len(engine.model.head.weight.to_local())}


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = mlp()[0]
        self.late = mlp()[2]
        self.unused = mlp()[0]
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.late.requires_grad_(False)
        self.used.weight.data = self.used.weight.data.t().contiguous().t()

    def forward(self, x):
        return self.late(self.used(x)) * self.gain


def odd_parameters(parallel):
    """One is a scalar, one is never used, one is not contiguous, and one is thawed after the first step."""
    x, y = data()
    expected = Uneven()
    with toy.strategy_for(parallel, gradient_clipping=None) as strategy:
        engine = strategy.prepare(Uneven(), sgd, mse)
        for _ in range(2):
            descend(expected, mse(expected, x, y))
            engine.step(x[strategy.data_rank :: 2], y[strategy.data_rank :: 2])
            expected.late.requires_grad_(True)
            engine.model.late.requires_grad_(True)
        return against(engine, expected)


def no_weight():
    with toy.strategy_for() as strategy:
        engine = strategy.prepare(toy.seeded(), sgd, toy.loss_fn)
        batch = toy.share(strategy, toy.global_batch(0))
        loss = engine.step(batch | {"labels": torch.full_like(batch["labels"], -100)})
        distance = against(engine, toy.seeded())
        return {"loss": loss, "distance": distance, "evaluates_to_nan": math.isnan(engine.evaluate([]))}


def samplers():
    with toy.strategy_for() as split, toy.strategy_for(TENSOR) as joined:
        made = {
            "padded": split.sampler(range(5), shuffle=False),
            "unpadded": split.sampler(range(5), shuffle=False, pad=False),
            "in a tensor group": joined.sampler(range(3), shuffle=False),
        }
        assert all(len(sampler) == len(list(sampler)) for sampler in made.values())
        return {name: list(sampler) for name, sampler in made.items()}


def mesh_axes(key, axis):
    with toy.strategy_for({key: 2}) as strategy:
        total = torch.ones(1)
        dist.all_reduce(total, group=strategy.native[axis].get_group())
        return [total.item(), toy.refusal(lambda: strategy.prepare(mlp(), sgd))]


def export(parallel):
    from safetensors.torch import load_model

    with toy.strategy_for(parallel) as strategy:
        file = strategy.prepare(toy.seeded, sgd, **toy.KEYWORDS).export(os.path.join(sys.argv[1], "export"))
        loaded = toy.seeded(1)
        load_model(loaded, file)
        strategy.barrier()
        return {"files": os.listdir(file.parent), "distance": toy.distance(loaded.state_dict(), toy.seeded())}


def refused(parallel=(), then=lambda engine: None, model=toy.seeded, optimizer=sgd, loss_fn=toy.loss_fn, **keywords):
    with toy.strategy_for(parallel) as strategy:
        return toy.refusal(lambda: then(strategy.prepare(model(), optimizer, loss_fn, **keywords)))


def refusals():
    batch = toy.global_batch(0, rows=8)
    return {
        "share of batch.global_size (16) is 8": refused(then=lambda engine: engine.step(toy.global_batch(0))),
        "batch is empty": refused(then=lambda engine: engine.step(toy.global_batch(0, rows=0))),
        "a tensor of the shape (3,)": refused(then=lambda engine: engine.step(batch | {"more": torch.ones(3)})),
        "holds no tensor": refused(then=lambda engine: engine.step("text")),
        "need a loss function": refused(loss_fn=None, then=lambda engine: engine.step(batch)),
        "got the shape (4,)": refused(loss_fn=lambda *_: torch.ones(4), then=lambda engine: engine.step(batch)),
        "call backward(loss) first": refused(then=lambda engine: engine.update()),
        "rank 1's model differs": refused(model=lambda: nn.Linear(2, 2 + dist.get_rank())),
        "has no values on rank 0": refused(model=lambda: nn.Linear(2, 2, device="meta")),
        "expected a function": refused(optimizer=sgd(mlp())),
        "that the prepared model lacks": refused(FSDP, optimizer=lambda _: sgd(mlp())),
        "did you mean 'Block'": refused(FSDP, units="Bloc"),
        "no units to recompute": refused(model=mlp, recompute=True),
        "no layer is split": refused(TENSOR),
        "no submodule matches 'blocks.*.upp'": refused(TENSOR, tensor_plan={"blocks.*.upp": "colwise"}),
        "embed.weight is split in different ways": refused(TENSOR, tensor_plan={"head": "colwise"}),
        "pass stages=": refused(PIPELINE),
        "no layer holds the parameter blocks.0": refused(PIPELINE, stages=lambda model: [model.embed, model.head]),
        "use step()": refused(PIPELINE, then=lambda engine: engine.backward(torch.ones(())), **toy.KEYWORDS),
    }


LAYOUTS = {"ddp": {}, "zero1": {"zero_stage": 1}, "fsdp": FSDP, "tensor": TENSOR, "pipeline": PIPELINE}
ALONE = (factory_memory, factory_that_reads_its_weights, dropout_in_a_tensor_group, batch_norm_in_a_pipeline)
toy.report(
    {
        **{f"own loop, {name}": partial(own_loop, LAYOUTS[name]) for name in ("ddp", "zero1", "fsdp", "tensor")},
        **{f"means, {name}": partial(means, LAYOUTS[name]) for name in ("ddp", "fsdp", "pipeline")},
        **{
            f"{kind}, {name}": partial(precision, kind, LAYOUTS[name])
            for kind in ("bf16", "fp16")
            for name in ("ddp", "fsdp", "pipeline")
        },
        **{f"tried, {name}": partial(tried_before, LAYOUTS[name]) for name in ("ddp", "fsdp", "pipeline")},
        "cast": partial(precision, "bf16", FSDP, cast_parameters=False),
        **{f"odd, {name}": partial(odd_parameters, LAYOUTS[name]) for name in ("ddp", "zero1", "fsdp")},
        **{f"export, {name}": partial(export, LAYOUTS[name]) for name in ("fsdp", "pipeline")},
        **{axis: partial(mesh_axes, f"{axis}_parallel", axis) for axis in ("context", "expert")},
        **{case.__name__: case for case in (*ALONE, awkward_stages, split_vocabulary, no_weight, samplers, refusals)},
    }
)
