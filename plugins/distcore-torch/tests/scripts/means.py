"""Losses that are means over uneven labels, against the gradient of the whole batch; and values that are logged."""

from functools import partial

import torch
import toy
from small import PLAN, against, descend, mlp, rows, sgd, share, strategy_in
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 9.0, 3.0])
#: The first rank's first micro-batch has no label that counts.
LABELS = torch.tensor([-100, 2, -100, 1, 0, -100, 3, 3])


def masked_mean(model, x, labels):
    mask = (labels >= 0).float()
    return (model(x).square().sum(1) * mask).sum() / (mask.sum() + 1e-9)


def two_heads(model, x, labels):
    logits = model(x)
    return functional.cross_entropy(logits, labels) + 0.3 * functional.cross_entropy(logits.flip(1), labels)


def with_a_penalty(model, x, labels):
    logits = model(x)
    return functional.cross_entropy(logits, labels) + 0.1 * model[0].weight.square().sum()


def one_sample_at_a_time(model, x, labels):
    losses = [
        functional.cross_entropy(row[None], label.abs()[None] % 4) for row, label in zip(model(x), labels, strict=True)
    ]
    return sum(losses) / len(losses)


def summed(model, x, labels):
    return (model(x) - labels[:, None] % 3).square().sum() / 64


def selected(model, x, labels):
    return 0.5 * functional.mse_loss(model(x)[labels >= 0], x[labels >= 0])


def two_sums(model, x, labels):
    mask = (labels >= 0).float()
    outputs = model(x) * mask[:, None]
    return (outputs.abs().sum() + outputs.square().sum()) / (mask.sum() + 1e-9) / 2


def counted_on_the_host(model, x, labels):
    mask = labels >= 0
    return (model(x).square() * mask[:, None]).sum() / (mask.sum().item() + 1e-9)


def equal_counts(model, x, labels):
    mask = torch.arange(len(x)) > 0
    return (model(x).square() * mask[:, None]).sum() / int(mask.sum())


def mean_and_sum(model, x, labels):
    return model(x).square().mean() + model(x).abs().sum()


def stacked(model, x, labels):
    return (torch.tensor([1.0, 0.3]) * torch.stack([model(x).square().mean(), model(x).abs().mean()])).sum()


EXACT = {
    "sum over a constant": summed,
    "sum": lambda model, x, labels: (0.1 * model(x)).square().sum(),
    "reduction": lambda model, x, labels: 0.1 * functional.cross_entropy(model(x), labels, reduction="sum"),
    "masked sum": lambda model, x, labels: 0.1 * (model(x).square() * (labels >= 0)[:, None]).sum(),
    "counted on the host": counted_on_the_host,
    "stacked means": stacked,
    "a sum times zero": lambda model, x, labels: model(x).square().mean() + 0 * model(x).sum(),
    "weights that add up to 1": lambda model, x, labels: (
        model(x).square().sum(1) * torch.full([len(x)], 1 / len(x))
    ).sum(),
    "sum of one mean": lambda model, x, labels: model(x).square().mean().sum(),
    "mean of one padded mean": lambda model, x, labels: functional.cross_entropy(model(x), labels).mean(),
    "mean of padded means": lambda model, x, labels: torch.stack(
        [functional.cross_entropy(scale * model(x), labels) for scale in (1, 2, 3)]
    ).mean(),
    "a sum for each sample": lambda model, x, labels: torch.stack([row.square().sum() for row in model(x)]).mean(),
    "mean of sums over the samples": lambda model, x, labels: 0.1 * model(x)[:, :3].square().sum(0).mean(),
    "as many classes as samples": lambda model, x, labels: model(x).reshape(-1, 2).square().sum(1).mean(),
    "mean of sums over time": lambda model, x, labels: model(x).T.square().sum(0).mean(),
    "halved": lambda model, x, labels: model(x).square().sum() / (2 * len(x)),
    "times the inverse": lambda model, x, labels: model(x).square().sum() * (1 / len(x)),
    "sum over the size": lambda model, x, labels: model(x).square().sum(1).sum() / x.numel(),
    "sum of a mean": lambda model, x, labels: model(x).square().mean(0).sum(),
    "sum of fractions": lambda model, x, labels: (model(x).square() / len(x)).sum(),
    "selected": selected,
    "two sums, one count": two_sums,
    "padded": lambda model, x, labels: functional.cross_entropy(model(x), labels),
    "class weights": lambda model, x, labels: functional.cross_entropy(model(x), labels, weight=CLASS_WEIGHTS),
    "smoothed": lambda model, x, labels: functional.cross_entropy(model(x), labels, label_smoothing=0.2),
    "masked": masked_mean,
    "two heads": two_heads,
    "with a penalty": with_a_penalty,
    "one sample at a time": one_sample_at_a_time,
    "sum over the samples": lambda model, x, labels: model(x).square().sum() / len(x),
}
COMPILED = ("class weights", "padded", "masked", "two heads", "two sums, one count", "sum over the samples")
REFUSED = {
    "accuracy": lambda model, x, labels: (model(x).square().mean(), torch.tensor(0.25)),
    "hits": lambda model, x, labels: (model(x).square().mean(), (labels > 0).sum()),
    "accuracy beside an unknown loss": lambda model, x, labels: (model(x).norm(), 0.25),
    "metrics": lambda model, x, labels: (model(x).square().mean(), {"accuracy": 0.25}),
    "two kinds of mean": lambda model, x, labels: functional.cross_entropy(model(x), labels) + model(x).mean(),
    "unknown mean": lambda model, x, labels: functional.cross_entropy(model(x), labels).nan_to_num(),
}
BATCH = {"batch": {"global_size": 8, "micro_size": 2}}


