"""What real scripts do beyond one model and one loop, on two ranks: metrics, several models, and compiling."""

import itertools
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import branching
import torch
import torch.distributed as dist
import toy
from host_traffic import HostTraffic
from small import LAYOUTS, PLAN, against, descend, energy, mlp, rows, sgd, share, strategy_in
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import distcore
from distcore.testing import weight_difference


def counted_samples(layout):
    """The last batch has one sample, so a rank is empty; and at first a rank has nothing to evaluate."""
    seen = []
    x = rows(0, 9)
    expected = mlp()

    def loss_fn(model, x, numbers):
        loss = energy(model, x) + 0.1 * model[2].bias.sum()
        seen.extend(numbers.tolist())
        return loss

    with strategy_in(layout, batch={"global_size": 8, "micro_size": 2}) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn)
        dataset = TensorDataset(x, torch.arange(9))
        is_last_data_rank = strategy.data_rank == strategy.plan.layout.size("data") - 1
        engine.evaluate([dataset[:]] if is_last_data_rank else [])
        evaluated = sorted(itertools.chain(*strategy.all_gather(seen)))
        seen.clear()
        for batch in engine.batches(dataset, shuffle=False):
            engine.step(*batch)
        trained = sorted(itertools.chain(*strategy.all_gather(seen)))
        for part in (x[:8], x[8:]):
            descend(expected, loss_fn(expected, part, torch.zeros(0)))
        return {"evaluated": evaluated, "trained": trained, "distance": against(engine, expected, mlp())}


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()))


def batch_norm(layout, recompute=False):
    """Rank 0 has one micro-batch, and rank 1 has three."""
    x = rows(dist.get_rank(), 1 + 2 * dist.get_rank())
    expected = with_batch_norm()
    expected(rows(0, 1))
    with strategy_in(layout, batch={"global_size": 8, "micro_size": 1}) as strategy:
        engine = strategy.engine(with_batch_norm, sgd, energy, units=nn.Sequential, recompute=recompute)
        engine.step(x)
        counted = int(engine.model[2][0].num_batches_tracked)
        engine.evaluate([x])
        error = (engine.model[2][0].running_mean - expected[2][0].running_mean).abs().max().item()
        return {"batches": counted, "error": error}


def prediction_with_a_collective():
    """The function counts the ranks that have a batch. Rank 0 has one batch fewer."""

    def function(model, x):
        model(x)
        count = torch.ones(())
        dist.all_reduce(count)
        return count.item()

    with strategy_in("fsdp") as strategy:
        return strategy.engine(mlp).predict([rows(0)] * (1 + strategy.data_rank), function)


def gan(layout):
    """The generator's step leaves gradients in the discriminator. The last batch needs a filler through both."""

    def is_real(logits, label):
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def critic_loss(critic, real, fake):
        return is_real(critic(real), 1.0) + is_real(critic(fake), 0.0)

    plain_generator = mlp(0)
    plain_critic = mlp(1, outputs=1)
    with strategy_in(layout, batch={"global_size": 8, "micro_size": 2}) as strategy:
        critic = strategy.engine(mlp(1, outputs=1), sgd, critic_loss, tensor_plan=PLAN)
        generator = strategy.engine(
            mlp(0), sgd, lambda model, z: is_real(critic.model(model(z)), 1.0), tensor_plan=PLAN
        )
        for step, count in enumerate([8, 8, 3]):
            real = rows(step, count) + 3
            noise = rows(10 + step, count)
            with torch.no_grad():
                fake = generator.model(share(strategy, noise))
            critic.step(share(strategy, real), fake)
            generator.step(share(strategy, noise))
            descend(plain_critic, critic_loss(plain_critic, real, plain_generator(noise).detach()))
            descend(plain_generator, is_real(plain_critic(plain_generator(noise)), 1.0))
        return max(against(generator, plain_generator, mlp(0)), against(critic, plain_critic, mlp(1, outputs=1)))


def teacher_and_average(layout):
    def follow(average, model):
        with torch.no_grad():
            for kept, new in zip(average.parameters(), model.parameters(), strict=True):
                kept.lerp_(new, 0.3)

    def output_of(engine, x):
        return engine.predict([x])[0] if layout == "pipeline" else engine.model(x)

    plain_student = mlp()
    plain_average = mlp()
    plain_teacher = mlp(1)
    with strategy_in(layout) as strategy:
        teacher = strategy.engine(partial(mlp, 1), tensor_plan=PLAN)
        average = strategy.engine(mlp, tensor_plan=PLAN)
        student = strategy.engine(mlp, sgd, lambda model, x, y: functional.mse_loss(model(x), y), tensor_plan=PLAN)
        for step in range(3):
            x = share(strategy, rows(step))
            student.step(x, output_of(teacher, x))
            follow(average.model, student.model)
            output_of(average, x).sum()
            descend(plain_student, functional.mse_loss(plain_student(rows(step)), plain_teacher(rows(step)).detach()))
            follow(plain_average, plain_student)
        folder = Path(sys.argv[1], f"average-{layout}")
        average.save(folder)
        loaded = strategy.engine(partial(mlp, 2), tensor_plan=PLAN)
        loaded.load(folder)
        return {
            "distance": max(against(student, plain_student, mlp()), against(loaded, plain_average, mlp())),
            "prediction": (loaded.predict([rows(9)])[0] - plain_average(rows(9))).abs().max().item(),
            "refusal": toy.refusal(lambda: teacher.step(rows(0))),
        }


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.gate = nn.Linear(4, 1)
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x) * self.gate(x))


