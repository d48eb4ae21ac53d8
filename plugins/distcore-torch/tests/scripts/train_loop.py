"""engine.train, and micro-batches. argv names the folder for results, one for checkpoints, and the phase."""

import os
import random
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchmetrics
import toy
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

import distcore
from distcore.testing import weight_difference

ROOT = Path(sys.argv[2])
PHASE = sys.argv[3]
SIZE = 22
GLOBAL_SIZE = 8
MICRO_SIZE = 2
LAYOUTS = {
    "ddp": {},
    "fsdp": {"zero_stage": 3},
    "pipeline": {"pipeline_stage": 2, "micro_batch_num": 2},
    "tensor": {"model_parallel": 2},
}


def strategy_for(layout="ddp", **batch):
    batch = {"global_size": GLOBAL_SIZE, "micro_size": MICRO_SIZE, **batch}
    return distcore.get_strategy("torch", {"parallel": LAYOUTS[layout], "batch": batch})


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def parameters_of(engine):
    state = engine.full_state()
    return engine.strategy.broadcast(
        {name: state[name].tolist() for name in state if name.endswith(("weight", "bias"))}
    )


# Random habits


class Augmented:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        row = torch.randn(4, generator=torch.Generator().manual_seed(index))
        flipped = row.flip(0) if random.random() < 0.5 else row
        return flipped + 0.1 * torch.randn(4) + 0.1 * float(np.random.randn()), row


def noisy_model(has_later_dropout=True):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.BatchNorm1d(8, eps=0.1), nn.Tanh())
    return nn.Sequential(first, nn.Sequential(nn.Dropout(0.3 if has_later_dropout else 0), nn.Linear(8, 4)))


def contrastive_loss(model, views, rows):
    scores = model(views + 0.1 * torch.randn_like(views)) @ rows.T
    return nn.functional.cross_entropy(scores, torch.arange(len(rows)))


def recomputed_loss(model, views, rows):
    return contrastive_loss(lambda inputs: checkpoint(model, inputs, use_reentrant=False), views, rows)


def habits(layout="ddp", loss_fn=contrastive_loss, has_later_dropout=True, **options):
    with strategy_for(layout) as strategy:
        engine = strategy.engine(partial(noisy_model, has_later_dropout), make_optimizer, loss_fn)
        for _ in engine.train(Augmented(), epochs=2, progress=False, **options):
            pass
        return parameters_of(engine)


def habits_by_hand():
    with strategy_for() as strategy:
        engine = strategy.engine(noisy_model, make_optimizer, contrastive_loss)
        for _ in range(2):
            for batch in engine.batches(Augmented()):
                engine.step(*batch)
        return parameters_of(engine)


def habits_resumed():
    """The first phase stops after two steps. Each later one goes on from there, with a generator in another state."""
    if PHASE == "first":
        habits("fsdp", steps=2, checkpoints=ROOT / "habits")
    with strategy_for() as strategy:
        model = noisy_model()
        torch.manual_seed(5)
        engine = strategy.engine(model, make_optimizer, contrastive_loss)
        engine.load(ROOT / "habits")
        for _ in engine.train(Augmented(), epochs=2, progress=False):
            pass
        return parameters_of(engine)


def draws(reseed=True):
    def loss_fn(model, views, rows):
        seen.append([random.random(), np.random.rand(), torch.rand(()).item()])
        return contrastive_loss(model, views, rows)

    def own_draws():
        return [random.random(), np.random.randn(), np.random.randn(), torch.rand(()).item()]

    def seed():
        random.seed(1)
        np.random.seed(1)
        np.random.randn()  # which leaves a spare number
        torch.manual_seed(1)

    with strategy_for(reseed=reseed) as strategy:
        seen = []
        engine = strategy.engine(noisy_model, make_optimizer, loss_fn)
        seed()
        untouched = own_draws()
        seed()
        list(engine.train(Augmented(), epochs=2, progress=False))
        engine.evaluate(engine.batches(Augmented()))
        samples = [engine.predict([torch.ones(2, 4)], lambda model, x: torch.rand(()).item()) for _ in range(2)]
        return {"draws": seen, "keeps_generators": own_draws() == untouched, "samples": samples}


# Batches of any shape


class Graphs:
    def __init__(self, sequences):
        self.nodes = torch.cat(sequences)
        self.owners = torch.cat([torch.full((len(nodes),), number) for number, nodes in enumerate(sequences)])
        self.device = None

    def to(self, device):
        self.device = device
        return self