UNFIXED = {"batch": {"global_size": 8}}


def compiled(loss_fn, backend="aot_eager_decomp_partition"):
    """That backend has inductor's graphs, without its kernels. A second size of batch makes the shapes symbolic."""
    torch.compiler.reset()
    return torch.compile(loss_fn, backend=backend)


def masked_over(divisor_of):
    return lambda model, x, labels: (model(x).square() * (labels >= 0)[:, None]).sum() / divisor_of(labels)


def masked_over_count(outputs, labels, count):
    return (outputs.square().sum(1) * (labels >= 0)).sum() / count


def counted_outside(function):
    return lambda model, x, labels: function(model(x), labels, int((labels >= 0).sum()) + 5)


def exact(loss_fn, layout="ddp", by_hand=False, batch=BATCH):
    expected = mlp()
    with strategy_in(layout, **batch) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn, tensor_plan=PLAN)
        losses = []
        expected_losses = []
        if loss_fn is EXACT["sum"]:  # before any step has shown what the loss is
            losses.append(engine.evaluate([(share(strategy, rows(5)), share(strategy, LABELS))]))
            expected_losses.append(loss_fn(expected, rows(5), LABELS).item())
        for step, count in enumerate((8, 6)):
            x = rows(step, count)
            labels = LABELS[:count]
            own = [share(strategy, x), share(strategy, labels)]
            if by_hand:
                engine.backward(loss_fn(engine.model, *own))
                losses.append(engine.update())
            else:
                losses.append(engine.step(*own))
            loss = loss_fn(expected, x, labels)
            expected_losses.append(loss.item())
            descend(expected, loss)
        losses.append(engine.evaluate([(share(strategy, rows(5)), share(strategy, LABELS))]))
        expected_losses.append(loss_fn(expected, rows(5), LABELS).item())
        return {"distance": against(engine, expected, mlp()), "losses": losses, "expected": expected_losses}


def as_eager(loss_fn):
    """The distance between a compiled loss's step and the same loss's own, for one that no weights make exact."""
    weights = []
    for function in (loss_fn, compiled(loss_fn)):
        with strategy_in("ddp", **BATCH) as strategy:
            engine = strategy.engine(mlp, sgd, function)
            engine.step(share(strategy, rows(0)), share(strategy, rows(1)))
            weights.append(engine.model[0].weight)
    return torch.dist(*weights).item()


def root_of_labels(model, x, y):
    return functional.cross_entropy(model(x), y.argmax(1)).sqrt()


def limited(model, x, labels):
    return model(x).square().mean().clamp(max=9)


def dice(model, x, y):
    scores = model(x).sigmoid()
    return 1 - (scores * (y > 0)).sum() / (scores.sum() + (y > 0).sum())


def refused(loss_fn, batch=BATCH, labels=LABELS):
    with strategy_in("ddp", **batch) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn)
        message = toy.refusal(partial(engine.step, share(strategy, rows(0)), share(strategy, labels)))
        return {"message": message, "steps": engine.steps}