def unsplit_matrix():
    """Return the message, and how far the refused step has moved the weights."""
    with strategy_in("tensor") as strategy:
        engine = strategy.engine(Gated, sgd, energy, tensor_plan={"up": "colwise", "down": "rowwise"})
        before = engine.full_state()
        message = toy.refusal(lambda: engine.step(rows(0)))
        after = engine.full_state()
        return {"message": message, "distance": weight_difference(after, before) if strategy.is_main else 0}


def after_a_failed_step(layout):
    """A script that catches an error in its second micro-batch, as after running out of memory, and goes on."""
    calls = []
    expected = mlp()

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 2:
            raise MemoryError

    with strategy_in(layout, batch={"global_size": 8, "micro_size": 2}) as strategy:
        engine = strategy.engine(mlp, sgd, energy, units=nn.Linear)
        engine.model[2].register_forward_pre_hook(fail_once)
        try:
            engine.step(share(strategy, rows(0)))
        except MemoryError:
            engine.step(share(strategy, rows(1)))
        descend(expected, energy(expected, rows(1)))
        return against(engine, expected, mlp())


def sparse_table_on_one_rank():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 1))

    expected = make()
    descend(expected, energy(expected, torch.tensor([3])))
    with strategy_in("ddp", batch={"global_size": 2}) as strategy:
        engine = strategy.engine(make, sgd, energy)
        for batch in engine.batches([torch.tensor(3)]):
            engine.step(batch)
        return against(engine, expected, make())


def gathered_in_bf16():
    """Norms keep working, inputs are not rounded, a frozen unit can thaw, and the model can be called at any time."""

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[1].requires_grad_(False)
        return model

    with strategy_in("fsdp", precision="bf16") as strategy:
        engine = strategy.engine(make, sgd, energy, units=nn.Linear)
        seen = {}
        engine.model[0].register_forward_pre_hook(lambda _, inputs: seen.update(input=str(inputs[0].dtype)))
        engine.model[3].register_forward_pre_hook(lambda module, _: seen.update(weight=str(module.weight.dtype)))
        engine.step(rows(dist.get_rank()))
        engine.model[1].requires_grad_(True)
        engine.step(rows(dist.get_rank()))
        with torch.no_grad():
            engine.model(rows(0))
        state = engine.full_state()
        norms = strategy.all_gather(engine.model[2].weight.tolist())
        unmoved = [name for name, value in state.items() if torch.equal(value, make().state_dict()[name])]
        return {
            **seen,
            "unmoved": unmoved,
            "are_alike": norms[0] == norms[1],
            "autocast": torch.is_autocast_enabled("cpu"),
        }


def compiled(layout):
    runs = []

    def counting(graph, _):
        def run(*inputs):
            runs.append(graph)
            return graph(*inputs)

        return run

    expected, _ = toy.plain([toy.global_batch(0), toy.global_batch(1)])
    options = {"compile": True, "recompute": layout == "fsdp"}
    folder = Path(sys.argv[1], f"compiled-{layout}")
    torch.compiler.reset()
    with toy.strategy_for(LAYOUTS[layout], torch=options) as strategy, mock.patch.object(toy.Block, "forward", block):
        with mock.patch("torch.compile", partial(torch.compile, backend=counting)):
            engine = strategy.engine(toy.seeded, toy.make_optimizer, toy.loss_fn, **toy.KEYWORDS)
        engine.step(toy.share(strategy, toy.global_batch(0)))
        engine.save(folder)
    with toy.strategy_for() as strategy:
        engine = strategy.engine(partial(toy.seeded, 1), toy.make_optimizer, toy.loss_fn)
        engine.load(folder)
        engine.step(toy.share(strategy, toy.global_batch(1)))
        return {"runs": len(runs), "distance": against(engine, expected, toy.seeded())}


def block(self, x):
    """toy's block without its counter, which would be compiled again for each of its values."""
    return x + self.down(torch.tanh(self.up(self.norm(x))))


def host_traffic(layout):
    with toy.strategy_for(LAYOUTS[layout]) as strategy:
        engine = strategy.engine(toy.seeded, partial(toy.make_optimizer, fused=True), toy.loss_fn, **toy.KEYWORDS)
        batch = toy.share(strategy, toy.global_batch(0))
        with HostTraffic(engine) as traffic:
            engine.step(batch)
            traffic.events.clear()  # the first step also checks the model
            engine.step(batch)
        return traffic.events


def warnings_of(layout, is_training):
    with toy.strategy_for(LAYOUTS[layout]) as strategy, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = strategy.engine(toy.seeded().train(is_training), sgd, toy.loss_fn, **toy.KEYWORDS)
        for _ in range(2):
            engine.step(toy.share(strategy, toy.global_batch(0)))
        return [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning]


def in_layouts(case, *layouts):
    return {f"{case.__name__}, {layout}": partial(case, layout) for layout in layouts}


ALONE = (prediction_with_a_collective, sparse_table_on_one_rank, gathered_in_bf16, unsplit_matrix)
CASES = {
    **branching.CASES,
    **in_layouts(counted_samples, "ddp", "fsdp", "pipeline"),
    **in_layouts(batch_norm, "ddp", "fsdp"),
    "batch_norm, recomputed": partial(batch_norm, "fsdp", recompute=True),
    **in_layouts(after_a_failed_step, "ddp", "fsdp"),
    **in_layouts(gan, "ddp", "fsdp", "tensor"),
    **in_layouts(teacher_and_average, *LAYOUTS),
    **in_layouts(host_traffic, "ddp", "zero1", "fsdp", "tensor"),
    "warnings, none": partial(warnings_of, "ddp", True),
    "warnings, eval mode": partial(warnings_of, "ddp", False),
    **{case.__name__: case for case in ALONE},
    **in_layouts(compiled, "ddp", "fsdp", "tensor", "pipeline"),
}
prefixes = tuple(sys.argv[2:]) or ("",)
toy.report({name: case for name, case in CASES.items() if name.startswith(prefixes)})