def graph_means(model, graphs):
    assert graphs.device is not None
    outputs = model(graphs.nodes)
    return torch.stack([outputs[graphs.owners == number].mean(0) for number in graphs.owners.unique()])


def means_of(outputs, lengths):
    return torch.stack([part.mean(0) for part in outputs.split([int(length) for length in lengths])])


def lengths_of(sequences):
    return torch.tensor([len(sequence) for sequence in sequences])


#: For each kind of batch: how to collate sequences, and how to get each one's mean output with one call of the model.
SHAPES = {
    "patches": (
        lambda sequences: {"lengths": lengths_of(sequences), "patches": torch.cat(sequences)},
        lambda model, batch: means_of(model(batch["patches"]), batch["lengths"]),
    ),
    "lists": (
        lambda sequences: {"images": sequences, "targets": [{"count": np.array([len(rows)])} for rows in sequences]},
        lambda model, batch: means_of(
            model(torch.cat(batch["images"])), [target["count"][0] for target in batch["targets"]]
        ),
    ),
    "samples": (list, lambda model, batch: means_of(model(torch.cat(batch)), lengths_of(batch))),
    "graphs": (Graphs, graph_means),
    "time first": (pad_sequence, lambda model, batch: (model(batch) * batch[..., :1]).sum(0)),
    "packed": (
        partial(pack_sequence, enforce_sorted=False),
        lambda model, batch: model(batch.data).sum(0, keepdim=True) / len(batch.sorted_indices) ** 0.5,
    ),
    "padding-free": (
        lambda sequences: {"row": torch.cat(sequences)[None], "edges": [0, *lengths_of(sequences).cumsum(0).tolist()]},
        lambda model, batch: means_of(model(batch["row"])[0], np.diff(batch["edges"])),
    ),
}
SEQUENCES = [torch.randn(1 + number % 4, 4, generator=torch.Generator().manual_seed(number)) for number in range(17)]


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def plain_training(collate, loss_fn, micro_size):
    """One process that accumulates the micro-batches. It returns the weights, and the mean loss afterwards."""

    def losses(sequences):
        for start in range(0, len(sequences), micro_size):
            part = sequences[start : start + micro_size]
            batch = collate(part)
            yield loss_fn(model, batch.to("cpu") if collate is Graphs else batch) * len(part) / len(sequences)

    model = plain_model()
    optimizer = make_optimizer(model)
    for start in range(0, len(SEQUENCES), GLOBAL_SIZE):
        optimizer.zero_grad()
        sum(losses(SEQUENCES[start : start + GLOBAL_SIZE])).backward()
        optimizer.step()
    return model.state_dict(), sum(losses(SEQUENCES)).item()


def any_batch(shape, layout, micro_size=MICRO_SIZE, by_hand=False):
    collate, outputs_of = SHAPES[shape]

    def loss_fn(model, batch):
        return (outputs_of(model, batch) - 0.5).square().mean()

    weights, loss = plain_training(collate, loss_fn, micro_size)
    options = {"shuffle": False, "collate_fn": collate}
    with strategy_for(layout, micro_size=micro_size) as strategy:
        plan = {"0": "colwise", "2": "rowwise"}
        engine = strategy.engine(plain_model, make_optimizer, loss_fn, tensor_plan=plan)
        try:
            if by_hand:
                for batch in engine.batches(SEQUENCES, **options):
                    engine.step(batch)
            else:
                list(engine.train(SEQUENCES, progress=False, **options))
        except distcore.DistcoreError as error:
            return {"refusal": str(error)}
        state = engine.full_state()
        return {
            "difference": strategy.broadcast(state and weight_difference(state, weights, plain_model().state_dict())),
            "evaluation_error": abs(engine.evaluate(engine.batches(SEQUENCES, **options)) / loss - 1),
        }


def gathered_predictions(layout):
    with strategy_for(layout) as strategy:
        engine = strategy.engine(plain_model, tensor_plan={"0": "colwise", "2": "rowwise"})
        rows = [(torch.ones(4), number) for number in range(11)]
        results = engine.predict(engine.batches(rows), lambda model, x, number: (model(x), number), gather=True)
        return torch.cat([numbers for _, numbers in results]).tolist()


# A rank with no samples


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.total = torchmetrics.SumMetric()
        self.values = torchmetrics.CatMetric()