def calls(loss_fn):
    """The samples that the function is called with, in a step and then in an evaluation."""

    def counting(model, x, labels):
        counts.append(len(x))
        return loss_fn(model, x, labels)

    counts = []
    with strategy_in("ddp", **BATCH) as strategy:
        engine = strategy.engine(mlp, sgd, counting)
        batch = share(strategy, rows(0)), share(strategy, LABELS.abs() % 4)
        engine.step(*batch)
        engine.evaluate([batch])
    return counts


def recomputations():
    """How often each of two checkpointed parts of a loss runs in a step of one micro-batch."""

    def part(outputs, labels):
        runs.append(len(outputs))
        return functional.cross_entropy(3 * outputs[labels >= 0], labels[labels >= 0], reduction="sum")

    def loss_fn(model, x, labels):
        parts = zip(model(x).chunk(2), labels.chunk(2), strict=True)
        return torch.stack([checkpoint(part, *values, use_reentrant=False) for values in parts]).sum()

    runs = []
    with strategy_in("ddp", **UNFIXED) as strategy:
        strategy.engine(mlp, sgd, loss_fn).step(share(strategy, rows(0)), share(strategy, LABELS))
    return len(runs) / 2


def logged(layout):
    """The mean of a column over a short batch, and a value that only one rank logs."""

    def loss_fn(model, x):
        loss = model(x).square().mean()
        engine.log(first=x[:, 0].mean())
        if strategy.data_rank == strategy.plan.layout.size("data") - 1:
            engine.log(constant=3)
        return loss

    with strategy_in(layout, **BATCH) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn)
        reports = []
        for step in range(2):
            engine.step(share(strategy, rows(step, 7)))
            reports.append(engine._logged.take())
        expected = [{"first": rows(step, 7)[:, 0].mean().item(), "constant": 3} for step in range(2)]
        return {"reports": reports, "expected": expected}


toy.report(
    {
        **{name: partial(exact, loss_fn) for name, loss_fn in EXACT.items()},
        **{f"padded, {layout}": partial(exact, EXACT["padded"], layout) for layout in ("fsdp", "pipeline")},
        **{f"sum, {layout}": partial(exact, summed, layout) for layout in ("fsdp", "pipeline", "tensor")},
        "sum, any split": partial(exact, summed, batch=UNFIXED),
        "sum, by hand": partial(exact, EXACT["sum"], by_hand=True),
        "a mean and a sum": partial(refused, mean_and_sum, UNFIXED),
        "a mean and a sum, fixed": partial(refused, mean_and_sum),
        **{f"calls, {name}": partial(calls, EXACT[name]) for name in ("sum", "sum over a constant", "padded")},
        "calls, compiled": partial(calls, torch.compile(EXACT["sum"], backend="aot_eager")),
        **{f"compiled, {name}": lambda name=name: exact(compiled(EXACT[name])) for name in COMPILED},
        "compiled, losses left whole": lambda: exact(compiled(EXACT["class weights"], "aot_eager")),
        "compiled, any split": lambda: exact(compiled(EXACT["sum of a mean"]), batch=UNFIXED),
        "compiled root": partial(as_eager, lambda model, x, y: (model(x) - y).square().mean().sqrt()),
        "compiled root of labels": partial(as_eager, root_of_labels),
        "compiled limit": lambda: refused(compiled(limited), UNFIXED, LABELS.abs()),
        "compiled ratio": partial(as_eager, dice),
        "a compiled count": lambda: refused(counted_outside(compiled(masked_over_count))),
        "a compiled sum": lambda: refused(compiled(EXACT["sum"]), UNFIXED),
        "a compiled reduction": lambda: refused(compiled(EXACT["reduction"]), UNFIXED),
        "a masked sum over a constant": partial(refused, masked_over(lambda labels: 50), UNFIXED),
        "a count of something else": partial(refused, masked_over(lambda labels: int((labels > 1).sum())), UNFIXED),
        "equal counts": partial(refused, equal_counts, UNFIXED),
        "recomputations": recomputations,
        "padded, by hand": partial(exact, EXACT["padded"], by_hand=True),
        **{name: partial(refused, loss_fn) for name, loss_fn in REFUSED.items()},
        **{f"logged, {layout}": partial(logged, layout) for layout in ("ddp", "pipeline")},
    }
)
