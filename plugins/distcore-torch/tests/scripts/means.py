"""Losses that are means over uneven labels, against the gradient of the whole batch; and values that are logged."""

from functools import partial

import torch
import toy
from small import against, descend, mlp, rows, sgd, share, strategy_in
from torch.nn import functional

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


EXACT = {
    "padded": lambda model, x, labels: functional.cross_entropy(model(x), labels),
    "class weights": lambda model, x, labels: functional.cross_entropy(model(x), labels, weight=CLASS_WEIGHTS),
    "smoothed": lambda model, x, labels: functional.cross_entropy(model(x), labels, label_smoothing=0.2),
    "masked": masked_mean,
    "two heads": two_heads,
    "with a penalty": with_a_penalty,
    "one sample at a time": one_sample_at_a_time,
    "sum over the samples": lambda model, x, labels: model(x).square().sum() / len(x),
}
REFUSED = {
    "accuracy": lambda model, x, labels: (model(x).square().mean(), torch.tensor(0.25)),
    "hits": lambda model, x, labels: (model(x).square().mean(), (labels > 0).sum()),
    "accuracy beside an unknown loss": lambda model, x, labels: (model(x).norm(), 0.25),
    "metrics": lambda model, x, labels: (model(x).square().mean(), {"accuracy": 0.25}),
    "two kinds of mean": lambda model, x, labels: functional.cross_entropy(model(x), labels) + model(x).mean(),
    "unknown mean": lambda model, x, labels: functional.cross_entropy(model(x), labels).nan_to_num(),
}
BATCH = {"batch": {"global_size": 8, "micro_size": 2}}


def exact(loss_fn, layout="ddp", by_hand=False):
    expected = mlp()
    with strategy_in(layout, **BATCH) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn)
        losses = []
        expected_losses = []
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


def refused(loss_fn):
    with strategy_in("ddp", **BATCH) as strategy:
        engine = strategy.engine(mlp, sgd, loss_fn)
        message = toy.refusal(partial(engine.step, share(strategy, rows(0)), share(strategy, LABELS)))
        return {"message": message, "steps": engine.steps}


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
        "padded, by hand": partial(exact, EXACT["padded"], by_hand=True),
        **{name: partial(refused, loss_fn) for name, loss_fn in REFUSED.items()},
        **{f"logged, {layout}": partial(logged, layout) for layout in ("ddp", "pipeline")},
    }
)