def metric_counts():
    def loss_fn(model, rows):
        model.total(torch.ones(len(rows)))
        model.values(rows[:, 0])
        return model(rows).square().mean()

    with strategy_for("fsdp") as strategy:
        engine = strategy.engine(Counting, make_optimizer, loss_fn)
        list(engine.train([sequence[0] for sequence in SEQUENCES], progress=False))
        engine.evaluate(engine.batches([sequence[0] for sequence in SEQUENCES]))
        return {"total": engine.model.total.compute().item(), "values": len(engine.model.values.compute())}


def gathering_loss(layout):
    def loss_fn(model, rows):
        return torch.cat(all_gather(model(rows))).square().mean()

    with strategy_for(layout) as strategy:
        engine = strategy.engine(plain_model, make_optimizer, loss_fn)
        rows = [sequence[0] for sequence in SEQUENCES]
        print(len(list(engine.train(rows, drop_last=True, progress=False))), "whole batches", flush=True)
        list(engine.train(rows, progress=False))


if PHASE in LAYOUTS:
    gathering_loss(PHASE)

# The loop itself


def new_engine(strategy, scheduled=False):
    def loss_fn(model, views, rows):
        engine.log(size=len(rows))
        return contrastive_loss(model, views, rows)

    def make_scheduled(model):
        optimizer = make_optimizer(model)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)

    engine = strategy.engine(noisy_model, make_scheduled if scheduled else make_optimizer, loss_fn)
    return engine


def logging():
    with strategy_for() as strategy:
        engine = new_engine(strategy, scheduled=True)
        logged = {}
        training = engine.train(Augmented(), epochs=2, steps=5, log=lambda values, step: logged.update({step: values}))
        length = len(training)
        steps = []
        for step in training:
            steps.append(vars(step) | {"grad_norm": engine.grad_norm})
            if step.number == 2:
                engine.log(validation=1.5)
        lengths = [len(engine.train(Augmented(), **options)) for options in ({"epochs": 3}, {"steps": 40})]
        return {"length": length, "steps": steps, "logged": logged, "later_lengths": lengths}


def saving():
    def numbers_of(signal_at=None):
        """The steps of one run of the script, and then how it ended."""
        with strategy_for() as strategy:
            engine = new_engine(strategy)
            numbers = []
            try:
                for step in engine.train(Augmented(), epochs=2, checkpoints=folder, save_every=2, keep=9):
                    numbers.append(step.number)
                    if step.number == signal_at and not strategy.is_main:
                        os.kill(os.getpid(), signal.SIGUSR1)
            except SystemExit as stop:
                return {"steps": numbers, "exit": stop.code}
            return {"steps": numbers, "weights": parameters_of(engine)}

    folder = ROOT / "saving"
    runs = {"stopped": numbers_of(signal_at=2), "resumed": numbers_of()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runs["finished"] = numbers_of()
    return runs | {"saves": sorted(int(save.name.split("-")[1]) for save in folder.glob("save-*"))}


def saving_by_the_clock():
    from distcore.training import loop

    with strategy_for() as strategy:
        engine = new_engine(strategy)
        training = engine.train(Augmented(), epochs=2, checkpoints=ROOT / "clock", keep=9, progress=False)
        for step in training:
            if step.number == 2 and strategy.is_main:
                training._loop._next_save -= loop._SECONDS_BETWEEN_SAVES
        return sorted(int(save.name.split("-")[1]) for save in (ROOT / "clock").glob("save-*"))


ON_ANY_WORLD = {
    "replicated": habits,
    "sharded": partial(habits, "fsdp"),
    "resumed": habits_resumed,
    "by hand": habits_by_hand,
    "no later dropout": partial(habits, has_later_dropout=False),
}
FIRST = {
    "workers": partial(habits, num_workers=2),
    "recomputed": partial(habits, loss_fn=recomputed_loss),
    "first stage": partial(habits, "pipeline", has_later_dropout=False),
    "draws": draws,
    "draws without reseeding": partial(draws, reseed=False),
    **{f"{shape} {layout}": partial(any_batch, shape, layout) for shape in SHAPES for layout in LAYOUTS},
    **{f"{shape} unsplit": partial(any_batch, shape, "ddp", 4, by_hand=True) for shape in SHAPES},
    **{f"{shape} split": partial(any_batch, shape, "ddp", by_hand=True) for shape in SHAPES},
    **{f"gathered {layout}": partial(gathered_predictions, layout) for layout in LAYOUTS},
    **{case.__name__: case for case in (metric_counts, logging, saving_by_the_clock, saving)},
}
toy.report(ON_ANY_WORLD | (FIRST if PHASE == "first" else {}))
